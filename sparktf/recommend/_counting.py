"""Driver: counting the ids of columns in Spark, and numbering them."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._checks import whole_number
from sparktf._platform import dataframes, folders, keys, sessions
from sparktf.errors import DataError
from sparktf.io._schema._names import columns_of
from sparktf.recommend._stored import COLUMNS, INTEGERS


@dataclass(frozen=True)
class Numbered:
    rows: DataFrame
    size: int  # with the unknown id
    unknown_count: int


def _type_of(df: DataFrame, column: str) -> T.DataType:
    return df.schema[columns_of(df, [column])[0]].dataType


def is_array(df: DataFrame, column: str) -> bool:
    return isinstance(_type_of(df, column), T.ArrayType)


def ids_as(df: DataFrame, column: str, kind: str) -> Column:
    """The column, with ids of this type. A decimal that does not fit is an error, and no null."""

    def checked(ids: Column) -> Column:
        fits = ids.isNull() | ids.between(-(2**63), 2**63 - 1)
        problem = f"Column {column!r} has an id that 64 bits cannot hold. Cast it to a string."
        return F.when(fits, ids).otherwise(F.raise_error(problem))

    ids, is_decimal = dataframes.column(column), "decimal" in _type_of(df, column).simpleString()
    if is_array(df, column):
        return (F.transform(ids, checked) if is_decimal else ids).cast(f"array<{kind}>")
    return (checked(ids) if is_decimal else ids).cast(kind)


def id_type(df: DataFrame, column: str, like: str | None = None) -> str:
    """Of the column or its elements. It must be text where `like` is, and else an integer."""
    dataframes.require_dataframe("df", df)
    whole = _type_of(df, column)
    kind = whole.elementType if isinstance(whole, T.ArrayType) else whole
    keys.require_plain_text(column, kind)
    if isinstance(kind, T.DecimalType) and kind.scale == 0:
        kind = T.LongType()
    is_text = isinstance(kind, (T.StringType, T.CharType, T.VarcharType))
    if not is_text and kind.simpleString() not in INTEGERS:
        remedy = "Flatten it first." if isinstance(kind, T.ArrayType) else "Cast it."
        raise DataError(
            f"Column {column!r} is {whole.simpleString()}, and ids are strings or integers, or "
            f"arrays of them. {remedy}"
        )
    if like is not None and is_text != (like == "string"):
        raise DataError(
            f"Column {column!r} is {whole.simpleString()}, and this needs {like}. Cast it."
        )
    return "string" if is_text else kind.simpleString()


def _as_id(place: int, ids: Column, kind: str) -> Column:
    """The ids of all columns have one type: the column's place, and a text or an integer."""
    text, integer = (ids, F.lit(None)) if kind == "string" else (F.lit(None), ids)
    return F.struct(
        F.lit(place).alias("column"),
        text.cast("string").alias("text"),
        integer.cast("long").alias("integer"),
    )


def count_ids(df: DataFrame, kinds: Mapping[str, str]) -> DataFrame:
    """A row for each id of these columns, with its "count" and as yet no "index"."""
    dataframes.require_batch("df", df)

    def of(place: int, column: str) -> Column:
        kind = kinds[column]
        ids = ids_as(df, column, kind)
        if not is_array(df, column):
            return _as_id(place, ids, kind)
        return F.transform(F.coalesce(ids, F.array()), lambda one: _as_id(place, one, kind))

    scalars = [of(at, column) for at, column in enumerate(kinds) if not is_array(df, column)]
    arrays = [of(at, column) for at, column in enumerate(kinds) if is_array(df, column)]
    ids = F.explode(F.concat(F.array(*scalars), *arrays))
    counted = df.select(ids.alias("id")).groupBy("id.column", "id.text", "id.integer").count()
    return counted.withColumn("index", F.lit(None).cast("long"))


def with_earlier(counted: DataFrame, earlier: DataFrame, kind: str) -> DataFrame:
    """The counts of one column, added to those of a vocabulary, whose ids have an index."""
    old = earlier.select(_as_id(0, F.col("value"), kind).alias("id"), "count", "index")
    both = counted.unionByName(old.select("id.*", "count", "index"))
    return both.groupBy("column", "text", "integer").agg(
        F.sum("count").alias("count"), F.max("index").alias("index")
    )


def number(
    counted: DataFrame, kinds: Sequence[str], min_count: int, max_size: int | None, taken: int = 1
) -> list[Numbered]:
    """For each column. Ids that have an "index" keep it: 1 to `taken` - 1. The others follow."""
    min_count = whole_number("min_count", min_count)
    room = None if max_size is None else whole_number("max_size", max_size, max(taken, 2)) - 1
    index, has_value = F.col("index"), F.col("text").isNotNull() | F.col("integer").isNotNull()
    known = index.isNotNull() | (has_value & (F.col("count") >= min_count))
    ordered = counted.orderBy(
        "column", F.desc(known), index.asc_nulls_last(), F.desc("count"), "text", "integer"
    )
    # A window would number all ids in one task. This is the partition, and the place within it.
    place = F.monotonically_increasing_id().alias("place")
    frozen = _freeze(
        ordered.select("column", "text", "integer", "count", known.alias("known"), place)
    )
    part = F.shiftright("place", 33).cast("int")
    runs = frozen.groupBy("column", part.alias("part")).agg(
        F.min("place").alias("first"),
        F.count_if("known").alias("known"),
        F.sum("count").alias("rows"),
        F.sum(F.when(F.col("known"), F.col("count")).otherwise(0)).alias("known_rows"),
    )
    by_column = collections.defaultdict(list)
    for run in sorted(runs.collect()):
        by_column[run.column].append(run)
    found = []
    for column, kind in enumerate(kinds):
        own, size = by_column[column], 0
        shifts = [0] * (own[-1].part + 1 if own else 1)  # from a place to an index
        for run in own:
            shifts[run.part], size = size + 1 - run.first, size + run.known
        shift = F.get(F.array(*(F.lit(n).cast("long") for n in shifts)), part)
        value = F.col("text" if kind == "string" else "integer").cast(kind)
        rows = frozen.where((F.col("column") == column) & F.col("known")).withColumns(
            {"index": shift + F.col("place"), "value": value}
        )
        unknown = sum(run.rows - run.known_rows for run in own)
        if room is not None and size > room:
            unknown += rows.where(index > room).agg(F.sum("count")).collect()[0][0]
            rows, size = rows.where(index <= room), room
        found.append(Numbered(rows.select(COLUMNS), size + 1, unknown))
    return found


def _freeze(df: DataFrame) -> DataFrame:
    """The rows as they are now. Spark's cache would compute them anew from a changed source."""
    spark = df.sparkSession
    if not sessions.on_one_host(spark) and not folders.shared_folder(spark):
        return dataframes.local_checkpoint(df)
    with folders.new_folder(spark, folders.parent_folder(spark, None)) as url:
        df.write.parquet(f"{url}/data")
    return spark.read.schema(df.schema).parquet(dataframes.literal_path(f"{url}/data"))

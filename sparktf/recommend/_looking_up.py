"""Driver and executor: a column's ids, replaced by what a table pairs them with."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.functions import pandas_udf

from sparktf._platform import (
    arrow,
    dataframes,
    jobs,
    shipping,
)
from sparktf.errors import DataError
from sparktf.io._schema._names import columns_of, has_column
from sparktf.recommend._counting import id_type, ids_as, is_array


def looked_up(
    df: DataFrame, column: str, output: str, pairs: DataFrame, absent: Any, marks: dict[str, Any]
) -> DataFrame:
    """`df` with the second column of `pairs` for each value that their first column has."""
    if has_column(df, output) and columns_of(df, [output]) != columns_of(df, [column]):
        raise DataError(f"There is a column {output!r} already. Pass another name as output.")
    left, right = (f"sparktf_{uuid.uuid4().hex}" for _ in range(2))
    kind, result_type = id_type(df, column), pairs.schema[1].dataType
    pairs, result = pairs.toDF(left, right), F.coalesce(right, F.lit(absent))
    keys = ids_as(df, column, kind)
    if is_array(df, column) and df.isStreaming:
        found = _each_item(pairs, absent)(keys.cast("array<string>")).cast(T.ArrayType(result_type))
        return df.withColumn(output, found.alias(output, metadata=marks))
    if is_array(df, column):  # each different array is looked up once
        items = df.select(keys.alias("ids")).distinct().select("ids", F.posexplode("ids"))
        placed = F.sort_array(F.collect_list(F.struct("pos", result.alias("found"))))
        arrays = items.join(pairs, F.col("col") == F.col(left), "left").groupBy("ids")
        pairs = arrays.agg(placed["found"]).toDF(left, right)
        changed = f"Column {column!r} changes each time that Spark computes it. Save it first."
        result = (
            F.when(F.col(right).isNotNull(), F.col(right))
            .when(F.size(keys) == 0, F.array().cast(T.ArrayType(result_type)))
            .when(keys.isNotNull(), F.raise_error(changed))
        )
    joined = df.join(pairs, keys == F.col(left), "left")
    return joined.withColumn(output, result.alias(output, metadata=marks)).drop(left, right)


def _each_item(pairs: DataFrame, absent: Any) -> Any:
    """A UDF for the arrays of a stream, which cannot be exploded and grouped again.

    It takes and gives text, since pandas would round integers that stand beside a null.
    """
    spark, texts = pairs.sparkSession, [F.col(name).cast("string") for name in pairs.columns]
    shipping.prepare(spark)
    table = dataframes.to_table(pairs.select(*texts))
    shared = jobs.Shared(spark, arrow.serialize(table).to_pybytes())

    def look_up(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        known, paired = map(arrow.plain, arrow.deserialize(shared.get()).columns)
        index = pd.Index(arrow.to_numpy(known), dtype=object)
        for batch in batches:
            lists = arrow.plain(pa.array(batch, pa.list_(pa.string()), from_pandas=True))
            places = index.get_indexer(pd.Index(arrow.to_numpy(lists.flatten()), dtype=object))
            found = paired.take(pa.array(places, mask=places < 0))
            found = found if absent is None else found.fill_null(str(absent))
            edges = arrow.offsets(arrow.lengths(lists))
            yield pa.LargeListArray.from_arrays(edges, found, mask=lists.is_null()).to_pandas()

    return pandas_udf(look_up, "array<string>")  # type: ignore[call-overload]

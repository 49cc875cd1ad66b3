"""Driver, and any process for `layer()`: ids numbered by how often they occur."""

from __future__ import annotations

import itertools
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._checks import whole_number
from sparktf._platform import arrow, dataframes, folders, paths, sessions, storage
from sparktf.errors import DataError
from sparktf.io._parquet import to_parquet_bytes
from sparktf.io._schema import require_columns
from sparktf.recommend import _stored
from sparktf.recommend._stored import COLUMNS, INTEGERS, Facts

_Facts = Facts  # stored pickles name it here


class Vocabulary:
    """Ids by index, the most frequent first. Index 0 stands for null and for every other id.

    Make one with `build_vocabulary` or `Vocabulary.load`. It can be used inside `train_fn`.
    """

    def __init__(self, facts: Facts, rows: DataFrame | str | pa.Table) -> None:
        self._facts = facts
        self._rows = rows  # in Spark, in Parquet files, or here
        self._collected = rows if isinstance(rows, pa.Table) else None

    def __len__(self) -> int:
        return self._facts.size

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self) - 1} {self._facts.type} ids, and the unknown one>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self._facts, self._table())

    def _table(self) -> pa.Table:
        if self._collected is None:
            if isinstance(self._rows, str):
                table = _stored.read_ids(self._rows)
            else:
                table = dataframes.to_table(self._rows)
            self._collected = table.sort_by("index").combine_chunks()
        return self._collected

    def _frame(self, spark: SparkSession) -> DataFrame:
        if isinstance(self._rows, str):
            if sessions.on_one_host(spark) or not storage.is_local(self._rows):
                return spark.read.parquet(dataframes.literal_path(self._rows))
        elif not isinstance(self._rows, pa.Table):
            return self._rows
        return dataframes.from_table(spark, self._table())

    @property
    def counts(self) -> NDArray[np.int64]:
        """Rows by index, the unknown ones at 0. Divide by the sum for sampling probabilities."""
        return np.append(self._facts.unknown_count, arrow.to_numpy(self._table()["count"]))

    @property
    def unknown(self) -> str | int:
        """A value that is no id. Use it in `fill=`, so that `layer()` gives 0 for a null."""
        values = self._table()["value"]
        is_text = self._facts.type == "string"
        spares: Any = (f"[UNK{n or ''}]" if is_text else -1 - n for n in itertools.count())
        return next(spare for spare in spares if values.index(spare).as_py() < 0)

    def layer(self, keras: Any = None, **options: Any) -> Any:
        """A Keras lookup from ids to the same indices. It holds the ids, and needs no file.

        `keras` is the module to make it with, `tf.keras` by default. Other options, such as
        `invert=True` or `name`, go to the layer.
        """
        if keras is None:
            import tensorflow as tf

            keras = tf.keras
        values = arrow.to_numpy(self._table()["value"])
        if self._facts.type == "string":
            lookup = keras.layers.StringLookup
        else:
            lookup, values = keras.layers.IntegerLookup, values.astype(np.int64)
        # Keras 3 would widen a list of strings to the longest; tf-keras cannot save an array.
        ids = values.tolist() if lookup.__module__.startswith("tf_keras") else values
        return lookup(vocabulary=ids, oov_token=self.unknown, **options)

    def encode(self, df: DataFrame, column: str, output: str) -> DataFrame:
        """`df` with each id's index as `output`, which may be `column` itself."""
        return self._join(df, column, output, "value", "index", self._facts.type, 0)

    def decode(self, df: DataFrame, column: str, output: str) -> DataFrame:
        """`df` with each index's id as `output`. The unknown index gives null."""
        return self._join(df, column, output, "index", "value", "bigint", None)

    def _join(
        self, df: DataFrame, column: str, output: str, key: str, wanted: str, kind: str, absent: Any
    ) -> DataFrame:
        found = _id_type(df, column)
        if (found == "string") != (kind == "string"):
            raise DataError(f"Column {column!r} is {found}, and this needs {kind}. Cast it.")
        if output != column and output.lower() in map(str.lower, df.columns):
            raise DataError(f"There is a column {output!r} already. Pass another name as output.")
        left, right = (f"sparktf_{uuid.uuid4().hex}" for _ in range(2))
        pairs = self._frame(df.sparkSession).select(key, wanted).toDF(left, right)
        joined = df.join(pairs, dataframes.column(column).cast(found) == F.col(left), "left")
        return joined.withColumn(output, F.coalesce(right, F.lit(absent))).drop(left, right)

    def save(self, path: storage.PathLike) -> None:
        """Write to a folder that is new or empty. docs/formats.md describes its contents."""
        url = paths.to_write(path)
        if storage.list_files(url):
            raise FileExistsError(f"{url} is not empty. Save the vocabulary to a new folder.")
        spark = sessions.existing_session()
        if spark is None or (storage.is_local(url) and not sessions.on_one_host(spark)):
            # Executors may not share this disk.
            storage.write_bytes(f"{url}/ids/part-0.parquet", to_parquet_bytes(self._table()))
        else:
            self._frame(spark).write.parquet(f"{url}/ids")
        _stored.write_manifest(url, self._facts)

    @classmethod
    def load(cls, path: storage.PathLike) -> Vocabulary:
        """Open a folder that `save` wrote."""
        url = paths.to_read(path)
        return cls(_stored.read_manifest(url), f"{url}/ids")


def _id_type(df: DataFrame, column: str) -> str:
    dataframes.require_dataframe("df", df)
    require_columns([column], df.columns)
    kind = df.schema[column].dataType
    if isinstance(kind, (T.StringType, T.CharType, T.VarcharType)):
        return "string"
    if kind.simpleString() not in INTEGERS:
        remedy = "Explode it first." if isinstance(kind, T.ArrayType) else "Cast it."
        raise DataError(
            f"Column {column!r} is {kind.simpleString()}, and ids are strings or integers. {remedy}"
        )
    return kind.simpleString()


def build_vocabulary(
    df: DataFrame, column: str, *, min_count: int = 1, max_size: int | None = None
) -> Vocabulary:
    """Count the ids in a column, and number them from 1 by falling count, then by value.

    Args:
        min_count: Ids that occur less often are unknown.
        max_size: The most that `len()` may be, which counts the unknown id.
    """
    kind = _id_type(df, column)
    min_count = whole_number("min_count", min_count)
    room = None if max_size is None else whole_number("max_size", max_size, minimum=2) - 1
    counted = df.groupBy(dataframes.column(column).cast(kind).alias("value")).count()
    known = F.col("value").isNotNull() & (F.col("count") >= min_count)
    ordered = counted.orderBy(F.desc(known), F.desc("count"), "value")
    # A window would number all ids in one task. This is the partition, and the place within it.
    frozen = _freeze(ordered.withColumn("place", F.monotonically_increasing_id()))
    part = F.shiftright("place", 33).cast("int")
    sizes = frozen.groupBy(part).agg(F.sum(known.cast("long"))).collect()
    starts = np.zeros(max((at for at, _ in sizes), default=0) + 2, np.int64)
    for at, size in sizes:
        starts[at + 1 :] += size
    size = int(min(starts[-1], room or starts[-1]))
    if not size:
        raise DataError(f"Column {column!r} has no id that occurs at least {min_count} times.")
    start = F.get(F.array(*(F.lit(int(n)).cast("long") for n in starts)), part)
    rows = frozen.withColumn("index", start + F.col("place") % (1 << 33) + 1)
    kept = known & (F.col("index") <= size)
    unknown = rows.where(~kept).agg(F.sum("count")).collect()[0][0]
    return Vocabulary(Facts(kind, size + 1, unknown or 0), rows.where(kept).select(COLUMNS))


def _freeze(df: DataFrame) -> DataFrame:
    """The rows as they are now. Spark's cache would compute them anew from a changed source."""
    spark = df.sparkSession
    if not sessions.on_one_host(spark) and not folders.shared_folder(spark):
        return dataframes.local_checkpoint(df)
    with folders.new_folder(spark, folders.parent_folder(spark, None)) as url:
        df.write.parquet(f"{url}/data")
    return spark.read.schema(df.schema).parquet(dataframes.literal_path(f"{url}/data"))

"""Driver and executor: Parquet files that tasks read themselves, past the JVM."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from sparktf._platform import arrow, dataframes, hadoop, paths, sessions, shipping, storage
from sparktf._platform.backends import backend_of
from sparktf.errors import DataError
from sparktf.io import SparkDatasetConverter
from sparktf.io._parquet._source import ParquetSource
from sparktf.io._parquet._spark_types import spark_schema
from sparktf.io._parquet._survey import survey
from sparktf.io._reading._sharding import Piece
from sparktf.io._schema._names import find_columns

_TASK_BYTES = 128 << 20  # of files, as in Spark's own scan
_FEWEST_TASK_ROWS = 256
_TASKS_A_ROW_GROUP = 4  # each decodes a row group from its start
_BATCH_ROWS, _BATCH_BYTES = 10_000, 8 << 20  # once decoded

#: From a batch of the columns that were read, the columns that go to Spark.
Compute = Callable[[Sequence[pa.Array]], Sequence[pa.Array]]


class FileRows:
    """It has those attributes of a DataFrame that describe its columns."""

    def __init__(self, spark: SparkSession, source: ParquetSource, schema: T.StructType) -> None:
        self.sparkSession, self._source, self.schema = spark, source, schema
        self.columns: list[str] = schema.names

    @classmethod
    def of(cls, given: SparkDatasetConverter | storage.PathLike) -> FileRows:
        spark = sessions.session()
        if isinstance(given, SparkDatasetConverter):
            given._require_present()
            source = given._source
        else:
            source = survey(paths.to_url(given, spark), spark, reads_values=False)
        return cls(spark, source, spark_schema(source))

    @property
    def stored_columns(self) -> list[str]:
        return list(self._source.schema.names)

    def fields(self, names: Sequence[str]) -> list[T.StructField]:
        find_columns(names, self.stored_columns, ignore_case=False)
        for name in names:
            if name not in self.columns:
                raise DataError(
                    f"Column {name!r} has the type {self._source.schema.field(name).type}, which "
                    "Spark lacks. Leave it out, with keep=."
                )
        for path, seen in self._source.profile.items():
            if seen.problem and path[0] in names:
                raise DataError(f"Column {path[0]!r} has {seen.problem}")
        return [self.schema[name] for name in names]

    def _arrow_schema(self, names: Sequence[str]) -> pa.Schema:
        return dataframes.arrow_schema(T.StructType(self.fields(names)))

    def sample(self, names: Sequence[str], rows: int) -> list[pa.Array]:
        batches = _read(self._source, self._arrow_schema(names), 0, 1, rows)
        return next(batches, [])

    def frame(self, names: Sequence[str]) -> DataFrame:
        return self.mapped(names, list, self.fields(names))

    def mapped(
        self, names: Sequence[str], compute: Compute, result: list[T.StructField]
    ) -> DataFrame:
        """A lazy DataFrame, in the order of the files' rows. `names` may repeat."""
        spark, source = self.sparkSession, self._source
        size = sum(file.size for file in source.files)
        row_groups = sum(len(file.group_rows) for file in source.files)
        most = min(source.rows // _FEWEST_TASK_ROWS, _TASKS_A_ROW_GROUP * row_groups)
        tasks = max(min(backend_of(spark).parallelism(), most), math.ceil(size / _TASK_BYTES))
        read = functools.partial(_read, source, self._arrow_schema(names), tasks=tasks)
        shipping.prepare(spark)
        work = functools.partial(
            _task, hadoop.refresh(spark), read, compute, [f.name for f in result]
        )
        numbers = spark.range(0, tasks, 1, tasks)
        if source.frame is not None:
            # Spark refuses to overwrite a table that the plan names. It never reads this part.
            with contextlib.suppress(Exception):  # the frame's session has ended
                numbers = numbers.union(source.frame.where("false").selectExpr("0L"))
        return numbers.mapInArrow(work, T.StructType(result))


def _task(
    settings: hadoop.Settings,
    read: Callable[[int], Iterator[list[pa.Array]]],
    compute: Compute,
    names: Sequence[str],
    numbers: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    hadoop.adopt(settings)
    for index in itertools.chain.from_iterable(b.column(0).to_pylist() for b in numbers):
        for columns in read(index):
            yield pa.RecordBatch.from_arrays(list(compute(columns)), names)


def _read(
    source: ParquetSource, schema: pa.Schema, index: int, tasks: int, rows: int = _BATCH_ROWS
) -> Iterator[list[pa.Array]]:
    for piece in source.pieces(index, tasks, None):
        yield from read_piece(source, schema, piece, rows)


def read_piece(
    source: ParquetSource, schema: pa.Schema, piece: Piece, rows: int = _BATCH_ROWS
) -> Iterator[list[pa.Array]]:
    """With the types that Spark would have passed."""
    wanted = list(zip(schema.names, schema.types, strict=True))
    for table in source.read(piece, list(dict(wanted)), rows, _BATCH_BYTES):
        found = dict(zip(table.column_names, map(arrow.plain, table.columns), strict=True))
        yield [_cast(found[name], kind, name) for name, kind in wanted]


def _cast(array: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
    try:
        return array.cast(kind)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {name!r} has a value that Spark's type cannot hold: {error}\n"
            "Leave it out, with keep=."
        ) from None

"""Driver and executor: Parquet files that tasks read themselves, past the JVM."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import types as T

from sparktf._platform import arrow, dataframes, folders, hadoop, paths, sessions, shipping, storage
from sparktf._platform.backends import backend_of
from sparktf.errors import DataError
from sparktf.io import SparkDatasetConverter
from sparktf.io._parquet._in_place import source_of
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
Predict = Callable[[Sequence[pa.Array]], pa.Array]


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

    @classmethod
    def of_scan(cls, df: DataFrame, names: Sequence[str]) -> FileRows | None:
        """These columns of `df`, if its own files are proved to hold them, and tasks can read."""
        spark = df.sparkSession
        try:
            chosen = df.select(*map(dataframes.column, dict.fromkeys(names)))
            source = source_of(chosen, reads_values=False)
        except Exception:  # Spark then reads them, and says what is wrong if it cannot either
            return None
        if not source.rows:
            return None
        if not sessions.on_one_host(spark):  # an executor may lack the driver's credentials
            first = storage.join(source.url, source.files[0].name)
            if folders.problem_of_executors(spark, first) is not None:
                return None
        return cls(spark, source, chosen.schema)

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
        read = functools.partial(
            _read, source, self._arrow_schema(names), tasks=tasks, rows=_BATCH_ROWS
        )
        shipping.prepare(spark)
        work = functools.partial(
            _task, hadoop.refresh(spark), read, compute, [f.name for f in result]
        )
        return spark.range(0, tasks, 1, tasks).mapInArrow(work, T.StructType(result))

    def by_place(
        self, places: Sequence[Column], names: Sequence[str], compute: Predict, kind: T.DataType
    ) -> Column:
        """A UDF that is told each row's file and index, and reads `names` there itself.

        Spark's scan thus stays, and can still skip the files and columns that a later step does
        not need.
        """
        settings = hadoop.refresh(self.sparkSession)
        reader = _PlaceReader(self._source, self._arrow_schema(names), settings)

        def predict(files: pa.Array, indices: pa.Array) -> pa.Array:
            return pa.concat_arrays(list(map(compute, reader.rows_at(files, indices))))

        return dataframes.arrow_udf()(predict, kind)(*places)


def places_of(df: DataFrame) -> list[Column]:
    """Each row's file and its index there. It is empty for a table that does not tell them."""
    if not backend_of(df.sparkSession).has_own_jvm or df.isStreaming:
        return []
    metadata = df._jdf.queryExecution().analyzed().metadataOutput().mkString()
    if not metadata.startswith("_metadata#"):
        return []
    column = df.metadataColumn("_metadata")
    has_index = "row_index" in df.select(column).schema.simpleString()
    return [column["file_path"], column["row_index"]] if has_index else []


class _PlaceReader:
    """Executor: a task asks for a file's rows in their order, so it reads on where it stopped."""

    def __init__(self, source: ParquetSource, schema: pa.Schema, settings: hadoop.Settings) -> None:
        self._source, self._schema, self._settings = source, schema, settings
        self._held: tuple[int, int, int] = (-1, 0, 0)  # a row group, and the ends of `_columns`
        self._columns: list[pa.Array] = []
        self._rest: Iterator[list[pa.Array]] | None = None

    @functools.cached_property
    def _row_groups(self) -> dict[str, tuple[int, NDArray[np.int64]]]:
        """By a file's URL: the number of its first row group, and where its row groups start."""
        hadoop.adopt(self._settings)
        found, first = {}, 0
        for file in self._source.files:
            url = storage.join(self._source.url, file.name)
            found[url] = first, arrow.offsets(np.array(file.group_rows))
            first += len(file.group_rows)
        return found

    def rows_at(self, files: pa.Array, indices: pa.Array) -> Iterator[list[pa.Array]]:
        coded, places = arrow.plain(files).dictionary_encode(), arrow.to_numpy(arrow.plain(indices))
        codes = arrow.to_numpy(coded.indices)
        breaks = np.flatnonzero((np.diff(codes) != 0) | (np.diff(places) != 1)) + 1
        for start, stop in itertools.pairwise([0, *breaks, len(places)]):
            url = storage.absolute(unquote(coded.dictionary[codes[start]].as_py()))
            yield from self._run(url, int(places[start]), int(places[stop - 1]) + 1)

    def _run(self, url: str, start: int, stop: int) -> Iterator[list[pa.Array]]:
        if url not in self._row_groups:
            raise DataError(f"The table has gained {url} since score() was called. Call it again.")
        first, edges = self._row_groups[url]
        while start < stop:
            at = int(np.searchsorted(edges, start, "right")) - 1
            row, (row_group, begin, end) = start - int(edges[at]), self._held
            if self._rest is None or row_group != first + at or row < begin:
                piece = Piece(first + at, row, int(edges[at + 1] - edges[at]))
                self._rest, end = _of_piece(self._source, self._schema, piece, _BATCH_ROWS), row
            while row >= end:
                self._columns = next(self._rest)
                begin, end = end, end + len(self._columns[0])
            self._held, count = (first + at, begin, end), min(end - row, stop - start)
            yield [column.slice(row - begin, count) for column in self._columns]
            start += count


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
    source: ParquetSource, schema: pa.Schema, index: int, tasks: int, rows: int
) -> Iterator[list[pa.Array]]:
    for piece in source.pieces(index, tasks, None):
        yield from _of_piece(source, schema, piece, rows)


def _of_piece(
    source: ParquetSource, schema: pa.Schema, piece: Piece, rows: int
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

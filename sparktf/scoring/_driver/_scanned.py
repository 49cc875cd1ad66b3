"""Driver and executor: a DataFrame that only scans Parquet files, which tasks read themselves.

Spark's scan stays in the plan, and gives each row's place instead of its values. So the rows are
those that the table has when a job runs, and Spark still refuses to overwrite what it reads.
"""

from __future__ import annotations

import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from sparktf._platform import arrow, dataframes, folders, hadoop, sessions, storage
from sparktf._platform.scans import NotAScan, ScanFile
from sparktf.errors import DataError
from sparktf.io._parquet._in_place import Table
from sparktf.io._parquet._source import File, ParquetSource
from sparktf.io._reading._sharding import Piece
from sparktf.scoring._driver._files import Compute, FileRows, read_piece

_STRIDE = 1024


class _Kind(enum.Enum):
    """What Spark tells of a row besides its file."""

    INDEX = enum.auto()
    #: The index too, but only of one row in `_STRIDE`. That serves where no row can be deleted.
    SOME_INDICES = enum.auto()
    SPLIT = enum.auto()  # the first byte and the size of its part of the file; Delta tells no more


class _Places(NamedTuple):
    kind: _Kind
    columns: list[Column]
    is_quoted: bool = True  # a file's URL has % escapes


def _places_of(df: DataFrame, has_log: bool, for_udf: bool) -> _Places | None:
    """None where the plan hides them, as a view does."""
    frame = df._jdf  # PySpark 3.5 lacks metadataColumn
    names = re.findall(r"(\w+)#", frame.queryExecution().analyzed().metadataOutput().mkString(" "))
    if {"_file", "_pos"} <= set(names):  # Iceberg's
        columns = [Column(frame.metadataColumn(name)) for name in ("_file", "_pos")]
        return _Places(_Kind.INDEX, columns, is_quoted=False)
    if names != ["_metadata"]:
        return None
    column = Column(frame.metadataColumn("_metadata"))
    if "row_index" in df.select(column).schema.simpleString():
        kind = _Kind.INDEX if for_udf or has_log else _Kind.SOME_INDICES
        return _Places(kind, [column["file_path"], column["row_index"]])
    fields = ("file_path", "file_block_start", "file_block_length")
    return None if for_udf else _Places(_Kind.SPLIT, [column[name] for name in fields])


@dataclass(frozen=True)
class ScannedRows:
    _df: DataFrame
    _places: _Places
    _table: Table
    _source: ParquetSource

    @classmethod
    def of(cls, df: DataFrame, names: Sequence[str], for_udf: bool) -> ScannedRows | None:
        """These columns of `df`, if its own files are proved to hold them, and tasks can read."""
        spark = df.sparkSession
        try:
            table, files = Table.of(df.select(*map(dataframes.column, dict.fromkeys(names))))
            if (places := _places_of(df, table.scan.has_log, for_udf)) is None:
                return None
            source = table.source(files, spark, reads_values=False)
        except Exception:  # Spark then reads them, and says what is wrong if it cannot either
            return None
        if not source.rows or set(names) <= set(table.scan.partition_columns):
            return None
        if not sessions.on_one_host(spark):  # an executor may lack the driver's credentials
            first = storage.join(source.url, source.files[0].name)
            if folders.problem_of_executors(spark, first) is not None:
                return None
        return cls(df, places, table, source)

    @property
    def files(self) -> FileRows:
        """Those that the table has now."""
        schema = T.StructType(self.fields(self._table.schema.names))
        return FileRows(self._df.sparkSession, self._source, schema)

    def fields(self, names: Sequence[str]) -> list[T.StructField]:
        schema = self._df.schema
        return [schema[name] for name in names]

    def mapped(
        self, names: Sequence[str], compute: Compute, result: list[T.StructField]
    ) -> DataFrame:
        """As `FileRows.mapped`, in the order and the partitions of Spark's scan."""
        (reader, given), called = self._reader(names), [field.name for field in result]

        def work(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for columns in reader.rows_at(batch.columns for batch in batches):
                yield pa.RecordBatch.from_arrays(list(compute(columns)), called)

        places = dataframes.by_position(self._df.select(given))
        if self._places.kind is _Kind.SOME_INDICES:
            places = places.where(f"c1 % {_STRIDE} = 0")
        return places.mapInArrow(work, T.StructType(result))

    def udf(
        self,
        names: Sequence[str],
        compute: Callable[[Sequence[pa.Array]], pa.Array],
        kind: T.DataType,
    ) -> Column:
        """With this, Spark can still skip the files and columns that a later step does not need."""
        reader, given = self._reader(names)

        def work(*columns: pa.Array) -> pa.Array:
            return pa.concat_arrays(list(map(compute, reader.rows_at([columns]))))

        return dataframes.arrow_udf()(work, kind)(*given)

    def _reader(self, names: Sequence[str]) -> tuple[_PlaceReader, list[Column]]:
        """With the columns that Spark must give it."""
        places, settings = self._places, hadoop.refresh(self._df.sparkSession)
        reader = _PlaceReader(
            self._table, self._source, names, places.kind, places.is_quoted, settings
        )
        return reader, [*places.columns, *map(dataframes.column, reader.partition_columns)]


class _Run(NamedTuple):
    """Neighbours in a file, with the other values that Spark gave for the first."""

    url: str
    start: int
    rows: int
    values: list[pa.Scalar]


class _PlaceReader:
    """Executor: a task asks for a file's rows in their order, so it reads on where it stopped."""

    def __init__(
        self,
        table: Table,
        source: ParquetSource,
        names: Sequence[str],
        kind: _Kind,
        is_quoted: bool,
        settings: hadoop.Settings,
    ) -> None:
        self._table, self._source, self._names, self._settings = table, source, names, settings
        self._kind, self._is_quoted = kind, is_quoted
        self.partition_columns = [name for name in table.scan.partition_columns if name in names]
        wanted = set(names) - set(self.partition_columns)
        self._stored = pa.schema([field for field in table.schema if field.name in wanted])
        self._file: tuple[str, ParquetSource] | None = None
        self._held: tuple[int, int, int] = (-1, 0, 0)  # a row group, and the ends of `_columns`
        self._columns: list[pa.Array] = []
        self._rest: Iterator[list[pa.Array]] | None = None

    def rows_at(self, batches: Iterable[Sequence[pa.Array]]) -> Iterator[list[pa.Array]]:
        runs: Iterable[_Run] = itertools.chain.from_iterable(map(self._runs, batches))
        if self._kind is _Kind.SPLIT:
            runs = self._of_splits(runs)
        elif self._kind is _Kind.SOME_INDICES:
            runs = map(self._with_row_groups, runs)
        for run in runs:
            for stored in self._read(run.url, run.start, run.start + run.rows):
                found = dict(zip(self._stored.names, stored, strict=True))
                for name, value in zip(self.partition_columns, run.values, strict=True):
                    kind = self._table.schema.field(name).type
                    found[name] = pa.repeat(value, len(stored[0])).cast(kind)
                yield [found[name] for name in self._names]

    def _runs(self, given: Sequence[pa.Array]) -> Iterator[_Run]:
        files, places, *others = map(arrow.plain, given)
        if not len(files):
            return
        within = arrow.to_numpy(places)
        step = {_Kind.INDEX: 1, _Kind.SOME_INDICES: _STRIDE, _Kind.SPLIT: 0}[self._kind]
        differs = pc.not_equal(files[1:], files[:-1]).to_numpy(zero_copy_only=False)
        breaks = np.flatnonzero(differs | (np.diff(within) != step)) + 1
        for start, stop in itertools.pairwise([0, *breaks.tolist(), len(within)]):
            url = files[start].as_py()
            url = storage.absolute(unquote(url) if self._is_quoted else url)
            yield _Run(url, int(within[start]), stop - start, [other[start] for other in others])

    def _with_row_groups(self, run: _Run) -> _Run:
        """A row group goes with the first of its rows that Spark tells, or else the last before."""
        edges, first = _row_starts(self._opened(run.url)), run.start // _STRIDE
        owners = np.minimum(-(-edges[:-1] // _STRIDE), (edges[1:] - 1) // _STRIDE)
        begin, end = edges[np.searchsorted(owners, [first, first + run.rows])].tolist()
        return run._replace(start=begin, rows=end - begin)

    def _of_splits(self, runs: Iterable[_Run]) -> Iterator[_Run]:
        """From ranges of bytes to ranges of rows. Spark must have counted as many rows in each."""
        for (url, start), parts in itertools.groupby(runs, lambda run: (run.url, run.start)):
            first, *rest = parts
            rows, (size, *values) = first.rows + sum(run.rows for run in rest), first.values
            source = self._opened(url)
            ends = np.searchsorted(source.middles(source.files[0]), [start, start + size.as_py()])
            begin, end = _row_starts(source)[ends].tolist()
            if end - begin != rows:
                raise _changed(f"Spark reads {rows} rows where {url} holds {end - begin}")
            yield _Run(url, begin, rows, values)

    @functools.cached_property
    def _surveyed(self) -> dict[str, File]:
        hadoop.adopt(self._settings)
        return {storage.join(self._source.url, file.name): file for file in self._source.files}

    def _opened(self, url: str) -> ParquetSource:
        """This file alone. One that the table has gained since the call is proved here."""
        if self._file is None or self._file[0] != url:
            if url in self._surveyed:
                source = replace(self._source, files=[self._surveyed[url]])
            else:
                size = storage.retrying(url, lambda: storage.info(url)).size
                try:
                    source = self._table.source([ScanFile(url, size or -1)], None, False)
                except NotAScan as reason:
                    raise _changed(str(reason)) from None
            self._file, self._rest = (url, source), None
        return self._file[1]

    def _read(self, url: str, start: int, stop: int) -> Iterator[list[pa.Array]]:
        source = self._opened(url)
        edges = _row_starts(source)
        if stop > source.rows:
            raise _changed(f"{url} was rewritten")
        while start < stop:
            at = int(np.searchsorted(edges, start, "right")) - 1
            row, (row_group, begin, end) = start - int(edges[at]), self._held
            if self._rest is None or row_group != at or row < begin:
                piece = Piece(at, row, int(edges[at + 1] - edges[at]))
                self._rest, end = read_piece(source, self._stored, piece), row
            while row >= end:
                self._columns = next(self._rest)
                begin, end = end, end + len(self._columns[0])
            self._held, count = (at, begin, end), min(end - row, stop - start)
            yield [column.slice(row - begin, count) for column in self._columns]
            start += count


def _row_starts(source: ParquetSource) -> NDArray[np.int64]:
    """Those of its one file's row groups, and then its number of rows."""
    return arrow.offsets(np.array(source.files[0].group_rows))


def _changed(reason: str) -> DataError:
    return DataError(
        f"The table cannot be read in place as when score() was called: {reason}.\n"
        "Call score() again."
    )

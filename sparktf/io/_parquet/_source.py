"""Any process: a folder of Parquet files as a source of rows."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sparktf._platform import storage
from sparktf.errors import DataError
from sparktf.io._reading import Piece, even_shares, plan_pieces
from sparktf.io._schema import Profile

_STREAM_ABOVE_BYTES = 64 << 20
_FOOTERS_KEPT = 64


class File(NamedTuple):
    name: str
    size: int
    modified: int | None
    group_rows: tuple[int, ...] = ()
    partition: tuple[tuple[str, Any], ...] = ()


def open_file(url: str, footer: pq.FileMetaData | None = None, **options: Any) -> pq.ParquetFile:
    filesystem, path = storage.resolve(url)
    # INT96 read as nanoseconds, the default, wraps around after the year 2262.
    return pq.ParquetFile(
        filesystem.open_input_file(path),
        metadata=footer,
        coerce_int96_timestamp_unit="us",
        **options,
    )


def to_parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return bytes(sink.getvalue())


def unreadable(url: str, error: BaseException) -> DataError:
    return DataError(f"Cannot read {url} as Parquet: {str(error).strip()}")


@dataclass
class ParquetSource:
    """All that the footers say, so that a worker opens only the files that it reads."""

    url: str
    schema: pa.Schema
    profile: Profile
    files: list[File]
    rows: int = field(init=False)
    _group_rows: NDArray[np.int64] = field(init=False)
    _first_group: NDArray[np.int64] = field(init=False)
    _footers: dict[str, pq.FileMetaData] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self._group_rows = np.array([n for f in self.files for n in f.group_rows], np.int64)
        self._first_group = np.cumsum([0, *(len(f.group_rows) for f in self.files)])
        self.rows = int(self._group_rows.sum())

    def __reduce__(self) -> tuple[Any, ...]:
        files = zlib.compress(pickle.dumps([tuple(file) for file in self.files]))
        return _restore, (self.url, self.schema, self.profile, files)

    def shares(self, workers: int) -> list[int]:
        return even_shares(self.rows, workers)

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        return plan_pieces(self._group_rows, index, workers, seed)

    def _locate(self, piece: Piece) -> tuple[File, int]:
        at = int(np.searchsorted(self._first_group, piece.group, "right")) - 1
        return self.files[at], piece.group - int(self._first_group[at])

    def check(self, pieces: Sequence[Piece]) -> None:
        files = {file.name: file for file, _ in map(self._locate, pieces)}
        with ThreadPoolExecutor(1 if storage.is_local(self.url) else 16) as pool:
            list(pool.map(self._check_file, files.values()))

    def _check_file(self, file: File) -> None:
        url = storage.join(self.url, file.name)
        try:
            found = storage.info(url)
        except OSError as error:
            raise unreadable(url, error) from None
        if not found.is_file:
            raise DataError(
                f"{url} is missing: it was deleted, or this worker cannot read that folder.\n"
                "On a cluster, pass make_spark_converter a cache_dir that every worker can read "
                "(s3://, hdfs://, a shared mount), or pass the DataFrame to runner.run()."
            )
        # Object stores list and stat with different precision, so only local times are compared.
        rewritten = storage.is_local(url) and found.mtime_ns != file.modified
        if found.size != file.size or rewritten:
            raise DataError(
                f"{url} was truncated or rewritten after the converter was made "
                f"({file.size} bytes then, {found.size} now). Make a new converter."
            )

    def read(self, piece: Piece, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        file, group = self._locate(piece)
        url = storage.join(self.url, file.name)
        try:
            footer = self._footer(file, url)
            if footer.row_group(group).total_byte_size > _STREAM_ABOVE_BYTES:
                opened = open_file(url, footer, pre_buffer=False, buffer_size=1 << 18)
            else:
                opened = open_file(url, footer, pre_buffer=not storage.is_local(url))
            at = 0
            for batch in opened.iter_batches(rows, [group], list(columns), use_threads=False):
                # Partition columns alone need nothing from the file but its number of rows.
                start, stop = max(piece.start - at, 0), min(piece.stop - at, len(batch))
                at += len(batch)
                if stop > start:
                    yield self._conform(batch.slice(start), stop - start, file, columns)
                if at >= piece.stop:
                    return
            raise OSError(f"row group {group} ends after {at} of {piece.stop} rows")
        except (OSError, pa.ArrowException) as error:
            self._check_file(file)
            raise unreadable(url, error) from None

    def _footer(self, file: File, url: str) -> pq.FileMetaData:
        footer = self._footers.get(file.name)
        if footer is None:
            self._check_file(file)
            if len(self._footers) >= _FOOTERS_KEPT:
                self._footers.clear()
            footer = self._footers[file.name] = open_file(url).metadata
        return footer

    def _conform(
        self, batch: pa.RecordBatch, rows: int, file: File, columns: Sequence[str]
    ) -> pa.Table:
        stored, partition = set(batch.schema.names), dict(file.partition)
        arrays = []
        for name in columns:
            kind = self.schema.field(name).type
            if name in partition:
                arrays.append(pa.repeat(pa.scalar(partition[name], kind), rows))
            elif name in stored and not pa.types.is_null(batch.column(name).type):
                array = batch.column(name).slice(0, rows)
                arrays.append(array if array.type == kind else array.cast(kind))
            else:
                arrays.append(pa.nulls(rows, kind))
        return pa.Table.from_arrays(arrays, names=list(columns))


def _restore(url: str, schema: pa.Schema, profile: Profile, files: bytes) -> ParquetSource:
    unpacked = pickle.loads(zlib.decompress(files))
    return ParquetSource(url, schema, profile, [File(*file) for file in unpacked])

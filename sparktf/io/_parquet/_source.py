"""Any process: a folder of Parquet files as a source of rows."""

from __future__ import annotations

import contextlib
import inspect
import io
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sparktf._platform import storage
from sparktf.errors import DataError
from sparktf.io._reading._sharding import Piece, even_shares, plan_pieces
from sparktf.io._schema._profile import FieldPath, Profile, ValueFacts

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# pyarrow 14, which petastorm needs, can neither verify nor write them.
_ARROW_VERIFIES = "page_checksum_verification" in inspect.signature(pq.ParquetFile).parameters
_FIRST_ROWS = 64  # any value brings the whole dictionary along
# Fields of Parquet's PageHeader. Each version of a data page counts its values in its own.
_SIZE, _CRC, _COUNTS = (3,), (4,), ((5, 1), (8, 1))
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12  # Thrift's compact types
_STREAM_ABOVE_BYTES = 64 << 20
_FOOTERS_KEPT = 64


class VerifiedFile(pq.ParquetFile):
    def __init__(self, handle: pa.NativeFile, **options: Any) -> None:
        if _ARROW_VERIFIES:
            options["page_checksum_verification"] = True
        super().__init__(handle, **options)
        self._handle = handle

    def footer_crc(self) -> int:
        """Parquet keeps no checksum of its footer, so a converter remembers one."""
        size = self.metadata.serialized_size + 8
        return zlib.crc32(self._handle.read_at(size, self._handle.size() - size))

    def batches(
        self, rows: int, columns: Sequence[str], row_group: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        row_groups = range(self.num_row_groups) if row_group is None else [row_group]
        if not _ARROW_VERIFIES:
            self._verify(row_groups, set(columns))
        return iter(self.iter_batches(rows, row_groups, list(columns), use_threads=False))

    def rows_within(self, size: int, columns: Iterable[str], row_group: int) -> int:
        """How many of a row group's rows decode to at most `size` bytes, on average.

        The size in the file says little, since a run or a dictionary stands for many values.
        """
        rows, wanted, total = self.metadata.row_group(row_group), set(columns), 1
        for leaf, path in enumerate(self.reader.column_paths):
            if path[0] not in wanted:
                continue
            chunk, width = rows.column(leaf), max(self.schema.column(leaf).length, 8)
            if chunk.physical_type == "BYTE_ARRAY":
                total += chunk.total_uncompressed_size
                if "DELTA_BYTE_ARRAY" in chunk.encodings:  # a value may repeat most of the last
                    first = next(self.reader.iter_batches(_FIRST_ROWS, [row_group], [leaf], False))
                    total += first.nbytes * rows.num_rows // len(first)
                elif chunk.total_uncompressed_size * chunk.num_values > size:
                    width += int(self.dictionary_lengths(row_group, leaf).max(initial=0))
            total += chunk.num_values * width
        return max(size * rows.num_rows // total, 1)

    def dictionary_lengths(self, row_group: int, leaf: int) -> NDArray[np.int64]:
        """Those of the strings in a column chunk's dictionary. Each may stand for many values."""
        chunk = self.metadata.row_group(row_group).column(leaf)
        if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
            return np.zeros(0, np.int64)
        coded = pq.ParquetFile(
            self._handle, metadata=self.metadata, read_dictionary=[leaf], buffer_size=1 << 18
        )
        for batch in coded.reader.iter_batches(_FIRST_ROWS, [row_group], [leaf], use_threads=False):
            array = batch.column(0)
            while pa.types.is_nested(array.type):
                array = array.field(0) if pa.types.is_struct(array.type) else array.values
            if not pa.types.is_dictionary(array.type):  # a decimal, which has a fixed size
                break
            if len(array.dictionary):
                return np.asarray(pc.binary_length(array.dictionary), np.int64)
        return np.zeros(0, np.int64)

    def _verify(self, row_groups: Sequence[int], columns: set[str]) -> None:
        paths = self.reader.column_paths
        leaves = [at for at, path in enumerate(paths) if path[0] in columns]
        for row_group in map(self.metadata.row_group, row_groups):
            for chunk in map(row_group.column, leaves):
                if chunk.num_values and not self._verify_pages(chunk):
                    return  # a writer gives checksums to all pages or to none

    def _verify_pages(self, chunk: pq.ColumnChunkMetaData) -> bool:
        start, size, values = _first_byte(chunk), chunk.total_compressed_size, 0
        stream = io.BufferedReader(self._handle.get_stream(start, size), min(size, 1 << 20))
        while stream.peek(1):
            header = dict(_numbers_of_struct(stream))
            if _CRC not in header:
                return False
            values += sum(header.get(field, 0) for field in _COUNTS)
            page = stream.read(min(max(header.get(_SIZE, 0), 0), size))
            if zlib.crc32(page) != header[_CRC] % 2**32:
                raise OSError("a page's checksum does not match")
        if values != chunk.num_values:  # pyarrow 14 would crash
            raise OSError("a page's header is damaged")
        return True


def _first_byte(chunk: pq.ColumnChunkMetaData) -> int:
    offsets = (chunk.dictionary_page_offset, chunk.data_page_offset)
    return int(min(filter(None, offsets), default=0))


def _numbers_of_struct(
    stream: io.BufferedReader, within: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], int]]:
    """Read one Thrift struct of a page header, and give its integers by their fields' numbers."""
    field = 0
    while tag := _byte(stream):
        kind, field = tag & 15, field + (tag >> 4)
        if kind in (_I32, _I64):
            number = _varint(stream)
            yield (*within, field), (number >> 1) ^ -(number & 1)
        elif kind == _BINARY:
            stream.read(min(_varint(stream), 1 << 24))
        elif kind == _STRUCT and len(within) < 4:
            yield from _numbers_of_struct(stream, (*within, field))
        elif kind not in (_TRUE, _FALSE):
            raise OSError("a page's header is damaged")


def _varint(stream: io.BufferedReader) -> int:
    number = shift = 0
    while (byte := _byte(stream)) & 128:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def _byte(stream: io.BufferedReader) -> int:
    if not (data := stream.read(1)):
        raise OSError("a page's header is cut short")
    return data[0]


class File(NamedTuple):
    name: str
    size: int
    modified: int | None
    group_rows: tuple[int, ...] = ()
    partition: tuple[tuple[str, Any], ...] = ()
    footer_crc: int | None = None


def open_file(url: str, footer: pq.FileMetaData | None = None, **options: Any) -> VerifiedFile:
    filesystem, path = storage.resolve(url)
    # INT96 read as nanoseconds, the default, wraps around after the year 2262.
    return VerifiedFile(
        filesystem.open_input_file(path),
        metadata=footer,
        coerce_int96_timestamp_unit="us",
        **options,
    )


def to_parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return bytes(sink.getvalue())


@contextlib.contextmanager
def reading(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        form = "" if storage.is_passing(error) else " as Parquet"
        raise DataError(f"Cannot read {url}{form}: {str(error).strip()}") from None


@dataclass
class ParquetSource:
    """All that the footers say, so that a worker opens only the files that it reads."""

    url: str
    schema: pa.Schema
    profile: Profile
    files: list[File]
    ignore_case: bool = False  # whether a file may spell a column's name in another case
    frame: DataFrame | None = None  # one that reads these files; it stays on the driver
    rows: int = field(init=False)
    _group_rows: NDArray[np.int64] = field(init=False)
    _first_group: NDArray[np.int64] = field(init=False)
    _footers: dict[str, tuple[pq.FileMetaData, dict[str, str]]] = field(init=False)
    _types: dict[str, pa.DataType] = field(init=False)

    def __post_init__(self) -> None:
        self._group_rows = np.array([n for f in self.files for n in f.group_rows], np.int64)
        self._first_group = np.cumsum([0, *(len(f.group_rows) for f in self.files)])
        self._footers = {}
        self._types = dict(zip(self.schema.names, self.schema.types, strict=True))
        self.rows = int(self._group_rows.sum())

    def to_values(self) -> tuple[Any, ...]:
        """With no class of ours, since a converter's pickle holds these."""
        files = zlib.compress(pickle.dumps([tuple(file) for file in self.files]))
        profile = {path: tuple(facts) for path, facts in self.profile.items()}
        return self.url, self.schema, profile, files, self.ignore_case

    @staticmethod
    def from_values(
        url: str,
        schema: pa.Schema,
        profile: Mapping[FieldPath, Sequence[Any]],
        files: bytes,
        ignore_case: bool = False,
    ) -> ParquetSource:
        facts = {path: ValueFacts(*values) for path, values in profile.items()}
        listed = [File(*file) for file in pickle.loads(zlib.decompress(files))]
        return ParquetSource(url, schema, facts, listed, ignore_case)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetSource.from_values, self.to_values()

    def shares(self, workers: int) -> list[int]:
        return even_shares(self.rows, workers)

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        return plan_pieces(self._group_rows, index, workers, seed)

    def _locate(self, piece: Piece) -> tuple[File, int]:
        at = int(np.searchsorted(self._first_group, piece.row_group, "right")) - 1
        return self.files[at], piece.row_group - int(self._first_group[at])

    def check(self, pieces: Sequence[Piece]) -> None:
        files = {file.name: file for file, _ in map(self._locate, pieces)}
        with ThreadPoolExecutor(1 if storage.is_local(self.url) else 16) as pool:
            list(pool.map(self._check_file, files.values()))

    def _check_file(self, file: File) -> None:
        url = storage.join(self.url, file.name)
        with reading(url):
            found = storage.info(url)
        if not found.is_file:
            raise DataError(
                f"{url} is missing: it was deleted or vacuumed, or this worker cannot read that "
                "folder.\nKeep a table's old files for as long as a run takes. On a cluster, pass "
                "make_spark_converter a cache_dir that every worker can read (s3://, hdfs://, a "
                "shared mount), or pass the DataFrame to runner.run()."
            )
        # Object stores list and stat with different precision, so only local times are compared.
        rewritten = storage.is_local(url) and found.mtime_ns != file.modified
        if found.size != file.size or rewritten:
            raise DataError(
                f"{url} was truncated or rewritten after the converter was made "
                f"({file.size} bytes then, {found.size} now). Make a new converter."
            )

    def read(
        self, piece: Piece, columns: Sequence[str], rows: int, most_bytes: int | None = None
    ) -> Iterator[pa.Table]:
        """With `most_bytes`, fewer rows at a time where they would decode to more than that."""
        tables: Iterator[pa.Table] | None = None

        def next_table() -> pa.Table | None:
            nonlocal tables
            own, tables = tables or self._read(piece, columns, rows, most_bytes), None
            table, tables = next(own, None), own  # after an error, the next call begins anew
            return table

        while piece.start < piece.stop and (table := storage.retrying(self.url, next_table)):
            piece = replace(piece, start=piece.start + len(table))
            yield table

    def _read(
        self, piece: Piece, columns: Sequence[str], rows: int, most_bytes: int | None
    ) -> Iterator[pa.Table]:
        file, row_group = self._locate(piece)
        url = storage.join(self.url, file.name)
        try:
            with reading(url):
                footer, spellings = self._footer(file, url)
                if footer.row_group(row_group).total_byte_size > _STREAM_ABOVE_BYTES:
                    opened = open_file(url, footer, pre_buffer=False, buffer_size=1 << 18)
                else:
                    opened = open_file(url, footer, pre_buffer=not storage.is_local(url))
                stored = {name: spellings.get(self._folded(name), name) for name in columns}
                if most_bytes is not None:
                    fitting = opened.rows_within(most_bytes, stored.values(), row_group)
                    rows = min(rows, 1 << fitting.bit_length() - 1)  # whole batches of a model
                at = 0
                for batch in opened.batches(rows, list(stored.values()), row_group):
                    # Partition columns alone need nothing from the file but its number of rows.
                    start, stop = max(piece.start - at, 0), min(piece.stop - at, len(batch))
                    at += len(batch)
                    if stop > start:
                        yield self._conform(
                            batch.slice(start, stop - start), stop - start, file, stored
                        )
                    if at >= piece.stop:
                        return
                raise OSError(f"row group {row_group} ends after {at} of {piece.stop} rows")
        except DataError as error:
            if not storage.is_passing(error):
                self._check_file(file)
            raise

    def middles(self, file: File) -> list[int]:
        """The middle byte of each row group. The split that has it reads the row group."""
        with reading(url := storage.join(self.url, file.name)):
            footer, found = storage.retrying(url, lambda: self._footer(file, url))[0], []
        for row_group in map(footer.row_group, range(footer.num_row_groups)):
            chunks = list(map(row_group.column, range(row_group.num_columns)))
            found.append(_first_byte(chunks[0]) + sum(c.total_compressed_size for c in chunks) // 2)
        return found

    def _folded(self, name: str) -> str:
        return name.lower() if self.ignore_case else name

    def _footer(self, file: File, url: str) -> tuple[pq.FileMetaData, dict[str, str]]:
        """With the file's own spelling of each column."""
        found = self._footers.get(file.name)
        if found is None:
            self._check_file(file)
            if len(self._footers) >= _FOOTERS_KEPT:
                self._footers.clear()
            opened = open_file(url)
            if file.footer_crc not in (None, opened.footer_crc()):
                raise OSError("its footer has changed since the converter was made")
            spellings = {self._folded(name): name for name in opened.schema_arrow.names}
            found = self._footers[file.name] = opened.metadata, spellings
        return found

    def _conform(
        self, batch: pa.RecordBatch, rows: int, file: File, stored: Mapping[str, str]
    ) -> pa.Table:
        found = dict(zip(batch.schema.names, batch.columns, strict=True))
        partition, arrays = dict(file.partition), []
        for name, spelling in stored.items():
            kind, array = self._types[name], found.get(spelling)
            if name in partition:
                arrays.append(pa.repeat(pa.scalar(partition[name], kind), rows))
            elif array is None or pa.types.is_null(array.type):
                arrays.append(pa.nulls(rows, kind))
            else:
                arrays.append(array if array.type == kind else array.cast(kind))
        return pa.Table.from_arrays(arrays, names=list(stored))


_restore = ParquetSource.from_values  # as converters of releases up to 0.2.0 name it

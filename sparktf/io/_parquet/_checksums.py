"""Any process: a Parquet file that verifies the checksums of the pages that it reads."""

from __future__ import annotations

import inspect
import io
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# pyarrow 14, which petastorm needs, can neither verify nor write them.
_ARROW_VERIFIES = "page_checksum_verification" in inspect.signature(pq.ParquetFile).parameters
# Fields of Parquet's PageHeader. Each version of a data page counts its values in its own.
_SIZE, _CRC, _COUNTS = (3,), (4,), ((5, 1), (8, 1))
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12  # Thrift's compact types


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
        self, rows: int, columns: Sequence[str], group: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        groups = range(self.num_row_groups) if group is None else [group]
        if not _ARROW_VERIFIES:
            self._verify(groups, set(columns))
        return iter(self.iter_batches(rows, groups, list(columns), use_threads=False))

    def _verify(self, groups: Sequence[int], columns: set[str]) -> None:
        paths = self.reader.column_paths
        leaves = [at for at, path in enumerate(paths) if path[0] in columns]
        for group in map(self.metadata.row_group, groups):
            for chunk in map(group.column, leaves):
                if chunk.num_values and not self._verify_pages(chunk):
                    return  # a writer gives checksums to all pages or to none

    def _verify_pages(self, chunk: pq.ColumnChunkMetaData) -> bool:
        start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
        size, values = chunk.total_compressed_size, 0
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

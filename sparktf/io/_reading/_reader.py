"""Any process: one worker's rows as a stream of packed Arrow tables, in bounded memory."""

from __future__ import annotations

import functools
import mmap
import os
import resource
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.io._reading import _packing
from sparktf.io._reading._packing import Block, Located, RecordLayout
from sparktf.io._reading._sharding import Piece, RowSize, Source, row_size
from sparktf.io._schema._columns import Leaf, flatten_leaf

_NO_COLUMNS = pa.table({})
BLOCK_BYTES = 1 << 20  # the unit that is shuffled across files
_LEAST_FREE = 0.15
CHUNK_BYTES = 4 << 20  # the unit that crosses into TensorFlow
WINDOW_BYTES = 64 << 20  # rows are shuffled within this
WIDE_COLUMNS = 128  # beyond these, row groups grow with the columns, since each costs a call
_READ_AHEAD = 4
_WIDE_ROWS = 4096  # decoded at a time from a table of many columns


class _Place(NamedTuple):
    firsts: Sequence[int]  # for each kind of record, in a file seen as holding only that kind
    start: int  # of the other columns
    size: int


class LocalCopy:
    def __init__(self, kinds: Sequence[np.dtype[np.void]]) -> None:
        self._kinds = kinds
        self._folder = os.environ.get("SPARKTF_LOCAL_DIR") or tempfile.gettempdir()
        self._open = os.environ.get("SPARKTF_LOCAL_COPY") != "0"
        self._descriptor = -1
        self._places: dict[Piece, _Place] = {}
        self._end = 0
        self._lock = threading.Lock()

    def __contains__(self, piece: Piece) -> bool:
        return piece in self._places

    def put(self, piece: Piece, block: Block) -> bool:
        """Keep a block, unless that would leave too little of the disk free.

        YARN takes a disk that is 90% full for a bad one, and ends its containers.
        """
        others = arrow.serialize(block.others) if block.others.num_columns else b""
        with self._lock:
            try:
                disk = shutil.disk_usage(self._folder)
                size = len(others) + sum(records.nbytes for records in block.records)
                self._open = self._open and disk.free - size > _LEAST_FREE * disk.total
                if self._open:
                    firsts = [self._append(r.view(np.uint8), r.itemsize) for r in block.records]
                    self._places[piece] = _Place(firsts, self._append(others, 1), len(others))
            except OSError:
                self._open = False
            return self._open

    def _append(self, data: Any, unit: int) -> int:
        """Where it starts, counted in `unit` bytes."""
        if self._descriptor < 0:
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, file.close)
            self._descriptor = file.fileno()
        first = -(-self._end // unit)
        if os.pwrite(self._descriptor, data, first * unit) != len(data):
            raise OSError("the disk is full")
        self._end = first * unit + len(data)
        return first

    def others(self, piece: Piece) -> pa.Table:
        _, start, size = self._places[piece]
        return arrow.deserialize(os.pread(self._descriptor, size, start)) if size else _NO_COLUMNS

    def records(self, piece: Piece) -> list[NDArray[np.void]]:
        rows = piece.stop - piece.start
        return [
            np.frombuffer(os.pread(self._descriptor, rows * k.itemsize, first * k.itemsize), k)
            for k, first in zip(self._kinds, self._places[piece].firsts, strict=True)
        ]

    def mapped(self, pieces: Sequence[Piece]) -> list[Located] | None:
        """Their records, without a copy. None unless all are kept, and the file can be mapped.

        The pages that are read count as this process's memory until the result is dropped.
        """
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        if is_limited or not all(piece in self._places for piece in pieces):
            return None
        try:
            file = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return None
        found = []
        for at, kind in enumerate(self._kinds):
            runs = [(self._places[p].firsts[at], p.stop - p.start) for p in pieces]
            for first, rows in runs:  # from a disk, in long reads instead of row by row
                start = first * kind.itemsize
                before = start % mmap.PAGESIZE
                file.madvise(mmap.MADV_WILLNEED, start - before, before + rows * kind.itemsize)
            places = np.concatenate([np.arange(first, first + rows) for first, rows in runs])
            found.append(Located(np.frombuffer(file, kind, len(file) // kind.itemsize), places))
        return found


def widened(size: int, columns: int) -> int:
    """The bytes of a row group, given those for a narrow table."""
    return size * max(columns, WIDE_COLUMNS) // WIDE_COLUMNS


class Rows:
    """Hands out a stream of tables in any number of rows at a time."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        self._tables = iter(tables)
        self._rest: pa.Table | None = None

    def take(self, count: int) -> pa.Table:
        """The next `count` rows, which must exist and be at least one."""
        parts = []
        while count:
            table = next(self._tables) if self._rest is None else self._rest
            self._rest = table.slice(count) if len(table) > count else None
            parts.append(table.slice(0, count))
            count -= len(parts[-1])
        return parts[0] if len(parts) == 1 else pa.concat_tables(parts)


class BlockReader:
    """Decodes each row group once, and serves later epochs from a local copy.

    `whole_row` sizes the blocks and the windows, so that the order of rows does not depend on
    `leaves`. With None they are sized by `leaves`, as in formats 1 and 2 of checkpoints.
    """

    def __init__(
        self,
        source: Source,
        pieces: Sequence[Piece],
        leaves: Sequence[Leaf],
        fill: Mapping[str, Any],
        whole_row: RowSize | None,
    ) -> None:
        self.arguments = (source, pieces, leaves, fill, whole_row)
        self._source, self._leaves, self._fill = source, leaves, fill
        self.bundles = _packing.bundles(leaves)
        self._layout = RecordLayout([bundle.leaf for bundle in self.bundles])
        self._columns = list(dict.fromkeys(leaf.path[0] for leaf in leaves))
        self._pieces = {piece.row_group: piece for piece in pieces}
        self._locks = {piece.row_group: threading.Lock() for piece in pieces}
        self._decoded: set[int] = set()
        #: If set, each block's rows go through it as they are decoded, into `_digests`.
        self.digester: Callable[[pa.Table], Any] | None = None
        self._digests: dict[Piece, Any] = {}
        self._copy = LocalCopy(self._layout.kinds)
        self._sizes: dict[Piece, int] = {}  # in Arrow's stream format
        self.row_bytes = row_size(source, leaves).bytes
        self._ends_windows_early = whole_row is None
        self._row = whole_row or row_size(source, leaves, as_released=True)
        # Many narrow columns cost more in calls than in bytes, so they get more rows.
        block_bytes = min(max(BLOCK_BYTES, self._row.tensors << 16), 4 * BLOCK_BYTES)
        self._block_rows = max(1, block_bytes // self._row.bytes)
        self._blocks = [block for piece in pieces for block in self._cut(piece)]

    def _cut(self, piece: Piece) -> list[Piece]:
        rows = piece.stop - piece.start
        count = -(-rows // self._block_rows)
        edges = [piece.start + rows * at // count for at in range(count + 1)]
        return [Piece(piece.row_group, edges[at], edges[at + 1]) for at in range(count)]

    def _pack(self, table: pa.Table) -> pa.Table:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        flats = [
            flatten_leaf(columns[leaf.path[0]], leaf, self._fill.get(leaf.path[0]))
            for leaf in self._leaves
        ]
        arrays = [_packing.pack_bundle([flats[at] for at in b.members], b) for b in self.bundles]
        return pa.Table.from_arrays(arrays, names=[str(at) for at in range(len(arrays))])

    def unpack(self, table: pa.Table) -> list[list[NDArray[Any]]]:
        """For each bundle, the row splits of its ragged dimensions and then its values."""
        return self._layout.unpack(table)

    def empty(self) -> pa.Table:
        nulls = {name: pa.nulls(0, self._source.schema.field(name).type) for name in self._columns}
        return self._layout.to_table(self._layout.to_block(self._pack(pa.table(nulls))))

    def _decode(self, piece: Piece, blocks: Sequence[Piece]) -> Iterator[Block]:
        if len(self.bundles) == len(self._leaves):
            rows = Rows(self._source.read(piece, self._columns, self._block_rows))
            tables = (self._pack(rows.take(block.stop - block.start)) for block in blocks)
        else:  # a call for each column of each block would cost more than the values
            count = max(self._block_rows, min(_WIDE_ROWS, WINDOW_BYTES // 2 // self.row_bytes))
            rows = Rows(map(self._pack, self._source.read(piece, self._columns, count)))
            tables = (rows.take(block.stop - block.start).combine_chunks() for block in blocks)
        for block, table in zip(blocks, tables, strict=True):
            self._sizes[block] = arrow.serialized_size(table)
            data = self._layout.to_block(table)
            if self.digester is not None and block not in self._digests:
                self._digests[block] = self.digester(self._layout.to_table(data))
            yield data

    def digests(self) -> list[Any]:
        """Those of all blocks, in order. Only blocks that have none yet are read."""
        assert self.digester is not None
        missing = [block for block in self._blocks if block not in self._digests]
        for block, data in zip(missing, _read_ahead(self._load, missing), strict=True):
            if block not in self._digests:
                self._digests[block] = self.digester(self._layout.to_table(data))
        return [self._digests[block] for block in self._blocks]

    def _load(self, block: Piece, with_records: bool = True) -> Block:
        """Without `with_records`, it leaves out those that the local copy has."""
        wanted = None
        with self._locks[block.row_group]:
            if block.row_group not in self._decoded:
                piece = self._pieces[block.row_group]
                blocks = self._cut(piece)
                for other, data in zip(blocks, self._decode(piece, blocks), strict=True):
                    wanted = data if other == block else wanted
                    if not self._copy.put(other, data):
                        break
                self._decoded.add(block.row_group)
        if block not in self._copy:
            return wanted or next(self._decode(block, [block]))
        return Block(self._copy.records(block) if with_records else (), self._copy.others(block))

    def in_order(self, random: np.random.RandomState | None = None) -> Iterator[pa.Table]:
        """The rows of each row group in order. `random` shuffles those."""
        blocks = self._blocks
        if random is not None:
            place = dict(zip(self._pieces, random.permutation(len(self._pieces)), strict=True))
            blocks = sorted(blocks, key=lambda block: place[block.row_group])
        return map(self._layout.to_table, _read_ahead(self._load, blocks))

    def read_so_far(self, otherwise_bytes: int) -> Iterator[pa.Table]:
        """The row groups that have been decoded, or else so many bytes of the first."""
        blocks = [block for block in self._blocks if block.row_group in self._decoded]
        first = self._blocks[: otherwise_bytes // (self._block_rows * self.row_bytes) + 1]
        return map(self._layout.to_table, _read_ahead(self._load, blocks or first))

    def shuffled(
        self, random: np.random.RandomState, window_bytes: int, step: int
    ) -> Iterator[pa.Table]:
        """Blocks fill a window, whose rows then leave in random order.

        No table reaches across a multiple of `step` rows. Checkpoints rely on this order of rows,
        which must therefore never change.
        """
        total = sum(block.stop - block.start for block in self._blocks) * self._row.bytes
        blocks, sent = sorted(self._blocks, key=lambda block: (block.row_group, block.start)), 0
        for chosen in _assign_to_windows(len(blocks), -(-total // window_bytes), random):
            window: dict[Piece, Block] = {}
            size, own = 0, [blocks[at] for at in chosen]
            loaded = _read_ahead(functools.partial(self._load, with_records=False), own)
            for block, data in zip(own, loaded, strict=True):
                window[block], size = data, size + self._sizes[block]
                if block is own[-1] or (self._ends_windows_early and size >= 1.5 * window_bytes):
                    rows = sum(one.stop - one.start for one in window)
                    edges = range(-sent % step or step, rows, step)
                    yield from self._mixed(window, np.split(random.permutation(rows), edges))
                    size, sent = 0, sent + rows

    def _mixed(self, window: dict[Piece, Block], parts: Sequence[Any]) -> Iterator[pa.Table]:
        """The window's rows for each of `parts`. It empties `window`, to free the memory early."""
        located = self._copy.mapped(list(window))
        if located is None:
            kept = [
                self._copy.records(block) if block in self._copy else data.records
                for block, data in window.items()
            ]
            joined = [np.concatenate(kind) for kind in zip(*kept, strict=True)]
            located = [Located(records, np.arange(len(records))) for records in joined]
            del kept
        others = _taken([data.others for data in window.values()], parts)
        window.clear()
        for part, table in zip(parts, others, strict=True):
            yield self._layout.to_table(Block([one.take(part) for one in located], table))


def _assign_to_windows(blocks: int, windows: int, random: np.random.RandomState) -> list[Any]:
    """Neighbouring blocks go to different windows, so that each is a fair sample of sorted rows."""
    windows = max(min(windows, blocks), 1)
    slots = np.arange(blocks + -blocks % windows).reshape(-1, windows)
    for row in slots:
        random.shuffle(row)
    return [random.permutation(column[column < blocks]) for column in slots.T]


def _taken(window: list[pa.Table], parts: Sequence[NDArray[Any]]) -> Iterator[pa.Table]:
    """The window's rows for each of `parts`. It empties `window`, to free the memory early."""
    table = pa.concat_tables(window) if window[0].num_columns else window[0]
    window.clear()
    if not table.num_columns:
        yield from [table] * len(parts)
    elif table.nbytes // table.num_columns <= CHUNK_BYTES:
        # A whole column fits the processor's cache, where random reads are several times faster.
        order = np.concatenate(parts)
        columns = [arrow.plain(column).take(order) for column in table.columns]
        table = pa.Table.from_arrays(columns, table.column_names)
        yield from map(Rows([table]).take, map(len, parts))
    else:
        table = table.combine_chunks()
        yield from map(table.take, parts)


def _read_ahead(load: Callable[[Piece], Block], blocks: Sequence[Piece]) -> Iterator[Block]:
    pool = ThreadPoolExecutor(_READ_AHEAD, "sparktf-read")
    pending: deque[Future[Any]] = deque()
    try:
        for block in blocks:
            pending.append(pool.submit(load, block))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

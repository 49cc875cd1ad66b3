"""Any process: one worker's rows as a stream of packed Arrow tables, in bounded memory."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.io._reading import _packing
from sparktf.io._reading._sharding import Piece
from sparktf.io._reading._source import Source
from sparktf.io._schema import ITEM, STRING, Leaf, ValueFacts, flatten_leaf

BLOCK_BYTES = 1 << 20  # the unit that is shuffled across files
CHUNK_BYTES = 4 << 20  # the unit that crosses into TensorFlow
WINDOW_BYTES = 64 << 20  # rows are shuffled within this
WIDE_COLUMNS = 128  # beyond these, row groups grow with the columns, since each costs a call
_READ_AHEAD = 4
_WIDE_ROWS = 4096  # decoded at a time from a table of many columns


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


class LocalCopy:
    """Decoded blocks in a nameless file, which the system frees however the process ends."""

    def __init__(self) -> None:
        self._folder = os.environ.get("SPARKTF_LOCAL_DIR") or tempfile.gettempdir()
        self._open = os.environ.get("SPARKTF_LOCAL_COPY") != "0"
        self._file: IO[bytes] | None = None
        self._places: dict[Piece, tuple[int, int]] = {}
        self._end = 0
        self._lock = threading.Lock()

    def put(self, block: Piece, data: pa.Buffer) -> bool:
        """Keep a block, unless that would leave less than a fifth of the disk free."""
        with self._lock:
            try:
                disk = shutil.disk_usage(self._folder)
                self._open = self._open and disk.free > min(disk.total // 5, 20 << 30)
                if self._open:
                    if self._file is None:
                        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                        weakref.finalize(self, self._file.close)
                    self._open = os.pwrite(self._file.fileno(), data, self._end) == len(data)
            except OSError:
                self._open = False
            if self._open:
                self._places[block] = (len(data), self._end)
                self._end += len(data)
            return self._open

    def get(self, block: Piece) -> bytes | None:
        if self._file is None or block not in self._places:
            return None
        return os.pread(self._file.fileno(), *self._places[block])


class BlockReader:
    """Decodes each row group once, and serves later epochs from a local copy."""

    def __init__(
        self,
        source: Source,
        pieces: Sequence[Piece],
        leaves: Sequence[Leaf],
        fill: Mapping[str, Any],
    ) -> None:
        self.arguments = (source, pieces, leaves, fill)
        self._source, self._leaves, self._fill = source, leaves, fill
        self.bundles = _packing.bundles(leaves)
        self._columns = list(dict.fromkeys(leaf.path[0] for leaf in leaves))
        self._pieces = {piece.group: piece for piece in pieces}
        self._locks = {piece.group: threading.Lock() for piece in pieces}
        self._decoded: set[int] = set()
        self._copy = LocalCopy()
        self.row_bytes = max(1, int(sum(self._leaf_bytes(leaf) for leaf in leaves)))
        # Many narrow columns cost more in calls than in bytes, so they get more rows.
        block_bytes = min(max(BLOCK_BYTES, len(leaves) << 16), 4 * BLOCK_BYTES)
        self._block_rows = max(1, block_bytes // self.row_bytes)
        self._blocks = [block for piece in pieces for block in self._cut(piece)]

    def _leaf_bytes(self, leaf: Leaf) -> float:
        def per_row(path: tuple[str, ...]) -> float:
            return self._source.profile.get(path, ValueFacts()).size / self._source.rows

        last = max((at for at, step in enumerate(leaf.path) if at and step == ITEM), default=0)
        items = per_row(leaf.path[:last]) if last else 1
        if leaf.dtype == STRING:
            return items * 16 + per_row(leaf.path)
        return items * int(np.dtype(leaf.dtype).itemsize) + 8 * leaf.ragged_rank

    def _cut(self, piece: Piece) -> list[Piece]:
        rows = piece.stop - piece.start
        count = -(-rows // self._block_rows)
        edges = [piece.start + rows * at // count for at in range(count + 1)]
        return [Piece(piece.group, edges[at], edges[at + 1]) for at in range(count)]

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
        pairs = zip(table.columns, self.bundles, strict=True)
        return [list(_packing.unpack_leaf(arrow.plain(column), b.leaf)) for column, b in pairs]

    def empty(self) -> pa.Table:
        return self._pack(
            pa.table({n: pa.nulls(0, self._source.schema.field(n).type) for n in self._columns})
        )

    def _decode(self, piece: Piece, blocks: Sequence[Piece]) -> Iterator[pa.Buffer]:
        if len(self.bundles) == len(self._leaves):
            rows = Rows(self._source.read(piece, self._columns, self._block_rows))
            tables = (self._pack(rows.take(block.stop - block.start)) for block in blocks)
        else:  # a call for each column of each block would cost more than the values
            count = max(self._block_rows, min(_WIDE_ROWS, WINDOW_BYTES // 2 // self.row_bytes))
            rows = Rows(map(self._pack, self._source.read(piece, self._columns, count)))
            tables = (rows.take(block.stop - block.start).combine_chunks() for block in blocks)
        return map(arrow.serialize, tables)

    def _load(self, block: Piece) -> pa.Buffer | bytes:
        with self._locks[block.group]:
            if block.group not in self._decoded:
                piece = self._pieces[block.group]
                blocks, wanted = self._cut(piece), None
                for other, data in zip(blocks, self._decode(piece, blocks), strict=True):
                    wanted = data if other == block else wanted
                    if not self._copy.put(other, data):
                        break
                self._decoded.add(block.group)
                if wanted is not None:
                    return wanted
        return self._copy.get(block) or next(self._decode(block, [block]))

    def in_order(self, random: np.random.RandomState | None = None) -> Iterator[pa.Table]:
        """The rows of each row group in order. `random` shuffles the groups."""
        blocks = self._blocks
        if random is not None:
            place = dict(zip(self._pieces, random.permutation(len(self._pieces)), strict=True))
            blocks = sorted(blocks, key=lambda block: place[block.group])
        return map(arrow.deserialize, _read_ahead(self._load, blocks))

    def read_so_far(self, otherwise_bytes: int) -> Iterator[pa.Table]:
        """The row groups that have been decoded, or else so many bytes of the first."""
        blocks = [block for block in self._blocks if block.group in self._decoded]
        first = self._blocks[: otherwise_bytes // (self._block_rows * self.row_bytes) + 1]
        return map(arrow.deserialize, _read_ahead(self._load, blocks or first))

    def shuffled(self, random: np.random.RandomState, window_bytes: int) -> Iterator[pa.Table]:
        """Blocks fill a window, whose rows then leave in random order."""
        total = sum(block.stop - block.start for block in self._blocks) * self.row_bytes
        blocks = sorted(self._blocks, key=lambda block: (block.group, block.start))
        for chosen in _assign_to_windows(len(blocks), -(-total // window_bytes), random):
            window: list[pa.Table] = []
            size = rows = 0
            loaded = _read_ahead(self._load, [blocks[at] for at in chosen])
            for count, data in enumerate(loaded, 1):
                window.append(arrow.deserialize(data))
                size, rows = size + len(data), rows + len(window[-1])
                # A window may fill early, since row_bytes is only an average.
                if count == len(chosen) or size >= 1.5 * window_bytes:
                    yield from _mixed(window, random.permutation(rows), CHUNK_BYTES * rows // size)
                    size = rows = 0


def _assign_to_windows(blocks: int, windows: int, random: np.random.RandomState) -> list[Any]:
    """Neighbouring blocks go to different windows, so that each is a fair sample of sorted rows."""
    windows = max(min(windows, blocks), 1)
    slots = np.arange(blocks + -blocks % windows).reshape(-1, windows)
    for row in slots:
        random.shuffle(row)
    return [random.permutation(column[column < blocks]) for column in slots.T]


def _mixed(window: list[pa.Table], order: Any, step: int) -> Iterator[pa.Table]:
    """The window's rows in `order`. It empties `window`, to free the memory early."""
    table, step = pa.concat_tables(window), max(step, 1)
    window.clear()
    if table.nbytes // table.num_columns <= CHUNK_BYTES:
        # A whole column fits the processor's cache, where random reads are several times faster.
        columns = [arrow.plain(column).take(order) for column in table.columns]
        table = pa.Table.from_arrays(columns, table.column_names)
        yield table
    else:
        table = table.combine_chunks()
        for start in range(0, len(order), step):
            yield table.take(order[start : start + step])


def _read_ahead(load: Callable[[Piece], Any], blocks: Sequence[Piece]) -> Iterator[Any]:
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

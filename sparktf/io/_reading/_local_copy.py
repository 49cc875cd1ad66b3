"""Any process: decoded blocks in a nameless file, which goes however the process ends."""

from __future__ import annotations

import mmap
import os
import resource
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.io._reading._records import Block, Located
from sparktf.io._reading._sharding import Piece

_NO_COLUMNS = pa.table({})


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
        """Keep a block, unless that would leave less than a fifth of the disk free."""
        others = arrow.serialize(block.others) if block.others.num_columns else b""
        with self._lock:
            try:
                disk = shutil.disk_usage(self._folder)
                self._open = self._open and disk.free > min(disk.total // 5, 20 << 30)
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

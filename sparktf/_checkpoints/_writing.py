"""Child process: writing a checkpoint while training goes on.

Each worker copies its rows to its own disk, and a thread sends that part to the folder. The chief
writes the manifest once all parts are there, so a checkpoint is whole or absent.
"""

from __future__ import annotations

import contextlib
import math
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sparktf._checkpoints import _files, _variables
from sparktf._platform import storage
from sparktf._train_state import shards_of
from sparktf.errors import SparkTFError

_AT_ONCE_BYTES = 64 << 20  # so small a part is written before the next step
_PATIENCE = 30.0  # seconds that a failing run still gives its last checkpoint
_LARGE_BYTES = 256 << 10  # a smaller array goes into the manifest


@dataclass(frozen=True)
class Peers:
    """The workers. All call `each` together, and get everyone's JSON value, by rank."""

    count: int
    index: int
    each: Callable[[Any], list[Any]]

    def together(self, work: Callable[[], object]) -> None:
        """Where one worker cannot read what it needs, all raise."""
        problem = ""
        try:
            work()
        except _files.Unreadable as error:
            problem = str(error)
        for found in filter(None, self.each(problem)):
            raise _files.DamagedPart(found)


class LargeArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    own: Iterable[_files.RowRun]  # what this worker writes of it


@dataclass(frozen=True)
class Contents:
    """Only the chief's `facts` and `small` arrays count."""

    facts: Mapping[str, Any]
    small: Mapping[str, NDArray[Any]]
    large: Mapping[str, LargeArray]


class Writer:
    def __init__(self, url: str, peers: Peers, scratch: Path | None) -> None:
        self._url, self._peers, self._scratch = url, peers, scratch
        self._thread = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []  # this worker's part, then the chief's manifest
        self._all_sent = threading.Event()

    def write(self, entry: _files.Entry, contents: Contents, has_parts: bool) -> None:
        self.settle()
        if not has_parts:
            if self._peers.index == 0:
                with self.explained():
                    self._commit(entry, contents.facts, contents.small)
            return
        rank = self._peers.index
        with self.explained(), tempfile.NamedTemporaryFile(dir=self._scratch, delete=False) as file:
            chunks = {n: _files.write_chunks(file, rank, a.own) for n, a in contents.large.items()}  # type: ignore[arg-type]
            part = {"name": entry.part_name(uuid.uuid4().hex[:8], rank), "size": file.tell()}
        parts, everyones = zip(*self._peers.each([part, chunks]), strict=True)
        self._all_sent.clear()
        self._pending = [self._thread.submit(self._send, Path(file.name), parts[rank]["name"])]
        if rank == 0:
            arrays = {
                name: {
                    "shape": array.shape,
                    "dtype": array.dtype.newbyteorder("<").str,
                    "chunks": [chunk for one in everyones for chunk in one.get(name, ())],
                }
                for name, array in contents.large.items()
            }
            facts = _files.frozen({**contents.facts, "parts": parts, "arrays": arrays})
            self._pending.append(self._thread.submit(self._conclude, entry, facts, contents.small))
        if max(one["size"] for one in parts) < _AT_ONCE_BYTES:
            self.settle()

    def _send(self, local: Path, name: str) -> None:
        try:
            storage.copy(local, f"{self._url}/{name}")
        finally:
            local.unlink()

    def _conclude(
        self, entry: _files.Entry, facts: Mapping[str, Any], small: Mapping[str, NDArray[Any]]
    ) -> None:
        missing = {part["name"] for part in facts["parts"]}
        while True:
            is_last_look = self._all_sent.is_set()
            missing -= storage.list_folder(self._url).keys()
            if not missing:
                return self._commit(entry, facts, small)
            if is_last_look:
                raise OSError(f"the chief does not see {min(missing)}, which another rank wrote")
            self._all_sent.wait(0.5)

    def _commit(
        self, entry: _files.Entry, facts: Mapping[str, Any], small: Mapping[str, NDArray[Any]]
    ) -> None:
        _files.write(self._url, entry, facts, small)
        _files.prune(self._url, entry, [part["name"] for part in facts.get("parts", ())])

    def settle(self) -> None:
        """Wait until the last checkpoint is whole. All workers call it together."""
        if not self._pending:
            return
        with self.explained():
            self._pending[0].result()
            self._peers.each(None)
            self._all_sent.set()
            self._pending[-1].result()
        self._pending = []

    def abandon(self) -> None:
        """After a failure, when the other workers may be gone."""
        wait(self._pending, _PATIENCE)
        self._all_sent.set()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._all_sent.set()
            remedy = "Make room there and on the executors' disks, and run again to resume."
            raise SparkTFError(
                f"Cannot write a checkpoint to {self._url}: {error}\nThe earlier ones are intact. "
                + ("Run again to resume." if storage.is_passing(error) else remedy)
            ) from None


def collect(
    peers: Peers,
    facts: Mapping[str, Any],
    variables: Mapping[str, tf.Variable],
    arrays: Mapping[str, NDArray[Any]],
) -> tuple[Contents, bool]:
    """Also tells whether the checkpoint has parts. The chief's `arrays` count."""
    small, large, is_chief = {}, {}, peers.index == 0
    replicated = []
    for name, variable in variables.items():
        shape, dtype = tuple(variable.shape), _variables.stored_dtype(variable)
        if shards_of(variable):
            large[name] = LargeArray(shape, dtype, _variables.read_rows(variable))
        elif None not in shape and math.prod(shape) * dtype.itemsize >= _LARGE_BYTES:
            replicated.append(name)
        elif is_chief:
            small[name] = _variables.read_variable(variable)
    # Each writes some rows of a replicated variable, unless a callback has changed one's copy.
    is_shared = [False] * len(replicated)
    if replicated and peers.count > 1:
        sums = peers.each([_variables.digest_of_variable(variables[name]) for name in replicated])
        is_shared = [len(set(found)) == 1 for found in zip(*sums, strict=True)]
    for name, shared in zip(replicated, is_shared, strict=True):
        variable, writers = variables[name], peers.count if shared else 1
        start, stop = (
            variable.shape[0] * min(at, writers) // writers for at in (peers.index, peers.index + 1)
        )
        own = _variables.read_rows(variable, start, stop)
        large[name] = LargeArray(tuple(variable.shape), _variables.stored_dtype(variable), own)
    has_parts = bool(large)
    for name, array in arrays.items() if is_chief else ():
        if has_parts and array.nbytes >= _LARGE_BYTES and array.dtype.kind in "biuf":
            ranges = _files.chunk_ranges(array.shape, array.itemsize)
            large[name] = LargeArray(array.shape, array.dtype, [(a, array[a:b]) for a, b in ranges])
        else:
            small[name] = array
    return Contents(facts, small, large), has_parts

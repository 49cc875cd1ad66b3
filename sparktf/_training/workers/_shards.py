"""Child process: a table whose rows are dealt out to the workers, and its use between steps.

Between steps, any one worker may ask for rows. The others answer whenever they next come to a
collective, so a chief can save or predict alone. Each round answers the lowest rank that asks, and
all that ask the same. Only rank 0's writes count, as with any other weight.
"""

from __future__ import annotations

import gc
import hashlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sparktf._checkpoints._files import chunk_ranges
from sparktf._checkpoints._variables import write_rows
from sparktf._training.workers._workers import Workers, all_workers, from_each
from sparktf.errors import DataError

_READ, _WRITE = 1, 2
_numbers = itertools.count()  # all workers create the same tables in the same order
_tables: dict[int, Shards] = {}  # until no worker uses one: the chief may be alone in returning it
_asking = threading.RLock()


class Shards:
    """Worker `i` holds the next `counts[i]` rows. This one's are in `part`, from `start` on."""

    is_sharded_table = True  # for a pickler that can stream its chunks
    part: tf.Variable

    def __init__(
        self, workers: Workers, name: str, shape: tuple[int, ...], dtype: tf.DType
    ) -> None:
        self.workers, self.name, self.shape, self.dtype = workers, name, shape, dtype
        self.counts = [(shape[0] + at) // workers.count for at in reversed(range(workers.count))]
        self.start = sum(self.counts[: workers.index])
        self.stop = self.start + self.counts[workers.index]
        self.is_used = True
        self._number = next(_numbers)
        self._wide = np.dtype(np.float64 if dtype == tf.float64 else np.float32)
        _tables[self._number] = self
        workers.before_each = _answer_requests

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.read(),)

    def chunks(self) -> Iterator[NDArray[Any]]:
        """The whole table, a few megabytes at a time."""
        for start, stop in chunk_ranges(self.shape, self.dtype.size):
            yield self._rows(np.arange(start, stop))

    def read(self) -> NDArray[Any]:
        whole, start = np.empty(self.shape, self.dtype.as_numpy_dtype), 0
        for chunk in self.chunks():
            whole[start : start + len(chunk)] = chunk
            start += len(chunk)
        return whole

    def look_up(self, ids: NDArray[Any]) -> NDArray[Any]:
        wanted, places = np.unique(ids, return_inverse=True)
        if len(wanted) and (wanted[0] < 0 or wanted[-1] >= self.shape[0]):
            found = wanted[0] if wanted[0] < 0 else wanted[-1]
            raise DataError(f"The id {found} {beyond_table(self.name, self.shape[0])}")
        rows = self._rows(wanted.astype(np.int64))
        return rows[places].reshape(*np.shape(ids), *self.shape[1:])

    def write(self, value: NDArray[Any]) -> None:
        if value.shape != self.shape:
            raise ValueError(f"{self.name} has the shape {self.shape}, and not {value.shape}.")
        for start, stop in chunk_ranges(self.shape, self.dtype.size):
            rows = np.ascontiguousarray(value[start:stop], self._wide)
            self._ask(_WRITE, rows, start)

    def _rows(self, ids: NDArray[np.int64]) -> NDArray[Any]:
        return self._ask(_READ, ids).astype(self.dtype.as_numpy_dtype, copy=False)

    def _ask(self, kind: int, given: NDArray[Any], start: int = 0) -> NDArray[Any]:
        digest = int.from_bytes(hashlib.blake2b(given.data, digest_size=7).digest(), "little")
        request = [kind, self._number, start, len(given), digest]
        with _asking:
            while (answer := _round(self.workers, request, given)) is None:
                pass
        return answer

    def _answer_read(self, ids: NDArray[np.int64]) -> NDArray[Any]:
        rows = np.zeros((len(ids), *self.shape[1:]), self._wide)
        is_own = (self.start <= ids) & (ids < self.stop)
        if is_own.any():
            rows[is_own] = tf.gather(self.part, ids[is_own] - self.start)
        return _added_up(self.workers, rows)

    def _answer_write(self, first: int, rows: NDArray[Any]) -> None:
        own = rows[max(self.start - first, 0) : max(self.stop - first, 0)]
        write_rows(self.part, np.arange(len(own)) + max(first - self.start, 0), own)


def beyond_table(name: str, rows: int) -> str:
    """The end of a sentence about an id."""
    return (
        f"is beyond the {rows:,} rows of the table {name!r}. Give the Embedding more rows, or "
        "number the ids with a Vocabulary and pass its len() as input_dim."
    )


def has_sharded_tables() -> bool:
    return bool(_tables)


def free_unused_tables(workers: Workers) -> None:
    if _tables:
        gc.collect()
        used = from_each(
            workers, [n for n, table in _tables.items() if table.is_used], "the tables in use"
        )
        for number in set(_tables).difference(*used):
            del _tables[number]


def _answer_requests(workers: Workers) -> None:
    """Returns once every worker has come here."""
    with _asking:
        while _round(workers, None, None) is None:
            pass


def answer_remaining_requests() -> None:
    """Every worker calls this before it leaves, or before a step that follows the user's code."""
    all_workers().before_each(all_workers())


def _round(
    workers: Workers, request: list[int] | None, given: NDArray[Any] | None
) -> NDArray[Any] | None:
    """None where this worker has to ask again."""
    own = np.array(request or [0] * 5, np.int64)
    requests = workers.communicator.all_gather(own, "requests for rows of tables")
    if not requests.any():
        return requests
    asker = int(np.flatnonzero(requests[:, 0])[0])
    kind, number, start, count, _ = first = requests[asker].tolist()
    table = _tables[number]

    def askers(blank: NDArray[Any]) -> NDArray[Any]:
        if given is not None and (requests == first).all():
            return given
        return _added_up(workers, given if given is not None and asker == workers.index else blank)

    answer = requests
    with tf.init_scope():
        if kind == _READ:
            answer = table._answer_read(askers(np.zeros(count, np.int64)))
        elif asker == 0:
            table._answer_write(start, askers(np.zeros((count, *table.shape[1:]), table._wide)))
    return answer if request == first else None


def _added_up(workers: Workers, values: NDArray[Any]) -> NDArray[Any]:
    """Of arrays in which each entry is zero on all workers but one. The bits stay as they are."""
    total = workers.communicator.all_reduce(values.reshape(-1).view(np.int32), "rows of a table")
    return total.view(values.dtype).reshape(values.shape)

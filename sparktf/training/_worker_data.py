"""Chief and workers under parameter servers: a converter's dataset that can run in any of them.

`from_generator` calls back into the process that built it. Here the pipeline starts from a signed
ticket, and calls functions that every process of the run has registered under the same names.
"""

from __future__ import annotations

import functools
import hmac
import itertools
import pickle
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow.python.ops import script_ops

from sparktf.io import _arrow, _packing, _sharding, _tf_dataset
from sparktf.io._feed import SpillSource
from sparktf.io._reader import Reader
from sparktf.io._sharding import Piece, Run
from sparktf.io._tf_dataset import Epochs
from sparktf.training._patching import find

MARK = b"sparktf ticket "
_OPEN_STREAMS = 16
_READERS = 128


@dataclass(frozen=True)
class _Recipe:
    """`epochs` lacks its reader, which is made from `reading` where the ticket is used."""

    name: bytes
    reading: tuple[Any, ...]
    epochs: Epochs
    part: tuple[int, int] | None = None


class Desk:
    """Issues tickets on the chief, and honours them anywhere."""

    def __init__(self, key: bytes, frames: Mapping[str, SpillSource]) -> None:
        self._key, self._frames = key, frames
        self._issued: weakref.WeakValueDictionary[bytes, Epochs] = weakref.WeakValueDictionary()
        self._readers: OrderedDict[Any, Reader] = OrderedDict()
        self._streams: OrderedDict[int, tuple[Epochs, Iterator[Any]]] = OrderedDict()
        self._handles = itertools.count()
        self._epochs = functools.lru_cache(_OPEN_STREAMS)(self._honour)
        self._callbacks = {"open": self._open, "next": self._next, "spill": self._spill}
        for name, callback in self._callbacks.items():
            find(script_ops, "_py_funcs._funcs")[f"sparktf_{name}"] = callback

    def _sign(self, value: object) -> bytes:
        data = pickle.dumps(value)
        return MARK + hmac.digest(self._key, data, "sha256") + data + b"."  # NumPy drops end zeros

    def _verify(self, ticket: Any) -> Any:
        signed = bytes(np.asarray(ticket, object).item())[len(MARK) : -1]
        if not hmac.compare_digest(signed[:32], hmac.digest(self._key, signed[32:], "sha256")):
            raise PermissionError("this ticket is not from the run's chief")
        return pickle.loads(signed[32:])

    def chunks(self, epochs: Epochs, specs: Sequence[Any]) -> Any:
        """Takes the place of `from_generator`."""
        name = secrets.token_bytes(16)
        self._issued[name] = epochs
        source, *rest = epochs.reader.arguments
        reading = (source.name if isinstance(source, WorkersRows) else source, *rest)
        ticket = self._sign(_Recipe(name, reading, replace(epochs, reader=None)))  # type: ignore[arg-type]
        plain = tf.autograph.experimental.do_not_convert

        def stream(ticket: Any) -> Any:
            (handle,) = _call("open", ticket, [tf.int64])

            def read(_: Any) -> Any:
                parts = _call("next", handle, [spec.dtype for spec in specs])
                return tuple(map(tf.ensure_shape, parts, [spec.shape for spec in specs]))

            endless = tf.data.Dataset.from_tensors(0).repeat().map(plain(read))
            return endless.take_while(plain(lambda shape, *_: shape[0] > 0))

        dataset = tf.data.Dataset.from_tensors(ticket).flat_map(plain(stream))
        vars(dataset)["sparktf_epochs"] = epochs
        return dataset

    def reissue(self, ticket: bytes, part: tuple[int, int] | None, epoch: int) -> bytes:
        """A ticket for one of several parts of the same rows, from the given epoch on."""
        recipe = self._verify(ticket)
        return self._sign(replace(recipe, part=part, epochs=replace(recipe.epochs, epoch=epoch)))

    def _honour(self, ticket: bytes) -> Epochs:
        recipe = self._verify(ticket)
        if recipe.name in self._issued:
            return self._issued[recipe.name]
        (source, pieces, *rest), epochs = recipe.reading, recipe.epochs
        if isinstance(source, str):
            source = self._frames[source]
            pieces = source.pieces(source.index, len(source.counts), None)
            drops = sum(run.size * run.steps for run in epochs.runs) < source.rows
            runs = _sharding.plan_batches(
                [source.counts[source.index]], 0, epochs.runs[0].size, drops
            )
        elif recipe.part is not None:
            pieces, runs = cut(pieces, epochs.runs, *recipe.part)
        else:
            runs = epochs.runs
        key = (recipe.name, recipe.part)
        reader = self._readers.pop(key, None) or Reader(source, pieces, *rest)
        _remember(self._readers, key, reader, _READERS)
        seed = epochs.seed and (epochs.seed[0], recipe.part[0] if recipe.part else epochs.seed[1])
        return replace(epochs, reader=reader, runs=runs, seed=seed)

    def _open(self, ticket: Any) -> Any:
        handle, epochs = next(self._handles), self._epochs(np.asarray(ticket, object).item())
        _remember(self._streams, handle, (epochs, epochs()), _OPEN_STREAMS)
        return np.int64(handle)

    def _next(self, handle: Any) -> Any:
        epochs, stream = self._streams[int(handle)]
        self._streams.move_to_end(int(handle))
        chunk = next(stream, None)
        if chunk is not None:
            return chunk
        del self._streams[int(handle)]
        empty = zip(epochs.reader.empty().columns, epochs.leaves, strict=True)
        parts = [
            part for column, leaf in empty for part in _packing.unpack(_arrow.plain(column), leaf)
        ]
        return np.zeros(2, np.int64), *parts

    def _spill(self, ticket: Any) -> Any:
        """The sizes of this worker's parcels of a DataFrame, or the rows of one of them."""
        name, piece, columns = self._verify(ticket)
        source = self._frames[name]
        if piece is None:
            return np.array([parcel[1] for parcel in source.parcels], np.int64).view(np.uint8)
        return np.frombuffer(_arrow.serialize(next(source.read(piece, columns, 0))), np.uint8)

    def ask(self, worker: int, *request: Any) -> bytes:
        with tf.device(f"/job:worker/replica:0/task:{worker}/device:CPU:0"):
            return _call("spill", self._sign(request), [tf.uint8])[0].numpy().tobytes()


class WorkersRows:
    """A DataFrame passed to `run`, as the chief reads it for `adapt` or `predict`."""

    def __init__(self, desk: Desk, name: str, spilled: SpillSource, workers: int) -> None:
        self.name, self._desk, self._workers = name, desk, workers
        self.schema, self.profile, self.rows = spilled.schema, spilled.profile, spilled.rows

    @functools.cached_property
    def _parcels(self) -> list[tuple[int, int, int]]:
        return [
            (worker, at, int(rows))
            for worker in range(self._workers)
            for at, rows in enumerate(
                np.frombuffer(self._desk.ask(worker, self.name, None, None), np.int64)
            )
        ]

    def shares(self, workers: int) -> list[int]:
        return _sharding.even_shares(self.rows, workers)

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        return _sharding.plan_pieces(np.array([p[2] for p in self._parcels]), index, workers, seed)

    def check(self, pieces: Sequence[Piece]) -> None:
        """A lost worker ends the run."""

    def read(self, piece: Piece, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        worker, at, _ = self._parcels[piece.group]
        yield _arrow.deserialize(
            self._desk.ask(worker, self.name, replace(piece, group=at), columns)
        )


def cut(
    pieces: Sequence[Piece], runs: Sequence[Run], part: int, parts: int
) -> tuple[list[Piece], list[Run]]:
    """One of several parts of an epoch. Each has whole batches, so no step is added."""
    steps = _sharding.even_shares(sum(run.steps for run in runs), parts)
    skip, left, first, mine = sum(steps[:part]), steps[part], 0, []
    for run in runs:
        skipped = min(skip, run.steps)
        taken = min(left, run.steps - skipped)
        skip, left, first = skip - skipped, left - taken, first + skipped * run.size
        mine += [Run(run.size, taken)] * bool(taken)
    last, at, chosen = first + sum(run.size * run.steps for run in mine), 0, []
    if (
        part == parts - 1
    ):  # with the rows that drop_remainder leaves out, a different few each epoch
        last = sum(piece.stop - piece.start for piece in pieces)
    for piece in pieces:
        start, stop = max(first - at, 0), min(last - at, piece.stop - piece.start)
        if stop > start:
            chosen.append(Piece(piece.group, piece.start + start, piece.start + stop))
        at += piece.stop - piece.start
    return chosen, mine


def _call(name: str, argument: Any, dtypes: Sequence[Any]) -> Any:
    return tf.raw_ops.PyFunc(input=[argument], token=f"sparktf_{name}", Tout=dtypes)


def _remember(recent: OrderedDict[Any, Any], key: Any, value: Any, most: int) -> None:
    recent[key] = value
    while len(recent) > most:
        recent.popitem(last=False)


_desk: list[Desk] = []


def install(key: bytes, frames: Mapping[str, SpillSource]) -> Desk:
    _desk[:] = [Desk(key, frames)]
    source: Callable[..., Any] = _desk[0].chunks
    _tf_dataset.chunks = source
    return _desk[0]


def desk() -> Desk:
    return _desk[0]

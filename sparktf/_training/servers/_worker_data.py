"""Child process, under parameter servers: a converter's dataset that can run in any process.

`from_generator` calls back into the process that built it. Here the pipeline starts from a signed
recipe, and calls functions that every process of the run has registered under the same names.
"""

from __future__ import annotations

import functools
import hmac
import itertools
import pickle
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.ops import script_ops

from sparktf._platform import arrow
from sparktf._training.loop._inputs import InputData
from sparktf.errors import DataError
from sparktf.io._reading._pipeline import converter_datasets, pipeline_stages
from sparktf.io._reading._reader import BlockReader
from sparktf.io._reading._sharding import (
    EqualBatches,
    Piece,
    even_shares,
    plan_batches,
    plan_pieces,
)
from sparktf.io._reading._spill import SpillSource
from sparktf.io._reading._tf_dataset import Epochs, set_chunk_source

MARK = b"sparktf recipe "
_OPEN_STREAMS = 16
_READERS = 128
# More parts than workers let the quick ones take over from a slow one.
_PARTS_A_WORKER, _STEPS_A_PART = 8, 32
# These stages would give other elements if each part went through them alone.
_NEED_ALL_ROWS = ("Take", "Skip", "Shard", "Zip", "Concatenate", "Scan", "Window", "Directed")


@dataclass(frozen=True)
class _Recipe:
    """`epochs` lacks its reader, which is made from `reading` where the recipe is used."""

    name: bytes
    reading: tuple[Any, ...]
    epochs: Epochs
    part: tuple[int, int] | None = None


class DatasetRegistry:
    """Signs a dataset's recipe on the chief, and reads its rows in any process."""

    def __init__(self, key: bytes, frames: Mapping[str, SpillSource]) -> None:
        self._key, self._frames = key, frames
        self._local: weakref.WeakValueDictionary[bytes, Epochs] = weakref.WeakValueDictionary()
        self._readers: OrderedDict[Any, BlockReader] = OrderedDict()
        self._streams: OrderedDict[int, tuple[Epochs, Iterator[Any]]] = OrderedDict()
        self._handles = itertools.count()
        self._epochs = functools.lru_cache(_OPEN_STREAMS)(self._epochs_of)
        self._callbacks = {"open": self._open, "next": self._next, "spill": self._spill}
        for name, callback in self._callbacks.items():
            script_ops._py_funcs._funcs[f"sparktf_{name}"] = callback

    def _sign(self, value: object) -> bytes:
        data = pickle.dumps(value)
        return MARK + hmac.digest(self._key, data, "sha256") + data + b"."  # NumPy drops end zeros

    def _verify(self, signed: bytes | NDArray[np.object_]) -> Any:
        data = bytes(np.asarray(signed, object).item())[len(MARK) : -1]
        if not hmac.compare_digest(data[:32], hmac.digest(self._key, data[32:], "sha256")):
            raise PermissionError("this recipe is not from the run's chief")
        return pickle.loads(data[32:])

    def chunks(self, epochs: Epochs, specs: Sequence[tf.TensorSpec]) -> tf.data.Dataset:
        """Takes the place of `from_generator`."""
        name = secrets.token_bytes(16)
        self._local[name] = epochs
        source, *rest = epochs.reader.arguments
        reading = (source.name if isinstance(source, WorkersRows) else source, *rest)
        signed = self._sign(_Recipe(name, reading, replace(epochs, reader=None)))  # type: ignore[arg-type]
        plain = tf.autograph.experimental.do_not_convert

        def stream(signed: tf.Tensor) -> tf.data.Dataset:
            (handle,) = _call("open", signed, [tf.int64])

            def read(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
                parts = _call("next", handle, [spec.dtype for spec in specs])
                return tuple(map(tf.ensure_shape, parts, [spec.shape for spec in specs]))

            endless = tf.data.Dataset.from_tensors(0).repeat().map(plain(read))
            return endless.take_while(plain(lambda shape, *_: shape[0] > 0))

        dataset = tf.data.Dataset.from_tensors(signed).flat_map(plain(stream))
        vars(dataset)["sparktf_epochs"] = epochs
        return dataset

    def sign_part(self, signed: bytes, part: tuple[int, int] | None, epoch: int) -> bytes:
        """The signed recipe of one of several parts of the same rows, from the given epoch on."""
        recipe = self._verify(signed)
        return self._sign(replace(recipe, part=part, epochs=replace(recipe.epochs, epoch=epoch)))

    def _epochs_of(self, signed: bytes) -> Epochs:
        recipe = self._verify(signed)
        if recipe.name in self._local:
            return self._local[recipe.name]
        (source, pieces, *rest), epochs = recipe.reading, recipe.epochs
        if isinstance(source, str):
            source = self._frames[source]
            pieces = source.pieces(source.held[0], len(source.counts), None)
            drops = sum(batches.size * batches.steps for batches in epochs.schedule) < source.rows
            schedule = plan_batches(
                [source.counts[source.held[0]]], 0, epochs.schedule[0].size, drops
            )
        elif recipe.part is not None:
            pieces, schedule = cut(pieces, epochs.schedule, *recipe.part)
        else:
            schedule = epochs.schedule
        key = (recipe.name, recipe.part)
        reader = self._readers.pop(key, None) or BlockReader(source, pieces, *rest)
        _remember(self._readers, key, reader, _READERS)
        seed = epochs.seed and (epochs.seed[0], recipe.part[0] if recipe.part else epochs.seed[1])
        return replace(epochs, reader=reader, schedule=schedule, seed=seed)

    def _open(self, signed: bytes | NDArray[np.object_]) -> np.int64:
        handle, epochs = next(self._handles), self._epochs(np.asarray(signed, object).item())
        _remember(self._streams, handle, (epochs, epochs()), _OPEN_STREAMS)
        return np.int64(handle)

    def _next(self, handle: np.int64) -> tuple[NDArray[Any], ...]:
        epochs, stream = self._streams[int(handle)]
        self._streams.move_to_end(int(handle))
        chunk = next(stream, None)
        if chunk is not None:
            return chunk
        del self._streams[int(handle)]
        return np.zeros(2, np.int64), *itertools.chain(*epochs.reader.unpack(epochs.reader.empty()))

    def _spill(self, signed: bytes | NDArray[np.object_]) -> NDArray[np.uint8]:
        """The sizes of this worker's blocks of a DataFrame, or the rows of one of them."""
        name, piece, columns = self._verify(signed)
        source = self._frames[name]
        if piece is None:
            return np.array([block.rows for block in source.blocks], np.int64).view(np.uint8)
        return np.frombuffer(arrow.serialize(next(source.read(piece, columns, 0))), np.uint8)

    def ask(self, worker: int, *request: object) -> bytes:
        with tf.device(f"/job:worker/replica:0/task:{worker}/device:CPU:0"):
            return _call("spill", self._sign(request), [tf.uint8])[0].numpy().tobytes()


class WorkersRows:
    """A DataFrame passed to `run`, as the chief reads it for `adapt` or `predict`."""

    def __init__(
        self, registry: DatasetRegistry, name: str, spilled: SpillSource, workers: int
    ) -> None:
        self.name, self._registry, self._workers = name, registry, workers
        self.schema, self.profile, self.rows = spilled.schema, spilled.profile, spilled.rows
        self.ignore_case = spilled.ignore_case

    @functools.cached_property
    def _blocks(self) -> list[tuple[int, int, int]]:
        return [
            (worker, at, int(rows))
            for worker in range(self._workers)
            for at, rows in enumerate(
                np.frombuffer(self._registry.ask(worker, self.name, None, None), np.int64)
            )
        ]

    def shares(self, workers: int) -> list[int]:
        return even_shares(self.rows, workers)

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        return plan_pieces(np.array([p[2] for p in self._blocks]), index, workers, seed)

    def check(self, pieces: Sequence[Piece]) -> None:
        """A lost worker ends the run."""

    def read(self, piece: Piece, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        worker, at, _ = self._blocks[piece.row_group]
        yield arrow.deserialize(
            self._registry.ask(worker, self.name, replace(piece, row_group=at), columns)
        )


def cut(
    pieces: Sequence[Piece], schedule: Sequence[EqualBatches], part: int, parts: int
) -> tuple[list[Piece], list[EqualBatches]]:
    """One of several parts of an epoch. Each has whole batches, so no step is added."""
    steps = even_shares(sum(batches.steps for batches in schedule), parts)
    skip, left, first, mine = sum(steps[:part]), steps[part], 0, []
    for batches in schedule:
        skipped = min(skip, batches.steps)
        taken = min(left, batches.steps - skipped)
        skip, left, first = skip - skipped, left - taken, first + skipped * batches.size
        if taken:
            mine.append(EqualBatches(batches.size, taken))
    last, at, chosen = first + sum(batches.size * batches.steps for batches in mine), 0, []
    if part == parts - 1:
        # It has the rows that drop_remainder leaves out too, a different few in each epoch.
        last = sum(piece.stop - piece.start for piece in pieces)
    for piece in pieces:
        start, stop = max(first - at, 0), min(last - at, piece.stop - piece.start)
        if stop > start:
            chosen.append(Piece(piece.row_group, piece.start + start, piece.start + stop))
        at += piece.stop - piece.start
    return chosen, mine


def _call(name: str, argument: tf.Tensor | bytes, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    return tf.raw_ops.PyFunc(input=[argument], token=f"sparktf_{name}", Tout=dtypes)


def _remember(recent: OrderedDict[Any, Any], key: Hashable, value: object, most: int) -> None:
    recent[key] = value
    while len(recent) > most:
        recent.popitem(last=False)


_registry: list[DatasetRegistry] = []


def register_datasets(key: bytes, frames: Mapping[str, SpillSource]) -> DatasetRegistry:
    _registry[:] = [DatasetRegistry(key, frames)]
    set_chunk_source(_registry[0].chunks)
    return _registry[0]


def registry() -> DatasetRegistry:
    return _registry[0]


def would_finish_last(steps: Sequence[int], worker: int, unread: int) -> bool:
    """Whether the others would end their parts and all unread ones before `worker` ended one more.

    `steps` is what each has done in the same time. The quickest worker never would.
    """
    own = steps[worker]
    return own > 0 and sum(steps) - own > own * (unread + len(steps) - 1)


class Parts:
    def __init__(self, data: InputData, workers: int) -> None:
        self._dataset = dataset = data.dataset
        self._workers = workers
        self.origins = [origin for origin in converter_datasets(dataset) if origin.epochs]
        later = [type(stage).__name__ for stage in pipeline_stages(dataset, into_origins=False)]
        self._splits = len(self.origins) == 1 and not any(
            name.lstrip("_").startswith(_NEED_ALL_ROWS) for name in later if name != "ShardDataset"
        )
        sources = [origin.epochs.reader.arguments[0] for origin in self.origins]
        is_spilled = any(isinstance(source, WorkersRows) for source in sources)
        if is_spilled and not self._splits:
            raise DataError(
                "Each worker holds only its own rows of a DataFrame passed to run(), so take, skip "
                "and zip cannot be applied to it. Do that in Spark, or use make_spark_converter."
            )
        #: Whether any worker can read any part. If not, part i is worker i's.
        self.are_shared = self._splits and not is_spilled and not data.endless
        self.count = workers
        if self.are_shared:
            steps = sum(batches.steps for batches in self.origins[0].epochs.schedule)
            each = min(max(steps // (workers * _STEPS_A_PART), 1), _PARTS_A_WORKER)
            self.count = min(workers * each, steps)
        #: The steps of one pass. It is not known where each part may end on a short batch.
        self.steps = None if is_spilled else data.length
        self._opened: dict[int, tuple[bytes, Any]] = {}
        self.prepare()

    def prepare(self) -> None:
        """Take down the pipeline as it is now."""
        data = self._dataset._as_serialized_graph(
            strip_device_assignment=True,
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE,
        )
        self._graph = tf.compat.v1.GraphDef.FromString(data.numpy())
        for function in self._graph.library.function:
            for node in function.node_def:
                if "PyFunc" in node.op and not node.attr["token"].s.startswith(b"sparktf_"):
                    raise DataError(
                        "Workers read their own data, and this dataset calls Python code of the "
                        "chief (a generator, or py_function).\nUse a converter, arrays or "
                        "TensorFlow's own operations, or train with MirroredStrategyRunner."
                    )

    def open(self, part: int, device: str, epochs: Sequence[int], skip: int) -> tf.data.Iterator:
        """An iterator on `device`."""
        graph = self._graph
        if self.origins:
            graph = tf.compat.v1.GraphDef()
            graph.CopyFrom(self._graph)
            self._retarget(graph, (part, self.count) if self._splits else None, epochs[0])
        data = graph.SerializeToString(deterministic=True)
        with tf.device(device):
            # The same dataset again shuffles anew, and alike on all workers.
            if self.origins or self._opened.get(part, (b"",))[0] != data:
                variant = tf.raw_ops.DatasetFromGraph(graph_def=data)
                self._opened[part] = (
                    data,
                    tf.data.experimental.from_variant(variant, self._dataset.element_spec),
                )
            dataset = self._opened[part][1]
            if not self._splits:
                dataset = dataset.shard(self._workers, part)
            return iter(dataset.skip(skip).prefetch(2))

    def _retarget(
        self, graph: tf.compat.v1.GraphDef, part: tuple[int, int] | None, epoch: int
    ) -> None:
        for node in graph.node:
            if node.op == "AssertCardinalityDataset" and part is not None:
                node.op = "TakeDataset"  # the same inputs, and a part has fewer steps
            elif node.op == "Const":
                texts = node.attr["value"].tensor.string_val
                if len(texts) == 1 and texts[0].startswith(MARK):
                    texts[0] = registry().sign_part(texts[0], part, epoch)

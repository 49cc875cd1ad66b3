"""Any process with TensorFlow: a reader's stream as a tf.data.Dataset of batches."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow.python.data.ops.dataset_ops import UnaryUnchangedStructureDataset
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from sparktf import _context
from sparktf.errors import DataError
from sparktf.io._reading import _packing
from sparktf.io._reading._reader import CHUNK_BYTES, BlockReader, Rows
from sparktf.io._reading._sharding import EqualBatches, side_by_side
from sparktf.io._schema._columns import Leaf
from sparktf.io._schema._feature_specs import FeatureSpecs


class AllRows:
    """The epochs of the whole table. They take a share's place while they have `readers`."""

    def __init__(self, plan: Callable[[], Epochs]) -> None:
        self._plan = plan
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.cached_property
    def epochs(self) -> Epochs:
        return self._plan()


@dataclass
class Epochs:
    """Each call is the next epoch, as chunks of equal batches that the graph cuts apart."""

    reader: BlockReader
    leaves: Sequence[Leaf]
    schedule: Sequence[EqualBatches]
    seed: tuple[int, int] | None  # the user's, and the shard's index
    window_bytes: int  # 0 shuffles whole row groups only
    endless: bool = False  # repeat `schedule` for ever
    epoch: int = 0
    all_rows: AllRows | None = None

    @property
    def shares(self) -> Sequence[Epochs]:
        return [self]

    def __call__(self) -> Iterator[tuple[Any, ...]]:
        rows = Rows(self._tables())
        for batches in itertools.cycle(self.schedule) if self.endless else self.schedule:
            most = _steps_in_chunk(self.reader, batches.size)
            for done in range(0, batches.steps, most):
                steps = min(most, batches.steps - done)
                table = rows.take(steps * batches.size) if batches.size else self.reader.empty()
                yield _chunk(table, self.reader, steps, batches.size)

    def _tables(self) -> Iterator[pa.Table]:
        """Epoch after epoch, for as long as `schedule` asks for rows."""
        while True:
            epoch, self.epoch = self.epoch, self.epoch + 1
            yield from self.tables_of(epoch)

    def tables_of(self, epoch: int) -> Iterator[pa.Table]:
        random = None if self.seed is None else np.random.RandomState([*self.seed, epoch])
        if random is not None and self.window_bytes:
            size = max(self.schedule[0].size, 1)
            step = size * _steps_in_chunk(self.reader, size)
            yield from self.reader.shuffled(random, self.window_bytes, step)
        else:
            yield from self.reader.in_order(random)


@dataclass
class JoinedEpochs:
    """Several shares on one worker. Each batch holds the batch of each share, in their order."""

    shares: Sequence[Epochs]
    epoch: int = 0
    all_rows: AllRows | None = None

    @property
    def leaves(self) -> Sequence[Leaf]:
        return self.shares[0].leaves

    def __call__(self) -> Iterator[tuple[Any, ...]]:
        epoch, self.epoch, reader = self.epoch, self.epoch + 1, self.shares[0].reader
        streams = [Rows(share.tables_of(epoch)) for share in self.shares]
        for sizes, count in side_by_side([share.schedule for share in self.shares]):
            most = _steps_in_chunk(reader, sum(sizes))
            for done in range(0, count, most):
                steps = min(most, count - done)
                taken = [rows.take(steps * n) for rows, n in zip(streams, sizes, strict=True) if n]
                step_of_row = np.concatenate([np.repeat(np.arange(steps), n) for n in sizes])
                table = pa.concat_tables(taken) if taken else reader.empty()
                table = table.take(np.argsort(step_of_row, kind="stable"))
                yield _chunk(table, reader, steps, sum(sizes))


def _steps_in_chunk(reader: BlockReader, size: int) -> int:
    return max(1, CHUNK_BYTES // (reader.row_bytes * max(size, 1)))


def _chunk(table: pa.Table, reader: BlockReader, steps: int, size: int) -> tuple[Any, ...]:
    return np.array([steps, size], np.int64), *itertools.chain(*reader.unpack(table))


class ShardDataset(UnaryUnchangedStructureDataset):
    """Marks the start of a pipeline, so that training knows whether it is one worker's share."""

    #: The rows in a step over all workers, where those rows are the same for any number of them.
    whole_batch: int | None = None
    #: The rows of each worker, where it is a share that the user did not ask for by number.
    share_sizes: Sequence[int] = ()
    #: What each tensor of an element holds, in the order of `tf.nest.flatten`.
    leaves: Sequence[Leaf] = ()
    #: Those of its features.
    feature_specs: FeatureSpecs | None = None

    def __init__(
        self,
        dataset: Any,
        is_share: bool,
        epochs: Epochs | JoinedEpochs | None,
        check: Callable[[], None] = lambda: None,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        """`shard` has the first share that it holds, and the number of shares."""
        self._input_dataset = dataset = without_autotuning(dataset)
        self.check = check
        self._is_share, self._epochs, self._shard = is_share, epochs, shard
        self.all_rows = epochs and epochs.all_rows
        #: Those that count on it to stay a share.
        self.share_readers: weakref.WeakSet[Any] = weakref.WeakSet()
        super().__init__(dataset, dataset._variant_tensor)

    @property
    def epochs(self) -> Epochs | JoinedEpochs | None:
        return self._epochs and _current(self._epochs)

    @property
    def is_share(self) -> bool:
        return self._is_share and self.epochs is self._epochs

    @property
    def shard_of_table(self) -> tuple[int, int]:
        return self._shard if self.epochs is self._epochs else (0, 1)

    def __iter__(self) -> Any:
        self.check()  # raised inside the pipeline, a DataError would become one of TensorFlow's
        return _Iterator(self) if tf.executing_eagerly() else super().__iter__()


class _Iterator(OwnedIterator):
    def __next__(self) -> Any:
        try:
            return super().__next__()
        except tf.errors.OpError as error:
            raise_data_error(error)
            raise


def raise_data_error(error: tf.errors.OpError) -> None:
    """If that is what a converter's dataset raised, inside TensorFlow."""
    if found := re.search(r"DataError: (.*?)\s*Traceback \(most", error.message, re.DOTALL):
        raise DataError(found[1]) from None


def _current(epochs: Epochs | JoinedEpochs) -> Epochs | JoinedEpochs:
    return epochs.all_rows.epochs if epochs.all_rows and epochs.all_rows.readers else epochs


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """On a worker, unless the user chose. Its thread can delay an iterator's end by a minute."""
    if _context.current is None or dataset.options().autotune.enabled is not None:
        return dataset
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def _from_generator(
    epochs: Epochs | JoinedEpochs, specs: Sequence[tf.TensorSpec]
) -> tf.data.Dataset:
    return tf.data.Dataset.from_generator(lambda: _current(epochs)(), output_signature=tuple(specs))


_chunk_source: Callable[[Epochs, Sequence[tf.TensorSpec]], tf.data.Dataset] = _from_generator


def set_chunk_source(source: Callable[[Epochs, Sequence[tf.TensorSpec]], tf.data.Dataset]) -> None:
    """Under parameter servers a dataset must run in other processes, as a generator cannot."""
    global _chunk_source
    _chunk_source = source


def cut_batches(epochs: Epochs | JoinedEpochs, arrange: Callable[[list[Any]], Any]) -> Any:
    """`arrange` puts one tensor for each leaf, with two leading dimensions, into an element."""

    bundles = _packing.bundles(epochs.leaves)

    @tf.autograph.experimental.do_not_convert
    def cut(shape: Any, *components: Any) -> Any:
        stream = iter(components)
        tensors: dict[int, Any] = {}
        for leaf, members in bundles:
            rows = _packing.to_tensor(stream, leaf)
            if leaf.ragged_rank:
                splits = tf.range(shape[0] + 1) * shape[1]
                stacked = tf.RaggedTensor.from_row_splits(rows, splits, validate=False)
            else:
                stacked = tf.reshape(rows, tf.concat([shape, leaf.dims], 0) if leaf.dims else shape)
                stacked.set_shape((None, None, *leaf.dims))
            parts = tf.unstack(tf.transpose(stacked, [2, 0, 1])) if len(members) > 1 else [stacked]
            tensors.update(zip(members, parts, strict=True))
        return tf.data.Dataset.from_tensor_slices(arrange([tensors[at] for at in sorted(tensors)]))

    specs = [tf.TensorSpec([2], tf.int64)]
    for leaf, _ in bundles:
        specs += _packing.component_specs(leaf)
    source = (
        _chunk_source(epochs, specs)
        if isinstance(epochs, Epochs)
        else _from_generator(epochs, specs)
    )
    return source.prefetch(2).flat_map(cut)


def to_sparse(indices: tf.RaggedTensor, values: tf.RaggedTensor, width: int) -> tf.SparseTensor:
    places = tf.stack([indices.value_rowids(), indices.values], 1)
    return tf.SparseTensor(places, values.values, tf.stack([indices.nrows(), width]))

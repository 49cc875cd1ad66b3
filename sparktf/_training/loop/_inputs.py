"""Child process: what `fit` and `evaluate` are given, as one dataset for each pass over it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from sparktf import _context
from sparktf._compat import (
    Adapted,
    Batching,
    Examples,
    KerasFlavour,
    Model,
    Specs,
    Tensors,
    outside_strategy,
)
from sparktf._context import Role
from sparktf._training.strategy import any_size


@dataclass
class InputData:
    """With `own`, each worker's batches are its own. Otherwise all see the same and cut them."""

    adapted: Adapted
    own: bool = False  # the steps decide it, together with the other workers
    order: Any = None  # a variable with the order of an array's rows
    seed: int = 0
    batch_size: int | None = None  # of arrays
    arrays: Tensors = None
    distributed: bool = False  # tf.distribute has divided the rows

    @property
    def steps(self) -> int | None:
        known = int(self.adapted.dataset.cardinality())
        return known if known >= 0 else self.adapted.steps

    @property
    def endless(self) -> bool:
        return bool(self.adapted.dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

    def begin_pass(self, number: int) -> None:
        self.adapted.begin()
        if self.order is not None:
            random = np.random.RandomState([self.seed, number])
            self.order.assign(random.permutation(self.order.shape[0]))


def prepare(keras: KerasFlavour, model: Model, data: Examples, batching: Batching) -> InputData:
    x, batch_size, steps = data.x, batching.batch_size, batching.steps
    distributed = isinstance(x, tf.distribute.DistributedDataset)
    if type(x).__name__ == "DatasetCreator":
        worker = _context.context()
        pipelines = (worker.world_size, worker.rank) if worker.role == Role.WORKER else (1, 0)
        x = _own(x(tf.distribute.InputContext(*pipelines, pipelines[0])))
    elif distributed:
        x = _own(_undistributed(model.distribute_strategy, x))
    if isinstance(x, tf.data.Dataset):
        adapted = keras.adapt(
            model, data._replace(x=x), replace(batching, batch_size=None, shuffle=False)
        )
        return InputData(adapted, distributed=distributed)
    rows = _array_rows(x)
    if rows is None:
        return InputData(keras.adapt(model, data, batching))
    # Keras converts the arrays. The shuffle is ours, so that ranks and restarts agree on it.
    whole = keras.adapt(model, data, replace(batching, batch_size=rows, shuffle=False))
    arrays = next(iter(whole.dataset))
    batch_size = batch_size or (math.ceil(rows / steps) if steps else 32)
    order = _plain_variable(np.arange(rows))

    def take(start: tf.Tensor) -> Tensors:
        chosen = order.sparse_read(tf.range(start, tf.minimum(start + batch_size, rows)))
        if rows % batch_size == 0:  # Keras's own batches have a fixed size then
            chosen = tf.ensure_shape(chosen, [batch_size])
        return tf.nest.map_structure(lambda t: None if t is None else tf.gather(t, chosen), arrays)

    dataset = tf.data.Dataset.range(0, rows, batch_size).map(
        tf.autograph.experimental.do_not_convert(take)
    )
    seed = int(tf.random.uniform([], maxval=2**31 - 1, dtype=tf.int32))
    shuffled = order if batching.shuffle else None
    return InputData(Adapted(dataset, None), False, shuffled, seed, batch_size, arrays)


def _plain_variable(value: ArrayLike) -> tf.Variable:
    with outside_strategy(), tf.device("CPU:0"):
        return tf.Variable(value, trainable=False)


def _array_rows(x: object) -> int | None:
    parts = [part for part in tf.nest.flatten(x) if part is not None]
    sparse = any(isinstance(part, tf.SparseTensor) or hasattr(part, "tocoo") for part in parts)
    if sparse or not parts or not all(len(getattr(part, "shape", ())) for part in parts):
        return None
    return int(parts[0].shape[0]) or None


def _own(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def _undistributed(
    strategy: tf.distribute.Strategy, distributed: tf.distribute.DistributedDataset
) -> tf.data.Dataset:
    """This worker's rows of each step of a distributed dataset."""

    def local(values: tf.distribute.DistributedValues) -> tf.Tensor:
        return tf.concat(list(strategy.experimental_local_results(values)), 0)

    def batches() -> Iterator[Any]:
        for step in distributed:
            yield tf.nest.map_structure(local, step)

    def spec(held: tf.TypeSpec) -> Specs:
        return any_size(getattr(held, "_value_specs", [held])[0])

    specs = tf.nest.map_structure(spec, distributed.element_spec)
    return tf.data.Dataset.from_generator(batches, output_signature=specs)

"""Child process: `adapt` and `predict` on a worker's share give the answer for all rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf.training import _batches
from sparktf.training.step._collectives import Workers

_BATCHES_A_ROUND = 64


def without_empty_batches(dataset: Any) -> Any:
    return dataset.filter(
        tf.autograph.experimental.do_not_convert(lambda *b: _batches.rows_of(b) > 0)
    )


def _exchange(workers: Workers, batches: list[Any], spec: Any, site: str) -> list[list[Any]]:
    """Every worker's batches, by rank."""
    dtypes = [part.dtype for part in tf.nest.flatten(spec, expand_composites=True)]
    found = []
    for parts in workers.gather(tf.nest.flatten(batches, expand_composites=True), site):
        tensors = list(map(tf.io.parse_tensor, parts, itertools.cycle(dtypes)))
        starts = range(0, len(tensors), len(dtypes))
        found.append(
            [tf.nest.pack_sequence_as(spec, tensors[at : at + len(dtypes)], True) for at in starts]
        )
    return found


def everyones_batches(workers: Workers, dataset: Any) -> Any:
    """A dataset of all workers' batches, in the same order on each. All must read it to its end."""
    spec = tf.nest.map_structure(_batches.any_size, dataset.element_spec)
    is_batched = any(part.shape.rank != 0 for part in tf.nest.flatten(spec))
    if is_batched:
        dataset = without_empty_batches(dataset)

    def batches() -> Iterator[Any]:
        mine = iter(dataset)
        while any(
            found := _exchange(
                workers, list(itertools.islice(mine, _BATCHES_A_ROUND)), spec, "adapt"
            )
        ):
            yield from itertools.chain.from_iterable(found)

    return tf.data.Dataset.from_generator(batches, output_signature=spec)


def everyones_predictions(workers: Workers, mine: Any) -> Any:
    """Shares are runs of rows, so joining them by rank restores the table's order."""
    tensors = tf.nest.map_structure(lambda a: a if tf.is_tensor(a) else tf.constant(a), mine)
    spec = tf.nest.map_structure(lambda t: _batches.any_size(tf.type_spec_from_value(t)), tensors)
    parts = [batches[0] for batches in _exchange(workers, [tensors], spec, "predict")]

    def join(*pieces: Any) -> Any:
        return np.concatenate(pieces) if isinstance(pieces[0], tf.Tensor) else tf.concat(pieces, 0)

    return tf.nest.map_structure(join, *parts)

"""Child process: what a call of `fit` trains, so that a checkpoint resumes only the same."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from sparktf._checkpoints import Training
from sparktf._compat import Tensors
from sparktf._training.loop._arguments import FitArguments
from sparktf._training.loop._description import Fact
from sparktf._training.loop._inputs import InputData
from sparktf._training.strategy import Workers, from_each
from sparktf.io._reading import (
    MOST_READ_BYTES,
    WIDE_COLUMNS,
    Digest,
    converter_datasets,
    digest_of,
    hash_rows,
    pipeline_stages,
)


def record(
    model: Sequence[Fact], data: InputData, given: FitArguments, epochs: int, workers: Workers
) -> Training:
    facts, orders = {fact.key: (fact.subject, fact.value) for fact in model}, []
    weights = given.class_weight and {
        int(c): float(w) for c, w in sorted(given.class_weight.items())
    }
    settings = {"batch_size": data.batch_size, "class_weight": weights}
    if not data.own:
        settings["the number of steps in an epoch"] = given.steps_per_epoch or data.steps
    facts.update({name: (name, str(value)) for name, value in settings.items()})
    is_wide = False
    for at, origin in enumerate(o for o in converter_datasets(data.adapted.dataset) if o.epochs):
        reader = origin.epochs.shares[0].reader
        source, _, leaves, _ = reader.arguments
        is_wide |= len(source.schema) > WIDE_COLUMNS
        columns = list(dict.fromkeys(leaf.path[0] for leaf in leaves))
        facts[f"rows {at}"] = ("the data's number of rows", str(source.rows))
        facts[f"columns {at}"] = ("the data's columns", str(columns))
        if origin.whole_batch:
            facts[f"batch {at}"] = ("the dataset's batch_size", str(origin.whole_batch))
        if source.rows * reader.row_bytes <= MOST_READ_BYTES * (
            workers.count if origin.is_share else 1
        ):
            rows, order = _joined(workers, digest_of(origin.epochs, origin.shard_of_table[0]))
            facts[f"digest {at}"] = ("the digest of the data's rows", f"{rows:016x}")
            orders.append(order)
    for at, tensors in enumerate(_held_in_memory(data)):
        hashes = hash_rows([[tensor] for tensor in tensors])
        rows, order = _joined(workers, Digest(int(hashes.sum()), zlib.crc32(hashes.tobytes())))
        facts[f"arrays {at}"] = ("the digest of the data's arrays", f"{rows:016x}")
        orders.append(order)
    return Training(facts, orders, epochs, is_wide)


def _joined(workers: Workers, own: Digest) -> Digest:
    """Workers that hold the same rows count once."""
    distinct = set(map(tuple, from_each(workers, own, "digest")))
    return Digest(*(sum(parts) % 2**64 for parts in zip(*distinct, strict=True)))


def _held_in_memory(data: InputData) -> Iterator[list[Any]]:
    """The numbers in arrays and `from_tensor_slices`. Strings may be paths of temporary files."""
    stages = pipeline_stages(data.adapted.dataset, into_origins=False)
    sliced = [stage._tensors for stage in stages if type(stage).__name__ == "_TensorSliceDataset"]
    for held in [data.arrays] if data.arrays is not None else sliced:
        if numbers := list(filter(_is_numbers, tf.nest.flatten(held))):
            yield [tensor for tensor in numbers if tensor.shape[0] == numbers[0].shape[0]]


def _is_numbers(tensor: Tensors) -> bool:
    return isinstance(tensor, tf.Tensor) and (tensor.dtype.is_numeric or tensor.dtype.is_bool)

"""Child process: what a tf.data pipeline does, read from its graphs, and a digest of that."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf._checkpoints._variables import checksum
from sparktf._platform import storage
from sparktf._training.step._captures import variables_of, variables_written
from sparktf._training.step._digest import (
    NotKnown,
    digest_of_function,
    digest_of_parts,
    digest_of_tensor,
)
from sparktf._training.step._graph import nodes_of
from sparktf.io._reading._pipeline import pipeline_stages

_SHUFFLES = ("ShuffleDataset", "ShuffleAndRepeatDataset", "RandomDataset")
MAPS = ("Map", "ParallelMap")
#: Stages whose elements are some of their input's, unchanged.
KEEPS_ELEMENTS = (
    *("Prefetch", "Options", "Repeat", "Shuffle", "Cache", "AssertCardinality"),
    *("Take", "Skip", "Filter"),
)
_IN_MEMORY = ("Converter", "TensorSlice", "Tensor", "SparseTensorSlice", "Range", "Random")
_WITHOUT_EFFECT = ("Prefetch", "Options", "AssertCardinality")
_FILE_OPS = ("ReadFile", "TFRecord", "TextLine", "FixedLengthRecord", "CSV", "MatchingFiles")
_SEEDS = ("seed", "seed2")  # those of a worker's own rows depend on its rank


def kind_of(stage: tf.data.Dataset) -> str:
    """Such as "Map". A converter's dataset is of the kind "Converter"."""
    name = type(stage).__name__
    return "Converter" if name == "ShardDataset" else name.strip("_").removesuffix("Dataset")


def says_own_rows(dataset: tf.data.Dataset) -> bool:
    """Whether its options say that each worker reads rows of its own."""
    policy = dataset.options().experimental_distribute.auto_shard_policy
    return bool(policy == tf.data.experimental.AutoShardPolicy.OFF)


def leaf_specs(stage: tf.data.Dataset) -> list[tf.TypeSpec]:
    """A stage's function has one tensor for each of these, even for a ragged one."""
    specs = tf.nest.flatten(stage.element_spec)
    return [spec for spec in specs if type(spec).__name__ not in ("NoneType", "NoneTensorSpec")]


def functions_of(dataset: tf.data.Dataset) -> list[Any]:
    """The traced functions of all stages, without those inside a converter's dataset."""
    stages = pipeline_stages(dataset, into_origins=False)
    return [wrapped.function for stage in stages for wrapped in stage._functions()]


def calls_python(dataset: tf.data.Dataset) -> bool:
    """Whether it has a generator, a `py_function` or a `numpy_function`."""
    return any("PyFunc" in node.op for f in functions_of(dataset) for node in nodes_of(f))


def has_generator(dataset: tf.data.Dataset) -> bool:
    return any(node.op == "GeneratorDataset" for f in functions_of(dataset) for node in nodes_of(f))


def draws(dataset: tf.data.Dataset) -> bool:
    """Whether a function draws random numbers, with or without a seed."""
    nodes = (node for function in functions_of(dataset) for node in nodes_of(function))
    return any("Random" in node.op or "seed2" in node.attr for node in nodes)


def draws_by_itself(dataset: tf.data.Dataset) -> bool:
    """Whether a function draws random numbers that may be others in another process."""
    return any(
        node.op.startswith(_SHUFFLES)
        or ("seed2" in node.attr and not node.attr["seed"].i and not node.attr["seed2"].i)
        for function in functions_of(dataset)
        for node in nodes_of(function)
    )


def pipeline_identity(
    dataset: tf.data.Dataset, of_file: Callable[[str], int] = storage.checksum
) -> tuple[str, str]:
    """Its digest, or else the reason why it has none. A converter's rows have their own."""
    try:
        return _Pipeline(dataset, of_file).digest, ""
    except NotKnown as error:
        return "", str(error)


class _Pipeline:
    def __init__(self, dataset: tf.data.Dataset, of_file: Callable[[str], int]) -> None:
        if calls_python(dataset):
            raise NotKnown("calls Python")
        stages = list(pipeline_stages(dataset, into_origins=False))
        self._reads_files = any(
            kind_of(stage).startswith(_FILE_OPS)
            or not (stage._inputs() or kind_of(stage) in _IN_MEMORY)
            for stage in stages
        ) or any(n.op.startswith(_FILE_OPS) for f in functions_of(dataset) for n in nodes_of(f))
        self._files, self._of_file = 0, of_file
        self.digest = self._of(dataset)
        if self._reads_files and not self._files:
            raise NotKnown("reads files that it does not name, or that are not local")

    def _of(self, value: Any) -> Any:
        """None for what does not bear on the elements."""
        if isinstance(value, tf.data.Dataset):
            return self._of_stage(value)
        if isinstance(value, tf.Tensor):
            return self._of_tensor(value)
        if isinstance(value, (list, tuple, dict)):
            return list(map(self._of, tf.nest.flatten(value, expand_composites=True)))
        return value if isinstance(value, (int, float, str, bytes)) else None

    def _of_stage(self, stage: Any) -> str:
        kind = kind_of(stage)
        if kind in _WITHOUT_EFFECT:
            return self._of_stage(stage._inputs()[0])
        if kind == "Converter":
            if stage.epochs is None:
                raise NotKnown("reads through petastorm")
            share = stage.epochs.shares[0]
            order = share.seed and (share.seed[0], share.window_bytes)
            pads = [leaf.pad for leaf in stage.leaves if leaf.pad]
            return digest_of_parts(stage.element_spec, stage.leaves, order, *pads)
        if kind == "Cache" and stage._filename.numpy():
            raise NotKnown("reads a cache file")
        held = [value for value in vars(stage).values() if value is not stage._variant_tensor]
        functions = [self._of_function(wrapped.function) for wrapped in stage._functions()]
        return digest_of_parts(kind, [*filter(None, map(self._of, held))], functions)

    def _of_function(self, function: Any) -> str:
        written = set(map(id, variables_written(function)))
        values = [checksum(v) for v in variables_of(function) if id(v) not in written]
        return digest_of_parts(digest_of_function(function, self._of_tensor, _SEEDS), values)

    def _of_tensor(self, tensor: tf.Tensor) -> str:
        """A string that names a file stands for that file's contents."""
        if tensor.dtype != tf.string or not self._reads_files:
            return digest_of_tensor(tensor)
        texts = np.ravel(tensor.numpy()).tolist() if tensor.shape.rank else [tensor.numpy()]
        for at, text in enumerate(texts):
            if os.path.isfile(text):
                texts[at], self._files = self._of_file(os.fsdecode(text)), self._files + 1
        return digest_of_parts(tuple(tensor.shape), texts)

"""Any process with TensorFlow: types for what both Keras flavours have in common.

Neither Keras nor TensorFlow ships types, so these protocols say what sparktf asks of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

#: A dense, ragged or sparse tensor.
AnyTensor: TypeAlias = "tf.Tensor | tf.RaggedTensor | tf.SparseTensor"
#: Tensors in any nesting of tuples and dicts, as `tf.nest` takes them.
Tensors: TypeAlias = "AnyTensor | Sequence[Tensors] | Mapping[str, Tensors] | None"
#: The specs of `Tensors`, nested alike.
Specs: TypeAlias = "tf.TypeSpec | Sequence[Specs] | Mapping[str, Specs] | None"
#: What a step reports, by name: floats for scalars, and arrays otherwise.
Logs: TypeAlias = dict[str, Any]


class Layer(Protocol):
    name: str
    built: bool
    trainable: bool


class History(Protocol):
    history: dict[str, list[float]]
    epoch: list[int]


class Model(Layer, Protocol):
    distribute_strategy: tf.distribute.Strategy
    history: History
    optimizer: object
    run_eagerly: bool
    stop_training: bool
    stop_evaluating: bool
    weights: Sequence[tf.Variable]
    trainable_weights: Sequence[tf.Variable]
    train_step: Callable[[Tensors], Logs]
    test_step: Callable[[Tensors], Logs]
    reset_metrics: Callable[[], None]
    get_metrics_result: Callable[[], Logs]

    def __call__(self, inputs: Tensors) -> Tensors: ...

    def __getattr__(self, name: str) -> Any:
        """What only one flavour has. `KerasFlavour` is the place to use that."""


class Embedding(Layer, Protocol):
    compute_dtype: str
    variable_dtype: str
    embeddings_constraint: object
    _embeddings: tf.Variable

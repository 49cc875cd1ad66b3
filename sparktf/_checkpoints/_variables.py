"""Child process: a model's variables as arrays, and what tells one model from another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sparktf._compat import KerasFlavour, Model, reading_locally
from sparktf.errors import SparkTFError


def numeric_variables(variables: Sequence[tf.Variable]) -> list[Any]:
    return [variable for variable in variables if variable.dtype != tf.string]


def handles_of(variable: tf.Variable) -> list[tf.Tensor]:
    """A mirrored variable has one for each device, and a partitioned one for each part."""
    parts = getattr(variable, "values", None) or getattr(variable, "variables", None) or [variable]
    return [part.handle for part in parts]


def besides(variables: Sequence[tf.Variable], known: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Each once."""
    seen = {id(handle) for variable in known for handle in handles_of(variable)}
    found = {id(handles_of(variable)[0]): variable for variable in numeric_variables(variables)}
    return [variable for handle, variable in found.items() if handle not in seen]


def read_variable(variable: tf.Variable) -> NDArray[Any]:
    with reading_locally():
        value = np.asarray(variable.numpy())
    return value.astype(np.float32) if variable.dtype == tf.bfloat16 else value


def write_variable(variable: tf.Variable, value: NDArray[Any]) -> None:
    variable.assign(tf.cast(value, variable.dtype))


def describe(keras: KerasFlavour, model: Model) -> list[str]:
    """What makes this model this one. Names are left out: Keras numbers them as it goes."""
    activations = [getattr(layer, "activation", None) for layer in keras.layers(model)]
    layers = [
        f"{type(layer).__name__} {getattr(activation, '__name__', '')}".strip()
        for layer, activation in zip(keras.layers(model), activations, strict=True)
    ]
    weights = [f"weight {tuple(v.shape)}" for v in numeric_variables(keras.weights(model))]
    return [*weights, *layers]


def require_same(saved: Sequence[str], found: Sequence[str], where: str, remedy: str) -> None:
    for old, new in zip([*saved, "nothing"], [*found, "nothing"], strict=False):
        if old != new:
            raise SparkTFError(
                f"{where} is another model's checkpoint: it has {old} where this model has "
                f"{new}.\n{remedy}"
            )


def restore(
    variables: Sequence[tf.Variable], arrays: Mapping[str, NDArray[Any]], group: str
) -> None:
    for at, variable in enumerate(numeric_variables(variables)):
        write_variable(variable, arrays[f"{group}/{at}"])


def refresh(keras: KerasFlavour, model: Model) -> None:
    for layer in keras.layers(model):
        if isinstance(layer, keras.api.layers.Normalization):  # it keeps a copy of its weights
            layer.finalize_state()

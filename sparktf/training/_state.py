"""Child process: a model's variables as arrays."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sparktf.training import _replica, _tensorflow
from sparktf.training._keras import Keras3
from sparktf.training.step._collectives import Workers


def numeric(variables: Sequence[Any]) -> list[Any]:
    return [variable for variable in variables if variable.dtype != tf.string]


def read(variable: Any) -> NDArray[Any]:
    with _tensorflow.reading_locally():
        value = np.asarray(variable.numpy())
    return value.astype(np.float32) if variable.dtype == tf.bfloat16 else value


def write(variable: Any, value: NDArray[Any]) -> None:
    variable.assign(tf.cast(value, variable.dtype))


def copy_chiefs_weights(keras: Keras3, model: Any, workers: Workers) -> None:
    """Ranks differ where, say, only the chief loaded a file. They must not train like that."""
    if workers.count == 1:
        return
    variables = [v for v in numeric(keras.weights(model)) if not _replica.is_total(v)]
    sums = np.zeros((workers.count, len(variables)), np.int64)
    sums[workers.index] = [zlib.crc32(read(variable).tobytes()) for variable in variables]
    sums = workers.sum(sums, "checksums")
    for at in np.flatnonzero((sums != sums[0]).any(axis=0)):
        value = read(variables[at])
        wide = np.result_type(value, np.float32 if value.dtype.kind == "f" else np.int64)
        mine = value.astype(wide) if workers.index == 0 else np.zeros(value.shape, wide)
        write(variables[at], workers.sum(mine, "weights"))

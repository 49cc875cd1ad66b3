"""Child process: Adagrad and SGD, with the same results from a batch's rows alone."""

from __future__ import annotations

from typing import TypeAlias

import tensorflow as tf

from sparktf._compat import Patch, Stock, replace

_Gradient: TypeAlias = "tf.Tensor | tf.IndexedSlices"


def patch_optimizers(flavour: str) -> None:
    if flavour == "keras":
        _patch_keras3()
    else:
        replace(Patch.SGD, flavour)(_tf_keras_sgd)


def _tf_keras_sgd(
    stock: Stock, optimizer: tf.keras.optimizers.SGD, gradient: _Gradient, variable: tf.Variable
) -> None:
    has_momentum = not isinstance(optimizer.momentum, (int, float)) or optimizer.momentum
    if has_momentum or not isinstance(gradient, tf.IndexedSlices):
        stock(optimizer, gradient, variable)
        return
    change = gradient.values * tf.cast(optimizer.learning_rate, variable.dtype)
    variable.scatter_sub(tf.IndexedSlices(change, gradient.indices))


def _patch_keras3() -> None:
    @replace(Patch.ADAGRAD)
    def adagrad(
        stock: Stock,
        optimizer: tf.keras.optimizers.Adagrad,
        gradient: _Gradient,
        variable: tf.Variable,
        learning_rate: tf.Tensor,
    ) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            stock(optimizer, gradient, variable, learning_rate)
            return
        values = tf.cast(gradient.values, variable.dtype)
        # Keras 3 squares each use of a row by itself, where tf-keras squares their sum.
        ids, rows, squares = _by_row(gradient.indices, values, tf.square(values))
        accumulator = optimizer._accumulators[optimizer._get_variable_index(variable)]
        total = tf.gather(accumulator.value, ids) + squares
        optimizer.assign(accumulator, tf.IndexedSlices(total, ids))
        change = tf.cast(learning_rate, variable.dtype) * rows / tf.sqrt(total + optimizer.epsilon)
        optimizer.assign_sub(variable, tf.IndexedSlices(change, ids))

    @replace(Patch.SGD, "keras")
    def sgd(
        stock: Stock,
        optimizer: tf.keras.optimizers.SGD,
        gradient: _Gradient,
        variable: tf.Variable,
        learning_rate: tf.Tensor,
    ) -> None:
        if isinstance(gradient, tf.IndexedSlices):
            ids, rows = _by_row(gradient.indices, gradient.values)
            gradient = tf.IndexedSlices(rows, ids, gradient.dense_shape)
        stock(optimizer, gradient, variable, learning_rate)


def _by_row(indices: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
    """Each id once, and then the sums of its values."""
    ids, places = tf.unique(indices)
    return [ids, *(tf.math.unsorted_segment_sum(one, places, tf.size(ids)) for one in values)]

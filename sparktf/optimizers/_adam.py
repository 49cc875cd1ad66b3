"""Any process with TensorFlow: Adam's arithmetic, on the rows that a gradient names."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf


def update_rows(
    adam: tf.keras.optimizers.Adam,
    learning_rate: tf.Tensor,
    gradient: tf.IndexedSlices,
    table: tf.Variable,
    slots: Sequence[tf.Variable],
) -> None:
    """`slots` holds the momentum and the velocity, and with AMSGrad the largest velocity."""
    dtype = table.dtype
    ids, places = tf.unique(gradient.indices)
    rows = tf.math.unsorted_segment_sum(tf.cast(gradient.values, dtype), places, tf.size(ids))
    step = tf.cast(adam.iterations + 1, dtype)
    first, second = (1 - tf.pow(tf.cast(beta, dtype), step) for beta in (adam.beta_1, adam.beta_2))
    momentum, velocity, *largest = (tf.gather(slot, ids) for slot in slots)
    momentum += (rows - momentum) * (1 - adam.beta_1)
    velocity += (tf.square(rows) - velocity) * (1 - adam.beta_2)
    state = [momentum, velocity, *(tf.maximum(before, velocity) for before in largest)]
    for slot, value in zip(slots, state, strict=True):
        slot.scatter_update(tf.IndexedSlices(value, ids))
    rate = tf.cast(learning_rate, dtype) * tf.sqrt(second) / first
    epsilon = adam.epsilon * (tf.sqrt(second) if getattr(adam, "adaptive_epsilon", False) else 1)
    table.scatter_sub(tf.IndexedSlices(momentum * rate / (tf.sqrt(state[-1]) + epsilon), ids))

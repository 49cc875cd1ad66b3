"""Optimizers whose step costs the rows of a batch, and not those of the table.

They belong to the Keras that `tf.keras` is: Keras 3, or tf-keras where TF_USE_LEGACY_KERAS is set.
"""

from typing import TYPE_CHECKING

import tensorflow as tf

if TYPE_CHECKING or not tf.keras.optimizers.Adam.__module__.startswith("tf_keras"):
    from sparktf.optimizers._keras3 import LazyAdam
else:
    from sparktf.optimizers._tf_keras import LazyAdam

__all__ = ["LazyAdam"]

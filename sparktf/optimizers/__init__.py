"""Optimizers whose step costs the rows of a batch, and not those of the table.

They belong to the Keras that `tf.keras` is: Keras 3, or tf-keras where TF_USE_LEGACY_KERAS is set.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparktf.optimizers._keras3 import LazyAdam
else:

    def __getattr__(name: str) -> type:
        """TensorFlow is imported only now."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import tensorflow as tf

        if tf.keras.optimizers.Adam.__module__.startswith("tf_keras"):
            from sparktf.optimizers._tf_keras import LazyAdam
        else:
            from sparktf.optimizers._keras3 import LazyAdam
        return LazyAdam


__all__ = ["LazyAdam"]

"""Any process with TensorFlow: LazyAdam for tf-keras."""

from __future__ import annotations

import tensorflow as tf
import tf_keras

from sparktf.optimizers._adam import update_rows


@tf_keras.saving.register_keras_serializable("sparktf")
class LazyAdam(tf_keras.optimizers.Adam):
    """Adam that updates only the rows of an Embedding that a batch looks up."""

    def update_step(self, gradient: tf.Tensor | tf.IndexedSlices, variable: tf.Variable) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable)
            return
        kinds = [
            self._momentums,
            self._velocities,
            *([self._velocity_hats] if self.amsgrad else []),
        ]
        slots = [kind[self._index_dict[self._var_key(variable)]] for kind in kinds]
        update_rows(self, self.learning_rate, gradient, variable, slots)

"""Child process: Keras 3."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing

from sparktf._compat._flavour import Adapted, Batching, Examples, KerasFlavour
from sparktf._compat._types import Logs, Model


class Keras3(KerasFlavour):
    autograph = False

    def adapt(self, model: Model, data: Examples, batching: Batching) -> Adapted:
        adapter = data_adapters.get_data_adapter(
            *data,
            batch_size=batching.batch_size,
            steps_per_epoch=batching.steps,
            shuffle=batching.shuffle,
            class_weight=batching.class_weight,
        )
        return Adapted(
            adapter.get_tf_dataset(),
            adapter.num_batches,
            adapter.on_epoch_begin,
            adapter.on_epoch_end,
        )

    def split(self, data: Examples, fraction: float) -> tuple[Examples, Examples]:
        train, held_out = array_slicing.train_validation_split(tuple(data), fraction)
        return Examples(*train), Examples(*held_out)

    def require_compiled(self, model: Model, method: str) -> None:
        model._assert_compile_called(method)

    def in_order(self, model: Model, logs: Logs) -> float | list[float]:
        return model._flatten_metrics_in_order(logs)

    def steps_per_execution(self, model: Model) -> int:
        return int(model.steps_per_execution)

    def capped(self, what: str, asked: int | None) -> int | None:
        most = getattr(self.api.config, f"max_{what}", lambda: None)()
        is_open = not asked and what == "steps_per_epoch"
        if most and (is_open or most < (asked or 0)):
            warnings.warn(f"Limiting {what} to {most}", stacklevel=1)
            return most
        return asked

    def variable(self, weight: tf.Variable) -> tf.Variable:
        return weight if isinstance(weight, tf.Variable) else weight.value

    def weights(self, model: Any) -> list[tf.Variable]:
        return self._whole(model.weights)

    def other_state(self, model: Model) -> list[tf.Variable]:
        known = {id(weight) for weight in model.weights}
        others = [v for v in model.variables if id(v) not in known]
        return [self.variable(v) for v in [*others, *getattr(model.optimizer, "variables", ())]]

    def metric_state(self, model: Model) -> list[tf.Variable]:
        return [self.variable(v) for v in model.metrics_variables]

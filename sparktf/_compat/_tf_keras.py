"""Child process: tf-keras."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf
from tf_keras.src.engine import data_adapter, training, training_utils

from sparktf._compat._flavour import Adapted, Batching, Examples, KerasFlavour
from sparktf._compat._types import Logs, Model


class TfKeras(KerasFlavour):
    autograph = True

    def adapt(self, model: Model, data: Examples, batching: Batching) -> Adapted:
        steps = batching.steps
        if isinstance(data.x, tf.data.Dataset):  # its adapter only checks, and refuses endless data
            steps = steps or 1
        adapter = data_adapter.select_data_adapter(data.x, data.y)(
            data.x,
            data.y,
            sample_weights=data.sample_weight,
            steps=steps,
            epochs=1,
            model=model,
            batch_size=batching.batch_size,
            shuffle=batching.shuffle,
        )
        dataset = adapter.get_dataset()
        if batching.class_weight:
            dataset = dataset.map(data_adapter._make_class_weight_map_fn(batching.class_weight))
        return Adapted(dataset, adapter.get_size(), end=adapter.on_epoch_end)

    def split(self, data: Examples, fraction: float) -> tuple[Examples, Examples]:
        train, held_out = data_adapter.train_validation_split(tuple(data), fraction)
        return Examples(*train), Examples(*held_out)

    def require_compiled(self, model: Model, method: str) -> None:
        model._assert_compile_was_called()

    def in_order(self, model: Model, logs: Logs) -> float | list[float]:
        return training.flatten_metrics_in_order(logs, model.metrics_names)

    def steps_per_execution(self, model: Model) -> int:
        return int(model._steps_per_execution.numpy())

    def verbosity(self, verbose: int | str) -> int | str:
        interactive = self.api.utils.is_interactive_logging_enabled()
        return (1 if interactive else 2) if verbose == "auto" else verbose

    def as_compiled(self, model: Model) -> contextlib.AbstractContextManager[None]:
        return training_utils.RespectCompiledTrainableState(model)

    def count_step(self, model: Model, training: bool, steps: int) -> None:
        # It would draw the graph of this function, which our loop never traces.
        vars(model)["train_tf_function"] = None
        (model._train_counter if training else model._test_counter).assign(steps)

    def variable(self, weight: tf.Variable) -> tf.Variable:
        return weight

    def weights(self, model: Any) -> list[tf.Variable]:
        found = [
            weight
            for layer in model._flatten_layers()
            for weight in layer._trainable_weights + layer._non_trainable_weights
        ]
        metrics = {id(v) for v in self.metric_state(model)}
        return self._whole(w for w in found if _is_variable(w) and id(w) not in metrics)

    def other_state(self, model: Model) -> list[tf.Variable]:
        found = []
        for optimizer in tf.nest.flatten(model.optimizer):
            variables = optimizer.variables
            found += list(variables() if callable(variables) else variables)
            rate = getattr(optimizer, "inner_optimizer", optimizer).learning_rate
            scale = getattr(optimizer, "_loss_scale", None)
            found += [rate, *getattr(scale, "_weights", {}).values()]
        return [v for v in found if _is_variable(v)]

    def metric_state(self, model: Model) -> list[tf.Variable]:
        return list({id(v): v for metric in model.metrics for v in metric.variables}.values())


def _is_variable(value: object) -> bool:
    return isinstance(value, tf.Variable) or type(value).__name__ == "ShardedVariable"

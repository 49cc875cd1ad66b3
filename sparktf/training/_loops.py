"""Child process: `fit` and `evaluate` for both Keras flavours and both kinds of runner."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from sparktf import _context
from sparktf.errors import DataError, SparkTFError
from sparktf.training import _callbacks, _curves, _inputs, _mirrored, _state
from sparktf.training._checkpoints import Checkpoints, Progress
from sparktf.training._keras import Keras3

Logs = dict[str, Any]


@dataclass
class Loops:
    keras: Keras3
    new_checkpoints: Callable[[], Checkpoints | None]
    curves: str | None
    exact: bool

    def _steps(self, model: Any, data: _inputs.Input, training: bool, limit: int | None) -> Any:
        if data.endless and limit is None:
            argument = "steps_per_epoch" if training else "steps (validation_steps in fit)"
            raise ValueError(f"The dataset repeats for ever, so pass {argument}.")
        name = "make_train_function" if training else "make_test_function"
        if not getattr(type(model), name).__module__.startswith(self.keras.api.__name__):
            raise SparkTFError(
                f"{name} is overridden, and a runner has its own. Override the step."
            )
        kind: Any = functools.partial(_mirrored.Steps, exact=self.exact)
        if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
            from sparktf.training import _asynchronous

            kind = _asynchronous.Steps
        steps = kind(self.keras, model, data, training)
        steps.build()
        return steps

    def fit(self, model: Any, a: Mapping[str, Any]) -> Any:
        """`a` holds the arguments of Keras's `fit`, with their defaults."""
        keras = self.keras
        keras.require_compiled(model, "fit")
        train, valid = (a["x"], a["y"], a["sample_weight"]), a["validation_data"]
        if a["validation_split"] and valid is None:
            train, valid = keras.split(train, validation_split=a["validation_split"])
        limit = None if a["steps_per_epoch"] == -1 else a["steps_per_epoch"]
        data = _inputs.prepare(
            keras, model, train, a["batch_size"], limit, a["shuffle"], a["class_weight"]
        )
        steps, validation = self._steps(model, data, True, a["steps_per_epoch"]), None
        if valid is not None:
            parts = keras.api.utils.unpack_x_y_sample_weight(
                tuple(valid) if isinstance(valid, list) else valid
            )
            size = a["validation_batch_size"] or a["batch_size"]
            held_out = _inputs.prepare(keras, model, parts, size, a["validation_steps"])
            validation = self._steps(model, held_out, False, a["validation_steps"])
        callbacks = _callbacks.Callbacks(
            keras,
            model,
            a["callbacks"],
            a["verbose"],
            a["epochs"],
            limit or data.steps,
            steps.workers,
            True,
        )
        _state.copy_chiefs_weights(keras, model, steps.workers)
        model.stop_training = False
        callbacks.list.on_train_begin()
        checkpoints = self.new_checkpoints()
        progress = Progress(epoch=a["initial_epoch"])
        if checkpoints is not None:
            progress = checkpoints.resume(keras, model, steps, callbacks, progress)
        logs: Logs | None = None
        while progress.epoch < a["epochs"] and not progress.stopped:
            epoch = progress.epoch
            if not progress.step_in_epoch:
                model.reset_metrics()
            callbacks.list.on_epoch_begin(epoch)
            logs = self._train_epoch(model, steps, callbacks, progress, checkpoints, limit)
            if validation is not None and keras.validates(model, epoch, a["validation_freq"]):
                found = self._test(model, validation, callbacks, a["validation_steps"])
                logs.update({f"val_{name}": value for name, value in found.items()})
            callbacks.list.on_epoch_end(epoch, logs)
            progress.epoch, progress.step_in_epoch, progress.logs = epoch + 1, 0, {}
            progress.stopped = model.stop_training = callbacks.anyone(model.stop_training)
            self._publish(progress, a["epochs"], logs)
            if checkpoints is not None:
                checkpoints.save(progress)
        steps.close()
        self._finish(model, callbacks, progress, checkpoints, logs, a["epochs"])
        return model.history

    def _finish(
        self,
        model: Any,
        callbacks: _callbacks.Callbacks,
        progress: Progress,
        checkpoints: Checkpoints | None,
        logs: Logs | None,
        epochs: int,
    ) -> None:
        finalize = getattr(model.optimizer, "finalize_variable_values", None)
        if finalize is not None and epochs > 0 and not progress.finished:
            finalize(model.trainable_weights)
        callbacks.list.on_train_end(logs)
        if checkpoints is not None:
            checkpoints.finish(progress)
        callbacks.anyone(False)  # the chief's files are complete before any rank goes on
        _context.activity.phase = "loading"

    def _train_epoch(
        self,
        model: Any,
        steps: Any,
        callbacks: _callbacks.Callbacks,
        progress: Progress,
        checkpoints: Checkpoints | None,
        limit: int | None,
    ) -> Logs:
        logs, told = progress.logs, time.monotonic()
        left = None if limit is None else limit - progress.step_in_epoch
        resumed_at_end = progress.step_in_epoch and not steps.position()["taken"]
        stream = steps.epoch(0 if resumed_at_end and limit is None else left)
        for logs, count in callbacks.around(stream, "train", progress.step_in_epoch):
            progress.step += count
            progress.step_in_epoch += count
            if callbacks.stops_mid_epoch("stop_training"):
                break
            if checkpoints is not None and checkpoints.is_due(progress.step, count):
                progress.logs = logs
                checkpoints.save(progress)
            if time.monotonic() - told > 30:
                told = time.monotonic()
                _report(f"epoch {progress.epoch + 1}, step {progress.step_in_epoch}", logs, False)
        stream.close()
        if not progress.step_in_epoch and not progress.step:
            raise DataError("The training data has no batches. Check its filters and batch size.")
        if limit and progress.step_in_epoch < limit and not model.stop_training:
            warnings.warn(
                f"The input ran out of data after {progress.step_in_epoch} of {limit} steps. "
                "Call .repeat() on the dataset, or lower steps_per_epoch.",
                stacklevel=1,
            )
        return _callbacks.plain(steps.settle(logs))

    def _publish(self, progress: Progress, epochs: int, logs: Logs) -> None:
        _report(f"epoch {progress.epoch}/{epochs}", logs, True)
        if self.curves is not None and _context.context().is_chief:
            held_out = {name[4:]: value for name, value in logs.items() if name.startswith("val_")}
            own = {name: value for name, value in logs.items() if not name.startswith("val_")}
            _curves.write(self.curves, "train", progress.step, own)
            _curves.write(self.curves, "validation", progress.step, held_out)

    def _test(
        self, model: Any, steps: Any, callbacks: _callbacks.Callbacks, limit: int | None
    ) -> Logs:
        model.stop_evaluating = False
        callbacks.list.on_test_begin()
        model.reset_metrics()
        logs = None
        with (
            contextlib.closing(steps),
            contextlib.closing(steps.epoch(None if limit == -1 else limit)) as stream,
        ):
            for logs, _ in callbacks.around(stream, "test"):  # noqa: B007
                if callbacks.stops_mid_epoch("stop_evaluating"):
                    break
        if logs is None:
            raise DataError("The evaluation data has no batches. Check its filters and batch size.")
        logs = _callbacks.plain(steps.settle(logs))
        callbacks.list.on_test_end(logs)
        return logs

    def evaluate(self, model: Any, a: Mapping[str, Any]) -> Any:
        keras = self.keras
        keras.require_compiled(model, "evaluate")
        if a["kwargs"]:
            raise TypeError(f"evaluate() got unexpected arguments: {sorted(a['kwargs'])}")
        data = _inputs.prepare(
            keras, model, (a["x"], a["y"], a["sample_weight"]), a["batch_size"], a["steps"]
        )
        steps = self._steps(model, data, False, a["steps"])
        callbacks = _callbacks.Callbacks(
            keras,
            model,
            a["callbacks"],
            a["verbose"],
            1,
            a["steps"] or data.steps,
            steps.workers,
            False,
        )
        _state.copy_chiefs_weights(keras, model, steps.workers)
        logs = self._test(model, steps, callbacks, a["steps"])
        _context.activity.phase = "loading"
        return logs if a["return_dict"] else keras.in_order(model, logs)

    def on_batch(self, model: Any, a: Mapping[str, Any], training: bool) -> Any:
        """One batch, which every worker is given whole."""
        self.keras.require_compiled(model, "train_on_batch" if training else "test_on_batch")
        arrays = (a["x"], a["y"], a["sample_weight"])
        data = _inputs.prepare(
            self.keras, model, arrays, steps=1, class_weight=a.get("class_weight")
        )
        steps = self._steps(model, data, training, 1)
        if a.get("reset_metrics", True):
            model.reset_metrics()
        logs = _callbacks.plain(steps.settle([step() for step in steps.epoch(1)][-1]))
        return logs if a["return_dict"] else self.keras.in_order(model, logs)


def _report(where: str, logs: Logs, epoch_ended: bool) -> None:
    if _context.context().is_chief:
        figures = [
            f"{name} {value:.4g}" for name, value in logs.items() if isinstance(value, float)
        ]
        _context.activity.report(
            {"progress": ", ".join([where, *figures]), "epoch_ended": epoch_ended}
        )

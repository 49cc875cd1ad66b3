"""Child process: what a call of `fit` has besides its steps: checkpoints, checks and reports."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf._checkpoints._fit import Checkpoints, Progress
from sparktf._checkpoints._settings import learning_rates
from sparktf._compat._flavour import BatchSource, Logs, Tensors
from sparktf._timing import Work, stopwatch
from sparktf._training.loop import _inputs, _recording
from sparktf._training.loop._call import Call, Feed, StepFunction, Steps
from sparktf._training.loop._inputs import InputData
from sparktf._training.loop._reporting import Profiler, Reporter
from sparktf._training.workers._weights import require_no_drift
from sparktf._training.workers._workers import from_each, require_same
from sparktf.io._reading._contents import non_finite_columns
from sparktf.io._reading._pipeline import converter_datasets, is_converter_dataset

_PARTS = ("x", "y", "sample_weight")


class LossWatch:
    """A model may handle NaN itself, so nothing is looked for while the loss is finite."""

    def __init__(self, data: InputData, steps: Steps) -> None:
        self._data, self._steps, self._warned = data, steps, False

    def look_at(self, logs: Logs, epoch: int, step: int) -> None:
        for name, value in () if self._warned else logs.items():
            if "loss" in name and isinstance(value, float) and not math.isfinite(value):
                self._warned = True
                self._warn(f"{name} became {value} at step {step} of epoch {epoch}")
                return

    def _warn(self, event: str) -> None:
        origins = [o.epochs for o in converter_datasets(self._data.dataset) if o.epochs]
        found = [name for epochs in origins for name in non_finite_columns(epochs)]
        # A NaN that an activation hides reaches the weights first, and the loss a step later.
        found = found or [name for batch in self._steps.last_batches() for name in _names(batch)]
        workers = self._steps.workers
        names = sorted(
            {name for part in from_each(workers, found, "a look for NaN") for name in part}
        )
        cause = (
            f"There is NaN or infinity in {', '.join(map(repr, names))}. Replace or drop those "
            "values, for example with Spark's nanvl() or na.drop()."
            if names
            else "No NaN or infinity was found in the data, so try a lower learning rate, or "
            "scale the features."
        )
        if workers.index == 0:
            warnings.warn(f"sparktf: The {event}. {cause}", stacklevel=1)


def _names(batch: Tensors) -> Iterator[str]:
    for label, part in zip(_PARTS, batch if type(batch) is tuple else [batch], strict=False):
        for name, value in part.items() if isinstance(part, Mapping) else [(label, part)]:
            tensors = tf.nest.flatten(value, expand_composites=True)
            floats = [t for t in tensors if t is not None and t.dtype.is_floating]
            if not all(np.isfinite(tf.cast(tensor, tf.float64)).all() for tensor in floats):
                yield str(name)


class Fit(Call):
    _training: Feed | None = None
    _checkpoints: Checkpoints | None = None
    _profiler: Profiler | None = None

    def begin(self, given: dict[str, Any]) -> None:
        self._given = dict(given)
        super().begin(given)
        if is_converter_dataset(given["x"]):  # Keras would warn that it cannot shuffle one
            given["shuffle"] = False
        if self.options.has_other_bar and given["verbose"] != 2:
            given["verbose"] = 0
        boards = self.callbacks.of_kind(self.keras.api.callbacks.TensorBoard, self.callbacks.given)
        asking = next(filter(Profiler.is_asked_by, boards), None)
        if self._anyone(asking):
            self._profiler = Profiler(asking, self.workers, self.options.curves)
        self._metrics: list[tuple[Any, Any]] = []  # those of the epoch that is resumed

    def _between(self) -> list[object]:
        """A checkpoint holds the history, so that comes before our callback."""
        api = self.keras.api.callbacks
        found = [api.LambdaCallback(**self.options.hooks)] if self.options.hooks else []
        return found if self.callbacks.of_kind(api.History) else [*found, api.History()]

    def _hooks(self) -> dict[str, Callable[..., None]]:
        return {
            **super()._hooks(),
            "on_train_begin": self._on_train_begin,
            "on_epoch_begin": self._on_epoch_begin,
            "on_train_batch_begin": functools.partial(self._on_batch_begin, "train"),
            "on_train_batch_end": self._on_train_batch_end,
            "on_epoch_end": self._on_epoch_end,
        }

    @stopwatch.during(Work.TRACING)
    def supply(self, source: BatchSource) -> None:
        if self._training is not None:  # this one is for validation
            super().supply(source)
            return
        feed = self._training = self.feed(
            _inputs.of_source(self.keras, self.model, source), "train", source
        )
        if feed.data.endless and source.limit is None and not self.callbacks.given:
            raise ValueError("The dataset repeats for ever, so pass steps_per_epoch.")
        if is_recorded := self.options.checkpoints is not None:
            feed.steps.rehearse(self._function("train"))
            self._record = _recording.record(
                self.keras,
                self.model,
                self.described,
                feed.steps,
                _recording.inputs(self.keras, self.model, feed.data, source, self._given),
                self._given,
                self.options.warm_start,
            )
        self.start_warm(feed, "train", is_recorded)

    @property
    def _feed(self) -> Feed:
        assert self._training is not None
        return self._training

    def run(self, function: StepFunction, feed: Feed) -> Logs:
        if self._profiler is None or feed is not self._training:
            return super().run(function, feed)
        with self._profiler.around():
            return super().run(function, feed)

    def _on_train_begin(self, logs: object = None) -> None:
        stopwatch.switch(Work.CALLBACKS)
        params, options, feed = vars(self.callback)["params"], self.options, self._feed
        self._progress = Progress(self._given["initial_epoch"])
        self._loss_watch = LossWatch(feed.data, feed.steps)
        self._reporter = Reporter(
            params["epochs"], params["steps"], options.curves, options.has_other_bar
        )
        if options.checkpoints is not None:
            self._checkpoints = Checkpoints(
                replace(options.checkpoints, fit=next(options.fit_numbers)),
                replace(self._record, epochs=params["epochs"]),
                self.keras,
                self.model,
                feed.steps,
                self.callbacks.chosen,
                self.peers,
                feed.ids,
            )
            self._resume(self._checkpoints, params["epochs"])

    @stopwatch.during(Work.CHECKPOINTS)
    def _resume(self, checkpoints: Checkpoints, epochs: int) -> None:
        if (progress := checkpoints.resume()) is None:
            return
        self._progress, self._is_resumed, feed = progress, True, self._feed
        assert feed.source is not None
        taken = int(np.sum(feed.steps.position()["taken"]))
        epoch = epochs if progress.stopped else progress.epoch
        feed.source.resume(self.model, epoch, progress.step_in_epoch, taken)
        if progress.step_in_epoch:  # Keras is about to reset them
            self._metrics = [(v, v.numpy()) for v in self.keras.metric_state(self.model)]

    def _compare_rates(self) -> None:
        """A callback on one rank alone may have changed one."""
        if self.workers.count > 1:
            require_same(self.workers, learning_rates(self.keras, self.model))

    def _compare_weights(self, when: str) -> None:
        if self._feed.taken:
            require_no_drift(self.workers, self.keras.weights(self.model), when)

    def _on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        while self._metrics:
            variable, value = self._metrics.pop()
            variable.assign(value)
        self._progress.epoch, self._has_ended = epoch, False
        self._compare_rates()
        self._begin_epoch(self._feed, self._progress.step_in_epoch)

    def _on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        progress, feed, checkpoints, logs = (
            self._progress,
            self._feed,
            self._checkpoints,
            logs or {},
        )
        progress.step += feed.last_taken
        progress.step_in_epoch += feed.last_taken
        self._loss_watch.look_at(logs, progress.epoch + 1, progress.step_in_epoch)
        if self._stops("train"):
            return
        if (
            checkpoints is not None
            and checkpoints.is_due(progress.step, feed.last_taken)
            and not feed.steps.is_last(progress.step_in_epoch, feed.steps.position())
        ):
            checkpoints.save(progress)
        self._reporter.step_ended(progress, logs)

    def _end_training_steps(self) -> None:
        """Of an epoch. Validation and the user's callbacks may change what they used."""
        if not self._has_ended:
            self._has_ended = True
            self._feed.steps.end_epoch()
            if self._feed.source is not None and self._feed.source.restarts:
                self._feed.steps.end_pass()

    def _on_test_begin(self, logs: object = None) -> None:
        self._end_training_steps()
        super()._on_test_begin()

    def _on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        progress = self._progress
        self._end_training_steps()
        self._compare_weights(f"after epoch {epoch + 1}")
        self._compare_rates()
        progress.epoch, progress.step_in_epoch = epoch + 1, 0
        progress.stopped = self.model.stop_training = self._anyone(self.model.stop_training)
        self._reporter.epoch_ended(progress, logs or {})
        if self._checkpoints is not None:
            self._checkpoints.save(progress)

    @stopwatch.during(Work.OTHER)
    def finish(self) -> None:
        self.callbacks.publish_files()
        if self._checkpoints is not None:
            self._checkpoints.finish(self._progress)
            self._checkpoints = None
        self._anyone(False)  # the chief's files are complete before any rank goes on

    def close(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.abandon()
        if self._profiler is not None:
            self._profiler.close()
        self.keras.forget_resumption(self.model)
        super().close()

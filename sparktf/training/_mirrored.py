"""Child process: synchronous steps. Each announces, in passing, the size of the next batch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sparktf import _context
from sparktf.errors import DataError, SparkTFError
from sparktf.io import _pipeline
from sparktf.training import _batches, _replica, _tensorflow
from sparktf.training._collectives import Group
from sparktf.training._inputs import Input
from sparktf.training._keras import Keras3

# A batch is announced as one column of these for each replica.
_ROWS, _PRESENT, _FINGERPRINT = range(3)
_traced: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Steps:
    """One model's training or evaluation steps over one input."""

    def __init__(self, keras: Keras3, model: Any, data: Input, training: bool) -> None:
        self._keras, self._model, self._input, self._training = keras, model, data, training
        self._group = group = _tensorflow.group_of(model.distribute_strategy)
        self.workers, self.layout = group.workers, f"{group.workers.count} mirrored"
        if model.run_eagerly and group.size > 1:
            raise SparkTFError("run_eagerly=True works on one slot only. Debug with num_slots=1.")
        dataset = data.adapted.dataset
        self._spec = tf.nest.map_structure(_batches.any_size, dataset.element_spec)
        self._dataset = dataset.map(_announcer(group, data.own, dataset.element_spec)).prefetch(4)
        self._is_dense = all(type(spec) is tf.TensorSpec for spec in self._dataset.element_spec)
        self._origins = [origin for origin in _pipeline.origins(dataset) if origin.epochs]
        self._iterator: Any = None
        self._now: Any = None  # what all replicas have announced for the coming step
        self._passes = self._taken = 0
        self._last: dict[int, list[Any]] = {}
        self._first_epochs: list[int] = []
        self._run: Callable[..., Any] = self._step

    def build(self) -> None:
        """Trace the step, which creates whatever variables the model still lacks."""
        model = self._model
        if model.run_eagerly:
            return
        # compile() resets these attributes, and with them the trace.
        holder = model.make_train_function if self._training else model.make_test_function
        marker = "train_function" if self._training else "test_function"
        frozen = {id(layer) for layer in self._keras.layers(model) if not layer.trainable}
        key = (marker, repr(self._spec), frozenset(frozen))
        if getattr(model, marker) is None:
            holder()
        traces = _traced.setdefault(getattr(model, marker), {})
        if key not in traces:
            specs = tuple([self._spec] * len(self._group.devices))
            table = tf.TensorSpec([3, self._group.size])
            flat = [spec for spec in tf.nest.flatten(specs) if spec is not None]
            function = tf.function(self._step, autograph=False)
            with self._keras.as_compiled(model):
                traces[key] = function.get_concrete_function(table, table, *flat)
        self._run = traced = traces[key]
        if self._is_dense:  # checking the arguments would take a twentieth of a small step
            self._run = lambda *tensors: traced._call_flat(list(tensors), traced.captured_inputs)
        for weight in model.weights:
            variable = self._keras.variable(weight)
            if isinstance(variable, tf.Variable) and not isinstance(
                variable, tf.distribute.DistributedValues
            ):
                raise SparkTFError(
                    f"{variable.name} was created outside the strategy's scope. "
                    "Build and compile the model inside `with strategy.scope():`."
                )

    def _step(self, now: Any, upcoming: Any, *tensors: Any) -> Any:
        group, model, stream = self._group, self._model, iter(tensors)
        batches = [_batches.assemble(self._spec, stream) for _ in group.devices]
        name = "train" if self._training else "test"
        step = _tensorflow.converted(getattr(model, f"{name}_step"), self._keras.autograph)

        def on_replica() -> Any:
            local = tf.distribute.get_replica_context()._replica_id  # within this worker
            replica = _replica.Alone()
            if group.size > 1:
                replica = _replica.Replica(
                    group, name, group.first + local, batches[local], now[_ROWS]
                )
            with replica.active(), tf.variable_creator_scope(_tensorflow.create_eagerly):
                logs = step(batches[local])
                return replica.finish(
                    logs or {}, upcoming if local == 0 else tf.zeros_like(upcoming)
                )

        results = group.strategy.run(tf.autograph.experimental.do_not_convert(on_replica))
        return group.strategy.experimental_local_results(results)[0]

    def epoch(self, limit: int | None) -> Iterator[Callable[[], dict[str, Any]]]:
        """Each step, up to `limit` or the end of the data, as a function that gives its logs."""
        if self._iterator is None and limit != 0:
            self._open()
        done = 0
        while self._iterator is not None and done != limit:
            if self._counts[_ROWS].any():
                done += 1
                yield self._advance
            else:
                self._agree(self._fetch())

    def _advance(self) -> dict[str, Any]:
        # Many ops refuse an empty batch. A replica without rows repeats its last batch in place
        # of that, and all that it computes from it is masked out.
        tensors, width = [], len(self._tensors) // len(self._group.devices)
        for local in range(len(self._group.devices)):
            if self._counts[_ROWS, self._group.first + local] or local not in self._last:
                self._last[local] = self._tensors[local * width : (local + 1) * width]
            tensors += self._last[local]
        logs, self._now = self._run(self._now, self._fetch(), *tensors)
        self._agreed()
        return logs

    def close(self) -> None:
        """Abandon this pass."""
        if self._iterator is not None:
            self._iterator, self._taken = None, 0
            self._input.adapted.end()

    def _open(self, skip: int = 0) -> None:
        self._input.begin_pass(self._passes)
        self._first_epochs = [origin.epochs.epoch for origin in self._origins]
        for origin in self._origins:
            origin.check()
        self._iterator = iter(self._dataset.skip(skip) if skip else self._dataset)
        self._passes, self._taken = self._passes + 1, skip - 1
        self._agree(self._fetch())

    def _fetch(self) -> Any:
        _context.activity.phase = "loading"
        try:
            announcement, *self._tensors = self._next()
        except (
            StopIteration,
            tf.errors.OutOfRangeError,
        ):  # others may have more, so stand by with no rows
            empty = [
                _batches.no_rows(spec) for spec in tf.nest.flatten(self._spec) if spec is not None
            ]
            announcement, self._tensors = (
                tf.zeros([3, self._group.size]),
                empty * len(self._group.devices),
            )
        _context.activity.phase = "training"
        _context.activity.steps += 1
        return announcement

    def _next(self) -> Any:
        if not self._is_dense:
            return next(self._iterator)
        return tf.raw_ops.IteratorGetNext(
            iterator=self._iterator._iterator_resource,
            output_types=self._iterator._flat_output_types,
            output_shapes=self._iterator._flat_output_shapes,
        )

    def _agree(self, announcement: Any) -> None:
        self._now = tf.constant(self.workers.sum(announcement.numpy(), "batch"))
        self._agreed()

    def _agreed(self) -> None:
        self._counts: NDArray[np.float32] = self._now.numpy()
        self._taken += 1
        present, prints = self._counts[_PRESENT], self._counts[_FINGERPRINT]
        if not present.any():
            self.close()
        elif not self._input.own and (not present.all() or (prints != prints[0]).any()):
            odd = int(np.argmin(present) if not present.all() else np.argmax(prints != prints[0]))
            problem = (
                "has run out of batches" if not present.all() else "has other rows than rank 0"
            )
            raise DataError(
                f"At batch {self._taken + 1}, replica {odd} {problem}. Each worker takes its part "
                "of the same batch, so all must make the same dataset, in the same order.\n"
                "If each worker reads rows of its own, say so: use .shard(), or set the "
                "dataset's auto_shard_policy option to OFF."
            )

    def position(self) -> dict[str, Any]:
        if self._iterator is None:
            return {
                "passes": self._passes,
                "taken": 0,
                "epochs": [o.epochs.epoch for o in self._origins],
            }
        return {"passes": self._passes - 1, "taken": self._taken, "epochs": self._first_epochs}

    def seek(self, position: dict[str, Any]) -> None:
        shuffles = any("Shuffle" in type(s).__name__ for s in _pipeline.stages(self._dataset))
        for _ in range(position["passes"] * shuffles):  # tf.data reseeds for each iterator
            next(iter(self._input.adapted.dataset), None)
        for origin, epoch in zip(self._origins, position["epochs"], strict=False):
            origin.epochs.epoch = epoch
        self._passes = position["passes"]
        if position["taken"] and isinstance(position["taken"], int):
            self._open(position["taken"])

    def settle(self, logs: dict[str, Any]) -> dict[str, Any]:
        """The logs of the whole epoch, given the last step's."""
        return logs


def _announcer(group: Group, own: bool, structure: Any) -> Callable[..., Any]:
    local = len(group.devices)

    @tf.autograph.experimental.do_not_convert
    def announce(*parts: Any) -> tuple[Any, ...]:
        batch = tuple(parts) if type(structure) is tuple else parts[0]
        first, count = (0, local) if own else (group.first, group.size)
        slices = _batches.cut(batch, first, local, count)
        mark = 0 if own or group.workers.count == 1 else _batches.fingerprint(batch)
        columns = tf.cast(
            tf.stack([[_batches.rows_of(part), 1, mark] for part in slices], 1), tf.float32
        )
        announcement = tf.pad(columns, [[0, 0], [group.first, group.size - group.first - local]])
        return announcement, *(tensor for tensor in tf.nest.flatten(slices) if tensor is not None)

    return announce

"""Child process, on the chief: a thread for each worker has it take batches at its own pace."""

from __future__ import annotations

import queue
import threading
import types
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.distribute.coordinator import coordinator_context
from tensorflow.python.eager import context, executor

from sparktf import _context
from sparktf._checkpoints._variables import HashTable
from sparktf._compat._checking import Stock, replace
from sparktf._compat._flavour import Logs, Tensors, plain_variables
from sparktf._compat._patches import Patch
from sparktf._context import Phase
from sparktf._timing import Work, stopwatch
from sparktf._training.loop._call import StepFunction
from sparktf._training.loop._inputs import InputData
from sparktf._training.servers import _captured_datasets, _fusing
from sparktf._training.servers._worker_data import Parts, would_finish_last
from sparktf._training.step._captures import filled_hash_tables, variables_of
from sparktf._training.step._graph import Traced
from sparktf._training.workers._batches import any_size, assemble_batch, no_rows
from sparktf._training.workers._scope import WholeBatchReplica
from sparktf._training.workers._workers import Workers
from sparktf.errors import SparkTFError


@dataclass
class _Cursor:
    """A worker's place. Batches stay on the worker: the chief holds only handles."""

    part: int
    iterator: Any
    batches: list[list[Any]]  # the next two, so that the part's last is known before its step


class AsynchronousSteps:
    """Implements `Steps`."""

    workers = Workers()
    asks_to_stop = False

    def __init__(self, data: InputData, training: bool) -> None:
        self._input, self._training = data, training
        self._count = _context.placement.asynchronous_workers
        self.layout = f"{self._count} asynchronous"
        self._parts = Parts(data, self._count)
        self.length = self._parts.steps
        self._spec = tf.nest.map_structure(any_size, data.dataset.element_spec)
        self._flat = [spec for spec in tf.nest.flatten(self._spec) if spec is not None]
        self._passes = 0
        self._function: StepFunction | None = None  # that `_advance` was traced for
        self._unfused: Traced | None = None
        self._taken: list[int] = []  # by part; empty between passes
        self._is_sought = False
        self._stream: Generator[Logs, None, None] | None = None
        self._left: int | None = None  # the steps of this epoch, where the call sets them

    def _trace(self, function: StepFunction, fuses: bool) -> Any:
        if function.model.run_eagerly:
            raise SparkTFError("run_eagerly=True works on one mirrored slot only. Debug it there.")
        step = tf.function(lambda *tensors: self._step(function, fuses, tensors), autograph=False)
        return step.get_concrete_function(*self._flat)

    def rehearse(self, function: StepFunction) -> None:
        self._unfused = Traced(self._trace(function, fuses=False))

    @stopwatch.during(Work.TRACING)
    def _build(self, function: StepFunction) -> None:
        step, self._function = self._trace(function, fuses=True), function
        self._logs = tf.nest.flatten(step.structured_outputs)
        self._structure = step.structured_outputs
        if not all(log.shape.is_fully_defined() for log in self._logs):
            raise SparkTFError("The step returns a value whose shape varies. Return its mean.")

        def advance(iterator: tf.data.Iterator, *batch: tf.Tensor) -> tuple[tf.Tensor, ...]:
            """One call, and one small reply, for each step."""
            present, *upcoming = self._fetch(iterator)
            found = [present, *tf.nest.flatten(step(*batch))]
            report = tf.concat([tf.cast(tf.reshape(t, [-1]), tf.float64) for t in found], 0)
            return report, *upcoming

        iterator = tf.data.IteratorSpec(self._input.dataset.element_spec)
        with plain_variables():
            self._first = tf.function(self._fetch, autograph=False).get_concrete_function(iterator)
            traced = tf.function(advance, autograph=False)
            self._advance = traced.get_concrete_function(iterator, *self._flat)

    def _step(self, function: StepFunction, fuses: bool, tensors: Any) -> Logs:
        with WholeBatchReplica().active():
            logs = function.compute(assemble_batch(self._spec, iter(tensors))) or {}
        # A metric's result may have lost its shape, and is a scalar all the same.
        logs = tf.nest.map_structure(tf.convert_to_tensor, logs)
        logs = tf.nest.map_structure(
            lambda t: tf.reshape(t, []) if t.shape.rank is None else t, logs
        )
        logs = tf.nest.map_structure(tf.identity, logs)  # on the worker, so that they are fused too
        if fuses:
            _fusing.fuse(tf.compat.v1.get_default_graph())
        return logs

    def _fetch(self, iterator: tf.data.Iterator) -> list[Any]:
        optional = iterator.get_next_as_optional()
        present = optional.has_value()
        batch = tf.cond(
            present,
            lambda: [
                tensor for tensor in tf.nest.flatten(optional.get_value()) if tensor is not None
            ],
            lambda: [no_rows(spec) for spec in self._flat],
        )
        return [present, *tf.nest.flatten(batch)]

    def _open(self, taken: list[int] | None = None) -> None:
        self._input.begin_pass(self._passes)
        self._epochs = [origin.epochs.epoch for origin in self._parts.origins]
        for origin in self._parts.origins:
            origin.check()
            origin.epochs.epoch += 1
        if self._input.order is not None:
            self._parts.prepare()
        self._passes += 1
        self._taken = taken or [0] * self._parts.count
        self._unread = list(range(self._parts.count))
        self._cursors: list[_Cursor | None] = [None] * self._count
        self._done = [0] * self._count

    def rewind(self) -> None:
        if not self._is_sought:
            self.end_pass()

    def begin_epoch(self, steps_left: int | None) -> None:
        self.end_epoch()
        self._left = steps_left

    def ready(self, function: StepFunction) -> object:
        if function is not self._function:
            self.end_epoch()
            self._build(function)
        if self._stream is None:
            self._stream, self._is_sought = self._results(self._left), False
        self._upcoming = next(self._stream, None)
        if self._upcoming is None:
            self._stream = None
            return None
        return self._advance

    def take(self) -> Logs:
        assert self._upcoming is not None
        self._left = self._left and self._left - 1
        return self._upcoming

    def end_epoch(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None

    def _results(self, limit: int | None) -> Generator[Logs, None, None]:
        """Each step's logs. The workers begin no more than `limit` steps."""
        if not self._taken:
            self._open()
        self._budget, self._lock = limit, threading.Lock()
        self._wants_last_step, all_idle = self._count > 1, threading.Barrier(self._count)
        results: queue.Queue[Any] = queue.Queue(self._count)
        for worker in range(self._count):
            arguments = worker, results, all_idle
            threading.Thread(target=self._drive, args=arguments, daemon=True).start()
        running, activity = self._count, _context.activity
        try:
            while running:
                activity.phase, activity.steps = Phase.TRAINING, activity.steps + 1
                result = results.get()
                if isinstance(result, BaseException):
                    running = 0  # the others may wait for ever on whatever failed
                    raise result
                if result is None:
                    running -= 1
                else:
                    self._taken[result[0]] += 1
                    yield result[1]
        finally:
            with self._lock:
                self._budget = 0
            while running:
                result = results.get()
                running -= not isinstance(result, tuple)
        if not self._unread and not any(self._cursors):
            self._taken, self._cursors = [], []

    def _drive(self, worker: int, results: queue.Queue[Any], all_idle: threading.Barrier) -> None:
        device = f"/job:worker/replica:0/task:{worker}"
        own = executor.new_executor(enable_async=False, enable_streaming_enqueue=False)
        # Through this context, a step uses the worker's own copy of each lookup table.
        dispatch = coordinator_context.with_dispatch_context(
            types.SimpleNamespace(worker_index=worker)
        )
        if not self._training:
            _captured_datasets.hold_for_this_thread()
        held = None
        try:
            with context.executor_scope(own), dispatch, tf.device(device):
                while (cursor := self._cursor(worker, device)) and self._may_step():
                    if len(cursor.batches) == 1:
                        self._cursors[worker] = None
                    if self._holds_back(cursor):
                        held = cursor
                    else:
                        results.put(self._take_step(worker, cursor))
                all_idle.wait()
                if held is not None:
                    results.put(self._take_step(worker, held))
            results.put(None)
        except BaseException as error:
            results.put(error)
            all_idle.abort()

    def _holds_back(self, cursor: _Cursor) -> bool:
        """One step ends the epoch alone, so that the metrics in the last logs count every batch.

        It is the last that its part has in this epoch, so each part is still read in its order.
        """
        with self._lock:
            holds = self._wants_last_step and (len(cursor.batches) == 1 or self._budget == 0)
            self._wants_last_step &= not holds
            return holds

    def _take_step(self, worker: int, cursor: _Cursor) -> tuple[int, Logs]:
        report, *upcoming = self._advance(cursor.iterator, *cursor.batches.pop(0))
        values = report.numpy()
        self._done[worker] += 1
        if values[0]:
            cursor.batches.append(upcoming)
        return cursor.part, self._unpack(values[1:])

    def _cursor(self, worker: int, device: str) -> _Cursor | None:
        while self._cursors[worker] is None:
            with self._lock:
                shared = self._parts.are_shared
                mine = [part for part in self._unread if shared or part == worker]
                if not mine or (shared and would_finish_last(self._done, worker, len(mine))):
                    return None
                part = mine[0]
                self._unread.remove(part)
            iterator = self._parts.open(
                part, f"{device}/device:CPU:0", self._epochs, self._taken[part]
            )
            fetched = [self._first(iterator) for _ in range(2)]
            if batches := [batch for present, *batch in fetched if present.numpy()]:
                self._cursors[worker] = _Cursor(part, iterator, batches)
        return self._cursors[worker]

    def _may_step(self) -> bool:
        with self._lock:
            if self._budget == 0:
                return False
            self._budget = self._budget and self._budget - 1
            return True

    def _unpack(self, values: NDArray[np.float64]) -> Logs:
        edges = np.cumsum([log.shape.num_elements() for log in self._logs], dtype=int)
        parts = zip(np.split(values, edges), self._logs, strict=False)
        return tf.nest.pack_sequence_as(
            self._structure,
            [p.reshape(log.shape) if log.shape.rank else p.item() for p, log in parts],
        )

    def traced(self) -> Traced:
        if self._unfused is None:
            assert self._function is not None
            self.rehearse(self._function)
        assert self._unfused is not None
        return self._unfused

    def filled_tables(self) -> list[HashTable]:
        return filled_hash_tables(self.traced())

    def variables(self) -> list[tf.Variable]:
        return variables_of(self.traced().function)

    def anyone_asked_to_stop(self) -> bool:
        return False  # callbacks run on the chief alone

    def last_batches(self) -> list[Tensors]:
        return []

    def is_last(self, step_in_epoch: int, position: dict[str, Any]) -> bool:
        is_spent = not position["taken"] or position.get("is_spent", False)
        last = self._input.limit or self.length
        return step_in_epoch == last or (is_spent and last is None)

    def end_pass(self) -> None:
        self.end_epoch()
        self._taken, self._cursors = [], []

    close = end_pass

    def position(self) -> dict[str, Any]:
        if self._taken:
            is_spent = not self._unread and not any(self._cursors)
            place = {"passes": self._passes - 1, "taken": self._taken, "epochs": self._epochs}
            return {**place, "is_spent": is_spent}
        epochs = [origin.epochs.epoch for origin in self._parts.origins]
        return {"passes": self._passes, "taken": 0, "epochs": epochs}

    def seek(self, position: dict[str, Any]) -> None:
        for origin, epoch in zip(self._parts.origins, position["epochs"], strict=False):
            origin.epochs.epoch = epoch
        self._passes, taken = position["passes"], position["taken"]
        if isinstance(taken, list) and len(taken) == self._parts.count:
            self._open(taken)
            self._is_sought = True


def update_on_servers() -> None:
    @replace(Patch.UPDATE_ON_SERVER)
    def update(
        stock: Stock, extended: object, var: tf.Variable, *args: object, **kwargs: object
    ) -> object:
        with tf.device(var.device):
            return stock(extended, var, *args, **kwargs)

    @replace(Patch.ASSIGN_ON_SERVER)
    def assign(
        stock: Stock, variable: tf.Variable, value: tf.Tensor, *args: object, **kwargs: object
    ) -> tf.Variable:
        if tf.is_symbolic_tensor(value):
            increment = _increment(value, variable)
            if increment is not None and increment.shape.is_compatible_with(variable.shape):
                return variable.assign_add(increment)
        return stock(variable, value, *args, **kwargs)


def _increment(value: tf.Tensor, variable: tf.Variable) -> tf.Tensor | None:
    """What `value` adds to the variable, if it is the sum or difference of that and a tensor."""

    def origin(tensor: tf.Tensor) -> tf.Operation:
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        return tensor.op

    op = origin(value)
    handle = op.graph.capture(variable.handle)
    for at in range({"AddV2": 2, "Sub": 1}.get(op.type, 0)):
        read = origin(op.inputs[at])
        if read.type == "ReadVariableOp" and read.inputs[0] is handle:
            return -op.inputs[1] if op.type == "Sub" else op.inputs[1 - at]
    return None

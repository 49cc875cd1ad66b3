"""Child process: one replica's step, traced so that the user's code behaves as in one process.

While a `Replica` is current, `_tensorflow` sends it gradients, all-reduces and variable writes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from sparktf.errors import SparkTFError
from sparktf.training import _whole_batch
from sparktf.training._collectives import Channel, Group
from sparktf.training._exchange import Exchange, pack, unpack
from sparktf.training._whole_batch import Kind, WholeBatch

_thread = threading.local()


def current() -> Alone | None:
    return getattr(_thread, "replica", None)


def is_total(variable: Any) -> bool:
    """Whether each replica holds a part of the value, as with a metric's state."""
    return (
        variable.synchronization == tf.VariableSynchronization.ON_READ
        and variable.aggregation == tf.VariableAggregation.SUM
    )


class Alone:
    """A replica that needs nothing from others: the only one, or one applying summed gradients."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before, _thread.replica = current(), self
        try:
            yield
        finally:
            _thread.replica = before

    def gradient(self, stock: Callable[..., Any], tape: Any, target: Any, *args: Any) -> Any:
        return stock(tape, target, *args)

    def all_reduce(self, operation: str, value: Any) -> Any:
        return value

    def write(self, variable: Any, local: Any, method: str, value: Any) -> Any:
        """The value to write in place of `value`."""
        return value

    def finish(self, logs: Any, counters: Any) -> tuple[Any, Any]:
        return logs, counters


class Replica(Alone):
    def __init__(self, group: Group, name: str, index: int, batch: Any, rows: Any) -> None:
        self._share = tf.math.divide_no_nan(rows[index], tf.reduce_sum(rows))
        self._exchange = Exchange(Channel(group, name), index, group.size, rows[index] > 0)
        self._batch = WholeBatch(batch, self._share, self._sum)
        self._totals: dict[int, Any] = {}
        self._averages: dict[int, Any] = {}

    def _sum(self, tensor: Any) -> Any:
        return self._batch.same(self._exchange.all_reduce(tensor))

    def gradient(self, stock: Callable[..., Any], tape: Any, target: Any, *args: Any) -> Any:
        """The whole batch's gradients, so that clipping and optimizers need no changes."""
        sources, weights, unconnected = args
        targets = [tf.convert_to_tensor(part) for part in tf.nest.flatten(target)]
        weights = [None] * len(targets) if weights is None else tf.nest.flatten(weights)
        with contextlib.nullcontext() if tape._recording else tape:
            targets = [self._batch.estimate(part, fresh=True) for part in targets]
        for at, part in enumerate(targets):
            if self._batch.kind(part) < Kind.ROWS:
                weight = tf.ones_like(part) if weights[at] is None else weights[at]
                weights[at] = weight * tf.cast(self._share, part.dtype)
        found = tf.nest.flatten(stock(tape, targets, sources, weights, unconnected))
        dense, sparse = {}, {}
        for at, (gradient, source) in enumerate(zip(found, tf.nest.flatten(sources), strict=True)):
            if gradient is None or self._batch.kind(source) >= Kind.ROWS:
                continue
            if isinstance(gradient, tf.IndexedSlices):
                values = tf.ensure_shape(gradient.values, [None, *source.shape[1:]])
                found[at] = tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
                if self._batch.kind(gradient.indices) == Kind.SAME and values.shape[0]:
                    dense[at] = values  # such as position embeddings: the same rows everywhere
                else:
                    sparse[at] = found[at]
            else:
                dense[at] = tf.ensure_shape(gradient, source.shape)
        summed, joined = self._exchange.gradients(list(dense.values()), list(sparse.values()))
        for at, total in zip([*dense, *sparse], [*summed, *joined], strict=True):
            if at in dense and isinstance(found[at], tf.IndexedSlices):
                total = tf.IndexedSlices(total, found[at].indices, found[at].dense_shape)
            found[at] = total
            for part in tf.nest.flatten(total, expand_composites=True):
                if tf.is_symbolic_tensor(part):
                    self._batch.same(part)
        return tf.nest.pack_sequence_as(sources, found)

    def all_reduce(self, operation: str, value: Any) -> Any:
        def reduce(tensor: Any) -> Any:
            if self._batch.kind(tensor) == Kind.SAME:
                return tensor
            share = tf.cast(self._share, tensor.dtype)
            return self._sum(tensor if operation == "SUM" else tensor * share)

        return tf.nest.map_structure(reduce, value)

    def write(self, variable: Any, local: Any, method: str, value: Any) -> Any:
        if is_total(variable):
            self._totals[id(variable)] = local
            return self._add_to_total(local, method, tf.convert_to_tensor(value, local.dtype))
        parts = tf.nest.flatten(value, expand_composites=True)
        if all(self._batch.kind(part) == Kind.SAME for part in parts):
            return value
        if not (local.dtype.is_floating and method.startswith("assign")):
            raise SparkTFError(
                f"The step writes what it finds in its rows to {variable.name}, by {method} of "
                f"{local.dtype.name}, which workers cannot combine. Use a metric, or assign floats."
            )
        self._averages[id(variable)] = local
        return self._batch.estimate(value, exact=False)

    def _add_to_total(self, local: Any, method: str, value: Any) -> Any:
        before = None
        if method == "assign":
            before, value = split_sum(value, local)
            if value is None:
                raise SparkTFError(
                    f"A metric overwrites {local.name}, and workers can only add their states "
                    "together. Update it with assign_add."
                )
        if local.shape.rank == 0 and local.dtype.is_floating:
            value = self._batch.contribution(value)
        value = self._exchange.if_live(value)
        return value if before is None else before + value

    def finish(self, logs: Any, counters: Any) -> tuple[Any, Any]:
        """Sum all small values at once. Returns the logs of the whole batch, and the counters."""
        flat_logs = [tf.convert_to_tensor(log) for log in tf.nest.flatten(logs)]
        graph = tf.compat.v1.get_default_graph()
        totals = {graph.capture(v.handle).ref(): v.read_value() for v in self._totals.values()}

        def with_totals(values: dict[Any, Any]) -> list[Any]:
            def replacement(tensor: Any) -> Any:
                is_read = tensor.op.type == "ReadVariableOp"
                return values.get(tensor.op.inputs[0].ref()) if is_read else None

            done: dict[Any, Any] = {}
            return [
                _whole_batch.substitute(log, replacement, done)
                if self._batch.kind(log) == Kind.SAME and tf.is_symbolic_tensor(log)
                else log
                for log in flat_logs
            ]

        own = {
            at: self._exchange.if_live(self._batch.contribution(_as_float(log)))
            for at, log in enumerate(flat_logs)
            if Kind.SAME < self._batch.kind(log) < Kind.ROWS
            and (log.dtype.is_floating or log.dtype.is_integer)
        }
        own = {at: v if v.shape.is_fully_defined() else tf.reshape(v, []) for at, v in own.items()}
        averages = [
            self._exchange.if_live(v.read_value() * tf.cast(self._share, v.dtype))
            for v in self._averages.values()
        ]
        riders = [counters, *totals.values(), *own.values(), *averages]
        summed = iter(unpack(self._exchange.ride(pack(riders)), riders))
        counters = next(summed)
        flat_logs = with_totals({handle: next(summed) for handle in totals})
        for at in own:
            flat_logs[at] = next(summed)
        for variable in self._averages.values():
            variable.assign(next(summed))
        return tf.nest.pack_sequence_as(logs, flat_logs), counters


def _as_float(tensor: Any) -> Any:
    return tensor if tensor.dtype.is_floating else tf.cast(tensor, tf.float32)


def split_sum(value: Any, local: Any) -> tuple[Any, Any]:
    """The two sides of `local + increment`, which is how Keras 3 spells assign_add."""

    def origin(tensor: Any) -> Any:
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        return tensor.op

    op = origin(value)
    handle = op.graph.capture(local.handle)
    for at in range({"AddV2": 2, "Sub": 1}.get(op.type, 0)):
        read = origin(op.inputs[at])
        if read.type == "ReadVariableOp" and read.inputs[0] is handle:
            other = op.inputs[1 - at]
            return op.inputs[at], -other if op.type == "Sub" else other
    return None, None

"""Child process: the replica that the user's step is traced for. It is the only one it sees."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from sparktf._compat import Tensors

_thread = threading.local()


def current_replica() -> WholeBatchReplica | None:
    return getattr(_thread, "replica", None)


def is_in_step() -> bool:
    """Whether the op that is made now goes into a step, which the rewriter will read."""
    return getattr(_thread, "in_step", False) and not tf.executing_eagerly()


def is_total(variable: tf.Variable) -> bool:
    """Whether each replica holds a part of the value, as with a metric's state."""
    return (
        variable.synchronization == tf.VariableSynchronization.ON_READ
        and variable.aggregation == tf.VariableAggregation.SUM
    )


class WholeBatchReplica:
    """A replica that has the whole batch. While it is current, `_one_replica` hides the others."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before, _thread.replica = current_replica(), self
        try:
            yield
        finally:
            _thread.replica = before

    def gradients(self, found: Tensors, sources: Tensors) -> Tensors:
        return found

    def all_reduce(self, operation: str, value: Tensors) -> Tensors:
        return value

    def all_gather(self, value: Tensors, axis: int) -> Tensors:
        return value

    def replica_id(self) -> tf.Tensor:
        return tf.constant(0)


class StepContext(tf.distribute.ReplicaContext):
    """In place of `strategy.run`, which would trace the step once for each device."""

    def __init__(self, strategy: tf.distribute.Strategy, replica: WholeBatchReplica) -> None:
        super().__init__(strategy, 0)
        self._replica, self._local_replica_id = replica, 0

    def __enter__(self) -> None:
        super().__enter__()
        _thread.in_step = True

    def __exit__(self, *exception: object) -> None:
        _thread.in_step = False
        super().__exit__(*exception)

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return self._replica.replica_id()

    def all_gather(self, value: Tensors, axis: int, options: object = None) -> Tensors:
        return self._replica.all_gather(value, axis)

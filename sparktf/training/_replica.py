"""Child process: the replica that the user's step is traced for. It is the only one it sees."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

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
    """A replica that has the whole batch. While it is current, `_tensorflow` hides the strategy."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before, _thread.replica = current(), self
        try:
            yield
        finally:
            _thread.replica = before

    def gradients(self, found: Any, sources: Any) -> Any:
        return found

    def all_reduce(self, operation: str, value: Any) -> Any:
        return value

    def all_gather(self, value: Any, axis: int) -> Any:
        return value

    def replica_id(self) -> Any:
        return tf.constant(0)


class Context(tf.distribute.ReplicaContext):
    """In place of `strategy.run`, which would trace the step once for each device."""

    def __init__(self, strategy: Any, replica: Alone) -> None:
        super().__init__(strategy, 0)
        self._replica, self._local_replica_id = replica, 0

    @property
    def replica_id_in_sync_group(self) -> Any:
        return self._replica.replica_id()

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        return self._replica.all_gather(value, axis)

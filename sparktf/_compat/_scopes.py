"""Any process with TensorFlow: which strategy is in force, and leaving it for a while."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from sparktf._compat._types import Model

_STACKS = ("_distribution_strategy_stack", "_variable_creator_stack", "_resource_creator_stack")
_thread = threading.local()


@contextlib.contextmanager
def reading_locally() -> Iterator[None]:
    """Read variables with no collective, so that one rank can save or predict on its own."""
    before, _thread.local = is_reading_locally(), True
    try:
        yield
    finally:
        _thread.local = before


def is_reading_locally() -> bool:
    return getattr(_thread, "local", False)


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    held = {name: getattr(graph, name) for name in _STACKS}
    for name, stack in held.items():
        setattr(graph, name, collections.defaultdict(list) if isinstance(stack, dict) else [])
    before, _thread.outside = is_outside(), True
    try:
        with reading_locally():
            yield
    finally:
        for name, stack in held.items():
            setattr(graph, name, stack)
        _thread.outside = before


def is_outside() -> bool:
    return getattr(_thread, "outside", False)


def is_distributed(model: Model) -> bool:
    name = type(model.distribute_strategy).__name__
    return not is_outside() and name != "_DefaultDistributionStrategy"


def is_on_servers() -> bool:
    return isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)

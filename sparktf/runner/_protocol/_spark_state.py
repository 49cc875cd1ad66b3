"""Barrier task and child process: carrying Spark's context, broadcasts and accumulators across."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyspark import BarrierTaskContext, Broadcast, SparkFiles, TaskContext, accumulators

# How to reach the JVM's barrier service. Spark 4 renamed the first.
_CONNECTION = ("_port", "_conn_info", "_secret")
_broadcasts: list[Any] = []


@dataclass(frozen=True)
class SparkState:
    context: dict[str, Any] | None
    connection: dict[str, Any]
    files: str | None
    broadcasts: list[tuple[str | None, Any]]


def capture_spark_state(broadcasts: Sequence[Any]) -> SparkState:
    context = TaskContext.get()
    paths = [None if context is None else getattr(shared, "_path", None) for shared in broadcasts]
    return SparkState(
        None if context is None else dict(vars(context)),
        {
            key: getattr(BarrierTaskContext, key)
            for key in _CONNECTION
            if key in vars(BarrierTaskContext)
        },
        SparkFiles._root_directory,
        [(path, None if path else b.value) for path, b in zip(paths, broadcasts, strict=True)],
    )


def restore_spark_state(state: SparkState) -> None:
    if state.context is not None:
        for key, value in state.connection.items():
            setattr(BarrierTaskContext, key, value)
        context = BarrierTaskContext._getOrCreate()
        vars(context).update(state.context)
        TaskContext._setTaskContext(context)
        SparkFiles._root_directory, SparkFiles._is_running_on_worker = state.files, True
    for path, value in state.broadcasts:
        _broadcasts.append(Broadcast(path=path or ""))
        if path is None:
            _broadcasts[-1]._value = value


def restored_broadcast(index: int) -> Any:
    return _broadcasts[index]


def accumulator_values() -> bytes:
    """What was added to each since the last call."""
    added = {}
    for key, one in accumulators._accumulatorRegistry.items():
        added[key], one._value = one._value, one.accum_param.zero(one._value)
    return pickle.dumps(added)


def add_to_accumulators(targets: Sequence[Any], data: bytes) -> None:
    values = pickle.loads(data)
    for target in targets:
        if target.aid in values:
            target.add(values[target.aid])

"""Child process: which worker this is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sparktf.errors import SparkTFError


@dataclass(frozen=True)
class WorkerContext:
    """A process's place in a run. `attempt` counts restarts, from 0."""

    rank: int
    world_size: int
    role: str = "worker"
    is_chief: bool = False
    attempt: int = 0


current: WorkerContext | None = None


def context() -> WorkerContext:
    """Return this worker's rank, world size, role and attempt. Call it inside `train_fn`."""
    if current is None:
        raise SparkTFError(
            "sparktf.context() was called outside a run. "
            "Call it inside the function that you pass to runner.run()."
        )
    return current


@dataclass
class Activity:
    """What this process is doing, for the task that watches it for stalls."""

    phase: str = "starting"  # see runner._verdict.Status
    steps: int = 0
    waiting: bool = False  # for other ranks, but not inside TensorFlow
    report: Callable[[Mapping[str, Any]], None] = lambda message: None


activity = Activity()

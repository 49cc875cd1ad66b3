"""Any process: which worker this is. Only a child process is one."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


class Role(str, enum.Enum):
    """What a task does in a run. The values are TensorFlow's names for its jobs."""

    CHIEF = "chief"
    WORKER = "worker"
    PS = "ps"
    EVALUATOR = "evaluator"


class Phase(str, enum.Enum):
    """How far a child has come. It goes back and forth between LOADING and TRAINING."""

    STARTING = "starting"
    LOADING = "loading"
    TRAINING = "training"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True)
class WorkerContext:
    """A process's place in a run.

    Attributes:
        rank: Its number, from 0. A Spark task has one process, or one for each of its GPUs.
        world_size: The number of processes, without the evaluator.
        role: "worker" or "evaluator"; under parameter servers `train_fn` runs on the "chief".
        is_chief: Whether this is rank 0, whose result `run` returns.
        attempt: The number of restarts so far.
    """

    rank: int
    world_size: int
    role: str = "worker"
    is_chief: bool = False
    attempt: int = 0


@dataclass(frozen=True)
class Placement:
    """What reading and training must know of how the run lies on the cluster."""

    shares: int | None = None  # with `min_slots`: the workers of a run that has all its slots
    asynchronous_workers: int = 0
    #: The run began under format 1 or 2 of checkpoints, and must go on in their order of rows.
    has_released_order: bool = False


current: WorkerContext | None = None
placement = Placement()
#: For each Vocabulary that this worker has had, a function that gives its ids.
vocabularies: list[Callable[[], Any]] = []
#: The FeatureSpecs of the datasets that this worker has made, by their JSON.
feature_specs: dict[str, Any] = {}


def context() -> WorkerContext:
    """Return this worker's rank, world size, role and attempt. Outside a run it is rank 0 of 1."""
    return current or WorkerContext(0, 1, is_chief=True)


#: What a process may wait for, in place of a certain rank.
ANY_RANK, DRIVER = -1, -2


@dataclass(frozen=True)
class EpochProgress:
    """What the chief tells the driver of a call of `fit`."""

    text: str
    epoch: float
    epochs: int
    epoch_ended: bool
    losses: dict[str, float]


@dataclass
class Activity:
    """What this process is doing, for the task that watches it for stalls."""

    phase: Phase = Phase.STARTING
    steps: int = 0
    waits_for: int | None = None  # outside the communicator, which tells of its own waits
    report: Callable[[EpochProgress], None] = lambda progress: None

    @contextlib.contextmanager
    def waiting_for(self, whom: int) -> Iterator[None]:
        self.waits_for = whom
        try:
            yield
        finally:
            self.waits_for = None


activity = Activity()

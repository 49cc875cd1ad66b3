"""Any process: all messages of a run, and which failure is the cause and what follows from it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sparktf._context import Phase, Role

#: Starts a line of a child's output that says whose lines follow, such as "trial 3".
LABEL_MARK = "\x00sparktf-label "
#: What a rank may ask of Optuna's trial, besides the methods that suggest a value.
TRIAL_METHODS = ("report", "should_prune", "set_user_attr", "set_constraint")
TRIAL_ATTRIBUTES = ("number", "params", "distributions", "user_attrs", "datetime_start")


class FailureKind(str, enum.Enum):
    """Causes come before the failures that they set off."""

    SETUP = "setup"  # the task or TensorFlow could not start
    SLOTS = "slots"  # Spark did not run all tasks at once
    USER = "user"  # train_fn raised, or returned while others wait for it
    RESULT = "result"  # its result cannot go to the driver
    STORAGE = "storage"  # S3 or HDFS failed, in a way that may pass
    KILLED = "killed"  # the child died
    STALL = "stall"
    LOST = "lost"  # the task or its executor is gone
    PEER = "peer"  # a collective failed, usually because another rank did
    EVALUATOR = "evaluator"

    @property
    def is_restartable(self) -> bool:
        kinds = FailureKind
        return self in (kinds.STORAGE, kinds.KILLED, kinds.STALL, kinds.LOST, kinds.PEER)


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    rank: int | None
    message: str
    frames: Sequence[Sequence[Any]] = ()  # file, line number, function and source text
    traceback: str = ""
    time: float = 0.0

    def redacted(self, redact: Callable[[str], str]) -> Failure:
        frames = [(*frame[:3], redact(frame[3])) for frame in self.frames]
        message, traceback = redact(self.message), redact(self.traceback)
        return replace(self, message=message, traceback=traceback, frames=frames)


@dataclass
class Outcome:
    rank: int
    host: str
    failure: Failure | None = None
    log_tail: list[str] = field(default_factory=list)
    heard: bool = True  # whether its output reached the driver
    evaluations: list[bytes] = field(default_factory=list)
    result: bytes = b""
    times: dict[str, float] = field(default_factory=dict)  # as the child's stopwatch gives them
    losses: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # of each epoch


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    found = [failure for failure in failures if failure is not None]
    return min(found, key=lambda f: (list(FailureKind).index(f.kind), f.time), default=None)


class Decision(enum.Enum):
    FINISH = enum.auto()
    RESTART = enum.auto()
    SHRINK = enum.auto()  # and start again, which does not count as a restart
    GIVE_UP = enum.auto()


def decide(failure: Failure | None, restarts: int, most: int, may_shrink: bool = False) -> Decision:
    """The retry policy of a run, of a work item, and of the start of a pool's workers."""
    if failure is None or failure.kind == FailureKind.EVALUATOR:
        return Decision.FINISH
    if failure.kind == FailureKind.SLOTS and may_shrink:  # the function has not begun
        return Decision.SHRINK
    if failure.kind.is_restartable and restarts < most:
        return Decision.RESTART
    return Decision.GIVE_UP


# Between a child and its task. The child also sends a `Failure` and `EpochProgress`.


@dataclass(frozen=True)
class Heartbeat:
    phase: Phase
    waits_for: int | None
    frames: Sequence[Sequence[Any]]
    position: object  # changes whenever the child moves on
    times: dict[str, float]


@dataclass(frozen=True)
class Evaluated:
    result: bytes
    summary: str


@dataclass(frozen=True)
class Accumulated:
    added: bytes


class Order(enum.Enum):
    """From the task, as one byte."""

    TRAINED = b"t"
    EXIT = b"x"


# Output, from a task to the driver. With it go `EpochProgress` and the evaluator's `Failure`.


@dataclass(frozen=True)
class OutputOf:
    rank: int
    host: str


@dataclass(frozen=True)
class Printed:
    lines: Sequence[str]
    stream: str = "stdout"
    label: str | None = None


@dataclass(frozen=True)
class Bar:
    text: str


# The rendezvous, between a task and the driver. It answers with a `Gathered` or a `Failure`.


@dataclass(frozen=True)
class Claim:
    rank: int  # the task's first


@dataclass(frozen=True)
class Gather:
    text: str


@dataclass(frozen=True)
class Gathered:
    texts: list[str]


class Presence(enum.Enum):
    ALIVE = enum.auto()
    LEFT = enum.auto()


# Statuses, between each rank's supervisor and task 0.


@dataclass(frozen=True)
class Status:
    role: Role = Role.WORKER
    phase: Phase = Phase.STARTING
    silent: float = 0.0  # seconds since the process last gave a sign of life
    idle: float = 0.0  # seconds since it last used the processor, moved on, sent or received
    waits_for: int | None = None  # a rank, ANY_RANK or DRIVER
    frames: Sequence[Sequence[Any]] = ()

    @property
    def has_ended(self) -> bool:
        return self.phase in (Phase.DONE, Phase.FAILED)


@dataclass(frozen=True)
class Report:
    rank: int
    status: Status
    failure: Failure | None


@dataclass(frozen=True)
class Verdict:
    is_trained: bool = False
    must_stop: bool = False
    cause: Failure | None = None


# Work items, between a child and the pool: the trials of `map` and `tune`, or groups of rows.


@dataclass(frozen=True)
class Ready:
    rank: int
    host: str


@dataclass(frozen=True)
class WorkItem:
    """The pool sends None in its place when it has no more."""

    number: int
    label: str
    keywords: bytes | None = None  # pickled. None for a trial of a study


@dataclass(frozen=True)
class Began:
    pass


@dataclass(frozen=True)
class Call:
    """Of a method of Optuna's trial."""

    pickled: bytes


@dataclass(frozen=True)
class Reply:
    pickled: bytes  # the value and the error


@dataclass(frozen=True)
class ResultPart:
    data: bytes


@dataclass(frozen=True)
class Ended:
    failure: Failure | None = None
    pruned: str | None = None  # the reason
    has_grown: bool = False  # the process, so that a new one should take its place

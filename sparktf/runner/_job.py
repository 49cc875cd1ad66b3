"""Any process: what the driver tells the tasks, and what they answer."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparktf._context import WorkerContext
from sparktf.io._feed import SpillSource

CHIEF, WORKER, PS, EVALUATOR = "chief", "worker", "ps", "evaluator"


@dataclass(frozen=True)
class Options:
    """What every runner takes."""

    env: Mapping[str, str] = field(repr=False)
    startup_timeout: float
    stall_timeout: float
    max_restarts: int
    checkpoint_dir: str | None
    checkpoint_every: int | None
    tensorboard: str | None
    exact: bool = True


@dataclass(frozen=True)
class Topology:
    """The role and the number of GPUs of each task. Task 0 is the chief."""

    roles: tuple[str, ...]
    gpus: tuple[int, ...]
    share_gpu: bool = False
    gpu_resource: str = "gpu"

    def ranks(self, role: str) -> list[int]:
        return [rank for rank, other in enumerate(self.roles) if other == role]

    def context(self, rank: int, attempt: int) -> WorkerContext:
        size = len(self.roles) - self.roles.count(EVALUATOR)
        return WorkerContext(rank, size, self.roles[rank], rank == 0, attempt)

    def tf_config(self, rank: int, addresses: Sequence[str]) -> str:
        cluster = {
            role: [addresses[other] for other in self.ranks(role)]
            for role in dict.fromkeys(self.roles)
            if role != EVALUATOR
        }
        role = self.roles[rank]
        task = {"type": role, "index": self.ranks(role).index(rank)}
        return json.dumps({"cluster": cluster, "task": task})


@dataclass(frozen=True)
class Job:
    topology: Topology
    options: Options
    custom_strategy: bool
    payload: Any  # bytes for the children, behind _spark.Shared
    modules: Any  # a zip of the user's modules, likewise
    frames: Mapping[str, SpillSource]
    inherited_env: Mapping[str, str]
    run_id: str
    seed: int
    secret: bytes = field(repr=False)
    max_result_bytes: int = 0
    broadcasts: Sequence[Any] = ()
    accumulators: Sequence[Any] = ()
    driver_path: Sequence[str] = ()
    driver: tuple[str, int] | None = None
    echo: bool = False  # repeat output in the executor's own log
    attempt: int = 0


@dataclass(frozen=True)
class Failure:
    """`kind` is one of `_verdict.PRECEDENCE`."""

    kind: str
    rank: int | None
    message: str
    frames: Sequence[Sequence[Any]] = ()  # file, line number, function and source text
    traceback: str = ""
    time: float = 0.0


@dataclass
class Outcome:
    rank: int
    host: str
    failure: Failure | None = None
    log_tail: list[str] = field(default_factory=list)
    heard: bool = True  # whether its output reached the driver
    evaluations: list[bytes] = field(default_factory=list)
    result: bytes = b""


def accepted_keywords(function: Callable[..., Any], names: Iterable[str]) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return [name for name in names if takes_any or name in parameters]

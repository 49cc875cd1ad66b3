"""Any process: what the driver tells the tasks, and a task its child."""

from __future__ import annotations

import functools
import inspect
import json
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pyspark import (
    Accumulator,
    BarrierTaskContext,
    Broadcast,
    SparkFiles,
    TaskContext,
    accumulators,
)

from sparktf._checkpoints._files import Entry
from sparktf._comm._connection import Key
from sparktf._context import Role, WorkerContext
from sparktf._options import Options
from sparktf._platform.hadoop import Settings
from sparktf._platform.jobs import Shared
from sparktf._tracking._driver import Tracking
from sparktf.io._reading._sharding import deal
from sparktf.io._reading._spill import SpillSource
from sparktf.runner._protocol._coordinator import Address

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


@dataclass(frozen=True)
class Topology:
    """The role and the number of GPUs of each task.

    A task starts one process for each of its GPUs, or else one. Ranks number the processes, and
    rank 0 is the chief.
    """

    roles: tuple[Role, ...]
    gpus: tuple[int, ...]
    share_gpu: bool = False
    gpu_resource: str = "gpu"
    asks_for_gpu: bool = False  # its stage asks for one for each task, whatever the settings say
    shares: int | None = None  # with `min_slots`: the workers of a run that has all its slots

    @functools.cached_property
    def tasks(self) -> list[int]:
        """The task of each rank."""
        return [task for task, count in enumerate(self.gpus) for _ in range(count or 1)]

    @property
    def has_servers(self) -> bool:
        return Role.PS in self.roles

    @property
    def uses_nccl(self) -> bool:
        """Unless the tasks then find that two of them have one card, which NCCL refuses."""
        is_mirrored = not self.has_servers and len(self.ranks(Role.WORKER)) > 1
        return is_mirrored and self.gpus[0] > 0 and not self.share_gpu

    def role_of(self, rank: int) -> Role:
        return self.roles[self.tasks[rank]]

    def ranks_of(self, task: int) -> range:
        first = self.tasks.index(task)
        return range(first, first + (self.gpus[task] or 1))

    def first_ranks(self) -> list[int]:
        """Of each task."""
        return [self.tasks.index(task) for task in range(len(self.roles))]

    def ranks(self, role: Role) -> list[int]:
        return [rank for rank, task in enumerate(self.tasks) if self.roles[task] == role]

    def peers_of(self, rank: int) -> list[int]:
        """The ranks that share a communicator with this one, itself among them."""
        is_mirrored = not self.has_servers and self.role_of(rank) == Role.WORKER
        return self.ranks(Role.WORKER) if is_mirrored else [rank]

    def shares_of(self, rank: int) -> range:
        """The shares of the rows that a rank reads. Only workers have any."""
        workers = self.ranks(Role.WORKER)
        if rank not in workers:
            return range(0)
        return deal(self.shares or len(workers), len(workers), workers.index(rank))

    def shrunk_to(self, tasks: int) -> Topology:
        """With fewer workers, for so many tasks in all."""
        workers = [task for task, role in enumerate(self.roles) if role == Role.WORKER]
        dropped = workers[::-1][: len(self.roles) - tasks]
        kept = [task for task in range(len(self.roles)) if task not in dropped]
        return replace(
            self, roles=tuple(self.roles[n] for n in kept), gpus=tuple(self.gpus[n] for n in kept)
        )

    def context(self, rank: int, attempt: int) -> WorkerContext:
        size = len(self.tasks) - self.roles.count(Role.EVALUATOR)
        return WorkerContext(rank, size, self.role_of(rank).value, rank == 0, attempt)

    def tf_config(self, rank: int, addresses: Sequence[str]) -> str:
        cluster = {
            role: [addresses[other] for other in self.ranks(role)]
            for role in dict.fromkeys(self.roles)
            if role != Role.EVALUATOR
        }
        role = self.role_of(rank)
        task = {"type": role, "index": self.ranks(role).index(rank)}
        return json.dumps({"cluster": cluster, "task": task})


@dataclass(frozen=True)
class Pruning:
    """Which of an epoch's logs a trial reports. None picks one that suits the direction."""

    monitor: str | None
    maximize: bool


@dataclass(frozen=True)
class Work:
    """How a child treats the work items that it takes from a pool."""

    pruning: Pruning | None = None
    is_stored: bool = False  # the results are kept for a later call
    is_plain: bool = False  # Keras is left as it is, and the pool is in the child's own task


@dataclass(frozen=True)
class Job:
    topology: Topology
    options: Options
    payload: Shared | None  # the pickled functions. A child reads them from a file
    modules: Shared | None  # a zip of the user's modules, likewise
    frames: Mapping[str, SpillSource]
    inherited_env: Mapping[str, str]
    run_id: str
    seed: int
    key: Key
    hadoop: Settings = field(default_factory=Settings)
    max_result_bytes: int = 0
    result_folder: str | None = None  # for a result that is larger
    warm_entry: Entry | None = None  # the checkpoint in `options.warm_start`
    task_cpus: int | None = None  # None where a worker may use its part of the whole host
    broadcasts: Sequence[Broadcast[Any]] = ()
    accumulators: Sequence[Accumulator[Any]] = ()
    driver_path: Sequence[str] = ()
    coordinator: Address | None = None  # the driver's, for this attempt
    has_executors: bool = False  # with logs and folders of their own
    attempt: int = 0
    has_barrier: bool = False
    tracking: Tracking = field(default_factory=Tracking)
    in_notebook: bool = False
    launched: float = 0.0  # the driver's time at the start of this attempt
    work: Work | None = None  # None for one call of the function
    call_id: str = ""  # of this call of `run`, which its restarts keep
    has_released_order: bool = False  # see `Placement`
    is_on_one_host: bool = False
    needs_encryption: bool = False  # so TensorFlow's own traffic is refused

    @property
    def is_plain(self) -> bool:
        return self.work is not None and self.work.is_plain

    def secrets(self) -> list[str]:
        """What is kept out of logs and errors, besides the values of `env=`."""
        return [*self.hadoop.secrets(), *self.tracking.secrets()]


def accepted_keywords(function: Callable[..., Any], names: Iterable[str]) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return [name for name in names if takes_any or name in parameters]


class Place(NamedTuple):
    """Where a rank can be reached. Only TensorFlow's server, if there is one, uses `tf_port`."""

    host: str
    port: int
    tf_port: int

    @property
    def tf_address(self) -> str:
        return f"{self.host}:{self.tf_port}"


@dataclass(frozen=True)
class ChildSetup:
    """What a task leaves in a file for its child."""

    job: Job
    rank: int
    frames: Mapping[str, SpillSource]
    spark: SparkState
    places: Sequence[Place]  # of all ranks
    listening: int | None  # the descriptor of the communicator's socket
    uses_nccl: bool

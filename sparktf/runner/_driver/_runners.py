"""Driver: the public runners."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import itertools
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyspark import SparkContext
from pyspark.sql import SparkSession

from sparktf._checks import seconds, whole_number
from sparktf._context import Role
from sparktf._platform import paths, sessions, storage
from sparktf.errors import ClusterError
from sparktf.runner._driver import _cluster, _gpus, _run
from sparktf.runner._protocol import Options, Topology
from sparktf.runner._task import RESERVED_VARIABLES

Result = TypeVar("Result")
Evaluator = Callable[..., Any]
STARTUP_TIMEOUT = 300.0
STALL_TIMEOUT = 300.0

_log = logging.getLogger("sparktf")


class _TooFewGpus(ClusterError, ValueError):
    """A ValueError too, as in spark-tensorflow-distributor."""


def _text(path: storage.PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


def _checked(given: Options, has_evaluator: bool) -> Options:
    for name, value in given.env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env must map strings to strings, and {name!r} does not.")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env has a name or value that no system allows, at {name!r}.")
        if name in RESERVED_VARIABLES:
            raise ValueError(f"env cannot set {name}: the runner sets it for each worker.")
    every = given.checkpoint_every
    if every is not None:
        every = whole_number("checkpoint_every", every)
        if given.checkpoint_dir is None and not has_evaluator:
            raise ValueError("checkpoint_every needs a checkpoint_dir to save to.")
    if not isinstance(given.exact, bool):
        raise TypeError(f"exact must be True or False, not {given.exact!r}.")
    above = given.shard_tables_above
    return dataclasses.replace(
        given,
        shard_tables_above=None if above is None else whole_number("shard_tables_above", above, 0),
        env=dict(given.env),
        startup_timeout=seconds("startup_timeout", given.startup_timeout),
        stall_timeout=seconds("stall_timeout", given.stall_timeout),
        max_restarts=whole_number("max_restarts", given.max_restarts, minimum=0),
        checkpoint_every=every,
    )


class _Runner(abc.ABC):
    _custom_strategy = False

    def __init__(self, given: Options, evaluator: Evaluator | None, tensorboard_host: str) -> None:
        if evaluator is not None and not callable(evaluator):
            raise TypeError(f"evaluator must be a function, not {type(evaluator).__name__}.")
        self._options = _checked(given, evaluator is not None)
        self._evaluator = evaluator
        self._tensorboard_host = tensorboard_host
        #: What `evaluator` returned in the last run, oldest checkpoint first.
        self.evaluations: list[Any] = []
        if not _log.hasHandlers():
            handler = logging.StreamHandler(sys.stderr)
            # TensorFlow may give the root logger a handler later, and each line would show twice.
            handler.addFilter(lambda _: not logging.getLogger().handlers)
            _log.addHandler(handler)
        if _log.level == logging.NOTSET:
            _log.setLevel(logging.INFO)

    def _locate_folders(self) -> None:
        """Once there is a session, whose default file system says what a bare path means."""
        folders = {name: getattr(self._options, name) for name in ("checkpoint_dir", "tensorboard")}
        found: dict[str, Any] = {
            name: paths.to_continue(path) for name, path in folders.items() if path is not None
        }
        if self._options.warm_start is not None:
            found["warm_start"] = paths.to_read(self._options.warm_start)
            if found["warm_start"] == found.get("checkpoint_dir"):
                raise ValueError(
                    "warm_start names another run's folder. Give this run a new checkpoint_dir."
                )
        self._options = dataclasses.replace(self._options, **found)

    @abc.abstractmethod
    def _plan(self) -> _run.Plan: ...

    @abc.abstractmethod
    def _session(self) -> SparkSession: ...

    @property
    def sc(self) -> SparkContext:
        """The SparkContext. Spark Connect has none."""
        return self._session().sparkContext

    def get_num_tasks(self) -> int:
        """The number of Spark tasks that a run needs at once, the evaluator's included."""
        return len(self._plan().topology.roles)

    def run(self, train_fn: Callable[..., Result], **kwargs: Any) -> Result:
        """Run `train_fn(**kwargs)` and return the chief's result.

        A DataFrame among the keywords arrives as an object with `dataset()` and `len()`.
        """
        if not callable(train_fn):
            raise TypeError(f"train_fn must be a function, not {type(train_fn).__name__}.")
        self.evaluations = []
        with contextlib.ExitStack() as cleanup:
            run = _run.Run(self._plan(), self._options, self._custom_strategy, cleanup)
            run.prepare(train_fn, self._evaluator, kwargs, self._tensorboard_host)
            return run.execute(self.evaluations)

    def _topology(self, roles: list[Role], gpus: list[int], amount: float, name: str) -> Topology:
        if self._evaluator is not None:
            roles, gpus = [*roles, Role.EVALUATOR], [*gpus, int(amount > 0)]
        return Topology(tuple(roles), tuple(gpus), 0 < amount < 1, name)


class MirroredStrategyRunner(_Runner):
    """Trains synchronously: every slot computes its part of each batch, on the same weights.

    Args:
        num_slots: GPUs in all, or on CPUs the number of workers.
        local_mode: Run in one process on the driver's host, on the driver's GPUs.
        use_gpu: None uses GPUs where Spark schedules them.
        gpu_resource_name: Spark's name for the GPU resource.
        use_custom_strategy: `train_fn` creates its own strategy, from `TF_CONFIG`.
        env: Environment variables for the workers. Their values are kept out of logs.
        startup_timeout: Seconds to wait for slots, and then for the workers to meet.
        stall_timeout: Seconds that a rank may be frozen, or keep the others waiting idly.
        max_restarts: How often to start again after losing a process or an executor.
        checkpoint_dir: Where `fit` saves its state, and resumes from.
        checkpoint_every: Steps between checkpoints, besides the one that ends each epoch.
        evaluator: `evaluator(checkpoint, **kwargs)` runs on checkpoints, in a task of its own.
        tensorboard: A log folder. TensorBoard serves it during the run, on `tensorboard_host`.
        exact: False runs the step on each slot's own rows, and averages gradients and logs.
        min_slots: Start, and restart, with as few as this where the cluster has no more.
            `num_slots` still decides which rows each batch holds.
        shard_tables_above: Bytes. The rows of a larger Embedding, and its optimizer's state, are
            divided among the slots.
        warm_start: Another run's `checkpoint_dir`, whose weights and optimizer state this run
            starts from. A table grows with its vocabulary.
    """

    def __init__(
        self,
        *,
        num_slots: int,
        local_mode: bool = False,
        use_gpu: bool | None = None,
        gpu_resource_name: str = "gpu",
        use_custom_strategy: bool = False,
        env: Mapping[str, str] | None = None,
        startup_timeout: float = STARTUP_TIMEOUT,
        stall_timeout: float = STALL_TIMEOUT,
        max_restarts: int = 0,
        checkpoint_dir: storage.PathLike | None = None,
        checkpoint_every: int | None = None,
        evaluator: Evaluator | None = None,
        tensorboard: storage.PathLike | None = None,
        tensorboard_host: str = "127.0.0.1",
        exact: bool = True,
        min_slots: int | None = None,
        shard_tables_above: int | None = None,
        warm_start: storage.PathLike | None = None,
    ) -> None:
        options = Options(
            env=env or {},
            startup_timeout=startup_timeout,
            stall_timeout=stall_timeout,
            max_restarts=max_restarts,
            checkpoint_dir=_text(checkpoint_dir),
            checkpoint_every=checkpoint_every,
            tensorboard=_text(tensorboard),
            exact=exact,
            shard_tables_above=shard_tables_above,
            warm_start=_text(warm_start),
        )
        super().__init__(options, evaluator, tensorboard_host)
        self._num_slots = whole_number("num_slots", num_slots)
        self._min_slots = None if min_slots is None else whole_number("min_slots", min_slots)
        if (self._min_slots or 0) > self._num_slots:
            raise ValueError(f"min_slots={min_slots} must not be above num_slots={num_slots}.")
        if local_mode and min_slots is not None:
            raise ValueError("Local mode has no workers to lose. Leave out min_slots.")
        self._local_mode, self._use_gpu, self._resource = local_mode, use_gpu, gpu_resource_name
        self._custom_strategy = use_custom_strategy
        if local_mode and evaluator is not None:
            raise ValueError("An evaluator needs a Spark task of its own. Pass local_mode=False.")
        if not local_mode:
            self._plan()
        self._locate_folders()

    def _session(self) -> SparkSession:
        return sessions.session(self._num_slots + (self._evaluator is not None))

    def _plan(self) -> _run.Plan:
        asked = f"num_slots={self._num_slots}"
        if self._local_mode:
            addresses = self._driver_gpus()
            gpus = [self._num_slots if addresses else 0]
            return _run.Plan(
                self._topology([Role.WORKER], gpus, 0, self._resource), asked, None, addresses
            )
        spark = self._session()
        amount = _cluster.gpus_per_task(spark, self._use_gpu, self._resource)
        gpus = _gpus.spread_slots(self._num_slots, amount) if amount else [0] * self._num_slots
        topology = self._topology([Role.WORKER] * len(gpus), gpus, amount, self._resource)
        if self._min_slots is None:
            return _run.Plan(topology, asked, spark)
        slots = itertools.accumulate(count or 1 for count in gpus)
        spare = sum(count >= self._min_slots for count in slots) - 1
        return _run.Plan(
            dataclasses.replace(topology, shares=len(gpus)),
            f"min_slots={self._min_slots}",
            spark,
            fewest_tasks=len(topology.roles) - spare,
        )

    def _driver_gpus(self) -> list[str]:
        spark, found = sessions.existing_session(), []
        if self._use_gpu is not False:
            known = (
                {} if spark is None or sessions.is_connect(spark) else spark.sparkContext.resources
            )
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            resource = known.get(self._resource)
            found = list(resource.addresses) if resource else _gpus.local_addresses(visible)
        if len(found) < self._num_slots and (found or self._use_gpu):
            raise _TooFewGpus(
                f"num_slots={self._num_slots} in local mode needs as many GPUs on the driver, and "
                f"Spark and nvidia-smi report {len(found)}.\nPass fewer slots or use_gpu=False, "
                f"or set spark.driver.resource.{self._resource}.amount."
            )
        if not found and self._num_slots > 1:
            raise ValueError(
                f"Local mode on CPUs is one process, so num_slots={self._num_slots} cannot be "
                "used. Pass num_slots=1, or local_mode=False."
            )
        return found


class ParameterServerRunner(_Runner):
    """Trains asynchronously: `train_fn` runs on a chief, and each worker takes whole batches.

    Args:
        num_workers: The tasks that read data and compute gradients.
        num_ps: The tasks that hold the weights. They use no GPU.

    The other arguments are those of `MirroredStrategyRunner`.
    """

    def __init__(
        self,
        *,
        num_workers: int,
        num_ps: int = 1,
        use_gpu: bool | None = None,
        env: Mapping[str, str] | None = None,
        startup_timeout: float = STARTUP_TIMEOUT,
        stall_timeout: float = STALL_TIMEOUT,
        max_restarts: int = 0,
        checkpoint_dir: storage.PathLike | None = None,
        checkpoint_every: int | None = None,
        evaluator: Evaluator | None = None,
        tensorboard: storage.PathLike | None = None,
        tensorboard_host: str = "127.0.0.1",
    ) -> None:
        options = Options(
            env=env or {},
            startup_timeout=startup_timeout,
            stall_timeout=stall_timeout,
            max_restarts=max_restarts,
            checkpoint_dir=_text(checkpoint_dir),
            checkpoint_every=checkpoint_every,
            tensorboard=_text(tensorboard),
        )
        super().__init__(options, evaluator, tensorboard_host)
        self._workers = whole_number("num_workers", num_workers)
        self._servers = whole_number("num_ps", num_ps)
        self._use_gpu = use_gpu
        self._plan()
        self._locate_folders()

    def _session(self) -> SparkSession:
        return sessions.session(1 + self._workers + self._servers + (self._evaluator is not None))

    def _plan(self) -> _run.Plan:
        spark = self._session()
        amount = _cluster.gpus_per_task(spark, self._use_gpu, "gpu")
        roles = [Role.CHIEF, *[Role.WORKER] * self._workers, *[Role.PS] * self._servers]
        gpus = [int(amount > 0 and role == Role.WORKER) for role in roles]
        asked = f"num_workers={self._workers} with num_ps={self._servers} and a chief"
        return _run.Plan(self._topology(roles, gpus, amount, "gpu"), asked, spark)

"""Driver: the public runners."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pyspark import SparkContext
from pyspark.sql import SparkSession

from sparktf._checks import whole_number
from sparktf._context import Role
from sparktf._options import STALL_TIMEOUT, STARTUP_TIMEOUT, Options, path_text
from sparktf._platform import paths, quiet, sessions, storage
from sparktf._platform.backends import backend_of
from sparktf.errors import ClusterError, TrainingError
from sparktf.runner._driver import _cluster, _trials
from sparktf.runner._driver._preparation import Plan, Preparation, check_call, converted
from sparktf.runner._driver._report import RunReport, Times
from sparktf.runner._driver._run import Run
from sparktf.runner._driver._trials import TrialJobs
from sparktf.runner._protocol._job import Topology

Result = TypeVar("Result")
Evaluator = Callable[..., Any]


class Runner(abc.ABC):
    #: Where the time of the last `run`, `map` or `tune` went, even of one that failed.
    report: RunReport | None = None

    def __init__(self, given: Options, evaluator: Evaluator | None) -> None:
        if evaluator is not None and not callable(evaluator):
            raise TypeError(f"evaluator must be a function, not {type(evaluator).__name__}.")
        self._options = given.checked()
        if given.checkpoint_every and given.checkpoint_dir is None and evaluator is None:
            raise ValueError("checkpoint_every needs a checkpoint_dir to save to.")
        self._evaluator = evaluator
        #: What `evaluator` returned in the last run, oldest checkpoint first.
        self.evaluations: list[Any] = []
        quiet.show_own_log()

    def _locate_folders(self) -> None:
        """Once there is a session, whose default file system says what a bare path means."""
        folders = {name: getattr(self._options, name) for name in ("checkpoint_dir", "tensorboard")}
        found: dict[str, Any] = {
            name: paths.to_url(path) for name, path in folders.items() if path is not None
        }
        if self._options.warm_start is not None:
            found["warm_start"] = paths.to_url(self._options.warm_start)
            if found["warm_start"] == found.get("checkpoint_dir"):
                raise ValueError(
                    "warm_start names another run's folder. Give this run a new checkpoint_dir."
                )
        self._options = dataclasses.replace(self._options, **found)

    @abc.abstractmethod
    def _plan(self) -> Plan: ...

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
        check_call("run", train_fn, **kwargs)
        self.evaluations = []
        with self._timed() as (cleanup, times):
            preparation = Preparation(self._plan(), self._options, cleanup)
            run = Run(preparation, train_fn, self._evaluator, kwargs)
            return run.execute(self.evaluations, times)

    def run_here(self, fn: Callable[..., Result], /, **kwargs: Any) -> Result:
        """Call `fn(**kwargs)` in this process, as plain Keras on all rows, for a debugger.

        A DataFrame among the keywords arrives as a converter. No option of the runner applies.
        """
        check_call("run_here", fn, **kwargs)
        cleanup = contextlib.ExitStack()
        result = fn(**converted(kwargs, cleanup))
        cleanup.close()  # after an exception, the rows stay for a debugger that looks back
        return result

    @contextlib.contextmanager
    def _timed(self) -> Iterator[tuple[contextlib.ExitStack, Times]]:
        self.report, times = None, Times()
        try:
            with contextlib.ExitStack() as cleanup:
                yield cleanup, times
        finally:
            self.report = times.report()

    def _topology(self, roles: list[Role], gpus: list[int], amount: float, name: str) -> Topology:
        if self._evaluator is not None:
            roles, gpus = [*roles, Role.EVALUATOR], [*gpus, int(amount > 0)]
        return Topology(tuple(roles), tuple(gpus), 0 < amount < 1, name)


class _TooFewGpus(ClusterError, ValueError):
    """A ValueError too, as in spark-tensorflow-distributor."""


class MirroredStrategyRunner(Runner):
    """Trains synchronously: every slot computes its part of each batch, on the same weights.

    Args:
        num_slots: GPUs in all, or on CPUs the number of workers.
        local_mode: Run on the driver's host: one process, or one for each of the driver's GPUs.
        use_gpu: None uses GPUs where Spark schedules them.
        gpu_resource_name: Spark's name for the GPU resource.
        use_custom_strategy: `train_fn` creates its own strategy. Only the models that it makes
            in that strategy's scope are trained by all workers together.
        env: Environment variables for the workers. Their values are kept out of logs.
        startup_timeout: Seconds to wait for slots, and then for the workers to meet.
        stall_timeout: Seconds that a rank may be frozen, or keep the others waiting idly.
            Outside a step it gets three times as long, and so does a run that is all idle.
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
        compression: "bfloat16" sums large gradients in that type, which halves their bytes and
            keeps two to three of their digits.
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
        compression: str | None = None,
    ) -> None:
        options = Options(
            env=env or {},
            startup_timeout=startup_timeout,
            stall_timeout=stall_timeout,
            max_restarts=max_restarts,
            checkpoint_dir=path_text(checkpoint_dir),
            checkpoint_every=checkpoint_every,
            tensorboard=path_text(tensorboard),
            tensorboard_host=tensorboard_host,
            use_custom_strategy=use_custom_strategy,
            exact=exact,
            shard_tables_above=shard_tables_above,
            warm_start=path_text(warm_start),
            compression=compression,
        )
        super().__init__(options, evaluator)
        self._num_slots = whole_number("num_slots", num_slots)
        self._min_slots = None if min_slots is None else whole_number("min_slots", min_slots)
        if (self._min_slots or 0) > self._num_slots:
            raise ValueError(f"min_slots={min_slots} must not be above num_slots={num_slots}.")
        if local_mode and min_slots is not None:
            raise ValueError("Local mode has no workers to lose. Leave out min_slots.")
        self._local_mode, self._use_gpu, self._resource = local_mode, use_gpu, gpu_resource_name
        if local_mode and evaluator is not None:
            raise ValueError("An evaluator needs a Spark task of its own. Pass local_mode=False.")
        if not local_mode:
            self._plan()
        self._locate_folders()

    def _session(self) -> SparkSession:
        return sessions.session(self._num_slots + (self._evaluator is not None))

    def map(
        self,
        fn: Callable[..., Result],
        trials: Iterable[Mapping[str, Any]],
        slots_per_trial: int = 1,
        **data: Any,
    ) -> list[Result | TrainingError]:
        """Run `fn(**trial, **data)` for each dict in `trials`, several at once, on all rows.

        The results come in the order of `trials`, with a `TrainingError` for one that failed.
        With `checkpoint_dir`, a trial that has finished before is not run again.

        Args:
            slots_per_trial: The slots that train each trial's model together.
            data: The keywords of every trial. A DataFrame among them is converted once.
        """
        with self._trial_jobs(slots_per_trial) as jobs:
            return _trials.run_all(jobs, fn, trials, data)

    @contextlib.contextmanager
    def _trial_jobs(self, slots_per_trial: int) -> Iterator[TrialJobs]:
        slots = whole_number("slots_per_trial", slots_per_trial)
        if slots > self._num_slots:
            raise ValueError(
                f"slots_per_trial={slots} must not be above num_slots={self._num_slots}."
            )
        if self._evaluator is not None or self._options.checkpoint_every is not None:
            raise ValueError(
                "A trial takes no checkpoints, so it can have no evaluator and no "
                "checkpoint_every. Use a runner without them."
            )
        whole, one = self._plan(), self._plan_for(slots, None)
        tasks = len(one.topology.roles)
        at_once = (
            self._num_slots // slots if self._local_mode else len(whole.topology.roles) // tasks
        )
        fewest = at_once * tasks if whole.fewest_tasks is None else max(whole.fewest_tasks, tasks)
        plan = dataclasses.replace(one, asked=whole.asked, fewest_tasks=fewest)
        options = dataclasses.replace(self._options, checkpoint_dir=None)
        with self._timed() as (cleanup, times):
            preparation = Preparation(plan, options, cleanup)
            folder = self._options.checkpoint_dir
            yield TrialJobs(preparation, at_once, slots, times, folder)

    def _plan(self) -> Plan:
        return self._plan_for(self._num_slots, self._min_slots)

    def _plan_for(self, num_slots: int, min_slots: int | None) -> Plan:
        asked = f"num_slots={num_slots}"
        if self._local_mode:
            addresses = self._driver_gpus()
            gpus = [num_slots if addresses else 0]
            return Plan(
                self._topology([Role.WORKER], gpus, 0, self._resource), asked, None, addresses
            )
        spark = self._session()
        tasks = self._num_slots + (self._evaluator is not None)
        asks = _cluster.asks_for_whole_gpus(spark, self._use_gpu, self._resource, tasks)
        amount = 1 if asks else _cluster.gpus_per_task(spark, self._use_gpu, self._resource)
        gpus = _cluster.spread_slots(num_slots, amount) if amount else [0] * num_slots
        topology = self._topology([Role.WORKER] * len(gpus), gpus, amount, self._resource)
        topology = dataclasses.replace(topology, asks_for_gpu=asks)
        if min_slots is None:
            return Plan(topology, asked, spark)
        slots = itertools.accumulate(count or 1 for count in gpus)
        spare = sum(count >= min_slots for count in slots) - 1
        return Plan(
            dataclasses.replace(topology, shares=num_slots),
            f"min_slots={min_slots}",
            spark,
            fewest_tasks=len(topology.roles) - spare,
        )

    def _driver_gpus(self) -> list[str]:
        spark = sessions.existing_session()
        found: list[str] = []
        if self._use_gpu is not False:
            scheduled = spark and backend_of(spark).driver_gpus(self._resource)
            found = scheduled or _cluster.local_addresses(os.environ.get("CUDA_VISIBLE_DEVICES"))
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


class ParameterServerRunner(Runner):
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
            checkpoint_dir=path_text(checkpoint_dir),
            checkpoint_every=checkpoint_every,
            tensorboard=path_text(tensorboard),
            tensorboard_host=tensorboard_host,
        )
        super().__init__(options, evaluator)
        self._workers = whole_number("num_workers", num_workers)
        self._servers = whole_number("num_ps", num_ps)
        self._use_gpu = use_gpu
        self._plan()
        self._locate_folders()

    def _session(self) -> SparkSession:
        return sessions.session(1 + self._workers + self._servers + (self._evaluator is not None))

    def _plan(self) -> Plan:
        spark = self._session()
        amount = _cluster.gpus_per_task(spark, self._use_gpu, "gpu")
        roles = [Role.CHIEF, *[Role.WORKER] * self._workers, *[Role.PS] * self._servers]
        gpus = [int(amount > 0 and role == Role.WORKER) for role in roles]
        asked = f"num_workers={self._workers} with num_ps={self._servers} and a chief"
        return Plan(self._topology(roles, gpus, amount, "gpu"), asked, spark)

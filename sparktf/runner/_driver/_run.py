"""Driver: one call of `runner.run`, from its checks through any restarts to its result."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import os
import pickle
import re
import secrets
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import SparkSession

from sparktf._checkpoints import Entry, RunRecord, entries, finish_run, newest, open_run
from sparktf._context import Role
from sparktf._models import from_bytes, read_result
from sparktf._platform import (
    dataframes,
    folders,
    hadoop,
    jobs,
    sessions,
    shipping,
    storage,
)
from sparktf.errors import DataError, TrainingError
from sparktf.io import make_spark_converter
from sparktf.io._reading import SpillSource
from sparktf.runner._driver import _cluster, _elastic, _errors, _launch, _routing, _tensorboard
from sparktf.runner._driver._payload import Payload
from sparktf.runner._protocol import (
    FailureKind,
    Job,
    Options,
    Outcome,
    StoredResult,
    Topology,
    accepted_keywords,
    first_cause,
)
from sparktf.runner._task import driver_variables

_log = logging.getLogger("sparktf")
_PORT_RETRIES = 2


@dataclass(frozen=True)
class Plan:
    topology: Topology
    asked: str  # the user's arguments, for errors
    spark: SparkSession | None  # None in local mode
    driver_gpus: Sequence[str] = ()
    fewest_tasks: int | None = None  # with `min_slots`


class Run:
    def __init__(
        self, plan: Plan, options: Options, custom_strategy: bool, cleanup: contextlib.ExitStack
    ) -> None:
        self._plan, self._options, self._custom_strategy = plan, options, custom_strategy
        self._cleanup = cleanup

    def prepare(
        self,
        train_fn: Callable[..., Any],
        evaluator: Callable[..., Any] | None,
        kwargs: Mapping[str, Any],
        tensorboard_host: str,
    ) -> None:
        spark, topology = self._plan.spark, self._plan.topology
        _check_signature(train_fn, kwargs)
        hadoop.refresh(spark)
        warm_entry = self._warm_entry()
        frames = {name: df for name, df in kwargs.items() if dataframes.is_dataframe(df)}
        plain = {name: value for name, value in kwargs.items() if name not in frames}
        if spark is None:
            for name in list(frames):
                plain[name] = make_spark_converter(frames.pop(name))
                self._cleanup.callback(plain[name].delete)
        else:
            _cluster.check_encryption(spark)
            _cluster.warn_of_memory_limit(spark)
        sources = {name: SpillSource.like(df) for name, df in frames.items()}
        # The evaluator has a pickle of its own, so that it does not rebuild train_fn's models.
        parts: dict[str, object] = {"train": (train_fn, plain)}
        if evaluator is not None:
            parts["evaluator"] = (
                evaluator,
                {k: plain[k] for k in accepted_keywords(evaluator, plain)},
            )
        payload = Payload(parts)
        if spark is not None:
            self._wait_for_slots()
            shipping.prepare(spark)
            copied = accepted_keywords(evaluator, frames) if evaluator else []
            self._frames = [(df, name in copied) for name, df in frames.items()]
        run_id, seed = self._open_checkpoints(evaluator is not None)
        one_host = spark is None or sessions.on_one_host(spark)
        master = "local" if spark is None else sessions.setting(spark, "spark.master") or ""
        self._job = Job(
            topology=topology,
            options=self._options,
            custom_strategy=self._custom_strategy,
            payload=self._share(pickle.dumps(payload.parts)),
            modules=self._share(shipping.user_modules()),
            frames=sources,
            inherited_env=driver_variables(),
            run_id=run_id,
            seed=seed,
            secret=secrets.token_bytes(32),
            hadoop=hadoop.current,
            max_result_bytes=0 if spark is None else _max_result_bytes(spark),
            result_folder=self._result_folder(),
            warm_entry=warm_entry,
            task_cpus=None if spark is None else _cluster.task_cpus(spark),
            broadcasts=payload.broadcasts,
            accumulators=payload.accumulators,
            driver_path=[os.path.abspath(folder) for folder in sys.path] if one_host else [],
            echo=not _cluster.is_local_threads(master),
        )
        if self._options.tensorboard is not None:
            self._require_shared(self._options.tensorboard, "tensorboard")
            self._cleanup.enter_context(
                _tensorboard.serve(self._options.tensorboard, tensorboard_host)
            )

    def _warm_entry(self) -> Entry | None:
        """A run that resumes from its own checkpoints can do without those that it began with."""
        url, own = self._options.warm_start, self._options.checkpoint_dir
        if url is None or (own is not None and entries(own) and not entries(url)):
            return None
        return newest(url, "warm_start")

    def _result_folder(self) -> str | None:
        """Nothing is written there unless the result is large."""
        spark, parent = self._plan.spark, self._options.checkpoint_dir
        if spark is None or sessions.on_one_host(spark):
            local = self._cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="sparktf-result-")
            )
            return storage.absolute(local)
        with contextlib.suppress(OSError, DataError):
            if (parent := parent or folders.shared_folder(spark)) is not None:
                url = f"{parent}/.sparktf-result-{uuid.uuid4().hex}"
                self._cleanup.callback(_remove_quietly, url)
                return url
        return None

    def _share(self, data: bytes) -> jobs.Shared:
        shared = jobs.Shared(self._plan.spark, data)
        self._cleanup.callback(shared.release)
        return shared

    def _wait_for_slots(self) -> None:
        plan = self._plan
        if plan.spark is not None:
            tasks = plan.fewest_tasks or len(plan.topology.roles)
            resource = plan.topology.gpu_resource
            asked = plan.asked + " and an evaluator" * (Role.EVALUATOR in plan.topology.roles)
            _cluster.wait_for_slots(
                plan.spark, tasks, asked, resource, self._options.startup_timeout
            )

    def _require_shared(self, url: str, argument: str) -> None:
        spark = self._plan.spark
        if spark is not None and not sessions.on_one_host(spark):
            probe = f"{url}/.sparktf-{uuid.uuid4().hex}"
            try:
                remedy = f"Pass {argument}= a folder on S3, HDFS or a shared mount."
                folders.require_shared(spark, probe, remedy)
            finally:
                _remove_quietly(probe)

    def _open_checkpoints(self, needed: bool) -> tuple[str, int]:
        """The run's id and seed: those of the unfinished run in `checkpoint_dir`, if any."""
        spark, url = self._plan.spark, self._options.checkpoint_dir
        if url is not None:
            self._require_shared(url, "checkpoint_dir")
        elif needed and spark is not None:
            with folders.new_folder(spark, folders.parent_folder(spark, None)) as url:
                self._cleanup.callback(folders.remove, url)
            self._options = replace(self._options, checkpoint_dir=url)
        fresh = RunRecord(uuid.uuid4().hex[:12], secrets.randbits(31))
        record = fresh if url is None else open_run(url, fresh)
        return record.id, record.seed

    def execute(self, evaluations: list[Any]) -> Any:
        plan, restarts, port_retries = self._plan, 0, 0
        gpus = sum(plan.topology.gpus)
        _log.info(
            "sparktf: training on %s, in %s.",
            f"{gpus} GPUs" if gpus else "CPUs",
            f"{len(plan.topology.roles)} Spark tasks" if plan.spark else "local mode",
        )
        while True:
            outcomes = self._attempt(replace(self._job, attempt=restarts))
            evaluations += [from_bytes(data) for o in outcomes for data in o.evaluations]
            failure = first_cause(outcome.failure for outcome in outcomes)
            if failure is None or failure.kind == FailureKind.EVALUATOR:
                break
            error = _errors.to_error(failure, outcomes, restarts)
            if (
                failure.kind == FailureKind.PORT
                and not self._custom_strategy
                and port_retries < _PORT_RETRIES
            ):
                port_retries += 1  # train_fn has not begun, so this is no restart
            elif failure.kind.is_restartable and restarts < self._options.max_restarts:
                restarts += 1
            else:
                raise error
            _log.warning("sparktf: restarting. %s", str(error).splitlines()[0])
            self._wait_for_slots()
        result = _load_result(outcomes[0])
        if self._options.checkpoint_dir is not None:
            finish_run(self._options.checkpoint_dir)
        if failure is not None:
            note = "(the evaluator; training finished, and this error's .result has its result)"
            error = _errors.to_error(
                replace(failure, message=f"{note} {failure.message}"), outcomes, 0
            )
            assert isinstance(error, TrainingError)
            error.result = result
            raise error
        return result

    def _attempt(self, job: Job) -> list[Outcome]:
        plan, spark = self._plan, self._plan.spark
        if spark is None:
            return _launch.on_driver(job, plan.driver_gpus)
        most = len(plan.topology.roles)
        fewest = plan.fewest_tasks or most
        while True:
            tasks = _elastic.free_slots(spark, fewest, most, job) if fewest < most else most
            topology = plan.topology.shrunk_to(tasks)
            if topology != plan.topology:
                _log.warning(
                    "sparktf: there is room for %d of the %d tasks, so they share all the rows.",
                    *(tasks, len(plan.topology.roles)),
                )
            partitions = _routing.route(spark, self._frames, topology)
            outcomes = _launch.in_spark(spark, replace(job, topology=topology), partitions)
            failure = first_cause(outcome.failure for outcome in outcomes)
            if tasks == fewest or failure is None or failure.kind != FailureKind.SLOTS:
                return outcomes
            most = tasks - 1  # slots went after they were counted. train_fn has not begun


def _remove_quietly(url: str) -> None:
    with contextlib.suppress(OSError, DataError):
        storage.remove(url)


def _check_signature(train_fn: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(train_fn, follow_wrapped=False).bind(**kwargs)
    except ValueError:
        pass  # a built-in, with no signature to check
    except TypeError as error:
        raise TypeError(f"run() cannot call train_fn with {sorted(kwargs)}: {error}.") from None


def _load_result(chief: Outcome) -> Any:
    try:
        result = read_result(io.BytesIO(chief.result))
        if not isinstance(result, StoredResult):
            return result
        if storage.exists(result.url):
            return result.load()
    except Exception as error:
        raise TrainingError(
            f"Rank 0 returned a result that the driver cannot load: {error!r}\n"
            "The driver needs the same packages as the workers; `sparktf doctor` compares them.",
            0,
            chief.host,
        ) from error
    raise TrainingError(
        f"Rank 0 wrote its large result to {result.url}, which the driver does not see.\n"
        f"Set {folders.CACHE_DIR_SETTING} to a folder on S3, HDFS or a shared mount.",
        0,
        chief.host,
    )


def _max_result_bytes(spark: SparkSession) -> int:
    text = (sessions.setting(spark, "spark.driver.maxResultSize") or "1g").strip().lower()
    match = re.fullmatch(r"(\d+)([kmgtp]?)b?", text)
    return int(match[1]) << 10 * " kmgtp".index(match[2] or " ") if match else 0

"""Driver: the checks before a launch, and the job and function that the tasks are given."""

from __future__ import annotations

import contextlib
import inspect
import io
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

from pyspark import RDD, Accumulator, Broadcast, SparkContext
from pyspark.sql import SparkSession

from sparktf._checkpoints._files import Entry, RunRecord, entries, newest, open_run
from sparktf._context import Role
from sparktf._models._pickling import Pickler
from sparktf._options import Options
from sparktf._platform import (
    dataframes,
    folders,
    hadoop,
    installed,
    jobs,
    sessions,
    shipping,
    storage,
)
from sparktf._tracking._driver import driver_tracking
from sparktf.errors import ClusterError, DataError
from sparktf.io import make_spark_converter
from sparktf.io._reading._pipeline import is_converter_dataset
from sparktf.io._reading._spill import SpillSource
from sparktf.runner._driver import _cluster, _console, _tensorboard
from sparktf.runner._protocol._job import Job, Topology, restored_broadcast
from sparktf.runner._task._environment import driver_variables


class CannotSend(ClusterError, TypeError):
    """The function holds something that exists only on the driver."""


class Payload(Pickler):
    """Keeps broadcasts and accumulators aside: Spark must see them in the task itself."""

    def __init__(self, parts: Mapping[str, object]) -> None:
        buffer = io.BytesIO()
        super().__init__(buffer)
        self.broadcasts: list[Any] = []
        self.accumulators: list[Any] = []
        self.parts: dict[str, bytes] = {}
        try:
            for name, value in parts.items():
                self.dump(value)
                self.parts[name] = buffer.getvalue()
                self.clear_memo()
                buffer.truncate(buffer.seek(0))
        except CannotSend as error:
            raise error.with_traceback(None) from None
        except Exception as error:
            raise CannotSend(
                f"train_fn, or an argument of it, cannot be sent to the workers: {error}\n"
                "Create that object inside train_fn."
            ) from None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Broadcast):
            self.broadcasts.append(value)
            return restored_broadcast, (len(self.broadcasts) - 1,)
        if isinstance(value, Accumulator) and value not in self.accumulators:
            self.accumulators.append(value)
        elif dataframes.is_dataframe(value):
            raise CannotSend(
                f"train_fn uses a DataFrame with the columns {value.columns[:8]}, and a DataFrame "
                "exists only on the driver.\nCall sparktf.make_spark_converter(df) outside "
                "train_fn and use the converter, or pass it as a keyword: run(train_fn, train=df)."
            )
        elif isinstance(value, (RDD, SparkContext)) or type(value).__name__ == "SparkSession":
            raise CannotSend(
                f"train_fn uses a {type(value).__name__}, which exists only on the driver.\n"
                "Prepare the data outside train_fn, with sparktf.make_spark_converter(df)."
            )
        elif is_converter_dataset(value):
            raise CannotSend(
                "train_fn uses a dataset that was made on the driver.\n"
                "Call converter.dataset(...) inside train_fn, so that each worker gets its share."
            )
        return super().reducer_override(value)


@dataclass(frozen=True)
class Plan:
    topology: Topology
    asked: str  # the user's arguments, for errors
    spark: SparkSession | None  # None in local mode
    driver_gpus: Sequence[str] = ()
    fewest_tasks: int | None = None  # with `min_slots`


class Preparation:
    """What it sets up lasts as long as `cleanup`."""

    def __init__(self, plan: Plan, options: Options, cleanup: contextlib.ExitStack) -> None:
        self.plan, self.options, self.cleanup = plan, options, cleanup
        hadoop.refresh(plan.spark)
        self._warm_start = self._warm_entry()
        if plan.spark is not None:
            if plan.topology.has_servers or plan.topology.uses_nccl:
                sender = "parameter servers" if plan.topology.has_servers else "NCCL"
                _cluster.refuse_plain_traffic(plan.spark, sender)
            _cluster.warn_of_memory_limit(plan.spark)

    def job(self, payload: Payload, frames: Mapping[str, SpillSource], has_evaluator: bool) -> Job:
        spark = self.plan.spark
        if spark is not None:
            self.wait_for_slots()
            shipping.prepare(spark)
        record = self._open_checkpoints(has_evaluator)
        one_host = spark is None or sessions.on_one_host(spark)
        job = Job(
            topology=self.plan.topology,
            options=self.options,
            payload=self._share(pickle.dumps(payload.parts)),
            modules=self._share(shipping.user_modules()),
            frames=frames,
            inherited_env=driver_variables(),
            run_id=record.id,
            seed=record.seed,
            call_id=uuid.uuid4().hex,
            has_released_order=record.version < 3,
            key=_cluster.new_key(spark),
            is_on_one_host=one_host,
            needs_encryption=_cluster.needs_encryption(spark),
            hadoop=hadoop.current,
            max_result_bytes=0 if spark is None else _max_result_bytes(spark),
            result_folder=self._result_folder(),
            warm_entry=self._warm_start,
            task_cpus=None if spark is None else _cluster.task_cpus(spark),
            broadcasts=payload.broadcasts,
            accumulators=payload.accumulators,
            driver_path=[os.path.abspath(folder) for folder in sys.path] if one_host else [],
            has_executors=sessions.has_executors(spark),
            tracking=driver_tracking(self.options.env),
            in_notebook=_console.is_notebook(),
        )
        if self.options.tensorboard is not None:
            self._require_shared(self.options.tensorboard, "tensorboard")
            self.cleanup.enter_context(
                _tensorboard.serve(self.options.tensorboard, self.options.tensorboard_host)
            )
        return job

    def surroundings(self) -> object:
        """All that a trial's result may depend on, besides its function and its arguments."""
        spark, options, start = self.plan.spark, self.options, None
        code = [installed.digest(shipping.shipped_code())]
        if spark is not None and not sessions.on_one_host(spark):
            shipping.prepare(spark)
            code += jobs.run_tasks(spark, lambda _: installed.digest(), 1)
        if options.warm_start is not None and self._warm_start is not None:
            start = storage.checksum(f"{options.warm_start}/{self._warm_start.name}")
        training = (
            options.exact,
            options.compression,
            options.use_custom_strategy,
            self.plan.topology.gpus,
        )
        return code, start, training, sorted({**driver_variables(), **options.env}.items())

    def _warm_entry(self) -> Entry | None:
        """A run that resumes from its own checkpoints can do without those that it began with."""
        url, own = self.options.warm_start, self.options.checkpoint_dir
        if url is None or (own is not None and entries(own) and not entries(url)):
            return None
        return newest(url, "warm_start")

    def _result_folder(self) -> str | None:
        """Nothing is written there unless the result is large."""
        spark, parent = self.plan.spark, self.options.checkpoint_dir
        if spark is None or sessions.on_one_host(spark):
            local = self.cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="sparktf-result-")
            )
            return storage.absolute(local)
        with contextlib.suppress(OSError, DataError):
            if (parent := parent or folders.shared_folder(spark)) is not None:
                url = f"{parent}/.sparktf-result-{uuid.uuid4().hex}"
                self.cleanup.callback(_remove_quietly, url)
                return url
        return None

    def _share(self, data: bytes) -> jobs.Shared:
        shared = jobs.Shared(self.plan.spark, data)
        self.cleanup.callback(shared.release)
        return shared

    def wait_for_slots(self) -> None:
        plan = self.plan
        if plan.spark is not None:
            tasks = plan.fewest_tasks or len(plan.topology.roles)
            resource = plan.topology.gpu_resource
            asked = plan.asked
            if Role.EVALUATOR in plan.topology.roles:
                asked += " and an evaluator"
            _cluster.wait_for_slots(
                plan.spark,
                tasks,
                asked,
                resource,
                self.options.startup_timeout,
                int(plan.topology.asks_for_gpu),
            )

    def _require_shared(self, url: str, argument: str) -> None:
        spark = self.plan.spark
        if spark is not None and not sessions.on_one_host(spark):
            probe = f"{url}/.sparktf-{uuid.uuid4().hex}"
            try:
                remedy = f"Pass {argument}= a folder on S3, HDFS or a shared mount."
                folders.require_shared(spark, probe, remedy)
            finally:
                _remove_quietly(probe)

    def _open_checkpoints(self, needed: bool) -> RunRecord:
        """The unfinished run in `checkpoint_dir`, or else a new one."""
        spark, url = self.plan.spark, self.options.checkpoint_dir
        if url is not None:
            self._require_shared(url, "checkpoint_dir")
        elif needed and spark is not None:
            with folders.new_folder(spark, folders.parent_folder(spark, None)) as url:
                self.cleanup.callback(folders.remove, url)
            self.options = replace(self.options, checkpoint_dir=url)
        fresh = RunRecord(uuid.uuid4().hex[:12], secrets.randbits(31))
        return fresh if url is None else open_run(url, fresh)


def converted(kwargs: Mapping[str, Any], cleanup: contextlib.ExitStack) -> dict[str, Any]:
    """With a converter in place of each DataFrame."""
    found = dict(kwargs)
    for name, value in kwargs.items():
        if dataframes.is_dataframe(value):
            found[name] = make_spark_converter(value)
            cleanup.callback(found[name].delete)
    return found


def check_call(method: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    if not callable(function):
        raise TypeError(f"train_fn must be a function, not {type(function).__name__}.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except ValueError:
        pass  # a built-in, with no signature to check
    except TypeError as error:
        raise TypeError(
            f"{method}() cannot call train_fn with {sorted(kwargs)}: {error}."
        ) from None


def _remove_quietly(url: str) -> None:
    with contextlib.suppress(OSError, DataError):
        storage.remove(url)


def _max_result_bytes(spark: SparkSession) -> int:
    text = (sessions.setting(spark, "spark.driver.maxResultSize") or "1g").strip().lower()
    match = re.fullmatch(r"(\d+)([kmgtp]?)b?", text)
    return int(match[1]) << 10 * " kmgtp".index(match[2] or " ") if match else 0

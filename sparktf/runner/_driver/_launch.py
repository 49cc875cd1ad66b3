"""Driver: one attempt at a job, as a Spark stage or with this process as its one task.

Ctrl-C cancels the stage's job. The interrupt must not be raised inside a call to the JVM. Py4J
would then close all its connections, a new one included, so the request to cancel could be lost and
training go on.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import pickle
import re
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import DataFrame, SparkSession

from sparktf._context import EpochProgress, Role
from sparktf._platform import jobs, quiet
from sparktf._platform.addresses import LOOPBACK
from sparktf._platform.backends import backend_of
from sparktf.errors import TrainingError
from sparktf.runner._driver import _cluster
from sparktf.runner._driver._console import Console, ProgressBar
from sparktf.runner._driver._elastic import enough_executors
from sparktf.runner._protocol._coordinator import Channel, Coordinator, Service
from sparktf.runner._protocol._job import Job
from sparktf.runner._protocol._messages import (
    Bar,
    Claim,
    Failure,
    FailureKind,
    Outcome,
    OutputOf,
    Printed,
)
from sparktf.runner._protocol._rendezvous import Rendezvous, no_slots
from sparktf.runner._task._main import RESULT_SCHEMA, TaskPlace, run_in_stage, run_task

_PATIENCE = 1.0  # seconds, after which another Ctrl-C no longer waits for Spark
_log = logging.getLogger("sparktf")


@contextlib.contextmanager
def cancels(spark: SparkSession, tag: str) -> Iterator[None]:
    """At Ctrl-C, cancel the jobs with this tag, and raise KeyboardInterrupt."""
    handler: Any = signal.getsignal(signal.SIGINT)
    is_sparks = str(getattr(handler, "__module__", "")).startswith("pyspark.")
    is_usual = is_sparks or handler is signal.default_int_handler  # Jupyter sets the latter
    is_main = threading.current_thread() is threading.main_thread()
    if is_usual and is_main and backend_of(spark).has_own_jvm:
        with _put_off(spark, tag, handler):
            yield
        return
    try:
        yield
    except KeyboardInterrupt:
        backend_of(spark).cancel(tag)
        raise


@contextlib.contextmanager
def _put_off(spark: SparkSession, tag: str, handler: Any) -> Iterator[None]:
    presses: list[float] = []
    ended = threading.Event()

    def note(*_: object) -> None:
        presses.append(time.monotonic())
        if presses[-1] - presses[0] > _PATIENCE:
            raise KeyboardInterrupt

    def watch() -> None:
        """Again and again, since the job may not have reached Spark yet."""
        while not ended.wait(0.1):
            if presses:
                with contextlib.suppress(Exception):  # the JVM got the signal too
                    backend_of(spark).cancel(tag)

    threading.Thread(target=watch, daemon=True, name="sparktf-interrupt").start()
    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGINT, handler)
        if presses:
            with contextlib.suppress(Exception, KeyboardInterrupt):
                handler(signal.SIGINT, None)  # PySpark's cancels the program's other jobs
            raise KeyboardInterrupt from None


class _Output:
    """Prints the tasks' output, and keeps what is needed should Spark lose their results."""

    def __init__(self, spark: SparkSession | None, job: Job, bar: ProgressBar | None) -> None:
        self.seen: dict[int, Outcome] = {}
        self.console = Console()
        self._spark, self._topology, self._bar = spark, job.topology, bar
        self._described = 0.0

    def serve(self, source: OutputOf, channel: Channel) -> None:
        outcome = self.seen[source.rank] = Outcome(source.rank, source.host)

        def handle(message: Printed | Bar | Failure | EpochProgress) -> None:
            match message:
                case Printed():
                    outcome.log_tail = [*outcome.log_tail, *message.lines][-50:]
                    self.console.show(self._label(source.rank, message.label), message)
                case Bar():
                    self.console.show(self._label(source.rank, None), message)
                case Failure():
                    _log.warning("Training goes on, but the evaluator %s", message.message)
                case EpochProgress():
                    self._show_progress(message)

        channel.listen(handle)

    def _label(self, rank: int, item: str | None) -> str:
        role = self._topology.role_of(rank)
        own = f"rank {rank}" if role == Role.WORKER else f"rank {rank} {role.value}"
        if item is None:
            return own
        return f"{item}, {own}" if len(self._topology.tasks) > 1 else item

    def _show_progress(self, progress: EpochProgress) -> None:
        if self._bar is not None:
            self._bar.show(progress.text, progress.epoch / progress.epochs)
        pause = 1.0 if progress.epoch_ended else 30.0
        if self._spark is not None and time.monotonic() - self._described >= pause:
            self._described = time.monotonic()
            with contextlib.suppress(Exception):  # the session may be stopping
                backend_of(self._spark).show_in_ui(f"sparktf: {progress.text}")


@contextlib.contextmanager
def _coordinated(
    host: str, job: Job, output: _Output, services: Mapping[type, Service]
) -> Iterator[Job]:
    key = job.key.derived(uuid.uuid4().hex)  # no task of an earlier attempt has it
    coordinator = Coordinator(host, key, {OutputOf: output.serve, **services})
    try:
        yield replace(job, coordinator=coordinator.address, launched=time.time())
    finally:
        coordinator.close(linger=1.0)
        output.console.clear()


def in_this_process(
    job: Job,
    gpus: Sequence[str],
    bar: ProgressBar | None = None,
    services: Mapping[type, Service] | None = None,
    spill: IO[bytes] | None = None,
) -> list[Outcome]:
    with _coordinated(LOOPBACK, job, _Output(None, job, bar), services or {}) as job:
        return run_task(job, TaskPlace(0, LOOPBACK, gpus, lambda text: [text], spill), [])


def in_spark(
    spark: SparkSession,
    job: Job,
    partitions: DataFrame,
    bar: ProgressBar | None = None,
    services: Mapping[type, Service] | None = None,
) -> list[Outcome]:
    job = replace(job, has_barrier=_cluster.allows_barrier(spark))
    output = _Output(spark, job, bar)
    with contextlib.ExitStack() as held:
        rendezvous = Rendezvous(job.topology.first_ranks(), job.options)
        held.callback(rendezvous.close)
        services = {Claim: rendezvous.serve, **(services or {})}
        job = held.enter_context(_coordinated(_cluster.driver_host(spark), job, output, services))
        if not job.has_barrier:
            held.enter_context(enough_executors(spark, len(job.topology.roles), rendezvous))
        task = functools.partial(run_in_stage, job)
        stage = partitions.mapInArrow(task, RESULT_SCHEMA, job.has_barrier, **_profile(job))
        timed_out = held.enter_context(_startup_deadline(spark, job, output))
        try:
            rows = stage.collect()
        except Exception as error:
            failure = _explain(error, job, bool(output.seen), rendezvous, timed_out.is_set())
            return [*output.seen.values(), Outcome(-1, "", failure)]
    outcomes = [pickle.loads(row.outcome) for row in rows if row.outcome]
    outcomes[0].result = b"".join(row.result for row in rows)
    if not outcomes[0].heard and not any(outcome.failure for outcome in outcomes):
        _log.warning("The workers could not reach the driver, so only their last lines follow.")
        Console().show("rank 0", Printed(outcomes[0].log_tail))
    return outcomes


def _profile(job: Job) -> dict[str, Any]:
    """The keyword by which this stage alone holds GPUs."""
    if not job.topology.asks_for_gpu:
        return {}
    needs = TaskResourceRequests().cpus(job.task_cpus or 1).resource(job.topology.gpu_resource, 1)
    return {"profile": ResourceProfileBuilder().require(needs).build}


def _explain(
    error: Exception, job: Job, has_begun: bool, rendezvous: Rendezvous, timed_out: bool
) -> Failure:
    text, tasks = str(error), len(job.topology.roles)
    if timed_out or "SPARK-24819" in text:
        return no_slots(tasks, job.options.startup_timeout)
    if not has_begun:
        jobs.explain_setup(error)
    if "maxResultSize" in text:
        message = "returned a result that is too large.\nRaise spark.driver.maxResultSize."
        return Failure(FailureKind.RESULT, 0, message)
    if not job.has_barrier or not re.search(r"\bbarrier", text, re.IGNORECASE):
        if re.search("cancelled|SparkContext was shut down", text, re.IGNORECASE):
            raise TrainingError(f"The Spark job was cancelled: {jobs.brief(error)}") from None
        if not has_begun or job.has_barrier:
            raise error  # from a DataFrame passed to run(), so it is the user's own
    task = re.search(r"ResultTask\(\d+, (\d+)\)", text)
    lost = rendezvous.failure.rank if rendezvous.failure else None
    rank = job.topology.first_ranks()[int(task[1])] if task else lost
    reason = re.search(r"ExecutorLostFailure.*|Python worker exited.*|\w+Error: .*", text)
    cause = reason[0][:300] if reason else jobs.brief(error)
    return Failure(
        FailureKind.LOST, rank, f"was lost with its Spark task or executor.\nSpark says: {cause}"
    )


@contextlib.contextmanager
def _startup_deadline(spark: SparkSession, job: Job, output: _Output) -> Iterator[threading.Event]:
    """Cancels a job that runs no task for `startup_timeout`, and then sets the event.

    Spark itself would wait for ever.
    """
    backend, tag = backend_of(spark), f"sparktf-{uuid.uuid4().hex}"
    passed, ended = threading.Event(), threading.Event()

    def watch(is_running: Callable[[], bool | None]) -> None:
        since = time.monotonic()
        with contextlib.suppress(Exception):  # the session was stopped, which ends the job too
            while not ended.wait(1.0) and not output.seen:
                if is_running() in (True, None):
                    since = time.monotonic()
                elif time.monotonic() - since > job.options.startup_timeout:
                    passed.set()
                    backend.cancel(tag)

    with (
        cancels(spark, tag),
        backend.tagged(tag),
        backend.described(f"sparktf: training on {len(job.topology.roles)} tasks"),
        backend.watching(tag) as is_running,
        quiet.without_stage_bar(spark),
    ):
        threading.Thread(target=watch, args=(is_running,), daemon=True).start()
        try:
            yield passed
        finally:
            ended.set()

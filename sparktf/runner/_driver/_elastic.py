"""Driver: getting executors for an attempt, and counting the slots that are free."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from pyspark.sql import SparkSession

from sparktf._platform import jobs, sessions
from sparktf._platform.backends import backend_of
from sparktf.errors import ClusterError
from sparktf.runner._driver import _cluster
from sparktf.runner._protocol._coordinator import Address, Coordinator
from sparktf.runner._protocol._job import Job
from sparktf.runner._protocol._messages import Claim, FailureKind
from sparktf.runner._protocol._rendezvous import (
    Rendezvous,
    RendezvousClient,
    RendezvousFailed,
    no_slots,
)

_RATIO = "spark.dynamicAllocation.executorAllocationRatio"
_LEAST_PATIENCE = 10.0  # seconds


def extra_tasks(tasks: int, ratio: float) -> int:
    """How many more tasks must be pending for Spark to want room for `tasks` at once."""
    return math.ceil(tasks / ratio) - tasks


@contextlib.contextmanager
def enough_executors(spark: SparkSession, tasks: int, rendezvous: Rendezvous) -> Iterator[None]:
    """With a ratio below 1, Spark asks for room for only a part of the pending tasks.

    Ours all wait for each other, so the rest would never start. Until they have met, a job of
    tasks that do nothing is queued behind them.
    """
    count = extra_tasks(tasks, float(sessions.setting(spark, _RATIO) or 1))
    tag, ended = f"sparktf-{uuid.uuid4().hex}", threading.Event()

    def queue() -> None:
        with (
            contextlib.suppress(Exception),
            backend_of(spark).tagged(tag),
        ):  # cancelled, or Spark stopped
            while not (ended.wait(0.25) or rendezvous.complete.is_set()):
                if rendezvous.is_waiting:
                    jobs.run_tasks(spark, _pause, count)

    def cancel() -> None:
        while queueing.is_alive():
            if ended.is_set() or rendezvous.complete.is_set():
                with contextlib.suppress(Exception):
                    backend_of(spark).cancel(tag)
            queueing.join(0.25)

    if count > 0:
        queueing = threading.Thread(target=queue, daemon=True, name="sparktf-allocation")
        queueing.start()
        threading.Thread(target=cancel, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _pause(task: int) -> None:
    time.sleep(1)


def free_slots(spark: SparkSession, fewest: int, most: int, job: Job) -> int:
    backend = backend_of(spark)
    limit = _cluster.slots_at_most(spark, job.topology.gpu_resource, int(job.topology.asks_for_gpu))
    if limit is not None:
        most = min(most, max(limit, backend.slots() or 0, fewest))
    if most == fewest:
        return most
    timeout = job.options.startup_timeout
    if _cluster.allows_barrier(spark) and backend.idle_slots() is not None:
        return settled_count(lambda: backend.idle_slots() or 0, fewest, most, timeout)
    with _probing_tasks(spark, most, job) as count:
        return settled_count(count, fewest, most, timeout)


def settled_count(count: Callable[[], int], fewest: int, most: int, timeout: float) -> int:
    """`most` as soon as it is there. Else what is there, once no more has come for a while."""
    patience = max(_LEAST_PATIENCE, timeout / 10)
    began = grew = time.monotonic()
    highest = 0
    while (found := count()) < most:
        now = time.monotonic()
        highest, grew = (found, now) if found > highest else (highest, grew)
        if found >= fewest and (now - grew > patience or now - began > timeout):
            return found
        if now - began > timeout:
            raise ClusterError(no_slots(fewest, timeout, max(found, 0)).message)
        time.sleep(0.2)
    return most


@contextlib.contextmanager
def _probing_tasks(spark: SparkSession, tasks: int, job: Job) -> Iterator[Callable[[], int]]:
    """Counts the tasks that run at once, of a job whose tasks only wait for each other.

    Under dynamic allocation executors come only for pending tasks, and Connect tells no counts.
    """
    tag = f"sparktf-{uuid.uuid4().hex}"
    rendezvous, host = Rendezvous(range(tasks), job.options), _cluster.driver_host(spark)
    coordinator = Coordinator(host, job.key.derived(tag), {Claim: rendezvous.serve})

    def run() -> list[str]:
        with backend_of(spark).tagged(tag):
            return jobs.run_tasks(spark, functools.partial(_wait_at, coordinator.address), tasks)

    def count() -> int:
        if rendezvous.complete.is_set():
            return tasks
        if running.done() and (problems := list(filter(None, running.result()))):
            raise ClusterError(problems[0])
        return rendezvous.present

    with ThreadPoolExecutor(1) as pool, enough_executors(spark, tasks, rendezvous):
        running = pool.submit(run)
        try:
            yield count
        finally:
            rendezvous.close()
            coordinator.close()
            while not wait([running], 3.0).done:
                backend_of(spark).cancel(tag)


def _wait_at(address: Address, task: int) -> str:
    """Gives what kept it from waiting there, if anything."""
    try:
        with contextlib.closing(RendezvousClient(address, task)) as client:
            client.claim()
    except RendezvousFailed as error:
        return str(error) if error.failure.kind == FailureKind.SETUP else ""
    return ""

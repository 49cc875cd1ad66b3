"""Driver: `doctor`, which checks a live cluster."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from sparktf._platform import addresses, folders, jobs, sessions, shipping
from sparktf._platform.backends import backend_of
from sparktf.deploy import _probe, _training_check
from sparktf.errors import ClusterError, SparkTFError
from sparktf.runner._driver._cluster import (
    allows_barrier,
    asks_for_whole_gpus,
    gpus_per_task,
    new_key,
    refuse_plain_traffic,
    slots_at_most,
    wait_for_slots,
)
from sparktf.runner._driver._errors import summary

OK, WARNING, FAILED = "ok", "warning", "FAILED"
_PACK = "Install the driver's versions there, or send its environment along with `sparktf pack`."
_OPEN_PORTS = "Open all TCP ports between the executors"
_TOLERANCE = 1e-3
_INTERRUPT = "spark.job.interruptOnCancel"


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    found: str
    remedy: str = ""


@dataclass(frozen=True)
class Report:
    """True if no check failed."""

    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return all(check.status != FAILED for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.checks)
        lines = []
        for check in self.checks:
            lines.append(f"{check.name:{width}}  {check.status:7}  {check.found}")
            if check.remedy:
                lines.append(f"{'':{width}}  {'remedy':7}  {check.remedy}")
        return "\n".join(lines)


def doctor(
    spark: SparkSession | None = None,
    *,
    num_slots: int | None = None,
    timeout: float = 60.0,
    train: bool = False,
) -> Report:
    """Print a table of what a run needs from the cluster, with a remedy for each failure.

    Args:
        num_slots: The slots that you mean to ask for; by default, all that there are.
        timeout: Seconds to wait for executors, and for each probe of them.
        train: Also train a dense, an embedding and a recurrent model on those slots, and compare
            each with one process on the driver.
    """
    report = Report(tuple(_checks(spark, num_slots, timeout, train)))
    print(report)
    return report


def _checks(
    spark: SparkSession | None, num_slots: int | None, timeout: float, train: bool
) -> Iterator[Check]:
    if "SPARK_REMOTE" not in os.environ and (spark is None or backend_of(spark).has_own_jvm):
        yield (java := _attempt("Java", _java))
        if java.status == FAILED:
            return
    own = _probe.versions()
    yield compare_versions("driver", own, own, _probe.too_old_for_spark())
    try:
        spark = spark or sessions.session(num_slots or 1)
    except Exception as error:
        yield Check("Spark", FAILED, jobs.brief(error), "Check the master's address.")
        return
    yield (allocation := _attempt("dynamic allocation", _allocation, spark))
    in_barrier = allocation.found == "off"
    yield _attempt("encryption", _encryption, spark)
    yield (slots := _attempt("slots", _slots, spark, num_slots, timeout))
    tasks = backend_of(spark).slots()
    if tasks == 0 and slots.status == FAILED:
        return
    tasks = (num_slots or 2) if tasks is None else max(tasks, 1)
    try:
        found = _within(spark, timeout, _probe.ask, spark, tasks, in_barrier)
    except Exception as error:
        yield _failed("executors", error, _PACK)
        return
    for name, facts in {f"executor {facts['name']}": facts for facts in found}.items():
        yield compare_versions(name, facts["versions"], own, facts["too_old"])
    amount = gpus_per_task(spark, None, "gpu")
    if asks := asks_for_whole_gpus(spark, None, "gpu", num_slots or 1):
        held = sessions.setting(spark, "spark.executor.resource.gpu.amount")
        yield Check("GPUs", OK, f"{held} an executor, which only training asks for")
    else:
        yield check_gpus(found, amount)
    yield check_reach(found)
    yield _attempt("cache folder", _within, spark, timeout, _cache_folder, spark)
    if train:
        most = (slots_at_most(spark, "gpu", 1) or 1) if asks else tasks * max(int(amount), 1)
        yield from _training(num_slots or most, timeout)


def _training(slots: int, timeout: float) -> Iterator[Check]:
    try:
        found = _training_check.differences(slots, timeout)
    except SparkTFError as error:
        yield Check("training", FAILED, summary(error), "A run of your own shows the whole error.")
        return
    for name, difference in found.items():
        fact = f"{slots} workers differ from one process by {difference:.1g} of its change"
        if difference <= _TOLERANCE:
            yield Check(f"{name} model", OK, fact)
        else:
            remedy = "Pass use_gpu=False to the runner, and report this table as a fault."
            yield Check(f"{name} model", FAILED, fact, remedy)


def _attempt(name: str, check: Callable[..., str | Check], *arguments: Any) -> Check:
    try:
        found = check(*arguments)
    except Exception as error:
        return _failed(name, error, "See docs/clusters.md.")
    return found if isinstance(found, Check) else Check(name, OK, found)


def _failed(name: str, error: Exception, usual_remedy: str) -> Check:
    """Our errors give the fact in their first line, and the remedy after it."""
    text = str(error) if isinstance(error, SparkTFError) else jobs.brief(error)
    fact, _, remedy = text.partition("\n")
    return Check(name, FAILED, fact, remedy.replace("\n", " ") or usual_remedy)


def _within(spark: SparkSession, timeout: float, work: Callable[..., Any], *arguments: Any) -> Any:
    tag = f"sparktf-{uuid.uuid4().hex}"
    late, stuck, ended = threading.Event(), threading.Event(), threading.Event()

    backend = backend_of(spark)

    def watch(is_running: Callable[[], bool | None]) -> None:
        """Again and again: `work` may start its next job only after the deadline."""
        while not ended.wait(0.25 if late.is_set() else timeout):
            if not late.is_set() and is_running():
                stuck.set()
            late.set()
            backend.cancel(tag)

    try:
        # A task that waits for a connection would otherwise keep its slot for minutes.
        with (
            backend.tagged(tag),
            backend.local_property(_INTERRUPT, "true"),
            backend.watching(tag) as is_running,
        ):
            threading.Thread(target=watch, args=(is_running,), daemon=True).start()
            return work(*arguments)
    except Exception:
        if not late.is_set():
            raise
        if stuck.is_set():  # an executor may fetch its task from another one
            raise ClusterError(
                f"Tasks started, and gave no answer in {timeout:g} s.\n"
                f"{_OPEN_PORTS}, or raise the timeout."
            ) from None
        raise ClusterError(
            f"No answer in {timeout:g} s: other jobs may hold the slots.\n"
            "Try again when they have ended, or raise the timeout."
        ) from None
    finally:
        ended.set()


def _java() -> str:
    command = [sessions.require_java(), "-version"]
    text = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    version = re.search(r'version "(?:1\.)?(\d+)', text)
    needed = 8 if _probe.versions()["pyspark"].startswith("3") else 17
    if version is None or int(version[1]) < needed:
        found = text.strip().partition("\n")[0]
        raise ClusterError(f"This Spark needs Java {needed}, and found {found}\nInstall Java 17.")
    return version[1]


def _allocation(spark: SparkSession) -> str:
    return "off" if allows_barrier(spark) else "on, so the workers meet at the driver"


def _encryption(spark: SparkSession) -> str:
    if gpus_per_task(spark, None, "gpu") >= 1:
        refuse_plain_traffic(spark, "NCCL")
    return (
        "off, as Spark's is" if new_key(spark).certificate is None else "TLS, since Spark encrypts"
    )


def _slots(spark: SparkSession, wanted: int | None, timeout: float) -> str | Check:
    if backend_of(spark).slots() is None:
        return Check("slots", WARNING, "Spark Connect does not tell", "See the Spark UI.")
    amount = gpus_per_task(spark, None, "gpu")
    tasks = -(-(wanted or 1) // max(int(amount), 1))
    wait_for_slots(spark, tasks, f"num_slots={wanted or 1}", "gpu", timeout)
    if not allows_barrier(spark):
        return f"{backend_of(spark).slots()} tasks at once now, and Spark asks for more as needed"
    return f"{backend_of(spark).slots()} tasks at once"


def _cache_folder(spark: SparkSession) -> str | Check:
    shipping.prepare(spark)
    parent = folders.parent_folder(spark, None)
    try:
        with folders.new_folder(spark, parent) as url:
            folders.remove(url)
    except ClusterError as error:
        if folders.configured_folder(spark):
            raise
        return Check("cache folder", WARNING, "none is shared", str(error).partition("\n")[2])
    return parent


def compare_versions(
    name: str, found: Mapping[str, str], driver: Mapping[str, str], too_old: str = ""
) -> Check:
    listed = ", ".join(f"{package} {version}" for package, version in found.items() if version)
    for package, version in found.items():
        if not version and (driver[package] or package not in _probe.OPTIONAL):
            status = WARNING if package in _probe.OPTIONAL else FAILED
            remedy = f"pip install {package}" if found is driver else _PACK
            if status == FAILED or all(found[p] for p in found if p not in _probe.OPTIONAL):
                return Check(name, status, f"{package} is missing ({listed})", remedy)
    if too_old:
        return Check(name, FAILED, too_old, "Upgrade it there, or install an older pyspark.")
    for package in ("python", "tensorflow", "keras", "cloudpickle", "numpy"):
        depth = 1 if package in ("cloudpickle", "numpy") else 2
        if found[package].split(".")[:depth] != driver[package].split(".")[:depth]:
            fact = f"{package} is {found[package]}, and {driver[package]} on the driver"
            return Check(name, FAILED, fact, _PACK)
    return Check(name, OK, listed)


def check_gpus(found: Sequence[Mapping[str, Any]], amount: float) -> Check:
    if not amount:
        if any(facts["cards"] for facts in found):
            remedy = "Set spark.task.resource.gpu.amount; docs/clusters.md has all the settings."
            return Check("GPUs", WARNING, "executors have some, and Spark schedules none", remedy)
        return Check("GPUs", OK, "none are scheduled, so training runs on CPUs")
    for facts in found:
        if not facts["cards"]:
            fact = (
                f"Spark gives {facts['name']} the GPUs {facts['gpus']}, and nvidia-smi finds none"
            )
            return Check("GPUs", FAILED, fact, "Check the NVIDIA driver and the discovery script.")
        if facts.get("tensorflow_finds_gpus") is False:
            fact = f"{facts['name']} has GPUs, and its TensorFlow finds none"
            return Check("GPUs", FAILED, fact, "Install tensorflow[and-cuda] on the executors.")
    count = len({(facts["name"], address) for facts in found for address in facts["gpus"]})
    return Check("GPUs", OK, f"{count}, at {amount:g} a task")


def check_reach(found: Sequence[Mapping[str, Any]]) -> Check:
    if "unreachable" not in found[0]:
        remedy = "To check it, run this once with dynamic allocation off."
        return Check("reachability", WARNING, "not checked", remedy)
    for facts in found:
        if "address_problem" in facts:
            fact, _, remedy = facts["address_problem"].partition("\n")
            return Check("reachability", FAILED, f"On {facts['name']}, {fact}", remedy)
    for facts in found:
        if facts["unreachable"]:
            fact = f"{facts['name']} cannot connect to {facts['unreachable'][0]}"
            return Check(
                "reachability", FAILED, fact, f"{_OPEN_PORTS}, or set {addresses.VARIABLE}."
            )
    return Check("reachability", OK, f"{len(found)} tasks reach each other")

"""Driver: all that can be checked about a cluster before anything is launched."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import socket
import subprocess
import time
from pathlib import Path

from pyspark.sql import SparkSession

from sparktf._comm._connection import Key
from sparktf._platform import addresses, sessions
from sparktf._platform.backends import backend_of
from sparktf._platform.sessions import is_local_threads
from sparktf.errors import ClusterError
from sparktf.io._reading._sharding import even_shares
from sparktf.runner._task._environment import visible_devices

_log = logging.getLogger("sparktf")
IGNORE_SSL = "spark.sparktf.ignoreSsl"
_ENCRYPTING = (
    "spark.ssl.enabled",
    "spark.ssl.rpc.enabled",
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
)
_DISTRIBUTORS_NAME = "tensorflow.spark.distributor.ignoreSsl"


def gpus_per_task(spark: SparkSession, use_gpu: bool | None, resource: str) -> float:
    """Spark's GPU amount for a task; 0 to train on CPUs."""
    key = f"spark.task.resource.{resource}.amount"
    amount = 0.0 if use_gpu is False else float(sessions.setting(spark, key) or 0)
    if use_gpu and amount <= 0:
        raise ClusterError(
            f"use_gpu=True, but Spark schedules no GPUs: {key} is not set.\n"
            f"Set it, spark.executor.resource.{resource}.amount and a discovery script "
            "(sparktf.gpu_discovery_script()), or pass use_gpu=False."
        )
    return amount


def asks_for_whole_gpus(
    spark: SparkSession, use_gpu: bool | None, resource: str, tasks: int
) -> bool:
    """Whether the training stage asks for one GPU a task itself, which Spark allows from 4.0 on.

    With a fraction in the settings it does so only where each task is sure to get its own card.
    """
    amount = float(sessions.setting(spark, f"spark.task.resource.{resource}.amount") or 0)
    held = float(sessions.setting(spark, f"spark.executor.resource.{resource}.amount") or 0)
    master = sessions.setting(spark, "spark.master") or ""
    if use_gpu is False or amount >= 1 or held < 1 or spark.version < "4":
        return False
    if is_local_threads(master) or not allows_barrier(spark):
        return False
    return not amount or (slots_at_most(spark, resource, 1) or 0) >= tasks


def _encrypting_setting(spark: SparkSession | None) -> str | None:
    return next((name for name in _ENCRYPTING if spark and sessions.flag(spark, name)), None)


def new_key(spark: SparkSession | None) -> Key:
    """Where Spark encrypts its traffic, connections with this key are encrypted too."""
    return Key.new(encrypts=_encrypting_setting(spark) is not None)


def needs_encryption(spark: SparkSession | None) -> bool:
    if spark is None or _encrypting_setting(spark) is None:
        return False
    return not any(sessions.flag(spark, name) for name in (IGNORE_SSL, _DISTRIBUTORS_NAME))


def refuse_plain_traffic(spark: SparkSession, sender: str) -> None:
    if needs_encryption(spark):
        raise ClusterError(
            f"{_encrypting_setting(spark)} is true, but {sender} would send weights and gradients "
            f"unencrypted.\nTo train all the same, set the Spark setting {IGNORE_SSL} to true."
        )


def warn_of_memory_limit(spark: SparkSession) -> None:
    if amount := sessions.setting(spark, "spark.executor.pyspark.memory"):
        _log.warning(
            "spark.executor.pyspark.memory is %s. Spark divides that among an executor's cores, as "
            "a limit on address space, of which TensorFlow takes about 3 GiB before it trains. "
            "Move the amount to spark.executor.memoryOverhead.",
            amount,
        )


def task_cpus(spark: SparkSession) -> int | None:
    """None on a local master where it is not set, since the whole host is this program's then."""
    given = sessions.setting(spark, "spark.task.cpus")
    if given is None and is_local_threads(sessions.setting(spark, "spark.master") or ""):
        return None
    return math.ceil(float(given or 1))


def driver_host(spark: SparkSession | None) -> str:
    """The address at which tasks reach this process."""
    if spark is None or sessions.on_one_host(spark):
        return addresses.LOOPBACK
    if (server_host := backend_of(spark).server_host()) is None:
        return sessions.setting(spark, "spark.driver.host") or addresses.LOOPBACK
    host = addresses.LOOPBACK
    # The address by which this client reaches the server. Connecting a UDP socket sends nothing.
    with contextlib.suppress(OSError):
        server = socket.getaddrinfo(addresses.bare(server_host), 15002)
        family, *_, address = min(server, key=lambda found: found[0])  # IPv4 first
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            host = probe.getsockname()[0]
    try:
        return addresses.announced(host, os.environ)
    except OSError as error:
        raise ClusterError(str(error)) from None


def allows_barrier(spark: SparkSession) -> bool:
    """Spark refuses barrier stages under dynamic allocation, which a local master ignores."""
    is_dynamic = sessions.flag(spark, "spark.dynamicAllocation.enabled")
    return not is_dynamic or is_local_threads(sessions.setting(spark, "spark.master") or "")


def slots_at_most(spark: SparkSession, resource: str, gpus: int = 0) -> int | None:
    """How many tasks the settings leave room for; None where more executors may yet come.

    `gpus` is the amount that the stage asks for, in place of the settings'.
    """

    def number(key: str) -> float | None:
        value = sessions.setting(spark, key)
        return float(value) if value else None

    master = sessions.setting(spark, "spark.master") or ""
    task_cpus, executor_cores = number("spark.task.cpus") or 1, number("spark.executor.cores")
    most = None if allows_barrier(spark) else number("spark.dynamicAllocation.maxExecutors") or 0
    sizes = [float(size) for size in re.findall(r"\d+", master)]
    if is_local_threads(master):
        if "*" in master:
            return backend_of(spark).slots()
        executors, cores = 1.0, sizes[0] if sizes else 1
    elif master.startswith("local-cluster"):
        cores = executor_cores or sizes[1]
        executors = sizes[0] * (sizes[1] // cores)
    elif master.startswith("spark://"):
        total = number("spark.cores.max")
        return None if total is None else int(total // task_cpus)
    else:
        executors = (number("spark.executor.instances") if most is None else most) or 0
        cores = executor_cores or 0
        if not executors or not cores:
            return None
    each = cores // task_cpus
    wanted = gpus or number(f"spark.task.resource.{resource}.amount")
    held = number(f"spark.executor.resource.{resource}.amount")
    if wanted and held:
        each = min(each, held // wanted if wanted >= 1 else held * math.floor(1 / wanted))
    return int(executors * each)


def wait_for_slots(
    spark: SparkSession, tasks: int, asked: str, resource: str, timeout: float, gpus: int = 0
) -> None:
    """Spark's own check retries for ten minutes, even where the answer cannot change."""
    master = sessions.setting(spark, "spark.master") or "the cluster"
    most = slots_at_most(spark, resource, gpus)
    if most is not None and most < tasks and (gpus or (backend_of(spark).slots() or 0) < tasks):
        more = (
            f'Start Spark with master "local[{tasks}]" (at one CPU a task)'
            if is_local_threads(master)
            else "Give Spark more executors, cores or GPUs"
        )
        name, _, number = asked.partition("=")
        fewer = f"pass {name}={most}" if number == str(tasks) else "ask for fewer"
        raise ClusterError(
            f"{asked} needs {tasks} tasks at once, but {master} has room for {most}.\n"
            f"{more}, or {fewer}."
        )
    if not allows_barrier(spark):  # executors come only once tasks are pending
        return
    start, told = time.monotonic(), False
    while (now := backend_of(spark).slots()) is not None and now < tasks:
        waited = time.monotonic() - start
        if waited > timeout:
            raise ClusterError(
                f"{asked} needs {tasks} tasks at once, but after {timeout:g} s {master} has room "
                f"for {now}.\nCheck that executors can start (cores, memory, queue), ask for "
                "fewer slots, or raise startup_timeout."
            )
        if waited > 5 and not told:
            _log.info("Waiting for executors: %d of %d slots are there.", now, tasks)
            told = True
        time.sleep(0.2)


def gpu_discovery_script() -> str:
    """The path of a script for `spark.executor.resource.gpu.discoveryScript`."""
    return str(Path(__file__).parents[1] / "discover_gpus.sh")


def spread_slots(num_slots: int, gpus_per_task: float) -> list[int]:
    """How many GPUs each task uses. A fraction means that tasks share a GPU, one slot each."""
    return even_shares(num_slots, math.ceil(num_slots / max(1, int(gpus_per_task))))


def local_addresses(visible: str | None) -> list[str]:
    """This host's GPUs as nvidia-smi reports them, numbered as Spark would."""
    try:
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=8, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    found = listing.stdout.split() if visible is None else visible_devices(visible)
    return [str(index) for index in range(len(found))]

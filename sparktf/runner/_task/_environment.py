"""Barrier task: the environment variables of a child process, its GPUs among them."""

from __future__ import annotations

import contextlib
import math
import os
import re
import resource
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparktf._platform import addresses
from sparktf.errors import ClusterError
from sparktf.runner._protocol._job import Job
from sparktf.runner._protocol._messages import Failure, FailureKind

_THREADS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
_FROM_DRIVER = (*_THREADS, "TF_ENABLE_ONEDNN_OPTS", "TF_DETERMINISTIC_OPS", "SPARKTF_LOCAL_COPY")
_NO_MEMORY = re.compile("memory|exhausted|alloc|map segment|start new thread", re.IGNORECASE)


def driver_variables() -> dict[str, str]:
    """The driver's own choices, above all its Keras flavour."""
    chosen = {name: os.environ[name] for name in _FROM_DRIVER if name in os.environ}
    return {**chosen, "TF_USE_LEGACY_KERAS": os.environ.get("TF_USE_LEGACY_KERAS", "0")}


def host_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Those that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2 and v1
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroups / n).read_text() for n in files).split())
            if quota > 0:  # "max" or -1 where there is none
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def thread_count(cores: int, neighbours: int, task_cpus: int | None) -> int:
    """For one of `neighbours` workers on a host, whose other cores may belong to other jobs."""
    return max(1, min(cores // neighbours, task_cpus or cores))


def memory_limit() -> int | None:
    """The bytes of address space that a child may take. Only a privileged process can raise it."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[1]
    return None if limit == resource.RLIM_INFINITY else limit


def with_memory_hint(failure: Failure) -> str:
    limit = memory_limit()
    if limit is None or not (
        failure.kind in (FailureKind.SETUP, FailureKind.KILLED, FailureKind.STALL)
        or _NO_MEMORY.search(failure.message)
    ):
        return failure.message
    return (
        f"{failure.message}\nThis worker is limited to {limit >> 20} MiB of address space. If "
        "spark.executor.pyspark.memory is set, move that amount to spark.executor.memoryOverhead."
    )


def child_defaults(threads: int) -> dict[str, str]:
    defaults = {
        **dict.fromkeys(_THREADS, str(threads)),
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "GRPC_VERBOSITY": "ERROR",
        "KERAS_BACKEND": "tensorflow",
        "PYTHONIOENCODING": "utf-8",
        "PYTHONFAULTHANDLER": "1",
        # With small pages, most of a lookup in a large table is spent finding the row's page.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        # Ranks must agree on the order of a set of strings, or they build different models.
        "PYTHONHASHSEED": "0",
    }
    if memory_limit() is not None:  # glibc reserves 64 MiB of address space for each arena
        defaults["MALLOC_ARENA_MAX"] = "2"
    return defaults


def for_child(
    job: Job,
    own: Mapping[str, str],
    tf_config: str,
    gpus: Sequence[str],
    threads: int,
    shares_card: bool = False,
) -> dict[str, str]:
    """Our defaults, under the executor's variables, the driver's, and `env=`, in that order."""
    defaults = child_defaults(threads)
    # An op on a parameter server may block a thread while it calls another process.
    if job.topology.has_servers:
        defaults["TF_NUM_INTEROP_THREADS"] = str(max(threads, 8))
    elif gpus:  # one of them launches the card's kernels
        defaults["TF_NUM_INTEROP_THREADS"] = str(max(threads, 2))
    if gpus and (interface := addresses.chosen_interface({**own, **job.options.env})):
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"  # exactly that one, and not as a prefix
    if job.topology.share_gpu or shares_card:
        defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    fixed = {"TF_CONFIG": tf_config, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    drivers = {**job.inherited_env, **job.tracking.variables}
    executors = dict(own)
    executors.pop("OMP_NUM_THREADS", None)  # Spark sets it for its own Python workers
    return {**defaults, **executors, **drivers, **job.options.env, **fixed}


def card_ids(host: str, devices: Sequence[str]) -> list[str]:
    """Names that are equal just for the same card. Under YARN each executor's first one is "0"."""
    uuids = {}
    if any(device.isdigit() for device in devices):
        command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            listing = subprocess.check_output(command, text=True, timeout=20)
            uuids = dict(line.split(", ") for line in listing.splitlines())
    return [f"{host} {uuids.get(device, device)}" for device in devices]


def visible_devices(visible: str) -> list[str]:
    devices = [device.strip() for device in visible.split(",") if device.strip()]
    return devices[: devices.index("-1")] if "-1" in devices else devices  # CUDA stops at -1


def assign_gpus(given: Sequence[str], count: int, visible: str | None) -> list[str]:
    """The CUDA_VISIBLE_DEVICES of a task, given the one that it inherited.

    Under an inherited list a number is a position in it. UUIDs and MIG ids name themselves.
    """
    if len(given) < count:
        raise ClusterError(
            f"This task needs {count} GPUs, and Spark gave it {list(given)}.\n"
            "Check spark.task.resource.gpu.amount and the discovery script."
        )
    if visible is None:
        return list(given[:count])
    devices, chosen = visible_devices(visible), []
    for address in given[:count]:
        if address.isdigit() and int(address) < len(devices):
            address = devices[int(address)]
        elif address not in devices and (address.isdigit() or not devices):
            raise ClusterError(
                f"Spark gave this task GPU {address}, but CUDA_VISIBLE_DEVICES is {visible!r}.\n"
                "Unset it on the executors, or have the discovery script report positions in it."
            )
        chosen.append(address)
    return chosen

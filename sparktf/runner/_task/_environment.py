"""Barrier task: the environment variables of a child process."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparktf._context import Role
from sparktf.runner._protocol import Job

_THREADS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
_FROM_DRIVER = (*_THREADS, "TF_ENABLE_ONEDNN_OPTS", "TF_DETERMINISTIC_OPS", "SPARKTF_LOCAL_COPY")
RESERVED_VARIABLES = ("TF_CONFIG", "CUDA_VISIBLE_DEVICES")


def driver_variables() -> dict[str, str]:
    """The driver's own choices, above all its Keras flavour."""
    chosen = {name: os.environ[name] for name in _FROM_DRIVER if name in os.environ}
    return {**chosen, "TF_USE_LEGACY_KERAS": os.environ.get("TF_USE_LEGACY_KERAS", "0")}


def host_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # a container's quota; "max" where it has none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def for_child(
    job: Job, own: Mapping[str, str], tf_config: str, gpus: Sequence[str], threads: int
) -> dict[str, str]:
    """Our defaults, under the executor's variables, the driver's, and `env=`, in that order."""
    defaults = {
        **dict.fromkeys(_THREADS, str(threads)),
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "GRPC_VERBOSITY": "ERROR",
        "KERAS_BACKEND": "tensorflow",
        "PYTHONIOENCODING": "utf-8",
        "PYTHONFAULTHANDLER": "1",
        # Ranks must agree on the order of a set of strings, or they build different models.
        "PYTHONHASHSEED": "0",
    }
    if (
        Role.PS in job.topology.roles
    ):  # an op there may block a thread while it calls another process
        defaults["TF_NUM_INTEROP_THREADS"] = str(max(threads, 8))
    if job.topology.share_gpu:
        defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    inherited = {name: value for name, value in own.items() if name != "OMP_NUM_THREADS"}  # Spark's
    fixed = {"TF_CONFIG": tf_config, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    return {**defaults, **inherited, **job.inherited_env, **job.options.env, **fixed}

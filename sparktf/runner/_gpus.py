"""Any process: which GPUs there are, and which each task gets."""

from __future__ import annotations

import math
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sparktf.errors import ClusterError
from sparktf.io._sharding import even_shares


def gpu_discovery_script() -> str:
    """The path of a script for `spark.executor.resource.gpu.discoveryScript`."""
    return str(Path(__file__).with_name("discover_gpus.sh"))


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


def visible_devices(visible: str) -> list[str]:
    devices = [device.strip() for device in visible.split(",") if device.strip()]
    return devices[: devices.index("-1")] if "-1" in devices else devices  # CUDA stops at -1


def assign_gpus(addresses: Sequence[str], count: int, visible: str | None) -> list[str]:
    """The CUDA_VISIBLE_DEVICES of a task, given the one that it inherited.

    Under an inherited list a number is a position in it. UUIDs and MIG ids name themselves.
    """
    if len(addresses) < count:
        raise ClusterError(
            f"This task needs {count} GPUs, and Spark gave it {list(addresses)}.\n"
            "Check spark.task.resource.gpu.amount and the discovery script."
        )
    if visible is None:
        return list(addresses[:count])
    devices, chosen = visible_devices(visible), []
    for address in addresses[:count]:
        if address.isdigit() and int(address) < len(devices):
            address = devices[int(address)]
        elif address not in devices and (address.isdigit() or not devices):
            raise ClusterError(
                f"Spark gave this task GPU {address}, but CUDA_VISIBLE_DEVICES is {visible!r}.\n"
                "Unset it on the executors, or have the discovery script report positions in it."
            )
        chosen.append(address)
    return chosen

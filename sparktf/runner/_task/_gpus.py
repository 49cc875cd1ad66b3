"""Barrier task: which of the host's GPUs the child may see."""

from __future__ import annotations

from collections.abc import Sequence

from sparktf.errors import ClusterError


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

"""Driver: the runners, their checks before a launch, and their restarts."""

from sparktf.runner._driver._cluster import (
    allows_barrier,
    check_encryption,
    gpus_per_task,
    slots_now,
    wait_for_slots,
)
from sparktf.runner._driver._gpus import gpu_discovery_script
from sparktf.runner._driver._runners import MirroredStrategyRunner, ParameterServerRunner

__all__ = [
    "MirroredStrategyRunner",
    "ParameterServerRunner",
    "allows_barrier",
    "check_encryption",
    "gpu_discovery_script",
    "gpus_per_task",
    "slots_now",
    "wait_for_slots",
]

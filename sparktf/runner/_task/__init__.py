"""Barrier task: it starts one child and watches it. In local mode the driver does so itself."""

from sparktf.runner._task._environment import RESERVED_VARIABLES, driver_variables
from sparktf.runner._task._gpus import visible_devices
from sparktf.runner._task._main import RESULT_SCHEMA, TaskPlace, run_in_barrier, run_task

__all__ = [
    "RESERVED_VARIABLES",
    "RESULT_SCHEMA",
    "TaskPlace",
    "driver_variables",
    "run_in_barrier",
    "run_task",
    "visible_devices",
]

"""Barrier task: it starts one child and watches it. In local mode the driver does so itself."""

from sparktf.runner._task._environment import RESERVED_VARIABLES, driver_variables
from sparktf.runner._task._gpus import visible_devices
from sparktf.runner._task._main import TaskPlace, run_task
from sparktf.runner._task._stage import RESULT_SCHEMA, run_in_stage

__all__ = [
    "RESERVED_VARIABLES",
    "RESULT_SCHEMA",
    "TaskPlace",
    "driver_variables",
    "run_in_stage",
    "run_task",
    "visible_devices",
]

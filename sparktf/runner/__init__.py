"""Running a training function in Spark barrier tasks."""

from sparktf.runner._gpus import gpu_discovery_script
from sparktf.runner._runners import MirroredStrategyRunner, ParameterServerRunner

__all__ = ["MirroredStrategyRunner", "ParameterServerRunner", "gpu_discovery_script"]

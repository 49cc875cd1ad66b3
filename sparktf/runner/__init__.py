"""Running a training function in Spark barrier tasks."""

from typing import TYPE_CHECKING

from sparktf import _lazy

if TYPE_CHECKING:
    from sparktf.runner._gpus import gpu_discovery_script
    from sparktf.runner._runners import MirroredStrategyRunner, ParameterServerRunner
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "_gpus": "gpu_discovery_script",
            "_runners": "MirroredStrategyRunner ParameterServerRunner",
        },
    )

__all__ = ["MirroredStrategyRunner", "ParameterServerRunner", "gpu_discovery_script"]

"""Running a training function in Spark barrier tasks."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sparktf.runner._driver import (
        MirroredStrategyRunner,
        ParameterServerRunner,
        RankReport,
        RunReport,
        gpu_discovery_script,
        tune,
    )
else:
    __getattr__, __dir__, _ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "_driver": [
                "RankReport",
                "RunReport",
                "tune",
                "MirroredStrategyRunner",
                "ParameterServerRunner",
                "gpu_discovery_script",
            ]
        },
    )

__all__ = [
    "MirroredStrategyRunner",
    "ParameterServerRunner",
    "RankReport",
    "RunReport",
    "gpu_discovery_script",
    "tune",
]

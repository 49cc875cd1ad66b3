"""Any process: the module paths of release 0.1.0, which the pickles that users stored still name.

A saved `KerasEstimator` is such a pickle too. Importing an old path gives a module that looks up
each name where it is now.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each old module, its names that a pickle can hold. All paths are below `sparktf`.
_MOVED: dict[str, dict[str, str]] = {
    "_spark": {"Shared": "_platform.jobs:Shared", "by_row": "_platform.dataframes:by_row"},
    "io._profile": {"Seen": "io._schema:ValueFacts"},
    "io._table": {"Table": "io._reading:Table"},
    "models": {},
    "runner._gpus": {"gpu_discovery_script": "runner:gpu_discovery_script"},
    "runner._job": {"Options": "runner._protocol:Options"},
    "runner._payload": {"CannotSend": "runner._driver._payload:CannotSend"},
    "runner._runners": {
        "MirroredStrategyRunner": "runner:MirroredStrategyRunner",
        "ParameterServerRunner": "runner:ParameterServerRunner",
        "_TooFewGpus": "runner._driver._runners:_TooFewGpus",
    },
    "scoring._feeding": {
        "Feed": "scoring._serving:Feed",
        "by_position": "scoring._serving:feeds_by_position",
    },
    "scoring._predictor": {"Predictor": "scoring._executor:Predictor"},
    "scoring._servable": {
        "Input": "scoring._serving._servable:ModelInput",
        "Servable": "scoring._serving:Servable",
    },
    "training": {},
    "training._evaluator": {"Checkpoint": "_checkpoints._following:Checkpoint"},
}


class _OldPaths:
    """A finder and a loader, for `sys.meta_path`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("sparktf.") and name.partition(".")[2] in _MOVED:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, now in _MOVED[module.__name__.partition(".")[2]].items():
            setattr(module, name, pkgutil.resolve_name(f"sparktf.{now}"))


def install() -> None:
    sys.meta_path.append(_OldPaths())

"""Driver: what the workers need of MLflow's state in this process."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_RUN_ID = "MLFLOW_RUN_ID"
# "mlflow" stands for `mlflow.autolog()`, which a flavour's own call overrides.
_FLAVOURS = ("mlflow", "tensorflow", "keras")


@dataclass(frozen=True)
class Tracking:
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    run_id: str | None = None
    autolog: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # arguments by flavour

    def secrets(self) -> list[str]:
        return [v for name, v in self.variables.items() if name.endswith(("TOKEN", "PASSWORD"))]


def driver_tracking() -> Tracking:
    variables = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
    run_id = variables.pop(_RUN_ID, None)
    mlflow = sys.modules.get("mlflow")
    if mlflow is None:
        return Tracking(variables, run_id)
    from mlflow.utils.autologging_utils import AUTOLOGGING_INTEGRATIONS

    variables["MLFLOW_TRACKING_URI"] = mlflow.get_tracking_uri()
    if (run := mlflow.active_run()) is not None:
        run_id, variables["MLFLOW_EXPERIMENT_ID"] = run.info.run_id, run.info.experiment_id
        variables.pop("MLFLOW_EXPERIMENT_NAME", None)
    given = {flavour: dict(AUTOLOGGING_INTEGRATIONS.get(flavour, ())) for flavour in _FLAVOURS}
    own = {f: one for f, one in given.items() if one and not one.pop("globally_configured", False)}
    is_on = any(not one["disable"] for one in own.values())
    return Tracking(variables, run_id, own if is_on else {})

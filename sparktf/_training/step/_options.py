"""Child process: what the runner and the model ask of a step."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StepOptions:
    exact: bool = True
    compression: str | None = None  # the type in which large gradients are summed
    is_compiled: bool = False  # by XLA

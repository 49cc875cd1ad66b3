"""Child process: the arguments of Keras's `fit` and `evaluate`, with their defaults filled in."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sparktf._compat import Examples

_Kind = TypeVar("_Kind", bound="_Arguments")


@dataclass(frozen=True)
class _Arguments:
    x: object
    y: object
    sample_weight: object

    @classmethod
    def of(cls: type[_Kind], given: Mapping[str, Any]) -> _Kind:
        names = {known.name for known in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in given.items() if name in names})

    @property
    def examples(self) -> Examples:
        return Examples(self.x, self.y, self.sample_weight)


@dataclass(frozen=True)
class FitArguments(_Arguments):
    batch_size: int | None
    epochs: int
    verbose: int | str
    callbacks: Sequence[object] | None
    validation_split: float
    validation_data: object
    shuffle: bool | str
    class_weight: dict[int, float] | None
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: int | list[int]


@dataclass(frozen=True)
class EvaluateArguments(_Arguments):
    batch_size: int | None
    verbose: int | str
    steps: int | None
    callbacks: Sequence[object] | None
    return_dict: bool
    kwargs: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class BatchArguments(_Arguments):
    """Those of `train_on_batch` and `test_on_batch`."""

    return_dict: bool
    class_weight: dict[int, float] | None = None
    reset_metrics: bool = True

"""Any process: the tensors that a dataset gave as features, which a trained model keeps."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparktf import _context
from sparktf._models import _notes
from sparktf._platform import manifests
from sparktf.io._schema._features import Pad, Selection

VERSION = 1


@dataclass(frozen=True)
class TensorSpec:
    keys: tuple[str, ...]  # the column, and the place within a struct or a map
    dtype: str
    dims: tuple[int | None, ...]  # after the batch's and before padding; None where rows differ
    pad: Pad | None = None  # with a length for each of `dims`
    is_sparse: bool = False
    is_direct: bool = False  # it reached the model as it was read


@dataclass(frozen=True)
class FeatureSpecs:
    columns: Selection
    tensors: tuple[TensorSpec, ...]
    is_preprocessed: bool = False  # by the function of their `Features`

    def of_column(self, name: str | None) -> list[TensorSpec]:
        exact = [one for one in self.tensors if one.keys[0] == name]
        return exact or [one for one in self.tensors if one.keys[0].lower() == (name or "").lower()]

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})


def from_json(data: str | bytes) -> FeatureSpecs:
    what, remedy = "The model's note of its features", "Restore the model's file."
    with manifests.opened(data, VERSION, what, remedy) as values:
        tensors = tuple(
            TensorSpec(
                **one
                | {"keys": tuple(one["keys"]), "dims": tuple(one["dims"])}
                | {"pad": one["pad"] and Pad(**one["pad"])}
            )
            for one in values["tensors"]
        )
        return FeatureSpecs(values["columns"], tensors, values["is_preprocessed"])


def indirect(specs: Sequence[FeatureSpecs]) -> FeatureSpecs:
    """For a model that some of these tensors may have reached, in any form."""
    tensors = {one.keys: replace(one, is_direct=False) for own in specs for one in own.tensors}
    return FeatureSpecs(None, tuple(tensors.values()))


def noted_on(model: Any) -> FeatureSpecs | None:
    return None if (text := _notes.note_of(model)) is None else from_json(text)


def note_on(model: Any, specs: FeatureSpecs) -> None:
    """Also on the models inside it, such as towers, which can be scored by themselves."""
    inner = indirect([specs]).to_json()
    for part in model._flatten_layers():
        if part is model or (hasattr(part, "fit") and _notes.note_of(part) is None):
            _notes.set_note(part, specs.to_json() if part is model else inner)


def padded_by_worker() -> FeatureSpecs | None:
    """Those of all datasets that this worker has made, if any of them pads."""
    found = indirect(list(_context.feature_specs.values()))
    return found if any(one.pad for one in found.tensors) else None


def note_if_unnoted(model: Any) -> None:
    """For a model that leaves a worker, which a loop of the user's own may have trained."""
    if _notes.note_of(model) is None and (specs := padded_by_worker()) is not None:
        note_on(model, specs)

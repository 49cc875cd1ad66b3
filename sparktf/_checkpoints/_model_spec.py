"""Child process: the one description of a model, by which another model is told from it.

A resume, the evaluator and a warm start all hold a checkpoint's spec against that of a live model.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sparktf._checkpoints._files import Array, section
from sparktf._checkpoints._numberings import ModelIds, WeightIds
from sparktf._checkpoints._variables import handles_of, numeric_variables
from sparktf._compat._flavour import KerasFlavour, Layer, Model
from sparktf._train_state import state_of
from sparktf.errors import SparkTFError

#: By a key that is the same in another process, where layers may have other names: a subject, and
#: its value.
Facts = dict[str, tuple[str, str]]


class Difference(NamedTuple):
    subject: str
    old: object
    new: object
    new_subject: str = ""


def differences(old: Facts, new: Facts) -> list[Difference]:
    """Only in what both know: format 1 recorded no settings, and Keras gains some."""
    return [
        Difference(old[key][0], old[key][1], value, subject)
        for key, (subject, value) in new.items()
        if key in old and old[key][1] != value
    ]


def by_position(facts: Iterable[Sequence[str]]) -> Facts:
    """So that lists of different lengths differ, at the end of the shorter."""
    listed = [*facts, ("the rest", "nothing")]
    return {str(at): (subject, value) for at, (subject, value) in enumerate(listed)}


def require_same_parts(saved: Sequence[str], found: Sequence[str], where: str, remedy: str) -> None:
    old, new = (by_position(("", part) for part in parts) for parts in (saved, found))
    for first in differences(old, new):
        raise SparkTFError(
            f"{where} is another model's checkpoint: it has {first.old} where this model has "
            f"{first.new}.\n{remedy}"
        )


@dataclass(frozen=True)
class Weight:
    at: int
    shape: tuple[int, ...]
    facts: Mapping[str, Any]  # as docs/formats.md lists them. Format 1 has none

    @property
    def is_table(self) -> bool:
        return "table" in self.facts

    @property
    def form(self) -> tuple[int, ...]:
        """Its shape, without the rows by which an embedding table may grow."""
        return self.shape[1:] if self.is_table else self.shape

    def __str__(self) -> str:
        return f"{self.facts['layer']}/{self.facts['name']}"


@dataclass(frozen=True)
class ModelSpec:
    #: What must be the same for the arrays to fit: the weights' shapes, the layers' kinds and the
    #: optimizer's. It has no names, which Keras numbers as it goes.
    parts: Sequence[str]
    weights: Sequence[Weight]
    #: The other variables. An optimizer's slot has its weight's place as `owner`.
    state: Sequence[Mapping[str, Any]]

    @classmethod
    def of(cls, keras: KerasFlavour, model: Model, ids: ModelIds | None = None) -> ModelSpec:
        """Without `ids`, it does not say which vocabularies index the weights."""
        weights = _weights(keras, model, ids or ModelIds())
        optimizer = getattr(model, "optimizer", None)
        parts = [f"weight {weight.shape}" for weight in weights]
        parts += [*map(_kind, keras.layers(model)), f"optimizer {type(optimizer).__name__}"]
        return cls(parts, weights, [] if optimizer is None else _state(keras, model))

    @classmethod
    def stored(cls, manifest: Mapping[str, Any], arrays: Mapping[str, Array]) -> ModelSpec:
        shapes = [array.shape for array in section(arrays, "weights")]
        described = manifest.get("weights") or [{}] * len(shapes)
        weights = list(map(Weight, range(len(shapes)), shapes, described))
        return cls(manifest["model"], weights, manifest.get("other", []))

    def to_manifest(self) -> dict[str, Any]:
        weights = [weight.facts for weight in self.weights]
        return {"model": self.parts, "weights": weights, "other": self.state}

    @property
    def shapes(self) -> list[str]:
        return [part for part in self.parts if part.startswith("weight ")]

    @property
    def layers(self) -> Sequence[str]:
        return self.parts[len(self.shapes) : -1]

    @property
    def optimizer(self) -> str:
        return self.parts[-1].removeprefix("optimizer ")

    def named_like(self, other: ModelSpec) -> ModelSpec:
        """Format 1 names no weights, and so takes the names from a model of the same layers."""
        weights = []
        for weight, like in zip(self.weights, other.weights, strict=True):
            facts = {**like.facts, "numberings": []}
            if like.is_table:
                facts["table"] = WeightIds().facts()
            weights.append(replace(weight, facts=facts))
        return replace(self, weights=weights)


def _kind(layer: Layer) -> str:
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    return f"{type(layer).__name__} {activation}".strip()


def _weights(keras: KerasFlavour, model: Model, ids: ModelIds) -> list[Weight]:
    owners: dict[int, tuple[Layer, int]] = {}
    layers = [x for x in keras.layers(model)[1:] if not isinstance(x, keras.api.Sequential)]
    held = [(layer, keras.weights(layer)) for layer in layers]
    for layer, weights in sorted(held, key=lambda pair: -len(pair[1])):  # the innermost wins
        owners.update({id(weight): (layer, at) for at, weight in enumerate(weights)})
    found = []
    for at, weight in enumerate(numeric_variables(keras.weights(model))):
        layer, place = owners.get(id(weight), (model, 0))
        kind, stem = type(layer).__name__, re.sub(r"_\d+$", "", layer.name)
        facts = {"layer": layer.name, "kind": kind, "place": place, "name": _short_name(weight)}
        facts["is_named"] = stem.replace("_", "") != kind.lower().replace("_", "")
        own = ids.of(weight)
        if own.is_table or (isinstance(layer, keras.api.layers.Embedding) and not place):
            facts["table"] = own.facts()
        elif numberings := own.facts()["numberings"]:
            facts["numberings"] = numberings
        found.append(Weight(at, tuple(weight.shape), facts))
    return found


def _state(keras: KerasFlavour, model: Model) -> list[dict[str, Any]]:
    weights = numeric_variables(keras.weights(model))
    # By handle, since mixed precision wraps a weight.
    places = {id(handles_of(weight)[0]): at for at, weight in enumerate(weights)}
    found = []
    for variable in numeric_variables(keras.other_state(model)):
        owner = state_of(variable).owner()
        place = None if owner is None else places.get(id(handles_of(owner)[0]))
        found.append({"name": _short_name(variable), "owner": place})
    return found


def _short_name(variable: Any) -> str:
    return str(variable.name.partition(":")[0].rpartition("/")[2])

"""Child process, on the evaluator: following a run's checkpoints."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sparktf._checkpoints import _files, _variables
from sparktf._checkpoints._model_spec import ModelSpec, require_same_parts
from sparktf._compat._flavour import Model, flavour_name, load_flavour


class Checkpoint:
    """What an evaluator is given. `epoch` counts whole epochs done, and `step` all steps."""

    def __init__(self, facts: Mapping[str, Any], arrays: Mapping[str, _files.Array]) -> None:
        self.epoch: int = facts["progress"]["epoch"]
        self.step: int = facts["progress"]["step"]
        self._spec = ModelSpec.stored(facts, arrays)
        # Read now, since training removes old checkpoints.
        self._weights = {
            name: _files.whole(a) for name, a in arrays.items() if name.startswith("weights/")
        }

    def restore(self, model: Model) -> Model:
        """Set the weights of `model`, which must be built like the one in training; returns it."""
        keras = load_flavour(flavour_name(model) or "keras")
        saved, found = self._spec.shapes, ModelSpec.of(keras, model).shapes
        remedy = "Build the same model as in train_fn, with an Input or by calling it once."
        require_same_parts(saved, found, f"The file of step {self.step}", remedy)
        _variables.restore(keras.weights(model), self._weights, "weights")
        _variables.refresh(keras, model)
        return model

    def _equals(self, other: Checkpoint | None) -> bool:
        return (
            other is not None
            and (self.epoch, self.step) == (other.epoch, other.step)
            and self._weights.keys() == other._weights.keys()
            and all(
                np.array_equal(a, other._weights[n], a.dtype.kind == "f")
                for n, a in self._weights.items()
            )
        )


def follow_checkpoints(
    url: str, evaluate: Callable[[Checkpoint], Any], trained: threading.Event
) -> Iterator[tuple[Checkpoint, Any]]:
    """Evaluate the newest checkpoint whenever there is one, skipping any that came in between."""
    seen, last = None, None
    while True:
        is_final = trained.is_set()
        newest = max(_files.entries(url), default=None)
        if newest is not None and newest != seen:
            seen = newest
            try:
                checkpoint = Checkpoint(*_files.read(url, newest))
            except _files.Unreadable:
                if is_final:
                    raise
                continue
            if not checkpoint._equals(last):
                last, result = checkpoint, evaluate(checkpoint)
                if result is not None:
                    yield checkpoint, result
        if is_final:
            return
        trained.wait(0.5)

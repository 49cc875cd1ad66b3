"""Child process: saving and resuming one call of `fit`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparktf import _context
from sparktf.errors import SparkTFError
from sparktf.training import _checkpoint_files as files
from sparktf.training import _state
from sparktf.training._callbacks import Callbacks
from sparktf.training._keras import Keras3

# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember between epochs.
_CALLBACK_STATE = ("wait", "best", "best_epoch", "stopped_epoch", "cooldown_counter")


@dataclass
class Progress:
    epoch: int = 0  # whole epochs done
    step: int = 0
    step_in_epoch: int = 0
    logs: dict[str, Any] = field(default_factory=dict)
    stopped: bool = False
    finished: bool = False


def describe(keras: Keras3, model: Any) -> list[str]:
    """What makes this model this one. Names are left out: Keras numbers them as it goes."""
    activations = [getattr(layer, "activation", None) for layer in keras.layers(model)]
    layers = [
        f"{type(layer).__name__} {getattr(activation, '__name__', '')}".strip()
        for layer, activation in zip(keras.layers(model), activations, strict=True)
    ]
    weights = [f"weight {tuple(v.shape)}" for v in _state.numeric(keras.weights(model))]
    return [*weights, *layers]


def require_same(saved: Sequence[str], found: Sequence[str], where: str, remedy: str) -> None:
    for old, new in zip([*saved, "nothing"], [*found, "nothing"], strict=False):
        if old != new:
            raise SparkTFError(
                f"{where} is another model's checkpoint: it has {old} where this model has "
                f"{new}.\n{remedy}"
            )


def restore(variables: Sequence[Any], arrays: Mapping[str, NDArray[Any]], group: str) -> None:
    for at, variable in enumerate(_state.numeric(variables)):
        _state.write(variable, arrays[f"{group}/{at}"])


def refresh(keras: Keras3, model: Any) -> None:
    for layer in keras.layers(model):
        if isinstance(layer, keras.api.layers.Normalization):  # it keeps a copy of its weights
            layer.finalize_state()


class Checkpoints:
    def __init__(self, url: str, every: int | None, run: str, fit: int) -> None:
        self._url, self._every, self._run, self._fit = url, every, run, fit

    def resume(
        self, keras: Keras3, model: Any, steps: Any, callbacks: Callbacks, fresh: Progress
    ) -> Progress:
        self._keras, self._model, self._steps, self._callbacks = keras, model, steps, callbacks
        self._identity = [*describe(keras, model), f"optimizer {type(model.optimizer).__name__}"]
        self._final: Mapping[str, NDArray[Any]] | None = None
        for entry in reversed([e for e in files.entries(self._url) if e.fit == self._fit]):
            try:
                facts, arrays = files.read(self._url, entry)
            except files.Unreadable as error:
                self._say(f"{error}, so the checkpoint before it is used.")
                continue
            where = f"{self._url}/{entry.name}"
            require_same(facts["model"], self._identity, where, "Pass a new checkpoint_dir.")
            if entry.point == files.BATCH and facts["workers"] != steps.layout:
                continue  # other workers would read the rest of that epoch in another order
            self._load(facts, arrays)
            progress = Progress(**facts["progress"])
            self._say(
                f"Resuming from {where}, after {progress.epoch} epochs and {progress.step} steps."
            )
            if progress.finished:
                progress.stopped, self._final = True, arrays
            return progress
        return fresh

    def _load(self, facts: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
        keras, model = self._keras, self._model
        others = _state.numeric(keras.other_state(model))
        shapes = [f"optimizer state {tuple(v.shape)}" for v in others]
        saved = [
            f"optimizer state {a.shape}" for name, a in arrays.items() if name.startswith("other/")
        ]
        require_same(saved, shapes, self._url, "Pass a new checkpoint_dir.")
        restore(keras.weights(model), arrays, "weights")
        restore(others, arrays, "other")
        if "metrics/0" in arrays:
            restore(keras.metric_state(model), arrays, "metrics")
        refresh(keras, model)
        self._steps.seek(facts["position"])
        model.history.history.update(facts["history"])
        model.history.epoch = facts["epochs"]
        for key, callback in self._stateful().items():
            vars(callback).update(facts["callbacks"].get(key, {}))
            best = [array for name, array in arrays.items() if name.startswith(f"best/{key}/")]
            if best:
                callback.best_weights = best

    def _stateful(self) -> dict[str, Any]:
        chosen = [c for c in self._callbacks.chosen if hasattr(c, "best")]
        return {f"{at} {type(callback).__name__}": callback for at, callback in enumerate(chosen)}

    def is_due(self, step: int, since: int) -> bool:
        return self._every is not None and step // self._every > (step - since) // self._every

    def save(self, progress: Progress) -> None:
        keras, model = self._keras, self._model
        arrays = {}
        if progress.step_in_epoch:
            for at, variable in enumerate(_state.numeric(keras.metric_state(model))):
                arrays[f"metrics/{at}"] = np.asarray(variable.numpy())  # sums over all ranks
        if not _context.context().is_chief:
            return
        for group, variables in (
            ("weights", keras.weights(model)),
            ("other", keras.other_state(model)),
        ):
            arrays.update(
                {f"{group}/{at}": _state.read(v) for at, v in enumerate(_state.numeric(variables))}
            )
        remembered = {}
        for key, callback in self._stateful().items():
            remembered[key] = {n: v for n, v in vars(callback).items() if n in _CALLBACK_STATE}
            for at, array in enumerate(getattr(callback, "best_weights", None) or ()):
                arrays[f"best/{key}/{at}"] = (
                    np.asarray(array.tolist()) if array.dtype == object else array
                )
        facts = {
            "run": self._run,
            "model": self._identity,
            "workers": self._steps.layout,
            "progress": asdict(progress),
            "position": self._steps.position(),
            "history": model.history.history,
            "epochs": model.history.epoch,
            "callbacks": remembered,
        }
        point = (
            files.BATCH
            if progress.step_in_epoch
            else files.FINAL
            if progress.finished
            else files.EPOCH
        )
        entry = files.Entry(self._fit, progress.step, point)
        try:
            files.write(self._url, entry, facts, arrays)
            files.prune(self._url, entry)
        except OSError as error:
            raise SparkTFError(
                f"Cannot write a checkpoint to {self._url}: {error}\n"
                "The earlier ones are intact. Make room there, and run again to resume."
            ) from None

    def finish(self, progress: Progress) -> None:
        if self._final is not None:  # callbacks may have changed the weights again as they ended
            restore(self._keras.weights(self._model), self._final, "weights")
        else:
            progress.finished = True
            self.save(progress)

    def _say(self, text: str) -> None:
        if _context.context().is_chief:
            print(f"sparktf: {text}", file=sys.stderr)

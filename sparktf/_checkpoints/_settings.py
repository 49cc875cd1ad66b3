"""Child process: the settings of a training, to compare them across workers and across runs."""

from __future__ import annotations

import contextlib
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from sparktf._checkpoints._model_spec import Difference, Facts, differences
from sparktf._compat._flavour import KerasFlavour, Layer, Model
from sparktf.errors import SparkTFError

# Names are numbered as they come, and seeds are rank 0's. Nested layers have facts of their own.
_LEFT_OUT = {
    *(
        "name",
        "seed",
        "jit_compile",
        "module",
        "registered_name",
        "shared_object_id",
        "build_config",
    ),
    *("function", "output_shape", "mask", "layer", "layers", "backward_layer", "cell", "cells"),
}
_STEERING = (
    *("monitor", "patience", "baseline", "restore_best_weights", "start_from_epoch"),
    *("factor", "cooldown", "min_lr"),
)
_MOST_ITEMS = 8
_LARGEST_CONSTANT = 10_000
_MOST_SHOWN = 5
_TOLERANCE = 1e-4


class Fact(NamedTuple):
    key: str  # the same in another process, where layers may have other names
    subject: str
    value: str


def model_settings(keras: KerasFlavour, model: Model) -> list[Fact]:
    facts = []
    for at, layer in enumerate(keras.layers(model)):
        kind, subject = type(layer).__name__, f"the layer {layer.name!r}"
        facts.append(Fact(f"layer {at}", subject, kind))
        facts += _facts(f"layer {at} {kind}", subject, _own_config(keras, layer))
    for at, optimizer in enumerate(keras.optimizers(model)):
        facts.append(Fact(f"optimizer {at}", "the optimizer", type(optimizer).__name__))
        facts += _facts(f"optimizer {at}", "the optimizer", _config(optimizer))
    compiled = keras.compile_arguments(model)
    for name in ("loss", "loss_weights"):
        parts = tf.nest.flatten(compiled.get(name))
        facts.append(Fact(name, f"the {name}", ", ".join(map(_name, parts))))
        for at, part in enumerate(parts):
            facts += _facts(f"{name} {at}", f"the {name}", _config(part))
    return facts


def callback_settings(keras: KerasFlavour, callbacks: Sequence[object]) -> list[Fact]:
    """The settings of Keras's callbacks that steer the training."""
    api, facts = keras.api.callbacks, []
    for kind in (api.EarlyStopping, api.ReduceLROnPlateau, api.LearningRateScheduler):
        own = [vars(callback) for callback in callbacks if isinstance(callback, kind)]
        settings = [{name: one[name] for name in _STEERING if name in one} for one in own]
        facts.append(Fact(kind.__name__, kind.__name__, str(settings or "not used")))
    return facts


def learning_rates(keras: KerasFlavour, model: Model) -> list[tuple[str, str]]:
    rates: list[Any] = [
        getattr(optimizer, "learning_rate", None) for optimizer in keras.optimizers(model)
    ]
    return [("the learning rate", _text(rate.numpy())) for rate in rates if hasattr(rate, "numpy")]


def _own_config(keras: KerasFlavour, layer: Layer) -> Mapping[str, Any]:
    """For Keras's own layers. What a user's layer computes with shows in the traced step."""
    is_stock = type(layer).__module__.startswith(f"{keras.api.__name__}.")
    if hasattr(layer, "vocabulary_size"):  # its config would list a million ids
        return {"vocabulary_size": layer.vocabulary_size()} if is_stock else {}
    holds_others = isinstance(layer, (keras.api.Model, keras.api.utils.FeatureSpace))
    if not is_stock or holds_others:
        return {}
    initializer = keras.api.initializers.Constant
    constants = [held.value for held in vars(layer).values() if isinstance(held, initializer)]
    # Its config would list every number of a pretrained table. Rank 0's weights are used anyway.
    return {} if any(np.size(value) > _LARGEST_CONSTANT for value in constants) else _config(layer)


def _config(thing: Any) -> Mapping[str, Any]:
    with contextlib.suppress(Exception), warnings.catch_warnings():  # not all can be serialized
        warnings.simplefilter("ignore")
        return dict(thing.get_config())
    return {}


def _facts(key: str, subject: str, config: Mapping[str, Any], within: str = "") -> Iterator[Fact]:
    if config.get("class_name") == "__lambda__":
        return
    for name in sorted(config.keys() - _LEFT_OUT, key=str):
        value, path = config[name], within if name == "config" else f"{within} {name}".strip()
        if isinstance(value, Mapping):
            yield from _facts(key, subject, value, path)
        else:
            yield Fact(f"{key} {path}", f"{path} of {subject}", _text(value))


def _name(loss: Any) -> str:
    """Format 2 of checkpoints has no digest of the step, and knows a user's loss by this."""
    code = getattr(loss, "__code__", None)
    if code is None or loss.__module__.startswith(("keras.", "tf_keras.")):
        return getattr(loss, "__name__", None) or _text(loss)
    numbers = [value for value in code.co_consts if isinstance(value, (int, float))]
    digest = zlib.crc32(code.co_code + repr((numbers, code.co_names)).encode())
    return f"{loss.__name__} (code {digest:08x})"


def _text(value: Any) -> str:
    """Floats get six digits, since Spark adds up a mean in another order each time."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        parts = list(map(_text, value))
        if len(parts) > _MOST_ITEMS:
            parts[_MOST_ITEMS:] = [f"... (digest {zlib.crc32(str(parts).encode()):08x})"]
        return f"[{', '.join(parts)}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value) if isinstance(value, (str, int, type(None))) else type(value).__name__


class RowFacts(NamedTuple):
    digests: Facts  # the same for the same rows in any order
    orders: Sequence[int]  # digests of the order in which the rows are read


@dataclass(frozen=True)
class Training:
    """What a call of `fit` was asked to train."""

    settings: Facts
    #: A restart within one call of `run` has the same code, and needs none of these four.
    proof: Facts
    doubts: Sequence[str]  # what the proof lacks
    own_callbacks: str  # a digest. It counts once `fit` has ended, so that one can be mended
    first_values: Sequence[Sequence[float]]  # of each variable: a weighted sum, and that of squares
    #: Reads all rows, on all workers together. The argument asks for the digests of format 2.
    rows: Callable[[bool], RowFacts]
    has_fixed_rows: bool  # all come from files, which cannot change unnoticed within a run
    is_wide: bool  # format 1 cut a table of so many columns into other row groups
    epochs: int

    def facts(self, rows: RowFacts) -> dict[str, Any]:
        """For a checkpoint's manifest."""
        return {
            "training": _values({**self.settings, **rows.digests}),
            "orders": rows.orders,
            "proof": {"warm_start": "none", **_values(self.proof)},
            "doubts": self.doubts,
            "callbacks digest": self.own_callbacks,
            "first values": self.first_values,
        }

    def rows_to_compare(self, saved: Mapping[str, Any], is_restart: bool) -> RowFacts:
        kept = saved.get("training", {})
        digests = {key: (key, kept[key]) for key in kept.keys() - self.settings.keys()}
        if is_restart and self.has_fixed_rows:
            return RowFacts(digests, saved["orders"])
        return (
            self.rows("proof" not in saved) if saved.get("orders") or digests else RowFacts({}, [])
        )

    def require_same(self, saved: Mapping[str, Any], where: str, is_restart: bool) -> None:
        kept = saved.get("training", {})
        found = _changed(kept, self.settings) or _changed(
            kept, self.rows_to_compare(saved, is_restart).digests
        )
        if not found and "proof" in saved and not is_restart:
            if doubts := [*saved["doubts"], *self.doubts]:
                raise SparkTFError(
                    f"{where} may be the checkpoint of another training: {doubts[0]}, so it "
                    "cannot be compared.\nPass a new checkpoint_dir. To begin with these weights, "
                    "also pass this folder as warm_start."
                )
            found = _changed(saved["proof"], self.proof)
            if saved["progress"]["finished"] and saved["callbacks digest"] != self.own_callbacks:
                subject = "the digest of your callbacks"
                found.append(Difference(subject, saved["callbacks digest"], self.own_callbacks))
            if not found and not _are_close(saved["first values"], self.first_values):
                found = [Difference("the state before fit", "one set of weights", "another")]
        if found:
            raise other_training(where, found)


def _values(facts: Facts) -> dict[str, str]:
    return {key: value for key, (_, value) in facts.items()}


def _changed(saved: Mapping[str, str], facts: Facts) -> list[Difference]:
    """A manifest holds no subjects."""
    return differences({key: (facts[key][0], saved[key]) for key in facts if key in saved}, facts)


def _are_close(saved: Sequence[Sequence[float]], found: Sequence[Sequence[float]]) -> bool:
    return len(saved) == len(found) and all(
        math.isclose(squares, other_squares, rel_tol=_TOLERANCE)
        and abs(total - other_total) <= _TOLERANCE * math.sqrt(squares)
        for (total, squares), (other_total, other_squares) in zip(saved, found, strict=True)
    )


def other_training(where: str, found: Sequence[Difference]) -> SparkTFError:
    lines = [f"  {one.subject} was {one.old}, and is now {one.new}" for one in found]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"  and {len(lines) - _MOST_SHOWN} more"]
    return SparkTFError(
        "\n".join([f"{where} is the checkpoint of another training:", *lines])
        + "\nTo resume, train what it trained. To start anew, pass a new checkpoint_dir."
    )

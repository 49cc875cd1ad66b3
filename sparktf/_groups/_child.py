"""Child process: training one group's model."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from sparktf.io._reading._rows import Rows
from sparktf.io._reading._spill import SpillSource
from sparktf.io._schema._feature_specs import note_if_unnoted
from sparktf.scoring._serving._servable import to_group_model


class GroupRows(Rows):
    """One group's rows. `key` is its value, or a tuple where the key has several columns."""

    def __init__(self, source: SpillSource, key: object) -> None:
        super().__init__(source, "float32")
        self.key = key


def fit_one(
    fn: Callable[[GroupRows], Any], source: SpillSource, key: object
) -> tuple[bytes, dict[str, float]]:
    """Gives the values of the columns `model` and `metrics`."""
    import tensorflow as tf

    from sparktf.scoring._driver._tracing import to_servable

    # An earlier group's function may have set seeds.
    random.seed()
    np.random.seed()
    tf.random.set_seed(None)
    result = fn(GroupRows(source, key))
    model = result.model if type(result).__name__ == "History" else result
    if not hasattr(model, "trainable_weights"):
        raise TypeError(f"fn must return a Keras model, not {type(result).__name__}.")
    note_if_unnoted(model)
    logs = getattr(getattr(model, "history", None), "history", {})
    last = {name: values[-1] for name, values in logs.items() if values}
    metrics = {name: float(value) for name, value in last.items() if np.ndim(value) == 0}
    return to_group_model(to_servable(model)), metrics

"""Driver and child process: the small models that `doctor(train=True)` trains both ways."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktf._platform import quiet
from sparktf.runner import MirroredStrategyRunner

MODELS = ("dense", "embedding", "recurrent")
_IDS, _ROWS_A_SLOT, _STEPS = 50, 8, 4


def _layers(keras: Any, name: str) -> list[Any]:
    layers = keras.layers
    if name == "dense":
        return [layers.Dense(16, "tanh"), layers.BatchNormalization()]
    return [layers.Embedding(_IDS, 8), layers.Flatten() if name == "embedding" else layers.LSTM(8)]


def _train(slots: int) -> dict[str, Any]:
    """How each model's weights have changed. The last batch is shorter than the others."""
    quiet.import_tensorflow()
    import keras
    import tensorflow as tf

    random, changes = np.random.RandomState(0), {}
    ids = random.randint(_IDS, size=(slots * _ROWS_A_SLOT * _STEPS + 1, 5))
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # it keeps three digits
    try:
        for name in MODELS:
            x = (ids / _IDS).astype("float32") if name == "dense" else ids
            given = keras.Input([5], dtype=x.dtype.name)
            model = keras.Sequential([given, *_layers(keras, name), keras.layers.Dense(1)])
            first = [random.uniform(0.01, 0.3, weight.shape) for weight in model.weights]
            model.set_weights(first)
            model.compile(keras.optimizers.SGD(0.02), "mse", jit_compile=False)
            model.fit(x, ids[:, 0] / _IDS, slots * _ROWS_A_SLOT, shuffle=False, verbose=0)
            pairs = zip(model.get_weights(), first, strict=True)
            changes[name] = np.concatenate([np.ravel(now - before) for now, before in pairs])
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
    return changes


def differences(slots: int, timeout: float) -> dict[str, float]:
    """For each model: how far the workers are from one process, as a share of what it learned."""
    runner = MirroredStrategyRunner(num_slots=slots, startup_timeout=max(timeout, 120))
    found, want = runner.run(_train, slots=slots), runner.run_here(_train, slots=slots)
    return {
        name: float(np.abs(found[name] - want[name]).max() / np.abs(want[name]).max())
        for name in MODELS
    }

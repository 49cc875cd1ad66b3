"""Running a function on shares of a batch, on this process's devices and with no cluster.

TensorFlow fixes its devices when it starts, so the tests call this in a process of their own.
"""

import copy
import functools
import gc
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from sparktf._training.step import (
    StepOptions,
    _components,
    _costs,
    _layout,
    _tracing,
    patch_tracing,
)
from sparktf._training.strategy import _batches, _devices, patch_tensorflow


def in_own_process(function, *arguments):
    with tempfile.NamedTemporaryFile() as result:
        subprocess.run(
            [sys.executable, "-m", __name__, result.name],
            input=pickle.dumps((function, arguments)),
            check=True,
            timeout=800,
            cwd=Path(__file__).parents[3],
            env={**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1"},  # as in a worker
        )
        return pickle.load(result)


def make_devices():
    devices = [tf.config.LogicalDeviceConfiguration()] * 3
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)


@functools.cache
def strategy(count):
    return tf.distribute.MirroredStrategy([f"CPU:{at}" for at in range(count)])


@functools.cache
def install():
    patch_tensorflow()
    patch_tracing()


def spec_of(batch, rows=None):
    """With `rows` for the batch's size, which None leaves open."""
    spec = tf.nest.map_structure(tf.type_spec_from_value, batch)
    return _batches.scaled_spec(spec, rows and 1)


class Shared:
    """`function` of a batch, as so many replicas compute it."""

    def __init__(self, function, spec, count, options=None):
        install()
        with strategy(count).scope():
            self.step = _tracing.Step(
                function, spec, _devices.group_of(strategy(count)), "t", options or StepOptions()
            )
            self.step.trace()
        self.columns = _layout.Columns(_components.component_specs(spec))

    def on(self, count):
        """The same trace, for another number of replicas."""
        other = copy.copy(self)
        other.step = copy.copy(self.step)
        other.step._group, other.step._program = _devices.group_of(strategy(count)), None
        return other

    def __call__(self, batch, counts):
        edges = np.cumsum([0, *counts])
        parts = [
            _components.components_of(_batches.take_rows(batch, *edge))
            for edge in itertools.pairwise(edges)
        ]
        rows = [
            self.columns.announce(int(n), (0, 0), part)
            for n, part in zip(counts, parts, strict=True)
        ]
        table = tf.stack(rows)
        fed = [tensor for row, part in zip(rows, parts, strict=True) for tensor in (row, *part)]
        announced, *outputs = self.step.function_for(table.numpy())(table, *fed)
        np.testing.assert_array_equal(announced, table)
        return self.step.logs(outputs)

    def work(self):
        called = self.step.program.definition.with_called()
        facts = [node.facts for definition in called for node in definition.nodes]
        return [work for work in facts if isinstance(work, _costs.Work)]


def random_counts(random, rows, count):
    """Uneven, and often with an empty share."""
    edges = np.sort(random.randint(0, rows + 1, count - 1))
    return np.diff([0, *edges, rows])


def with_gradients(function, weights=()):
    """`function` of a batch, with the gradients of its floats for the batch's and for `weights`."""

    def both(batch):
        leaves = [*tf.nest.flatten(batch, expand_composites=True), *map(tf.constant, weights)]
        sources = [leaf for leaf in leaves if leaf.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            found = function(batch, *leaves[len(leaves) - len(weights) :])
            found = tf.nest.flatten(found, expand_composites=True)
            floats = [tf.cast(part, tf.float32) for part in found if part.dtype.is_floating]
            total = sum(tf.reduce_sum(tf.sin(part)) for part in floats)
        gradients = tape.gradient(total, sources) if floats else []
        return [*found, *(tf.convert_to_tensor(g) for g in gradients if g is not None)]

    return both


def assert_equal(found, want):
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(want), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype), (one, other)
        if other.dtype.is_floating:
            tolerance = 1e-4 if other.dtype.size > 2 else 1e-2
            scale = np.abs(np.nan_to_num(other.numpy(), posinf=0, neginf=0)).max(initial=1)
            np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(one, other)


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(50_000)
    make_devices()
    called, given = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(called(*given)))

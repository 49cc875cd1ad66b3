"""Running a function on shares of a batch, each in a thread with a communicator of its own.

Each share needs one of TensorFlow's threads, so the tests call this in a process of their own.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

from sparktf._training.step import _costs
from sparktf._training.step._graph import Traced
from sparktf._training.step._layout import Columns, component_specs, components_of
from sparktf._training.step._program import StepOptions
from sparktf._training.step._tracing import Step, patch_tracing
from sparktf._training.workers._batches import scaled_spec, take_rows
from sparktf._training.workers._workers import Workers
from tests.comm.meeting import communicators

VARIABLES = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTEROP_THREADS": "8"}


def in_own_process(function, *arguments):
    with tempfile.NamedTemporaryFile() as result:
        subprocess.run(
            [sys.executable, "-m", __name__, result.name],
            input=pickle.dumps((function, arguments)),
            check=True,
            timeout=800,
            cwd=Path(__file__).parents[3],
            env={**os.environ, **VARIABLES},
        )
        return pickle.load(result)


class _Tapes(dict):
    """A py_function leaves a tape for its gradient, and here each share leaves one."""

    def __setitem__(self, token, tape):
        self.setdefault(token, []).append(tape)

    def pop(self, token):
        return self[token].pop()


@functools.cache
def install():
    patch_tracing()
    script_ops.tape_cache = _Tapes()


def spec_of(batch, rows=None):
    """With `rows` for the batch's size, which None leaves open."""
    spec = tf.nest.map_structure(tf.type_spec_from_value, batch)
    return scaled_spec(spec, rows and 1)


class Shared:
    """`function` of a batch, as so many workers compute it. They share one trace."""

    def __init__(self, function, spec, count, options=None):
        install()
        workers = Workers(communicators(count)[0])
        self.step = Step(function, spec, workers, "t", options or StepOptions())
        self.step.trace()
        self.columns = Columns(component_specs(spec))
        self._use(count)

    def _use(self, count):
        self.steps = [copy.copy(self.step) for _ in range(count)]
        for step, communicator in zip(self.steps, communicators(count), strict=True):
            step._workers, step.traced = Workers(communicator), Traced(step.traced.function)

    def on(self, count):
        """The same trace, for another number of workers."""
        other = copy.copy(self)
        other._use(count)
        return other

    def __call__(self, batch, counts):
        edges = itertools.pairwise(np.cumsum([0, *counts]))
        parts = [components_of(take_rows(batch, *edge)) for edge in edges]
        rows = [
            self.columns.announce(int(n), (0, 0, 0), part)
            for n, part in zip(counts, parts, strict=True)
        ]
        table = tf.stack(rows)

        def run(step, row, part):
            try:
                if "program" not in vars(step):  # a cached_property has one lock for all threads
                    step.program = Step.program.func(step)
                return step.function_for(self.columns, table.numpy())(table, row, *part)
            except BaseException:
                step._workers.communicator.close()
                raise

        with ThreadPoolExecutor(len(counts)) as threads:
            calls = list(map(functools.partial(threads.submit, run), self.steps, rows, parts))
        if errors := [call.exception() for call in calls if call.exception()]:
            raise min(errors, key=lambda error: type(error).__name__ == "PeerLost")
        (announced, *outputs), *others = (call.result() for call in calls)
        np.testing.assert_array_equal(announced, table)
        for other in others:
            for found, want in zip(other[1:], outputs, strict=True):
                np.testing.assert_array_equal(found, want)
        return self.step.logs(outputs)

    @property
    def definition(self):
        return self.steps[0].program.definition

    def work(self):
        called = self.definition.with_called()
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
    called, given = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(called(*given)))

"""Child process: some rows of what an initializer gives, without computing the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import tensorflow as tf
from tensorflow.python.eager import context

from sparktf._training.step import _exact, _graph
from sparktf._training.step._exchanges import Schedule
from sparktf._training.step._function import Function, Replica
from sparktf._training.step._placements import Partition, Split, part
from sparktf._training.step._rewriter import Rewriter


def rows_of_result(
    traced: tf.types.experimental.ConcreteFunction, ranges: Iterable[tuple[int, int]], device: str
) -> Iterator[tf.Tensor]:
    """For each start and stop. `traced` takes nothing, and has no stateful op."""
    # The rows are those of the second of three replicas.
    f, schedule, total = (
        Function(Replica(1, 3, device)),
        Schedule("first"),
        traced.outputs[0].shape[0],
    )
    rewriter = Rewriter(f, _exact.RULES, schedule, lambda op: f.argument(tf.resource))
    (value,), _ = rewriter.run(_graph.read(traced.graph), [])
    counts = f.argument(tf.int32, [3])
    definition = schedule.finish(f, [part(value, Split(0, Partition(f, counts, total)))], [])
    definition.arguments = [counts]
    context.context().add_function_def(definition.proto())
    try:
        for start, stop in ranges:
            given = tf.constant([start, stop - start, total - stop])
            yield context.context().call_function(definition.name.encode(), [given], 1)[0]
    finally:
        context.remove_function(definition.name)

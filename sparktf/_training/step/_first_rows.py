"""Child process: one replica's rows of what an initializer gives, without computing the others."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.eager import context

from sparktf._training.step import _exact, _graph
from sparktf._training.step._exchanges import Schedule
from sparktf._training.step._function import Function, Replica
from sparktf._training.step._placements import Partition, Split, part
from sparktf._training.step._rewriter import Rewriter
from sparktf._training.strategy import Shards


def rows_of_result(
    traced: tf.types.experimental.ConcreteFunction, shards: Shards, local: int
) -> tf.Tensor:
    """`traced` takes nothing, and has no stateful op."""
    group, schedule = shards.group, Schedule("initializer")
    f = Function(Replica(group.first + local, group.size, group.devices[local]))
    rewriter = Rewriter(f, _exact.RULES, schedule, lambda op: f.argument(tf.resource))
    (value,), _ = rewriter.run(_graph.read(traced.graph), [])
    rows = Partition(f, f.constant(shards.counts), shards.shape[0])
    definition = schedule.finish(f, [part(value, Split(0, rows))], [])
    context.context().add_function_def(definition.proto())
    try:
        return context.context().call_function(definition.name.encode(), [], 1)[0]
    finally:
        context.remove_function(definition.name)

"""Child process: one replica's function, for a step that computes what one process would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from sparktf._training.step import _placements
from sparktf._training.step._function import Node, Ref
from sparktf._training.step._graph import Graph, Op
from sparktf._training.step._placements import Value, measured
from sparktf._training.step._rewriter import Rewriter
from sparktf._training.step.rules import (
    _control_flow,
    _dilation,
    _effects,
    _indices,
    _lists,
    _random,
    _shapes,
    _sums,
    _tables,
)
from sparktf._training.step.rules._registry import joined

_MODULES = (_effects, _control_flow, _dilation, _indices, _lists, _random, _shapes, _sums, _tables)
RULES = joined(*(module.RULES for module in _MODULES))


def write(
    rewriter: Rewriter, graph: Graph, given: Sequence[Value], totals: Mapping[Op, tf.TensorSpec]
) -> tuple[list[Ref], list[Node]]:
    """The step's outputs and effects.

    Between steps, a metric's state is the sum of the replicas' variables. Within a step, each of
    them holds that sum.
    """
    f, given = rewriter.f, list(given)
    handles = {at: totals[op] for at, op in enumerate(graph.arguments) if op in totals}
    for at, spec in handles.items():
        f.stage = graph.arguments[at].number
        own = f.op("ReadVariableOp", given[at].ref, dtype=spec.dtype)
        combine = "Any" if spec.dtype == tf.bool else "Sum"
        total = _placements.whole(Value(own, measured(own, spec.shape), combine=combine))
        given[at] = Value(f.op("Identity", given[at].ref), ())
        given[at].ref.node.after = [f.op("AssignVariableOp", own.node.inputs[0], total).node]
    outputs, effects = rewriter.run(graph, given)
    results = [_placements.whole(value) for value in outputs]
    users = f.needed([*(ref.node for ref in results), *effects])
    for at, spec in handles.items():
        handle = given[at].ref
        last = f.op("ReadVariableOp", handle, dtype=spec.dtype)
        last.node.after = [node for node in users if handle in node.inputs]
        if f.replica.index:
            last = f.op("AssignVariableOp", handle, f.op("ZerosLike", last))
        effects.append(last.node)
    return results, effects

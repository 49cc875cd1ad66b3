"""Child process: from the step of one process to that of one replica, op by op.

An op runs on this replica's rows where a rule proves that it may. Any other op gets its inputs
replicated, so a missing rule costs time and never changes a result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from sparktf._training.step import _by_axes, _costs, _entries, _graph, _placements, _sizes
from sparktf._training.step._exchanges import Schedule
from sparktf._training.step._function import Function, Node, Ref, Replica, constant_attrs, describe
from sparktf._training.step._graph import Graph, Op
from sparktf._training.step._placements import Call, Partition, Split, Value, merged, part
from sparktf._training.step._sizes import Size
from sparktf._training.step.rules import (
    _control_flow,
    _effects,
    _indices,
    _recurrent,
    _shapes,
    _sparse,
    _sums,
    _tables,
)
from sparktf._training.step.rules._registry import Rules, joined
from sparktf._training.step.rules._shapes import Blocks

_MODULES = (_effects, _control_flow, _indices, _recurrent, _shapes, _sparse, _sums, _tables)
RULES = joined(*(module.RULES for module in _MODULES))


@dataclass
class Rewriter:
    f: Function  # the one that is being written
    rules: Rules
    schedule: Schedule
    counter: Callable[[Op], Ref]  # the handle of a variable that this op keeps between steps
    replicated_ops: set[Op] = field(default_factory=set)
    rows: Partition | None = None  # the batch's; None while nothing may be split
    in_loop: bool = False
    op: Op | None = None  # of the traced step
    after: Sequence[Node] = ()  # what that must wait for
    blocks: dict[Blocks, Partition] = field(default_factory=dict)
    tables: dict[int, Partition] = field(default_factory=dict)  # of sharded ones, by their rows
    local_ops: set[Op] = field(
        default_factory=set
    )  # with `exact` off: those that differ by replica
    _evenly: dict[Any, Partition] = field(default_factory=dict)

    @contextlib.contextmanager
    def changed(self, **fields: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in [*fields, "op", "after"]}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(before)

    def run(self, graph: Graph, arguments: Sequence[Value]) -> tuple[list[Value], list[Node]]:
        """The graph's outputs, and the nodes that must run for their effects."""
        values = {op: [value] for op, value in zip(graph.arguments, arguments, strict=True)}
        done: dict[Op, Sequence[Node]] = dict.fromkeys(values, ())
        for op in graph.ops:
            inputs = [values[source.op][source.port] for source in op.inputs]
            after = list(dict.fromkeys(node for other in op.after for node in done[other]))
            self.op, self.after, written = op, after, len(self.f.nodes)
            self.f.stage = op.number
            values[op] = list(self.place(Call(op, inputs)))
            own = [node for node in self.f.nodes[written:] if node.origin is op]
            # A pure op has no effect to wait for, and may not be needed in the form it has now.
            done[op] = own if op.is_stateful and own else after
        outputs = [values[source.op][source.port] for source in graph.outputs]
        return outputs, [node for op in graph.effects for node in done[op]]

    def place(self, call: Call) -> Sequence[Value]:
        if self.tables and not call.op.bodies and any("table" in v.memo for v in call.inputs):
            return _tables.place(self, call)
        if self.takes_replicated(call.op) and not call.op.bodies:
            return self.on_replicated_inputs(call)
        for rule in self.rules.get(call.op.type, ()):
            with contextlib.suppress(_entries.NotKnown):
                if (found := rule(self, call)) is not None:
                    return found
        return self.by_axes(call)

    def takes_replicated(self, op: Op) -> bool:
        """An optimizer works on gathered slices, or it would send each thing made of them."""
        return op in self.replicated_ops or (op.is_optimizers and bool(op.bodies))

    def by_axes(self, call: Call) -> list[Value]:
        return _by_axes.place(self, call)

    def copy(self, call: Call, refs: Sequence[Ref], is_split: bool = False) -> list[Ref]:
        """The op itself, on these inputs."""
        node = self.f.copy(call.op, refs, self.after)
        node.facts = _costs.Work(call, is_split, self.op, self.cause(call))
        return node.outputs

    def on_replicated_inputs(self, call: Call, dims: Sequence[Any] = ()) -> list[Value]:
        """`dims` holds what a rule knows of the first outputs' sizes."""
        refs = self.copy(call, [_placements.replicated(value) for value in call.inputs])
        cause = self.cause(call)
        values = [
            Value(ref, merged(ref, dims[at] if at < len(dims) else None, shape), source=call)
            for at, (ref, shape) in enumerate(zip(refs, call.op.shapes, strict=True))
        ]
        for value in values:
            value.cause = None if value.dims == () and value.dtype != tf.variant else cause
        return values

    def cause(self, call: Call) -> Op | None:
        if any(value.split or (value.content and value.is_local) for value in call.inputs):
            return self.op
        return next((value.cause for value in call.inputs if value.cause), None)

    def may_be_rows(self, size: Size) -> bool:
        if self.rows is None or size == 0:
            return False
        return not isinstance(size, int) or size % (_sizes.usual(self.rows.total) or 1) == 0

    def evenly(self, total: Size) -> Partition:
        """The partition for rows that were gathered, and are worth splitting again."""
        assert self.rows is not None
        if _sizes.divide(total, self.rows.total) is not None:
            return self.rows
        if (self.f, total) not in self._evenly:
            self._evenly[self.f, total] = Partition.even(self.f, total)
        return self._evenly[self.f, total]

    def apply(self, kind: str, *operands: object, **attrs: object) -> Value:
        """A new op, placed like any other. Plain numbers become int32 constants."""
        given = [self._operand(operand) for operand in operands]
        types = [v.dtype if isinstance(v, Value) else [one.dtype for one in v] for v in given]
        described, dtypes = describe(kind, types, attrs)
        inputs = [one for v in given for one in ([v] if isinstance(v, Value) else v)]
        return self.place(Call(Op(kind, described, dtypes, [None] * len(dtypes)), inputs))[0]

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, list) and operand and isinstance(operand[0], Value):
            return operand
        return operand if isinstance(operand, Value) else self.sizes(operand)

    def sizes(self, sizes: Size | Sequence[Size], dtype: tf.DType = tf.int32) -> Value:
        """A scalar or a vector with these entries."""
        if isinstance(sizes, Sequence):
            return _entries.declare(Value(self.f.shape(sizes, dtype), (len(sizes),)), list(sizes))
        return _entries.declare(Value(self.f.size(sizes, dtype), ()), sizes)

    def scalar(self, number: float | str, dtype: tf.DType) -> Value:
        return Value(Ref(self.f.add("Const", (), constant_attrs(number, dtype), [dtype]), 0), ())

    def cast(self, value: Value, dtype: tf.DType) -> Value:
        return value if value.dtype == dtype else self.apply("Cast", value, DstT=dtype)


def write(rewriter: Rewriter, graph: Graph, given: Sequence[Value]) -> tuple[list[Ref], list[Node]]:
    """The step's outputs and effects."""
    outputs, effects = rewriter.run(graph, given)
    return [_placements.replicated(value) for value in outputs], effects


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
    rewriter = Rewriter(f, RULES, schedule, lambda op: f.argument(tf.resource))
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

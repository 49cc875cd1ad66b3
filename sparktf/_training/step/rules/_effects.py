"""Child process: ops with effects: those that draw random numbers, check, print or call Python."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import tensorflow as tf

from sparktf._training.step import _placements, _sizes
from sparktf._training.step._compiling import draws_otherwise
from sparktf._training.step._entries import dims, numbers, sizes
from sparktf._training.step._function import Function, Ref
from sparktf._training.step._graph import Graph, is_ctc
from sparktf._training.step._placements import Call, Split, Value, merged
from sparktf._training.step._sizes import Dims
from sparktf._training.step.rules._registry import Registry

if TYPE_CHECKING:
    from sparktf._training.step._rewriter import Rewriter

RULES = Registry()
_PHILOX, _AUTOMATIC = 1, 3  # without XLA, the automatic choice is Philox
_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
}
_SKIPPED_PER_ENTRY = 256  # by a stateful op, each time it runs


@RULES.rule("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2")
def _stateless(rewriter: Rewriter, call: Call) -> list[Value]:
    value = _drawn(rewriter, call)
    if not draws_otherwise(call.op) and numbers(call.inputs[3]) in ([_PHILOX], [_AUTOMATIC]):
        value.make_part = functools.partial(_stretch, call, dims(value))
    return [value]


def _stretch(call: Call, shape: Dims, f: Function, split: Split) -> Ref | None:
    """Philox gives 128 bits for each value of its counter, and entries use them in order."""
    if _sizes.product(shape[: split.axis]) != 1:
        return None
    _, key, counter, algorithm = map(_placements.replicated, call.inputs)
    own, row = split.own_dims(shape), f.size(_sizes.product(shape[split.axis + 1 :]), tf.int64)
    start = f.op("Mul", f.size(split.start(shape), tf.int64), row)
    at_once = f.constant(2 if call.op.dtypes[0] == tf.float64 else 4, tf.int64)
    unused = f.reshape(f.cast(f.op("FloorMod", start, at_once), tf.int32), [1])
    count = f.cast(f.op("AddV2", f.shape([_sizes.product(own)]), unused), call.inputs[0].dtype)
    steps = f.op("FloorDiv", start, at_once)
    if "Truncated" in call.op.type:  # it may draw again, so each entry has 64 steps set aside
        steps = f.op("Mul", f.op("Mul", steps, at_once), f.constant(64, tf.int64))
    moved = advanced(f, counter, steps)
    drawn = Ref(f.copy(call.op, [count, key, moved, algorithm]), 0)
    return f.reshape(f.op("Slice", drawn, unused, [-1]), own)


def advanced(f: Function, counter: Ref, steps: Ref) -> Ref:
    """A 128-bit counter, low word first, plus `steps`."""
    words = f.op("Bitcast", counter, type=tf.int64)
    low, high = f.take(words, 0), f.take(words, 1)
    total, zero = f.op("AddV2", low, steps), f.constant(0, tf.int64)
    carry = f.op("LogicalAnd", f.op("Less", low, zero), f.op("GreaterEqual", total, zero))
    words = f.op("Pack", [total, f.op("AddV2", high, f.cast(carry, tf.int64))])
    return f.op("Bitcast", words, type=tf.uint64)


def keeps_state_in_ops(graph: Graph) -> bool:
    """Whether it has a random op whose place in its stream no rule keeps in a variable."""
    kept = {op for op in graph.ops if op.type in _STATELESS}
    return any("seed2" in op.attrs and op.number >= 0 and op not in kept for op in graph.walk())


@RULES.rule("RandomUniform RandomStandardNormal")
def _stateful(rewriter: Rewriter, call: Call) -> list[Value] | None:
    """The same stream as the op's own, with the place in it kept in a variable."""
    f, op, shape = rewriter.f, call.op, sizes(call.inputs[0])
    if f.parent is not None:
        return None
    handle = rewriter.counter(op)
    place = f.op("ReadVariableOp", handle, dtype=tf.int64)
    count = f.op("Prod", f.shape(shape, tf.int64), 0)
    skipped = f.op("Mul", count, f.constant(_SKIPPED_PER_ENTRY, tf.int64))
    written = f.op("AssignVariableOp", handle, f.op("AddV2", place, skipped)).node
    words = f.op("Pack", [place, f.constant(op.attr("seed2"), tf.int64)])
    words.node.after = [written]
    key, counter = (
        Value(f.op("Bitcast", ref, type=tf.uint64), (size,))
        for ref, size in ((f.constant([op.attr("seed")], tf.int64), 1), (words, 2))
    )
    return [rewriter.apply(_STATELESS[op.type], shape, key, counter, _PHILOX, dtype=op.dtypes[0])]


@RULES.rule("StatelessRandomUniformIntV2")
@RULES.rule("RandomUniform RandomStandardNormal TruncatedNormal RandomUniformInt")
def _drawn_replicated(rewriter: Rewriter, call: Call) -> list[Value]:
    return [_drawn(rewriter, call)]


def _drawn(rewriter: Rewriter, call: Call) -> Value:
    """What is computed from a number for each row, as by a GAN's generator, is worth splitting."""
    (value,) = rewriter.on_replicated_inputs(call, [shape := sizes(call.inputs[0])])
    if shape and rewriter.may_be_rows(shape[0]):
        value.cause = rewriter.op
    return value


@RULES.rule("Assert If")
def _check_own_rows(rewriter: Rewriter, call: Call) -> list[Value] | None:
    """What holds on every replica holds for the batch. tf.debugging wraps its checks in an If."""
    condition, inner = call.inputs[0], [[op.type for op in b.ops] for b in call.op.bodies]
    if inner and (inner[0] or not set(inner[1]) <= {"Assert", "Const"} or "Assert" not in inner[1]):
        return None
    if condition.reduction != "All" or call.op.shapes not in ([], [()]):
        return None
    if any(o.op is not b.arguments[0] for b in call.op.bodies for o in b.outputs):
        return None
    rewriter.copy(call, [value.ref for value in call.inputs], is_split=True)
    return [condition] * len(call.op.dtypes)


@RULES.rule("PyFunc PyFuncStateless EagerPyFunc IteratorGetNext StatefulPartitionedCall")
def _ask_first_replica(rewriter: Rewriter, call: Call) -> list[Value] | None:
    """Each worker runs it once, for its effects. All go on with one worker's answer."""
    if is_ctc(call.op.attrs):
        return None
    refs = [value.ref for value in rewriter.on_replicated_inputs(call)]
    found = [_placements.first_replicas(Value(ref, None)).ref for ref in refs]
    return [
        Value(ref, merged(ref, None, shape), cause=rewriter.cause(call))
        for ref, shape in zip(found, call.op.shapes, strict=True)
    ]

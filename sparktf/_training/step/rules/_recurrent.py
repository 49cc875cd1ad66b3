"""Child process: cuDNN's recurrent op and its gradient, on each replica's own rows.

The op leaves its gradient scratch space of an unknown layout, which can be neither gathered nor
split. So the gradient runs on exactly the tensors that this replica's op had.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from sparktf._training.step import _sizes
from sparktf._training.step._entries import dims, rank
from sparktf._training.step._function import Function, Ref
from sparktf._training.step._placements import (
    Call,
    Split,
    Value,
    impossible,
    merged,
    part,
    replaced,
    replicated,
)
from sparktf._training.step.rules._registry import Registry

if TYPE_CHECKING:
    from sparktf._training.step._rewriter import Rewriter

RULES = Registry()


def _with_rows(f: Function, value: Value, axis: int, rows: _sizes.Size) -> Value:
    """The op needs the sizes equal, and this reshape fails where the op would."""
    if not rank(value) or (wanted := replaced(dims(value), axis, rows)) == value.dims:
        return value
    return Value(f.reshape(replicated(value), wanted), wanted)


def _own_rows(f: Function, value: Value, split: Split) -> Ref:
    """With a row of zeros if there is none, since cuDNN refuses that. A GRU's `c` is a scalar."""
    if not rank(value):
        return replicated(value)
    own = split.own_dims(dims(value))[split.axis]
    missing = _sizes.unknown(f, lambda: f.cast(f.op("Equal", f.size(own), 0), tf.int32))
    zeros = [0] * rank(value)
    return f.pad(part(value, split), zeros, replaced(zeros, split.axis, missing))


def _as_split(f: Function, ref: Ref, whole: Sequence[_sizes.Size], split: Split) -> Value:
    if not whole:
        return Value(ref, ())
    size = replaced([-1] * len(whole), split.axis, split.own_dims(whole)[split.axis])
    return Value(f.op("Slice", ref, [0] * len(whole), f.shape(size)), tuple(whole), split)


@RULES.rule("CudnnRNNV3")
def _forward(rewriter: Rewriter, call: Call) -> list[Value] | None:
    (x, h, c, weights, lengths), f, split = call.inputs, rewriter.f, call.inputs[0].split
    if split is None or split.axis != int(call.op.attr("time_major")) or call.op.attr("dropout"):
        return None
    rows = dims(x)[split.axis]
    h, c, lengths = (
        _with_rows(f, value, axis, rows)
        for value, axis in ((h, split.axis), (c, split.axis), (lengths, 0))
    )
    is_empty = f.cast(f.op("Equal", f.size(split.partition.own), 0), tf.int32)
    steps = f.op("AddV2", _own_rows(f, lengths, Split(0, split.partition)), is_empty)
    given = [*(_own_rows(f, value, split) for value in (x, h, c)), replicated(weights), steps]
    made = rewriter.copy(call, given, is_split=True)
    directions = 2 if call.op.attr("direction") == "bidirectional" else 1
    shapes = [(*dims(x)[:2], dims(h)[2] * directions), dims(h), dims(c)]
    values = [_as_split(f, *pair, split) for pair in zip(made, shapes, strict=False)]
    for ref in made[3:]:
        scratch = Value(ref, (), reduction="Sum", memo={"forward": (given, made, split, (x, h, c))})
        scratch.make_replicated = functools.partial(impossible, scratch, call.op)
        values.append(scratch)
    return values


@RULES.rule("CudnnRNNBackpropV3")
def _backward(rewriter: Rewriter, call: Call) -> list[Value] | None:
    f, weights, scratch = rewriter.f, call.inputs[3], call.inputs[11]
    if not scratch.is_local:
        return None
    if "forward" not in scratch.memo:  # it has come through a branch or a loop
        return [Value(impossible(scratch, None), value.dims) for value in call.inputs[:4]]
    given, made, split, states = scratch.memo["forward"]
    rows = dims(states[0])[split.axis]
    gradients = [
        _own_rows(f, _with_rows(f, value, split.axis, rows), split) for value in call.inputs[8:11]
    ]
    found = rewriter.copy(call, [*given, *made[:3], *gradients, *made[3:]], is_split=True)
    values = [_as_split(f, ref, dims(v), split) for ref, v in zip(found, states, strict=False)]
    return [*values, Value(found[3], merged(found[3], weights.dims, None), reduction="Sum")]

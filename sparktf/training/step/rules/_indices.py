"""Child process: ragged rows and masks, whose indices point at rows of the same replica."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import tensorflow as tf

from sparktf.training.step import _entries, _placements, _sizes
from sparktf.training.step._entries import NotKnown, dims, numbers, rank, sizes
from sparktf.training.step._function import Function, Ref
from sparktf.training.step._placements import Call, Partition, Split, Value, merged, part, whole
from sparktf.training.step._sizes import Size
from sparktf.training.step.rules._registry import Registry

if TYPE_CHECKING:
    from sparktf.training.step._rewriter import Rewriter

RULES = Registry()


class _Targets(NamedTuple):
    """What a split tensor of indices points at. `own` counts from this replica's first row."""

    size: Size
    split: Split
    own: Ref


class _Ragged(NamedTuple):
    """What a vector of row splits is made from."""

    lengths: Value
    values: Split
    count: Size

    def own_splits(self, f: Function) -> Ref:
        return f.pad(f.op("Cumsum", self.lengths.ref, 0), [1], [0])


def _known(value: Value, name: str) -> _Targets | _Ragged:
    if name not in value.memo:
        raise NotKnown
    return value.memo[name]


def _targets(value: Value) -> _Targets:
    found = _known(value, "targets")
    assert isinstance(found, _Targets)
    return found


def _ragged(value: Value) -> _Ragged:
    found = _known(value, "ragged")
    assert isinstance(found, _Ragged)
    return found


def _indices(f: Function, count: Size, split: Split, targets: _Targets) -> Value:
    start = f.size(targets.split.start([targets.size]), targets.own.dtype)
    value = Value(f.op("AddV2", targets.own, start), (count,), split)
    value.memo["targets"] = targets
    return value


@RULES.rule("splits")
def _row_splits(rewriter: Rewriter, call: Call) -> list[Value]:
    splits, lengths, values = call.inputs
    if lengths.split and values.split:
        splits.memo["ragged"] = _Ragged(lengths, values.split, dims(values)[0])
    return [splits]


@RULES.rule("segments")
def _row_of_each_value(rewriter: Rewriter, call: Call) -> list[Value]:
    ids, splits = call.inputs
    if "ragged" not in splits.memo:
        return [ids]
    f, ragged = rewriter.f, _ragged(splits)
    lengths, count = ragged.lengths, ragged.values.own_dims([ragged.count])[0]
    assert lengths.split is not None
    ends = f.reshape(f.cast(f.op("Cumsum", lengths.ref, 0), tf.int32), [1, -1])
    places = f.reshape(f.op("Range", 0, f.size(count), 1), [1, -1])
    own = f.cast(f.reshape(f.op("UpperBound", ends, places), [-1]), ids.dtype)
    return [_indices(f, ragged.count, ragged.values, _Targets(dims(lengths)[0], lengths.split, own))]


@RULES.rule("StridedSlice")
def _starts_or_ends(rewriter: Rewriter, call: Call) -> list[Value] | None:
    f, ragged = rewriter.f, _ragged(call.inputs[0])
    lengths, dtype = ragged.lengths, ragged.lengths.dtype
    (item, *more) = _entries.slices(call.op, *map(numbers, call.inputs[1:]))
    if not more and item in (0, -1):
        return [rewriter.sizes(ragged.count if item else 0, dtype)]
    if more or item not in (slice(1, None, 1), slice(None, -1, 1)):
        return None
    own = f.op("Cumsum", lengths.ref, 0, exclusive=item.start is None)
    start = f.size(ragged.values.start([ragged.count]), dtype)
    return [Value(f.op("AddV2", own, start), lengths.dims, lengths.split)]


@RULES.rule("RaggedTensorToTensor")
def _padded(rewriter: Rewriter, call: Call) -> list[Value] | None:
    if call.op.attr("row_partition_types") != ["ROW_SPLITS"]:
        return None
    f, (shape, values, default, splits) = rewriter.f, call.inputs
    ragged, rest = _ragged(splits), dims(values)[1:]
    lengths = ragged.lengths
    assert lengths.split is not None
    wanted = sizes(shape) if rank(shape) else [-1] * (2 + len(rest))
    natural = (dims(lengths)[0], wanted[1], *rest)
    if dims(values)[0] != ragged.count or any(n not in (-1, m) for n, m in zip(wanted, natural, strict=True)):
        return None
    longest = whole(rewriter.apply("Max", lengths, 0)) if _may_be_open(wanted[1]) else None

    def width() -> Ref:
        assert longest is not None
        found, given = f.cast(f.op("Maximum", longest, f.constant(0, longest.dtype)), tf.int32), f.size(wanted[1])
        return f.op("SelectV2", f.op("Less", given, 0), found, given)

    result = (natural[0], wanted[1] if longest is None else _sizes.unknown(f, width), *rest)
    own = f.shape(lengths.split.own_dims(result), shape.dtype)
    refs = [own, part(values, ragged.values), whole(default), ragged.own_splits(f)]
    return [Value(rewriter.copy(call, refs, is_split=True)[0], result, lengths.split)]


def _may_be_open(size: Size) -> bool:
    return size == -1 or not all(symbol.is_size for symbol in _sizes.symbols(size))


@RULES.rule("Where")
def _where(rewriter: Rewriter, call: Call) -> list[Value] | None:
    f, (mask,) = rewriter.f, call.inputs
    if mask.split is None or mask.split.axis or rewriter.in_loop:
        return None
    (own,) = rewriter.copy(call, [mask.ref], is_split=True)
    found = Partition.counted(f, f.take(f.op("Shape", own), 0), mask.elements)
    start = f.shape([mask.split.start(dims(mask)), *[0] * (rank(mask) - 1)], tf.int64)
    value = Value(f.op("AddV2", own, start), (found.total, rank(mask)), Split(0, found))
    value.memo["points"] = _Targets(dims(mask)[0], mask.split, own)
    return [value]


@RULES.rule("Squeeze Reshape Cast Maximum")
def _same_indices(rewriter: Rewriter, call: Call) -> list[Value] | None:
    """What tf.boolean_mask and the gradients of gathers and segment sums do to indices."""
    f, x, kind = rewriter.f, call.inputs[0], call.op.type
    is_column = kind == "Squeeze" and "points" in x.memo and dims(x)[1] == 1
    targets = x.memo["points"] if is_column else _targets(x)
    assert x.split is not None
    count, dtype = dims(x)[0], call.op.dtypes[0]
    is_same = {
        "Squeeze": lambda: is_column and call.op.attr("squeeze_dims") in ([1], [-1]),
        "Reshape": lambda: sizes(call.inputs[1]) in ([count], [-1]),
        "Cast": lambda: dtype in (tf.int32, tf.int64),
        "Maximum": lambda: call.inputs[1].memo.get("is_zero") and call.inputs[1].dims == x.dims,
    }
    if not is_same[kind]():
        return None
    own = f.cast(f.reshape(targets.own, [-1]), dtype)
    return [_indices(f, count, x.split, targets._replace(own=own))]


@RULES.rule("GatherV2 GatherNd")
def _gather_own(rewriter: Rewriter, call: Call) -> list[Value] | None:
    table, indices = call.inputs[:2]
    if call.op.type == "GatherNd":
        targets, depth = _known(indices, "points"), dims(indices)[1]
    else:
        targets, depth = _targets(indices), 1
        if call.op.attr("batch_dims") or numbers(call.inputs[2]) != [0]:
            return None
    assert isinstance(targets, _Targets) and isinstance(depth, int)
    if dims(table)[:1] != (targets.size,):
        return None
    refs = [part(table, targets.split), targets.own, *map(whole, call.inputs[2:])]
    (ref,) = rewriter.copy(call, refs, is_split=True)
    return [Value(ref, (dims(indices)[0], *dims(table)[depth:]), indices.split)]


@RULES.rule("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
def _reduce_own(rewriter: Rewriter, call: Call) -> list[Value] | None:
    data, ids, count = call.inputs
    targets = _targets(ids)
    assert ids.split is not None
    if sizes(count) != [targets.size] or dims(data)[:1] != ids.dims:
        return None
    result = (targets.size, *dims(data)[1:])
    own = rewriter.f.size(targets.split.own_dims(result)[0], count.dtype)
    refs = [_placements.part(data, ids.split), targets.own, own]
    (ref,) = rewriter.copy(call, refs, is_split=True)
    return [Value(ref, merged(ref, result, None), targets.split)]

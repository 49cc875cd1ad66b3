"""Child process: a step's tables, where their ids come from, and whether it updates all rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from sparktf._training.step import _graph
from sparktf._training.step._graph import Graph, Op, Output
from sparktf._training.step._program import warn_once
from sparktf._training.strategy import mirrored_of

LARGE_TABLE_BYTES = 8 << 20
# Ops that hand on every entry of their first input.
_SAME_IDS = ("Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose")
# These may also drop entries, or add padding. Each has the inputs whose entries it hands on.
_SOME_IDS = {
    **dict.fromkeys([*_SAME_IDS, "StridedSlice", "Slice", "Unpack", "Pad", "Tile"], slice(1)),
    **dict.fromkeys(["GatherV2", "GatherNd", "SplitV"], slice(1)),
    **dict.fromkeys(["RaggedTensorToTensor", "Split"], slice(1, 2)),
    **dict.fromkeys(["SparseToDense", "SelectV2", "Select"], slice(2, 3)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
}
_NO_IDS = ("Const", "Fill", "ZerosLike", "Range")  # padding, or all rows in their order
_DENSE_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceApply")


class Lookup(NamedTuple):
    """A hash table, such as a StringLookup's."""

    handle: tf.Tensor
    keys: tf.DType
    values: tf.DType


@dataclass(frozen=True)
class TableUse:
    """One source of the ids that a step looks up in a table."""

    table: tf.Variable
    lookups: list[Lookup]  # all that the ids depend on
    is_direct: bool  # they are what the one lookup gives, or else what the batch holds
    argument: int | None  # the batch's component, where each of its entries is looked up


def _captured(traced: tf.types.experimental.ConcreteFunction, graph: Graph) -> dict[Op, tf.Tensor]:
    return dict(zip(graph.arguments[::-1], traced.captured_inputs[::-1], strict=False))


def _gathers(graph: Graph) -> Iterator[tuple[Op, Output | None]]:
    """Each table's handle, with the ids unless a branch or a loop looks them up."""
    for op in graph.ops:
        if op.type in ("ResourceGather", "GatherV2") and not _takes_rows(op):
            continue
        if op.type == "ResourceGather":
            yield op.inputs[0].op, op.inputs[1]
        elif op.type == "GatherV2" and op.inputs[0].op.type == "ReadVariableOp":
            yield op.inputs[0].op.inputs[0].op, op.inputs[1]
        elif op.bodies:
            yield from ((handle, None) for handle in _graph.written_by(op, ("ResourceGather",)))


def _takes_rows(gather: Op) -> bool:
    axes = [source.op for source in gather.inputs[2:]]
    is_first = all(op.type == "Const" and not tf.make_ndarray(op.attr("value")) for op in axes)
    return is_first and not gather.attr("batch_dims")


def _origin(source: Output) -> Op:
    """The op whose every entry `source` holds."""
    op = source.op
    while op.type in _SAME_IDS or _wraps_negative_ids(op):
        op = op.inputs[0 if op.type in _SAME_IDS else 2].op
    return op


def _wraps_negative_ids(op: Op) -> bool:
    """As Keras 3's `take` does."""
    if op.type != "SelectV2" or [source.op.type for source in op.inputs[:2]] != ["Less", "AddV2"]:
        return False
    return all(source.op.inputs[0] == op.inputs[2] for source in op.inputs[:2])


def _origins(source: Output) -> set[Op]:
    """The ops some of whose entries `source` holds."""
    seen, pending = set(), [source.op]
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending += [given.op for given in op.inputs[_SOME_IDS.get(op.type, slice(0))]]
    return {op for op in seen if op.type not in (*_SOME_IDS, *_NO_IDS)}


def _lookup(op: Op, captured: dict[Op, tf.Tensor]) -> Lookup | None:
    if op.type != "LookupTableFindV2" or op.inputs[0].op not in captured:
        return None
    return Lookup(captured[op.inputs[0].op], *(tf.as_dtype(op.attr(n)) for n in ("Tin", "Tout")))


def lookups_of(traced: tf.types.experimental.ConcreteFunction) -> list[Lookup]:
    graph = _graph.read(traced.graph)
    captured = _captured(traced, graph)
    return [found for op in graph.ops if (found := _lookup(op, captured))]


def table_uses(traced: tf.types.experimental.ConcreteFunction, graph: Graph) -> list[TableUse]:
    captured, uses = _captured(traced, graph), []
    order = {op: at for at, op in enumerate([*graph.arguments, *graph.ops])}
    behind: dict[Op, set[Op]] = {}  # the lookups
    for op in graph.ops:
        before = (behind.get(source.op, ()) for source in op.inputs)
        behind[op] = {op} if _lookup(op, captured) else set().union(*before)
    for handle, ids in _gathers(graph):
        table = mirrored_of(captured[handle]) if handle in captured else None
        if table is None or "sparktf_owner" in vars(table):
            continue
        if ids is None:
            uses.append(TableUse(table, [], False, None))
            continue
        whole = _origin(ids)
        argument = graph.arguments.index(whole) if whole in graph.arguments else None
        for origin in sorted(_origins(ids), key=order.__getitem__):
            found = sorted(behind.get(origin, ()), key=order.__getitem__)
            lookups = [lookup for op in found if (lookup := _lookup(op, captured))]
            is_direct = origin.type == "Argument" or found == [origin]
            uses.append(
                TableUse(table, lookups, is_direct, None if whole in captured else argument)
            )
    return uses


def arguments_returned(traced: tf.types.experimental.ConcreteFunction) -> list[int | None]:
    """For each result, the argument whose entries it is."""
    graph = _graph.read(traced.graph)
    given = graph.arguments[: len(graph.arguments) - len(traced.captured_inputs)]
    places = {op: at for at, op in enumerate(given)}
    return [places.get(_origin(output)) for output in graph.outputs]


def warn_of_walked_tables(traced: tf.types.experimental.ConcreteFunction, graph: Graph) -> None:
    def is_large(handle: tf.Tensor) -> bool:
        table = mirrored_of(handle)
        return table is not None and math.prod(table.shape) * table.dtype.size >= LARGE_TABLE_BYTES

    captured, written = _captured(traced, graph), _graph.written_arguments(graph, _DENSE_WRITES)
    looked_up = {handle for handle, _ in _gathers(graph) if handle in captured}
    owners = [
        getattr(mirrored_of(captured[op]), "__dict__", {}).get("sparktf_owner")
        for op in written & {*captured}
    ]
    for handle in (op for op in looked_up if is_large(captured[op])):
        table = mirrored_of(captured[handle])
        if table is not None and (handle in written or any(o and o() is table for o in owners)):
            warn_once(
                f"Each step updates all {table.shape[0]:,} rows of the table "
                f"{table.name.partition(':')[0]!r}, though a batch uses few. To update only those, "
                "train with sparktf.optimizers.LazyAdam, Adagrad or SGD without momentum, and "
                "without weight_decay, use_ema or an embeddings_regularizer.",
                topic="walks a table",
            )

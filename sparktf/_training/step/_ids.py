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
# The input whose entries an op hands on, all of them.
_SAME_IDS = {"Reshape": 0, "Squeeze": 0, "ExpandDims": 0, "Cast": 0}
# Likewise, though it may drop some, or put others in their place, as for padding.
_SOME_IDS = {
    **_SAME_IDS,
    "StridedSlice": 0,
    "RaggedTensorToTensor": 1,
    "SparseToDense": 2,
    "SelectV2": 2,
    "Select": 2,
    "Pad": 0,
}
_DENSE_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceApply")


class Lookup(NamedTuple):
    """A hash table, such as a StringLookup's."""

    handle: tf.Tensor
    keys: tf.DType
    values: tf.DType


@dataclass(frozen=True)
class TableUse:
    """One place where a step looks up rows."""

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


def _origin(source: Output, handed_on: dict[str, int]) -> Op:
    op = source.op
    while True:
        is_wrapped = op.type == "SelectV2" and op.inputs[0].op.type == "Less"  # as negative ids are
        if not is_wrapped and op.type not in handed_on:
            return op
        op = op.inputs[2 if is_wrapped else handed_on[op.type]].op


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
    behind: dict[Op, set[Op]] = {}  # the lookups
    for op in graph.ops:
        before = (behind.get(source.op, ()) for source in op.inputs)
        behind[op] = {op} if _lookup(op, captured) else set().union(*before)
    for handle, ids in _gathers(graph):
        table = mirrored_of(captured[handle]) if handle in captured else None
        if table is None or "sparktf_owner" in vars(table):
            continue
        origin = ids and _origin(ids, _SOME_IDS)
        is_direct = origin is not None and (origin.type == "Argument" or behind[origin] == {origin})
        found = behind.get(origin, set()) if origin is not None else set()
        whole = ids and _origin(ids, _SAME_IDS)
        is_given = whole in graph.arguments and whole not in captured
        lookups = [lookup for op in found if (lookup := _lookup(op, captured))]
        uses.append(
            TableUse(
                table,
                lookups,
                is_direct,
                graph.arguments.index(whole) if whole and is_given else None,
            )
        )
    return uses


def arguments_returned(traced: tf.types.experimental.ConcreteFunction) -> list[int | None]:
    """For each result, the argument whose entries it is."""
    graph = _graph.read(traced.graph)
    given = graph.arguments[: len(graph.arguments) - len(traced.captured_inputs)]
    places = {op: at for at, op in enumerate(given)}
    return [places.get(_origin(output, _SAME_IDS)) for output in graph.outputs]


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

"""Any process with TensorFlow: a traced function's tables, and the ids that index them.

A tensor's values may be ids, or one of its axes may have a place for each id, as after a one-hot
encoding. An op that is not known to keep ids as values is taken to give them places. A training
step holds its gradients too, so a softmax over all ids leads back to its layer's weights.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import tensorflow as tf

from sparktf._checkpoints._numberings import UNKNOWN, Hashed, Ids
from sparktf._checkpoints._variables import HashTable, handles_of
from sparktf._train_state import state_of
from sparktf._training.step import _graph
from sparktf._training.step._captures import hash_tables, variable_spec, variables_by_handle
from sparktf._training.step._digest import digest_of_parts
from sparktf._training.step._graph import Graph, Op, Output, Traced, writes_variable
from sparktf._training.step._program import warn_once
from sparktf.errors import DataError

LARGE_TABLE_BYTES = 8 << 20
# Ops that hand on every entry of their first input.
_SAME_IDS = ("Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose")
# These may also drop entries, or add padding. Each has the inputs whose entries it hands on.
SOME_IDS = {
    **dict.fromkeys([*_SAME_IDS, "StridedSlice", "Slice", "Unpack", "Pad", "Tile"], slice(1)),
    **dict.fromkeys(["GatherV2", "GatherNd", "SplitV"], slice(1)),
    **dict.fromkeys(["RaggedTensorToTensor", "Split"], slice(1, 2)),
    **dict.fromkeys(["SparseToDense", "SelectV2", "Select"], slice(2, 3)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
}
_KEEPS_PADDING = {
    **SOME_IDS,
    **dict.fromkeys(["SelectV2", "Select"], slice(1, 3)),
    **dict.fromkeys(["EnsureShape", "BroadcastTo", "ReverseV2", "PadV2", "Unique"], slice(1)),
    **dict.fromkeys(["RaggedTensorToVariant", "RaggedTensorFromVariant"], slice(None)),
}
_NO_IDS = ("Const", "Fill", "ZerosLike", "Range")  # padding, or all rows in their order
_DENSE_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceApply")

_KEEPS_IDS = {
    *SOME_IDS,
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "FloorDiv", "FloorMod", "Minimum", "Maximum"),
    *("EnsureShape", "BroadcastTo", "ReverseV2", "PadV2", "Unique", "AsString", "StringJoin"),
    *("RaggedTensorToVariant", "RaggedTensorFromVariant", "RaggedGather", "RandomShuffle"),
    *("SerializeSparse", "DeserializeSparse", "splits"),
}
_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
_SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape")
_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "SparseTensorDenseMatMul")
_HASHES = ("StringToHashBucket", "SparseCross")


@dataclass(frozen=True)
class TableUse:
    """One source of the ids that a step looks up in a table."""

    table: tf.Tensor  # its handle
    is_direct: bool  # they are what a lookup gives, or else what the batch holds
    argument: int | None  # the batch's component, where each of its entries is looked up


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
            pending += [given.op for given in op.inputs[SOME_IDS.get(op.type, slice(0))]]
    return {op for op in seen if op.type not in (*SOME_IDS, *_NO_IDS)}


def table_uses(traced: Traced) -> list[TableUse]:
    uses, given = [], traced.given
    for handle, ids in _gathers(traced.graph):
        if handle not in traced.captured:
            continue
        table = traced.captured[handle]
        if ids is None:
            uses.append(TableUse(table, False, None))
            continue
        whole = _origin(ids)
        is_direct = all(op.type in ("Argument", "LookupTableFindV2") for op in _origins(ids))
        uses.append(TableUse(table, is_direct, given.index(whole) if whole in given else None))
    return uses


def arguments_returned(traced: Traced) -> list[int | None]:
    """For each result, the argument whose entries it is."""
    places = {op: at for at, op in enumerate(traced.given)}
    return [places.get(_origin(output)) for output in traced.graph.outputs]


def floats_used_as_ids(traced: Traced) -> set[int]:
    """The float arguments whose entries are turned into integers, doubles or text."""
    used = {
        origin
        for op in traced.graph.ops
        if op.type == "AsString"
        or (op.type == "Cast" and (op.dtypes[0].is_integer or op.dtypes[0] == tf.float64))
        for origin in _origins(op.inputs[0])
    }
    return {at for at, op in enumerate(traced.given) if op in used and op.dtypes[0] == tf.float32}


def warn_of_walked_tables(traced: Traced) -> None:
    variables = variables_by_handle(traced)
    written = [
        variables[op]
        for op in _graph.written_arguments(traced.graph, _DENSE_WRITES)
        if op in variables
    ]
    owners = [state_of(variable).owner() for variable in written]
    walked = {
        id(handles_of(variable)[0]) for variable in (*written, *owners) if variable is not None
    }
    for table in (variables[op] for op, _ in _gathers(traced.graph) if op in variables):
        is_large = (table.shape.num_elements() or 0) * table.dtype.size >= LARGE_TABLE_BYTES
        if is_large and id(table.handle) in walked:
            warn_once(
                f"Each step updates all {table.shape[0]:,} rows of the table "
                f"{table.name.partition(':')[0]!r}, though a batch uses few. To update only those, "
                "train with sparktf.optimizers.LazyAdam, Adagrad or SGD without momentum, and "
                "without weight_decay, use_ema or an embeddings_regularizer.",
                topic="walks a table",
            )


class IdFacts(NamedTuple):
    """What is known of one tensor. The first two hold numberings."""

    values: frozenset[Any] = frozenset()
    places: frozenset[Any] = frozenset()
    is_data: bool = True  # it depends on the batch's values
    handles: frozenset[Op] = frozenset()  # what it is computed from, unless it is data
    padding: frozenset[tuple[str, Any]] = frozenset()  # the columns and values that it may hold


def joined(facts: Iterable[IdFacts]) -> IdFacts:
    def join(one: IdFacts, other: IdFacts) -> IdFacts:
        return IdFacts(*(a | b for a, b in zip(one, other, strict=True)))  # type: ignore[operator]

    return functools.reduce(join, facts, IdFacts(is_data=False))


class IdFlow:
    """`given` has the facts of the function's arguments."""

    def __init__(self, traced: Traced, given: Sequence[IdFacts]) -> None:
        self._captured, self._tables = traced.captured, hash_tables(traced)
        self._ids = functools.cache(lambda op: ids_of(self._tables[op]))
        self._indexed: dict[Op, set[Any]] = collections.defaultdict(set)
        outside = [
            IdFacts(is_data=False, handles=frozenset([op] if op.dtypes[0] == tf.resource else []))
            for op in traced.graph.arguments[len(given) :]
        ]
        self.outputs = self._follow(traced.graph, [*given, *outside])
        #: The numberings that index each variable, by the `id` of its handle.
        self.indexed = {id(self._captured[op]): found for op, found in self._indexed.items()}

    def _follow(self, graph: Graph, given: Sequence[IdFacts]) -> list[IdFacts]:
        facts = {op: [one] for op, one in zip(graph.arguments, given, strict=True)}
        for op in graph.ops:
            inputs = [facts[source.op][source.port] for source in op.inputs]
            if op.bodies:
                facts[op] = self._through_bodies(op, inputs)
            else:
                found = self._through(op, inputs)._replace(padding=self._padding(op, inputs))
                facts[op] = [
                    found._replace(places=frozenset()) if shape == () else found
                    for shape in op.shapes
                ]
        return [facts[output.op][output.port] for output in graph.outputs]

    def _through_bodies(self, op: Op, inputs: list[IdFacts]) -> list[IdFacts]:
        if not op.type.endswith("While"):
            branches = [self._follow(body, inputs[1:]) for body in op.bodies]
            return list(map(joined, zip(*branches, strict=True)))
        while True:
            after = list(map(joined, zip(inputs, self._follow(op.bodies[1], inputs), strict=True)))
            if after == inputs:
                return after
            inputs = after

    def _padding(self, op: Op, inputs: Sequence[IdFacts]) -> frozenset[tuple[str, Any]]:
        """That of the op's results. It raises if a lookup would take some for an id."""
        if op.type == "LookupTableFindV2":
            for column, value in inputs[1].padding:
                tables = [self._ids(h) for h in inputs[0].handles if h in self._tables]
                if any(value in ids for ids in filter(None, tables)):
                    raise DataError(
                        f"Column {column!r} is padded with {value!r}, which the model's lookup "
                        "knows as an id, so padding would count as that id.\nPad with a value "
                        "that is none, as in Pad(length, value=vocabulary.unknown)."
                    )
        return joined(inputs[_KEEPS_PADDING.get(op.type, slice(0))]).padding

    def _through(self, op: Op, inputs: Sequence[IdFacts]) -> IdFacts:
        found = joined(inputs)
        values, places = found.values, found.places
        if op.type in _SIZES:
            return IdFacts(is_data=False)
        if op.type == "LookupTableFindV2" or ("Dataset" in op.type and found.handles):
            own = [self._ids(handle) for handle in found.handles if handle in self._tables]
            return IdFacts(frozenset(filter(None, own)) | values - {UNKNOWN})
        if op.type.startswith(_HASHES):
            attrs = sorted((name, value.SerializeToString()) for name, value in op.attrs.items())
            return IdFacts(values - {UNKNOWN} | {Hashed(digest_of_parts(op.type, attrs))})
        if writes_variable(op):  # from an optimizer's state, which its gradients have reached
            for handle in found.handles:
                self._mark(inputs[0].handles, self._fitting(handle, self._indexed[handle]))
        if not found.is_data:
            return found
        is_gather = op.type in ("ResourceGather", "GatherV2", "GatherNd")
        if is_gather and not inputs[0].is_data:
            self._mark(found.handles, values | places)
            return IdFacts() if op.dtypes[0].is_floating else IdFacts(values, places)
        if op.type.startswith(_PRODUCTS):
            if any(source.op.dtypes[source.port].is_integer for source in op.inputs):
                places |= values  # the indices of a sparse matrix
            return IdFacts(places=places - self._mark(found.handles, places))
        if op.type == "Cast" and op.dtypes[0].is_floating:
            values -= {UNKNOWN}
        elif op.type == "Cast" and op.dtypes[0] in (tf.int32, tf.int64) and not values:
            values = frozenset([UNKNOWN] if op.attr("SrcT") != tf.bool.as_datatype_enum else [])
        elif op.type in _COMPARISONS and any(s.op.shapes[s.port] == () for s in op.inputs):
            values = frozenset()
        elif is_gather:
            values = inputs[0].values
        elif op.type == "SparseToDense":
            values, places = inputs[2].values, places | inputs[0].values
        elif op.type not in _KEEPS_IDS:
            values, places = frozenset(), places | values
        self._mark(found.handles, places)
        return IdFacts(values, places)

    def _mark(self, handles: Iterable[Op], numberings: Set[Any]) -> set[Any]:
        """Note these numberings on the variables. Gives those for which any of them has room."""
        for handle in handles:
            self._indexed[handle] |= numberings
        return {one for handle in handles for one in self._fitting(handle, numberings)}

    def _fitting(self, handle: Op, numberings: Set[Any]) -> set[Any]:
        spec = variable_spec(self._captured[handle]) if numberings else None
        longest = max((size or 0 for size in (spec and spec.shape) or ()), default=0)
        return {one for one in numberings if one.size <= longest}


def ids_of(table: HashTable) -> Ids | None:
    """None unless it gives the numbers of rows."""
    if not table.values.is_integer:
        return None
    keys, values = table.export()
    if keys.shape.rank != 1 or values.shape.rank != 1 or tf.reduce_any(values < 0):
        return None
    kind = pa.large_binary() if table.keys == tf.string else None
    return Ids(pa.array(values.numpy()), pa.array(keys.numpy(), kind))

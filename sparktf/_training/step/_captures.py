"""Any process with TensorFlow: the variables, tensors and hash tables that a trace reads."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from sparktf._checkpoints._variables import HashTable, handles_of
from sparktf._compat._flavour import plain_variables
from sparktf._train_state import shards_of
from sparktf._training.step import _agreement, _graph
from sparktf._training.step._graph import Graph, Op, Traced, written_arguments
from sparktf._training.workers._scope import is_total
from sparktf._training.workers._shards import Shards
from sparktf._training.workers._workers import Workers


class Captures:
    def __init__(self, traced: Traced, workers: Workers) -> None:
        self._workers, self._graph = workers, traced.graph
        self._tensors = {
            op: traced.captured[op] for op in self._graph.arguments if op in traced.captured
        }
        self._counters: dict[Op, tf.Variable] = {}
        #: The handles of variables with their dtype and shape, and those of metrics among them.
        self.variables = {
            op: spec for op, tensor in self._tensors.items() if (spec := variable_spec(tensor))
        }
        self.totals = {
            op: self.variables[op]
            for op, one in variables_by_handle(traced).items()
            if is_total(one)
        }
        #: The handles of sharded tables, in whose place a worker gives that of its own rows.
        self.tables: dict[Op, Shards] = {
            op: shards for op, tensor in self._tensors.items() if (shards := shards_of(tensor))
        }

    def agree(self) -> None:
        values = {
            op: tensor
            for op, tensor in self._tensors.items()
            if op not in self.variables and tensor.dtype != tf.variant
        }
        self._tensors |= _agreement.agree(self._workers, self._graph, values)

    def tensors(self) -> list[Any]:
        return [
            self.tables[op].part.handle if op in self.tables else tensor
            for op, tensor in self._tensors.items()
        ]

    def counter(self, op: Op) -> tf.Tensor:
        """The handle of a number that `op` keeps between steps."""
        if op not in self._counters:
            with plain_variables():
                self._counters[op] = tf.Variable(0, False, dtype=tf.int64)
        return self._counters[op].handle


def variables_of(function: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    """All that a traced function reads or writes, in the order in which it first does."""
    known = {id(handle): v for v in function.variables for handle in handles_of(v)}
    found = [known[id(handle)] for handle in function.captured_inputs if id(handle) in known]
    return list({id(variable): variable for variable in found}.values())


def variables_by_handle(traced: Traced) -> dict[Op, tf.Variable]:
    known = {id(handle): v for v in traced.function.variables for handle in handles_of(v)}
    return {op: known[id(handle)] for op, handle in traced.captured.items() if id(handle) in known}


def variables_written(function: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    traced = Traced(function)
    by_handle = variables_by_handle(traced)
    written = {id(by_handle.get(op)) for op in written_arguments(traced.graph)}
    return [variable for variable in variables_of(function) if id(variable) in written]


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    data = getattr(handle, "_handle_data", None) if handle.dtype == tf.resource else None
    if data is None or len(data.shape_and_type) != 1:
        return None
    (held,) = data.shape_and_type
    return tf.TensorSpec(tf.TensorShape(held.shape), held.dtype)


def hash_tables(traced: Traced) -> dict[Op, HashTable]:
    """By the arguments that stand for them."""
    types = _types(traced.graph)
    handles = [op for op in traced.graph.arguments if op in types and op in traced.captured]
    return {op: HashTable(traced.captured[op], *types[op]) for op in handles}


def _types(graph: Graph) -> dict[Op, tuple[tf.DType, tf.DType]]:
    """Those of each table's keys and values. A handle does not tell them, but its users do."""
    found = {}
    for op in graph.ops:
        handles = [_graph.origin(s) for s in op.inputs if s.op.dtypes[s.port] == tf.resource]
        if op.type.startswith("LookupTable") and "Tout" in op.attrs:
            found[handles[0]] = tf.as_dtype(op.attr("Tin")), tf.as_dtype(op.attr("Tout"))
        for body in (op.bodies or _graph.functions_of_stage(op)) if handles else ():
            own, inner = (
                [one for one in body.arguments if one.dtypes[0] == tf.resource],
                _types(body),
            )
            if len(own) == len(handles):
                found |= {
                    h: inner[one] for h, one in zip(handles, own, strict=True) if one in inner
                }
    return found


def filled_hash_tables(traced: Traced) -> list[HashTable]:
    written = _graph.written_arguments(traced.graph, _graph.TABLE_WRITES)
    return [table for op, table in hash_tables(traced).items() if op in written]

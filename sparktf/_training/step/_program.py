"""Child process: a traced step, as the function that this worker runs."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from sparktf import _context
from sparktf._timing import first_call_as_tracing, stopwatch
from sparktf._training.step import (
    _agreement,
    _averaged,
    _compiling,
    _costs,
    _exchanges,
    _layout,
    _rewriter,
)
from sparktf._training.step._captures import Captures
from sparktf._training.step._exchanges import Schedule, Transfers
from sparktf._training.step._function import Definition, Function, Ref, Replica
from sparktf._training.step._graph import Op, Traced
from sparktf._training.step._layout import Announcements, Columns, Layout
from sparktf._training.step._placements import IMPOSSIBLE, Value, as_replicated, measured
from sparktf._training.step._rewriter import Rewriter
from sparktf._training.step.rules import _effects, _tables
from sparktf._training.workers._workers import Workers
from sparktf.errors import SparkTFError

_FASTER = (
    "Rewrite it with ops that work row by row, or pass exact=False to the runner to let each "
    "worker compute on its own rows."
)


@dataclasses.dataclass(frozen=True)
class StepOptions:
    exact: bool = True
    compression: str | None = None  # the type in which large gradients are summed
    is_compiled: bool = False  # by XLA


class Program:
    """`traced` takes the components of the whole batch, or with `exact` off those of one part."""

    def __init__(self, traced: Traced, workers: Workers, name: str, options: StepOptions) -> None:
        self._workers, self._name, self._exact = workers, name, options.exact
        self._graph = graph = traced.graph
        self._options, self._transfers = options, Transfers(workers)
        self._captures = Captures(traced, workers)
        self._captures.agree()
        _costs.mark_updates(graph, self._captures.totals)
        for op in graph.walk():
            op.is_compiled |= options.is_compiled
        self._facts = _exchanges.StepFacts(graph, options.compression)
        self._functions: dict[tuple[str, Layout], Callable[..., list[Any]]] = {}
        self._lasting = _effects.keeps_state_in_ops(graph)  # which a new function would lose
        self._has_windows = any(
            "Conv" in op.type or "Pool" in op.type for op in graph.walk() if op.number >= 0
        )
        self._layouts: dict[str, Layout] = {}  # by the kind of announcements
        #: The function, as it was last written.
        self.definition: Definition | None = None

    def function_for(self, columns: Columns, table: Announcements) -> Callable[..., list[Any]]:
        """It takes this step's announcements, this worker's next one, and its components.

        It gives all replicas' next announcements, and then the step's outputs.
        """
        found, kind = columns.layout(table, self._lasting), columns.kind
        if not self._has_windows:  # only those are faster where no share is empty
            found = dataclasses.replace(found, may_be_empty=True)
        layout = self._layouts[kind] = self._layouts.get(kind, found).loosened(found)
        if (kind, layout) not in self._functions:
            self._columns = columns
            self._functions[kind, layout] = self._build(layout, table)
        return self._functions[kind, layout]

    def _build(self, layout: Layout, table: Announcements) -> Callable[..., list[Any]]:
        replicated_ops: set[Op] = set()
        split = self._exact
        while True:
            definition, summary, counters = self._write(layout, table, replicated_ops, split)
            nodes = [node for called in definition.with_called() for node in called.nodes]
            blamed = {node.facts for node in nodes if node.type == IMPOSSIBLE}
            if not blamed:
                break
            split = None not in blamed and not blamed <= replicated_ops
            replicated_ops |= blamed
        is_same = _agreement.is_same_everywhere(self._workers, summary)
        if not is_same and self._captures.tables:
            raise SparkTFError(
                "Only some workers print or summarize rows in the step, which a model with sharded "
                "tables cannot do. Do so on all workers, or in a callback."
            )
        if not is_same and self._exact:
            warn_once(
                "Only some workers print or summarize rows in the step, so each computes the "
                "whole batch. Do so on all workers, or in a callback."
            )
            definition, _, counters = self._write(layout, table, replicated_ops, split=False)
        elif self._exact:
            _warn_if_slow(definition)
        _compiling.mark(definition, self._options.is_compiled)
        self.definition = definition
        captured = [*self._captures.tensors(), *map(self._captures.counter, counters)]
        return self._registered(definition, captured)

    def _write(
        self, layout: Layout, usual: Announcements, whole: set[Op], split: bool
    ) -> tuple[Definition, Any, list[Op]]:
        """The function, what it sends, and the ops whose counters it takes last."""
        workers, graph, captures, columns = (
            self._workers,
            self._graph,
            self._captures,
            self._columns,
        )
        f = Function(Replica(workers.index, workers.count, workers.device))
        table, upcoming = f.argument(tf.int32, usual.shape), f.argument(tf.int32, usual.shape[1:])
        count = len(columns.specs)
        shapes = [op.shapes[0] for op in graph.arguments]
        shapes[:count] = [shape and (None, *shape[1:]) for shape in shapes[:count]]
        refs = [f.argument(op.dtypes[0], s) for op, s in zip(graph.arguments, shapes, strict=True)]
        given = [Value(ref, measured(ref, shape)) for ref, shape in zip(refs, shapes, strict=True)]
        counters: dict[Op, Ref] = {}
        schedule = Schedule(self._name, self._facts, self._transfers)

        def counter(op: Op) -> Ref:
            return counters.setdefault(op, f.argument(tf.resource))

        rewriter = Rewriter(f, _rewriter.RULES, schedule, counter, whole)
        for op, value in zip(graph.arguments, given, strict=True):
            if op in captures.tables:
                _tables.mark(rewriter, value, captures.tables[op])
        announced = _exchanges.all_gather(f, upcoming, (columns.width,))
        if self._exact:
            rows, given[:count] = columns.values(f, table, refs[:count], layout, usual)
            if split and rows.total != 1:
                rewriter.rows = rows
            else:
                given = [as_replicated(value) for value in given]
            outputs, effects = _rewriter.write(rewriter, graph, given)
            effects += [value.ref.node for value in given[:count]]  # the same on all workers
        else:
            writer = _averaged.Writer(f, f.take(table, _layout.ROWS, 1))
            rewriter.rules = writer.rules()
            outputs, effects = writer.write(
                rewriter, graph, given, captures.totals, captures.variables
            )
        definition = schedule.finish(f, [announced, *outputs], effects)
        definition.arguments = [table, upcoming, *refs, *counters.values()]
        return definition, schedule.summary, list(counters)

    def _registered(self, main: Definition, captured: Sequence[Any]) -> Callable[..., list[Any]]:
        eager, names = context.context(), []
        for definition in main.with_called():
            eager.add_function_def(definition.proto())
            names.append(definition.name)
        name, count = main.name.encode(), len(main.outputs)
        transfers, communicator = self._transfers, self._workers.communicator

        def run(*tensors: tf.Tensor) -> list[Any]:
            _context.activity.waits_for = _context.ANY_RANK if transfers.uses_nccl else None
            try:
                outputs = eager.call_function(name, [*tensors, *captured], count)
            except tf.errors.OpError as error:
                raise communicator.failure or error from None
            finally:
                _context.activity.waits_for = None
            stopwatch.exchanged(transfers.take_seconds_waited())
            return outputs

        vars(run)["callbacks"] = [node.facts for node in _exchanges.collectives(main)]
        weakref.finalize(run, _remove, names).atexit = False
        return first_call_as_tracing(run)


def _remove(names: Sequence[str]) -> None:
    for name in names:
        with contextlib.suppress(tf.errors.OpError):
            context.remove_function(name)


def _warn_if_slow(definition: Definition) -> None:
    share, op = _costs.most_repeated(definition)
    if op is not None and share > _costs.LARGE_SHARE:
        culprit = f"{op.type} at {_costs.source_line(op)}"
        warn_once(
            f"{culprit} needs all rows of the batch, so every worker repeats about {share:.0%} "
            f"of the step's arithmetic. The result is exact. {_FASTER}",
            topic=culprit,
        )


_warned: set[Any] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        warnings.warn(f"sparktf: {message}", stacklevel=1)

"""Child process: tracing a model's step as one process would, for one kind of batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from sparktf._checkpoints._variables import HashTable
from sparktf._compat._flavour import Logs, Specs, Tensors
from sparktf._timing import first_call_as_tracing
from sparktf._training.step import _averaged, _ids, _layout
from sparktf._training.step._captures import filled_hash_tables, variables_of
from sparktf._training.step._graph import Traced
from sparktf._training.step._layout import Announcements, Columns
from sparktf._training.step._options import StepOptions
from sparktf._training.step._program import Program
from sparktf._training.step._range_checks import check_lookups
from sparktf._training.workers._scope import WholeBatchReplica
from sparktf._training.workers._workers import Workers


class Step:
    """`function` takes a batch of this `spec`, and gives its logs."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        spec: Specs,
        workers: Workers,
        name: str,
        options: StepOptions,
    ) -> None:
        self._function, self.spec, self._workers, self._name = function, spec, workers, name
        self._options = replace(options, exact=options.exact or workers.count == 1)
        self._logs: Any = None
        self.traced: Traced | None = None  # not for an eager step

    def _plain(self, *components: tf.Tensor) -> list[Any]:
        with (WholeBatchReplica() if self._options.exact else _averaged.OwnRowsReplica()).active():
            logs = self._function(_layout.assemble(self.spec, iter(components))) or {}
            if "GPU" in self._workers.device and not tf.executing_eagerly():
                check_lookups()
            self._logs = tf.nest.map_structure(lambda _: None, logs)
            return [tf.convert_to_tensor(log) for log in tf.nest.flatten(logs)]

    def trace(self) -> None:
        """It creates whatever variables the model still lacks."""
        is_compiled = self._options.is_compiled and self._workers.count == 1
        function = tf.function(self._plain, autograph=False, jit_compile=is_compiled or None)
        self.traced = Traced(function.get_concrete_function(*_layout.component_specs(self.spec)))
        _ids.warn_of_walked_tables(self.traced)

    @functools.cached_property
    def filled_tables(self) -> list[HashTable]:
        return [] if self.traced is None else filled_hash_tables(self.traced)

    @property
    def variables(self) -> list[tf.Variable]:
        return [] if self.traced is None else variables_of(self.traced.function)

    @functools.cached_property
    def program(self) -> Program:
        assert self.traced is not None
        return Program(self.traced, self._workers, self._name, self._options)

    def function_for(self, columns: Columns, table: Announcements) -> Callable[..., Sequence[Any]]:
        """As `Program.function_for`."""
        if self._workers.count == 1:
            return self._alone
        return self.program.function_for(
            columns.narrowed(_layout.component_specs(self.spec)), table
        )

    @functools.cached_property
    def _alone(self) -> Callable[..., Sequence[Any]]:
        if self.traced is None:
            return lambda _, upcoming, *parts: [upcoming, *self._plain(*parts)]
        traced = self.traced.function
        # Checking the arguments would take a twentieth of a small step.
        return first_call_as_tracing(
            lambda _, upcoming, *parts: [
                upcoming,
                *traced._call_flat(list(parts), traced.captured_inputs),
            ]
        )

    def filled(self, components: Sequence[tf.Tensor]) -> list[Any]:
        """Those of an empty batch, with rows of zeros where the trace has a fixed number."""
        return [
            tf.zeros([spec.shape[0], *tensor.shape[1:]], tensor.dtype)
            if spec.shape.rank and spec.shape[0]
            else tensor
            for spec, tensor in zip(_layout.component_specs(self.spec), components, strict=True)
        ]

    def logs(self, outputs: Sequence[Any]) -> Logs:
        return tf.nest.pack_sequence_as(self._logs, outputs)


def with_autograph(
    function: Callable[[Tensors], Logs], autograph: bool
) -> Callable[[Tensors], Logs]:
    status = ag_ctx.Status.ENABLED if autograph else ag_ctx.Status.DISABLED
    return tf.__internal__.autograph.tf_convert(function, ag_ctx.ControlStatusCtx(status))

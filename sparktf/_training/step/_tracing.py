"""Child process: tracing a model's step as one process would, with notes for the rewriter."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from sparktf._checkpoints._variables import HashTable
from sparktf._compat._checking import Stock, replace
from sparktf._compat._flavour import Logs, Specs, Tensors
from sparktf._compat._patches import Patch
from sparktf._timing import first_call_as_tracing
from sparktf._training.step import _averaged, _ids, _layout
from sparktf._training.step._captures import filled_hash_tables, variables_of
from sparktf._training.step._graph import Traced, note
from sparktf._training.step._layout import Announcements, Columns
from sparktf._training.step._program import Program, StepOptions
from sparktf._training.step._range_checks import check_lookups
from sparktf._training.workers._batches import any_size
from sparktf._training.workers._scope import WholeBatchReplica, current_replica, is_in_step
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
        self._options = dataclasses.replace(options, exact=options.exact or workers.count == 1)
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


def patch_tracing() -> None:
    @replace(Patch.SEGMENT_IDS)
    def segment_ids(stock: Stock, splits: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
        ids = stock(splits, *args, **kwargs)
        in_step = tf.is_symbolic_tensor(splits) and current_replica()
        return note("segments", ids, splits) if in_step else ids

    @replace(Patch.CTC)
    def ctc(stock: Stock, unique: object = None, **given: tf.Tensor) -> Tensors:
        if unique or not is_in_step() or any(x.shape.rank is None for x in given.values()):
            return stock(unique=unique, **given)

        def sparktf_ctc(*tensors: tf.Tensor) -> Tensors:
            return stock(*tensors)

        logits, *others = map(given.get, ("logits", "labels", "label_length", "logit_length"))
        specs = [tf.TensorSpec([None, None, given["logits"].shape[2]], given["logits"].dtype)]
        specs += [any_size(tf.type_spec_from_value(x)) for x in others]
        loss, gradient = tf.function(sparktf_ctc, specs, autograph=False)(logits, *others)
        loss.set_shape(given["logits"].shape[1:2])
        gradient.set_shape(given["logits"].shape)
        return loss, gradient


def patch_gradients() -> None:
    @replace(Patch.GRADIENT)
    def gradient(
        stock: Stock,
        tape: tf.GradientTape,
        target: Tensors,
        sources: Tensors,
        *args: object,
        **kwargs: object,
    ) -> Tensors:
        found, replica = stock(tape, target, sources, *args, **kwargs), current_replica()
        return found if replica is None else replica.gradients(found, sources)

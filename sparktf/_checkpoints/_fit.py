"""Child process: saving and resuming one call of `fit`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from sparktf import _context
from sparktf._checkpoints import _callback_state, _files, _variables, _writing
from sparktf._checkpoints._callback_state import CallbackState
from sparktf._checkpoints._files import Array
from sparktf._checkpoints._model_spec import Difference, ModelSpec, require_same_parts
from sparktf._checkpoints._numberings import ModelIds, saved_numberings
from sparktf._checkpoints._settings import RowFacts, Training, other_training
from sparktf._checkpoints._variables import HashTable, refresh, restore
from sparktf._checkpoints._writing import Peers, Writer
from sparktf._compat._flavour import KerasFlavour, Model
from sparktf._timing import Work, stopwatch
from sparktf.errors import DataError, SparkTFError

# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember between epochs.
_CALLBACK_STATE = ("wait", "best", "best_epoch", "stopped_epoch", "cooldown_counter")


@dataclass
class Progress:
    epoch: int = 0  # whole epochs done
    step: int = 0
    step_in_epoch: int = 0
    stopped: bool = False
    finished: bool = False


class Resumable(Protocol):
    """Steps that know their place in the data."""

    #: The number and kind of workers. Others would read the rest of an epoch in another order.
    layout: str

    def variables(self) -> list[tf.Variable]:
        """All that a step reads or writes."""

    def filled_tables(self) -> list[HashTable]:
        """The hash tables that a step writes."""

    def is_last(self, step_in_epoch: int, position: dict[str, Any]) -> bool:
        """Whether an epoch has no step after so many, which have led to this position."""

    def position(self) -> dict[str, Any]: ...

    def seek(self, position: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class CheckpointOptions:
    url: str
    every: int | None  # steps
    run: str
    call: str  # tells a restart from another call of `run`
    scratch: Path | None = None
    fit: int = 0  # counts the calls of `fit` in a run


class Checkpoints:
    def __init__(
        self,
        options: CheckpointOptions,
        training: Training,
        keras: KerasFlavour,
        model: Model,
        steps: Resumable,
        callbacks: Sequence[object],
        peers: Peers,
        ids: Callable[[], ModelIds],
    ) -> None:
        self._peers, self._ids = peers, ids
        self._writer = Writer(options.url, peers, options.scratch)
        self._has_saved_ids = False
        self._url, self._every, self._run = options.url, options.every, options.run
        self._fit, self._call, self._training = options.fit, options.call, training
        self._rows: RowFacts | None = None  # those of the checkpoint that a restart resumes
        self._state = CallbackState(keras, model, callbacks)
        self._keras, self._model, self._steps, self._callbacks = keras, model, steps, callbacks
        self._parts = ModelSpec.of(keras, model).parts  # as `fit` begins, when a resume looks
        self._loggers = [c for c in callbacks if isinstance(c, keras.api.callbacks.CSVLogger)]
        self._final: Mapping[str, Array] | None = None

    def resume(self) -> Progress | None:
        """None where there is nothing to resume from."""
        entries, damage = _files.entries(self._url), None
        for entry in reversed([e for e in entries if e.fit == self._fit]):
            try:
                if (progress := self._resume_from(entry, entries[-1].fit > self._fit)) is not None:
                    return progress
            except _files.Unreadable as error:
                self._say(f"{error}, so the checkpoint before it is used.")
                damage = error if isinstance(error, _files.DamagedPart) else damage
        if damage is not None:
            raise DataError(
                f"{damage}, and no other checkpoint is whole.\n"
                "Restore that file, or pass a new checkpoint_dir to start anew."
            )
        return None

    def _resume_from(self, entry: _files.Entry, has_later_fit: bool) -> Progress | None:
        facts, arrays = _files.read(self._url, entry)
        where, saved = f"{self._url}/{entry.name}", facts["progress"]
        progress = Progress(**{name: saved[name] for name in asdict(Progress())})
        require_same_parts(facts["model"], self._parts, where, "Pass a new checkpoint_dir.")
        is_restart, epochs = facts.get("call") == self._call, self._training.epochs
        self._training.require_same(facts, where, is_restart)
        self._require_same_ids(facts, where)
        if (begun := progress.epoch + bool(progress.step_in_epoch)) > epochs:
            raise other_training(where, [Difference("epochs", f"at least {begun}", epochs)])
        rows = self._training.rows_to_compare(facts, is_restart)
        self._rows = rows if is_restart else None
        if entry.point == _files.Point.BATCH and (
            not self._reads_in_same_order(facts, rows)
            or self._steps.is_last(progress.step_in_epoch, facts["position"])  # Keras needs a step
        ):
            return None
        if progress.finished and not progress.stopped and progress.epoch < epochs:
            if has_later_fit:
                raise other_training(where, [Difference("epochs", progress.epoch, epochs)])
            return None  # go to its last epoch, from before callbacks and the optimizer wound it up
        self._peers.together(lambda: self._load_arrays(facts, arrays))
        self._load_place(facts)
        _callback_state.restore(self._loggers, facts.get("csv logs", ()))
        self._state.restore(facts.get("own callbacks", {}), arrays, where)
        self._say(
            f"Resuming from {where}, after {progress.epoch} epochs and {progress.step} steps."
        )
        if progress.finished:
            progress.stopped, self._final = True, arrays
        return progress

    def _reads_in_same_order(self, facts: Mapping[str, Any], rows: RowFacts) -> bool:
        if facts["workers"] != self._steps.layout:
            return False
        if "orders" not in facts:
            return not self._training.is_wide
        # Format 2 has no digest of a large table.
        return len(facts["orders"]) != len(rows.orders) or facts["orders"] == list(rows.orders)

    def _require_same_ids(self, facts: Mapping[str, Any], where: str) -> None:
        weights = _variables.numeric_variables(self._keras.weights(self._model))
        for at, saved in enumerate(facts.get("weights", ())):
            if saved_numberings(saved) and self._ids().changed(weights[at], facts, at):
                subject = f"the vocabulary of the layer {saved['layer']!r}"
                raise other_training(
                    where, [Difference(subject, "numbered in one way", "renumbered")]
                )

    def _step_variables(self) -> list[tf.Variable]:
        """Those that Keras does not count to the model, such as a GAN's optimizers'."""
        keras, model = self._keras, self._model
        known = [*keras.weights(model), *keras.other_state(model), *keras.metric_state(model)]
        found = self._steps.variables()
        if model.run_eagerly:  # there is no trace to look at
            held = [one.variables for one in keras.optimizers(model)]
            found = [
                keras.variable(v) for some in held for v in (some() if callable(some) else some)
            ]
        return _variables.besides(found, known)

    def _load_arrays(self, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        keras, model = self._keras, self._model
        others = _variables.numeric_variables(keras.other_state(model))
        self._restore_if_alike(others, arrays, "other", "optimizer state")
        restore(keras.weights(model), arrays, "weights")
        if "training" in facts:
            self._restore_if_alike(self._step_variables(), arrays, "step", "a variable")
        if "metrics/0" in arrays:
            restore(keras.metric_state(model), arrays, "metrics")
        for at, table in enumerate(self._steps.filled_tables()):
            if f"tables/{at}" not in arrays:
                raise SparkTFError(
                    f"The step fills a lookup table, which the checkpoints in {self._url} do not "
                    "hold. Pass a new checkpoint_dir."
                )
            table.load(_files.whole(arrays[f"tables/{at}"]))
        refresh(keras, model)
        for key, callback in self._stateful().items():
            if best := _files.section(arrays, f"best/{key}"):
                callback.best_weights = list(map(_files.whole, best))

    def _load_place(self, facts: Mapping[str, Any]) -> None:
        self._steps.seek(facts["position"])
        self._model.history.history.update(facts["history"])
        self._model.history.epoch = facts["epochs"]
        for key, callback in self._stateful().items():
            vars(callback).update(facts["callbacks"].get(key, {}))

    def _restore_if_alike(
        self,
        variables: Sequence[tf.Variable],
        arrays: Mapping[str, Array],
        section: str,
        what: str,
    ) -> None:
        saved = [f"{what} {array.shape}" for array in _files.section(arrays, section)]
        shapes = [f"{what} {tuple(v.shape)}" for v in variables]
        require_same_parts(saved, shapes, self._url, "Pass a new checkpoint_dir.")
        restore(variables, arrays, section)

    def _stateful(self) -> dict[str, Any]:
        chosen = [c for c in self._callbacks if hasattr(c, "best")]
        return {f"{at} {type(callback).__name__}": callback for at, callback in enumerate(chosen)}

    def is_due(self, step: int, since: int) -> bool:
        return self._every is not None and step // self._every > (step - since) // self._every

    @stopwatch.during(Work.CHECKPOINTS)
    def save(self, progress: Progress) -> None:
        keras, model = self._keras, self._model
        sections = {
            "metrics": keras.metric_state(model) if progress.step_in_epoch else [],
            "step": self._step_variables(),
            "weights": keras.weights(model),
            "other": keras.other_state(model),
        }
        variables = {
            f"{section}/{at}": variable
            for section, members in sections.items()
            for at, variable in enumerate(_variables.numeric_variables(members))
        }
        arrays = {
            f"best/{key}/{at}": np.asarray(array.tolist()) if array.dtype == object else array
            for key, callback in self._stateful().items()
            for at, array in enumerate(getattr(callback, "best_weights", None) or ())
        }
        rows, facts = self._rows or self._training.rows(False), {}
        if self._peers.index == 0:
            facts = {**self._facts(progress), **self._training.facts(rows)}
            facts["own callbacks"], held = self._state.changed()
            arrays |= held
            for at, table in enumerate(self._steps.filled_tables()):
                arrays[f"tables/{at}"] = table.to_bytes()
        point = _files.Point.FINAL if progress.finished else _files.Point.EPOCH
        entry = _files.Entry(
            self._fit, progress.step, _files.Point.BATCH if progress.step_in_epoch else point
        )
        self._writer.write(entry, *_writing.collect(self._peers, facts, variables, arrays))

    def _facts(self, progress: Progress) -> dict[str, Any]:
        keras, model = self._keras, self._model
        ids = self._ids()
        if not self._has_saved_ids:
            with self._writer.explained():
                for table in ids.weights.values():
                    if table.lookup is not None:
                        table.lookup.save(self._url)
            self._has_saved_ids = True
        return {
            "run": self._run,
            **replace(ModelSpec.of(keras, model, ids), parts=self._parts).to_manifest(),
            "numberings": sorted(one.fingerprint for one in ids.all),
            "workers": self._steps.layout,
            "call": self._call,
            "progress": asdict(progress),
            "position": self._steps.position(),
            "history": model.history.history,
            "epochs": model.history.epoch,
            "csv logs": _callback_state.state(self._loggers),
            "callbacks": {
                key: {
                    name: value for name, value in vars(callback).items() if name in _CALLBACK_STATE
                }
                for key, callback in self._stateful().items()
            },
        }

    def abandon(self) -> None:
        self._writer.abandon()

    @stopwatch.during(Work.CHECKPOINTS)
    def finish(self, progress: Progress) -> None:
        if self._final is not None:  # callbacks may have changed the weights again as they ended
            restore(self._keras.weights(self._model), self._final, "weights")
        else:
            progress.finished = True
            self.save(progress)
        self._writer.settle()

    def _say(self, text: str) -> None:
        if _context.context().is_chief:
            print(f"sparktf: {text}", file=sys.stderr)

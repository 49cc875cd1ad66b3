"""Child process: taking one work item after another from a pool."""

from __future__ import annotations

import functools
import gc
import os
import queue
import re
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from sparktf import _context
from sparktf._models._pickling import from_bytes, to_bytes
from sparktf.errors import SparkTFError
from sparktf.runner._child._main import TaskConnection
from sparktf.runner._child._tracebacks import Unreachable, describe
from sparktf.runner._protocol._coordinator import Channel
from sparktf.runner._protocol._job import ChildSetup, Pruning
from sparktf.runner._protocol._messages import (
    LABEL_MARK,
    TRIAL_ATTRIBUTES,
    TRIAL_METHODS,
    Began,
    Call,
    Ended,
    Ready,
    Reply,
    ResultPart,
    WorkItem,
)

_MOST_GROWTH = 1.2
_float_types: dict[str, tuple[str, str]] = {}  # by flavour
_HIGHER_IS_BETTER = re.compile(
    r"(^|_)(acc|accuracy|auc|precision|recall|f1|r2|iou|ndcg)(_|$)", re.I
)
_PART_BYTES = 1 << 20


def _flavours() -> dict[str, Any]:
    return {name: sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules}


def note_float_types() -> None:
    """Once the user's modules are imported, since they may set these for every model."""
    for name, keras in _flavours().items():
        _float_types[name] = keras.backend.floatx(), keras.mixed_precision.global_policy().name


def forget_models() -> None:
    """So that the next model gets the names and the types that a new process would give it."""
    _context.vocabularies.clear()
    _context.feature_specs.clear()
    for name, keras in _flavours().items():
        keras.backend.clear_session()
        floatx, policy = _float_types.get(name, ("float32", "float32"))
        keras.backend.set_floatx(floatx)
        if keras.mixed_precision.global_policy().name != policy:
            keras.mixed_precision.set_global_policy(policy)
    gc.collect()


class MemoryWatch:
    """TensorFlow keeps a little of every model, so a process that has grown is started anew."""

    def __init__(self) -> None:
        self._first: int | None = None

    def has_grown(self) -> bool:
        size = psutil.Process().memory_info().rss
        self._first = self._first or size
        return bool(size > self._first * _MOST_GROWTH)


class TrialPruned(BaseException):
    """As Optuna's own, which the workers need not have. No `except Exception` holds it up."""


def monitored(logs: Mapping[str, Any], pruning: Pruning) -> tuple[str, float] | None:
    """The name and value to report. A study that maximizes never prunes for a low loss."""
    if (name := pruning.monitor) is not None:
        if name not in logs and name.removeprefix("val_") not in logs:  # validation_freq skips some
            raise SparkTFError(f"monitor={name!r} is none of the logs {sorted(logs)}.")
        return (name, float(logs[name])) if name in logs else None
    names = [name for name, value in logs.items() if isinstance(value, float)]
    names = [name for name in names if name.startswith("val_")] or names
    if pruning.maximize and (best := next(filter(_HIGHER_IS_BETTER.search, names), None)):
        return best, logs[best]
    loss = next((name for name in names if name in ("val_loss", "loss")), None)
    if loss is None:
        return None
    return (f"-{loss}", -logs[loss]) if pruning.maximize else (loss, logs[loss])


class Trial:
    """Each call goes to the trial on the driver, and all ranks get the same answer."""

    def __init__(self, ask: Callable[..., Any], on_report: Callable[[], None]) -> None:
        self._ask, self._on_report = ask, on_report

    def __getattr__(self, name: str) -> Any:
        if name in TRIAL_ATTRIBUTES:
            return self._ask(name)
        if name in TRIAL_METHODS or name.startswith("suggest_"):
            return functools.partial(self._call, name)
        raise AttributeError(f"A trial on a worker has no {name!r}. The study is on the driver.")

    def _call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        if name == "report":
            self._on_report()
        return self._ask(name, args, kwargs)


class EpochReports:
    """An epoch is reported when the next begins. By then a trial that reports by itself has."""

    def __init__(self, ask: Callable[..., Any], pruning: Pruning | None) -> None:
        self._ask, self._pruning = ask, pruning
        self._name: str | None = None
        self._epochs = 0
        self._unreported: float | None = None
        self._has_reported = False
        self.hooks: dict[str, Callable[..., None]] = {}
        if pruning is not None:
            self.hooks = {"on_epoch_begin": self._begin, "on_epoch_end": self._end}

    def leave_to_user(self) -> None:
        if self._has_reported:
            raise SparkTFError(
                "This trial reports values of its own, after its epochs' logs were reported. "
                "Pass monitor=False to tune()."
            )
        self._pruning = self._unreported = None

    def _end(self, epoch: int, logs: Mapping[str, Any]) -> None:
        self._epochs += 1
        if self._pruning is not None and (found := monitored(logs, self._pruning)) is not None:
            self._name = self._name or found[0]
            self._unreported = found[1] if found[0] == self._name else None

    def _begin(self, epoch: int, logs: object) -> None:
        if self.flush() and self._ask("should_prune", (), {}):
            raise TrialPruned(f"It was stopped after epoch {self._epochs}, on {self._name}.")

    def flush(self) -> bool:
        value, self._unreported = self._unreported, None
        if value is not None:
            self._ask("report", (value, self._epochs - 1), {})
            self._has_reported = True
        return value is not None


class PoolClient:
    def __init__(self, setup: ChildSetup, task: TaskConnection) -> None:
        address = setup.job.coordinator
        assert address is not None
        try:
            self._channel = Channel.connect(address, 30.0)
            self._channel.send(Ready(setup.rank, setup.places[setup.rank].host))
        except OSError as error:
            raise Unreachable(
                f"cannot reach the driver at {address}: {error}\n"
                "Workers get their trials there. Let executors connect to the driver on any port."
            ) from None
        self._task, self._is_done = task, False
        self._is_alone = len(setup.places) == 1
        self._memory = MemoryWatch()
        self._inbox: queue.SimpleQueue[WorkItem | Reply | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        def note(message: WorkItem | Reply | None) -> None:
            self._is_done = message is None
            self._inbox.put(message)

        self._channel.listen(note)
        if not self._is_done:  # the driver was interrupted, or is gone
            os._exit(1)

    def _receive(self) -> Any:
        with _context.activity.waiting_for(_context.DRIVER):
            return self._inbox.get()

    def ask(self, *call: object) -> Any:
        """Something of Optuna's trial, which is on the driver."""
        self._channel.send(Call(to_bytes(call)))
        value, error = from_bytes(self._receive().pickled)
        if error is not None:
            raise error
        return value

    def serve(self, work: Callable[[WorkItem], None], result: Path | None) -> None:
        """`work` writes the file `result`, on the rank that has one."""
        item: WorkItem
        for item in iter(self._receive, None):
            self._channel.send(Began())
            for stream in (sys.stdout, sys.stderr):
                print(f"\n{LABEL_MARK}{item.label}", file=stream, flush=True)
            ended = self._attempt(work, item, result)
            forget_models()
            self._task.send_accumulated()
            self._channel.send(replace(ended, has_grown=self._memory.has_grown()))

    def _attempt(
        self, work: Callable[[WorkItem], None], item: WorkItem, result: Path | None
    ) -> Ended:
        try:
            work(item)
        except (Exception, TrialPruned) as error:
            if item.keywords is None and "TrialPruned" in [k.__name__ for k in type(error).__mro__]:
                return Ended(pruned=str(error)[:1000])
            if not self._is_alone:  # the others may be left in a collective
                raise
            return Ended(replace(describe(error), rank=0))
        if result is not None:
            with result.open("rb") as file:
                while part := file.read(_PART_BYTES):
                    self._channel.send(ResultPart(part))
        return Ended()

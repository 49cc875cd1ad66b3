"""Driver: giving each work item to ranks that are free, and replacing those that end.

A task of `fit_by_group` has a pool of its own, with one rank.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from sparktf._models._pickling import from_bytes, to_bytes
from sparktf.errors import SparkTFError
from sparktf.runner._driver import _errors
from sparktf.runner._driver._console import ProgressBar
from sparktf.runner._protocol._coordinator import Channel, Service
from sparktf.runner._protocol._job import Job
from sparktf.runner._protocol._messages import (
    Began,
    Call,
    Decision,
    Ended,
    Failure,
    FailureKind,
    Outcome,
    Ready,
    Reply,
    ResultPart,
    WorkItem,
    decide,
    first_cause,
)
from sparktf.runner._task._output import redactor

#: Answers a call on Optuna's trial: an attribute's name, or a method's with its arguments.
Answer = Callable[..., Any]
_PRUNING_SECONDS = 10.0
_log = logging.getLogger("sparktf")
_MOST_FALSE_STARTS = 2  # worker groups in a row that were lost before they began an item
_LEAVING_SECONDS = 10.0  # for jobs to end by themselves, and then again once they are cancelled


@dataclass
class Attempt:
    """How a work item went. With no `ending` the worker group was lost, and `outcomes` say why."""

    began: bool = False
    ending: Ended | None = None  # rank 0's, unless another rank was pruned
    is_usable: bool = False  # whether the worker group can take another
    has_grown: bool = False
    outcomes: list[Outcome] = field(default_factory=list)


class WorkerGroup:
    def __init__(self, size: int) -> None:
        self.size = size
        self.channels: dict[int, Channel] = {}
        self.hosts: dict[int, str] = {}
        self.has_worked = False  # whether it has begun an item
        self.is_dismissed = False
        self._inbox: queue.SimpleQueue[
            tuple[int, Began | Call | ResultPart | Ended | list[Outcome]]
        ] = queue.SimpleQueue()

    def receive(self, rank: int, message: Began | Call | ResultPart | Ended) -> None:
        self.has_worked = True
        self._inbox.put((rank, message))

    def lose(self, outcomes: list[Outcome]) -> None:
        self._inbox.put((0, outcomes))

    def _send(self, rank: int, message: WorkItem | Reply | None) -> None:
        with contextlib.suppress(OSError):  # its job ends, and says why
            self.channels[rank].send(message)

    def dismiss(self) -> None:
        for rank in self.channels:
            self._send(rank, None)

    def disconnect(self) -> None:
        """At which a child that has not been dismissed exits."""
        for channel in list(self.channels.values()):
            channel.close()

    def run(self, item: WorkItem, result: IO[bytes], answer: Answer | None) -> Attempt:
        calls, began = _Calls(answer), False
        endings: dict[int, Ended] = {}
        pruned: Ended | None = None
        for rank in range(self.size):
            self._send(rank, item)
        while len(endings) < self.size:
            try:
                rank, message = self._inbox.get(timeout=_PRUNING_SECONDS if pruned else None)
            except queue.Empty:  # one rank alone has stopped, and the others wait for it
                self.disconnect()
                return Attempt(began=True, ending=pruned)
            match message:
                case list():
                    return Attempt(began, outcomes=message)
                case Call():
                    self._send(rank, Reply(calls.reply(rank, message.pickled)))
                case ResultPart():
                    result.write(message.data)
                case Ended():
                    endings[rank] = message
                    if pruned is None and message.pruned is not None:
                        pruned = message
            began = True
        has_grown = any(ended.has_grown for ended in endings.values())
        return Attempt(True, pruned or endings[0], is_usable=True, has_grown=has_grown)


class _Calls:
    """A call that all ranks make is carried out once, so that they all get the same answer."""

    def __init__(self, answer: Answer | None) -> None:
        self._answer = answer
        self._made: collections.Counter[tuple[int, bytes]] = collections.Counter()
        self._replies: dict[tuple[bytes, int], bytes] = {}

    def reply(self, rank: int, call: bytes) -> bytes:
        assert self._answer is not None
        self._made[rank, call] += 1
        key = (call, self._made[rank, call])
        if key not in self._replies:
            try:
                self._replies[key] = to_bytes((self._answer(*from_bytes(call)), None))
            except Exception as error:
                self._replies[key] = to_bytes((None, error))
        return self._replies[key]


class Pruned(Exception):
    """A trial of a study has stopped itself."""


class Stopped(Exception):
    """No item can run any more. The argument is the cause."""


class WorkFailed(Exception):
    def __init__(self, failure: Failure, outcomes: list[Outcome], restarts: int) -> None:
        self.failure = failure
        self.error = _errors.to_error(failure, outcomes, restarts, remedy="pass max_restarts")


@dataclass(frozen=True)
class Launcher:
    #: Runs the Spark job of the worker group in a place.
    run: Callable[[int, Mapping[type, Service]], list[Outcome]]
    cancel: Callable[[], None] = lambda: None
    inheriting: Callable[[Any], Any] = lambda target: target  # wraps a thread's target


class Pool:
    """Use as a context manager. Call `run` once for each item, from `at_once` threads."""

    def __init__(
        self,
        job: Job,
        launcher: Launcher,
        at_once: int,
        items: int,
        bar: ProgressBar | None = None,
    ) -> None:
        self.at_once = at_once
        self._job, self._launcher, self._items, self._bar = job, launcher, items, bar
        self._lock = threading.RLock()
        self._started: list[WorkerGroup] = []
        self._free: queue.SimpleQueue[WorkerGroup | None] = queue.SimpleQueue()
        self._left = items  # those that have not ended
        self._kept = at_once  # the places whose worker group has not been dismissed for good
        self._error: BaseException | None = None  # once set, no item starts
        self._is_closed = False
        self._threads = [
            threading.Thread(target=launcher.inheriting(self._keep), args=(at,), daemon=True)
            for at in range(at_once)
        ]

    def __enter__(self) -> Pool:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        self._stop(SparkTFError("The trials were stopped."))
        if kind is None:
            for workers in self._started:
                workers.dismiss()
            self._join(lambda: None)
        with self._lock:
            self._is_closed = True
        for workers in self._started:
            workers.disconnect()
            workers.lose([])
        self._join(self._launcher.cancel)

    def _join(self, meanwhile: Callable[[], None]) -> None:
        deadline = time.monotonic() + _LEAVING_SECONDS
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                meanwhile()
                thread.join(0.2)

    def _stop(self, error: BaseException) -> None:
        with self._lock:
            self._error = self._error or error
        self._free.put(None)

    def _serve(self, workers: WorkerGroup, ready: Ready, channel: Channel) -> None:
        with self._lock:
            if self._is_closed:
                return
            workers.channels[ready.rank], workers.hosts[ready.rank] = channel, ready.host
            if len(workers.channels) == workers.size:
                self._offer(workers)
        channel.listen(functools.partial(workers.receive, ready.rank))

    def _offer(self, workers: WorkerGroup) -> None:
        """A worker group that is not needed leaves, so that Spark has its slots back."""
        if self._error is None and self._kept <= self._left:
            self._free.put(workers)
        else:
            self._kept, workers.is_dismissed = self._kept - 1, True
            workers.dismiss()

    def _keep(self, place: int) -> None:
        """Start one worker group after another in this place, while there are items for it."""
        false_starts = 0
        while True:
            workers = WorkerGroup(len(self._job.topology.tasks))
            with self._lock:
                self._started.append(workers)
            try:
                outcomes = self._launcher.run(
                    place, {Ready: functools.partial(self._serve, workers)}
                )
            except BaseException as error:
                self._stop(error)
                workers.lose([])
                return
            workers.lose(outcomes)
            with self._lock:
                if workers.is_dismissed or self._error is not None:
                    return
                if self._kept > self._left:
                    self._kept -= 1
                    return
                if workers.has_worked:
                    false_starts = 0
                elif decide(_cause(outcomes), false_starts, _MOST_FALSE_STARTS) == Decision.RESTART:
                    false_starts += 1
                else:
                    self._give_up(_errors.to_error(_cause(outcomes), outcomes, 0, remedy=None))
                    return

    def _give_up(self, error: SparkTFError) -> None:
        self._kept -= 1
        if self._kept:
            _log.warning("Fewer trials run at once. %s", _errors.summary(error))
        else:
            self._stop(error)

    def run(self, item: WorkItem, result: IO[bytes], answer: Answer | None = None) -> None:
        """Write the item's result to `result`, or raise `Pruned`, `WorkFailed` or `Stopped`."""
        restarts = 0
        while True:
            workers = self._free.get()
            if workers is None or self._error is not None:
                self._free.put(None)
                raise Stopped(self._error)
            result.truncate(result.seek(0))
            attempt = workers.run(item, result, answer)
            if attempt.ending is not None:
                break
            if self._error is not None:
                raise Stopped(self._error)
            if attempt.began:
                most = self._job.options.max_restarts
                if decide(_cause(attempt.outcomes), restarts, most) != Decision.RESTART:
                    break
                restarts += 1
        self._count(workers, attempt)
        ending = attempt.ending
        if ending is None:
            raise WorkFailed(_cause(attempt.outcomes), attempt.outcomes, restarts)
        if ending.pruned is not None:
            raise Pruned(ending.pruned)
        if ending.failure is not None:
            failure = ending.failure.redacted(redactor(self._job.options.env, self._job.secrets()))
            raise WorkFailed(failure, [Outcome(0, workers.hosts[0], failure)], 0)

    def require_running(self) -> None:
        """Raise `Stopped` if items are left that cannot run. Optuna drops it for its last."""
        if self._error is not None and self._left:
            raise Stopped(self._error)

    def _count(self, workers: WorkerGroup, attempt: Attempt) -> None:
        with self._lock:
            self._left -= 1
            if attempt.has_grown and self._kept <= self._left:
                workers.dismiss()  # and another starts in its place
            elif attempt.is_usable:
                self._offer(workers)
            done = self._items - self._left
            if self._bar is not None:
                self._bar.show(f"{done} of {self._items} trials", done / self._items)


def _cause(outcomes: list[Outcome]) -> Failure:
    failure = first_cause(outcome.failure for outcome in outcomes)
    return failure or Failure(FailureKind.LOST, None, "left before its work had ended.")

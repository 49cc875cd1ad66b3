"""Barrier task: the tasks' link through task 0, which finds stalls and ends all ranks.

It does not pass through the driver, which workers cannot always reach.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparktf._context import ANY_RANK, DRIVER, Phase, Role
from sparktf.runner._protocol._coordinator import Address, Channel
from sparktf.runner._protocol._messages import (
    Failure,
    FailureKind,
    Report,
    Status,
    Verdict,
    first_cause,
)

# Sleeping on a slow disk or service looks like a deadlock, so reading data gets more time.
PATIENCE = 3
BUSY_SHARE = 0.04  # of a core; TensorFlow's idle threads use less
# An error in a collective is usually the echo of another rank's death, which is reported next.
_ECHO_SECONDS = 4.0


def spins(status: Status, on_gpu: bool) -> bool:
    """Whether its use of the processor proves nothing: a wait in NCCL keeps a core busy."""
    return on_gpu and status.waits_for == ANY_RANK and status.phase == Phase.TRAINING


def find_stall(statuses: Sequence[Status], timeout: float) -> Failure | None:
    """A stall is a rank that is frozen, an idle one that others wait for, or a run that is idle."""
    running = {
        rank: status
        for rank, status in enumerate(statuses)
        if status.role != Role.EVALUATOR and status.phase != Phase.DONE
    }
    for rank, status in running.items():
        if status.silent > timeout:
            silence = f"has not responded for {status.silent:.0f} s"
            return _stall(rank, f"{silence}: it is frozen, or cut off from rank 0", status)
    if any(status.role == Role.PS for status in running.values()):
        # The others only answer the chief, so their work counts as its own.
        idle = min(status.idle for status in running.values())
        running = {0: replace(running[0], idle=idle)} if 0 in running else {}
    for waiter in running.values():
        for rank in _awaited(waiter, running):
            limit = timeout * (1 if running[rank].phase == Phase.TRAINING else PATIENCE)
            if min(waiter.idle, running[rank].idle) > limit:
                cause = f"has kept the other ranks waiting for {limit:g} s"
                return _stall(rank, cause, running[rank])
    limit = timeout * PATIENCE
    if running and all(_is_blocked(status, limit) for status in running.values()):
        rank = min(running, key=lambda rank: running[rank].waits_for is not None)
        others = ", and neither has any other rank" if len(statuses) > 1 else ""
        return _stall(rank, f"has done no work for {limit:g} s{others}", running[rank])
    return None


def _is_blocked(status: Status, limit: float) -> bool:
    """The start has a limit of its own, and the driver may have no trial to give for long."""
    return status.idle > limit and status.phase != Phase.STARTING and status.waits_for != DRIVER


def _awaited(waiter: Status, running: Mapping[int, Status]) -> list[int]:
    """The ranks that it waits for, directly or through others, and that wait for nobody."""
    free = [
        rank
        for rank, status in running.items()
        if status.waits_for is None and status.phase != Phase.STARTING
    ]
    for _ in running:
        if waiter.waits_for is None or waiter.waits_for not in running:
            break
        if waiter.waits_for in free:
            return [waiter.waits_for]
        waiter = running[waiter.waits_for]
    return free if waiter.waits_for == ANY_RANK else []


def _stall(rank: int, cause: str, status: Status) -> Failure:
    message = f"stalled: it {cause}. Its last stack:\nIf it is only slow, raise stall_timeout."
    return Failure(FailureKind.STALL, rank, message, status.frames)


class Statuses:
    """`serve` is the coordinator's service for a `Report`. It answers with a `Verdict`."""

    def __init__(self, roles: Sequence[Role], stall_timeout: float) -> None:
        self._statuses = [Status(role) for role in roles]
        self._heard: list[float] = []  # from the first report on: before it, ranks receive data
        self._stall_timeout = stall_timeout
        self._failures: dict[int | None, Failure] = {}
        self._judged = 0.0
        self._ended = False
        self._lock = threading.Lock()

    def serve(self, first: Report, channel: Channel) -> None:
        def answer(report: Report) -> None:
            with self._lock:
                verdict = self._update(report)
            channel.send(verdict)

        with contextlib.suppress(OSError):
            answer(first)
        channel.listen(answer)
        with self._lock:
            if not self._statuses[first.rank].has_ended:
                self._fail(Failure(FailureKind.LOST, first.rank, "was lost: its Spark task ended."))

    def _fail(self, failure: Failure) -> None:
        if not self._ended:  # servers leave once they are told to, and that is no loss
            self._failures.setdefault(failure.rank, replace(failure, time=time.monotonic()))

    def _update(self, report: Report) -> Verdict:
        now = time.monotonic()
        self._heard = self._heard or [now] * len(self._statuses)
        self._statuses[report.rank], self._heard[report.rank] = report.status, now
        if report.failure and report.status.role != Role.EVALUATOR:
            self._fail(report.failure)
        cause = first_cause(self._failures.values())
        if cause is None and now - self._judged > 0.5:
            self._judged = now
            if (cause := find_stall(self._aged(now), self._stall_timeout)) is not None:
                self._fail(cause)
        if cause and (cause.kind != FailureKind.PEER or now - cause.time > _ECHO_SECONDS):
            return Verdict(must_stop=True, cause=cause)
        trainers = [status for status in self._statuses if status.role != Role.EVALUATOR]
        if trainers[0].role != Role.WORKER:  # under parameter servers, only the chief returns
            trainers = trainers[:1]
        trained = all(status.phase == Phase.DONE for status in trainers)
        evaluating = any(s.role == Role.EVALUATOR and not s.has_ended for s in self._statuses)
        self._ended = self._ended or (trained and not evaluating)
        return Verdict(trained, self._ended)

    def _aged(self, now: float) -> list[Status]:
        return [
            replace(status, silent=status.silent + now - heard)
            for status, heard in zip(self._statuses, self._heard, strict=True)
        ]


class StatusClient:
    """One rank's end of the link."""

    def __init__(self, address: Address, rank: int, timeout: float) -> None:
        self._channel = Channel.connect(address, min(timeout, 30.0))
        self._rank, self._timeout = rank, timeout
        self._reply = Verdict()
        self._heard = time.monotonic()
        self._answered = threading.Event()
        self._answered.set()
        self._listener = threading.Thread(
            target=self._channel.listen, args=(self._note,), daemon=True
        )
        self._listener.start()

    def _note(self, message: Verdict) -> None:
        self._reply, self._heard = message, time.monotonic()
        self._answered.set()

    def report(self, status: Status, failure: Failure | None) -> Verdict:
        """Send this task's status, and return the latest word on the workers."""
        if self._answered.is_set():
            self._answered.clear()
            with contextlib.suppress(OSError):
                self._channel.send(Report(self._rank, status, failure))
            self._answered.wait(0.2)
        lost = not self._listener.is_alive() or time.monotonic() - self._heard > self._timeout + 2
        if lost and not self._reply.must_stop:
            cause = Failure(
                FailureKind.LOST, 0, f"was lost: rank {self._rank} can no longer reach it."
            )
            return Verdict(must_stop=True, cause=cause)
        return self._reply

    def close(self) -> None:
        self._channel.close()

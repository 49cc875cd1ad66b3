"""Any process: pure decisions on whether a run has stalled, and on which failure to report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sparktf.errors import ClusterError, SparkTFError, TrainingError
from sparktf.runner._job import EVALUATOR, PS, WORKER, Failure, Outcome

# Causes come before the failures that they set off.
PRECEDENCE = ("setup", "user", "result", "port", "killed", "stall", "lost", "peer", "evaluator")
RESTARTABLE = ("port", "killed", "stall", "lost", "peer")
MAX_LINES = 25
# Sleeping on a slow disk or service looks like a deadlock, so reading data gets more time.
PATIENCE = 3
_AFTER_RETURN_SECONDS = 15.0


@dataclass(frozen=True)
class Status:
    role: str = WORKER
    phase: str = "starting"  # then "loading", "training" and "done" or "failed"
    silent: float = 0.0  # seconds since the process last gave a sign of life
    idle: float = 0.0  # seconds since it last used the processor or moved on
    waiting: bool = False  # inside TensorFlow, where the only long waits are for other ranks
    frames: Sequence[Sequence[Any]] = ()


def find_silent(statuses: Sequence[Status], timeout: float) -> Failure | None:
    for rank, status in enumerate(statuses):
        if status.role != EVALUATOR and status.silent > timeout:
            silence = f"has not responded for {status.silent:.0f} s"
            return _stall(rank, f"{silence}: it is frozen, or cut off from rank 0", status)
    return None


def find_stall(statuses: Sequence[Status], timeout: float) -> Failure | None:
    """A stall is a rank that is frozen, or a wait for a rank while no rank does any work."""
    group = {rank: status for rank, status in enumerate(statuses) if status.role != EVALUATOR}
    running = {rank: status for rank, status in group.items() if status.phase != "done"}
    if running and (frozen := find_silent(statuses, timeout)):
        return frozen
    waiters = [rank for rank, status in running.items() if status.waiting]
    if not waiters:
        return None
    idle = min(status.idle for status in running.values())
    returned = [rank for rank in group if rank not in running]
    if returned and idle > min(timeout, _AFTER_RETURN_SECONDS):
        message = (
            f"returned from train_fn while rank {waiters[0]} waits for it, here:\n"
            "Every rank must build the same models and call fit and evaluate alike."
        )
        return Failure("user", returned[0], message, running[waiters[0]].frames)
    serving = {PS, WORKER} if any(status.role == PS for status in group.values()) else set()
    for rank, status in running.items():
        limit = timeout * (1 if status.phase == "training" else PATIENCE)
        if not status.waiting and status.role not in serving and idle > limit:
            return _stall(rank, f"has kept the other ranks waiting for {limit:g} s", status)
    if idle > timeout * PATIENCE:
        cause = f"and all other ranks have waited for each other for {timeout * PATIENCE:g} s"
        return _stall(waiters[0], cause, running[waiters[0]])
    return None


def _stall(rank: int, cause: str, status: Status) -> Failure:
    message = f"stalled: it {cause}. Its last stack:\nIf it is only slow, raise stall_timeout."
    return Failure("stall", rank, message, status.frames)


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    found = [failure for failure in failures if failure is not None]
    return min(found, key=lambda f: (PRECEDENCE.index(f.kind), f.time), default=None)


def to_error(failure: Failure, outcomes: Sequence[Outcome], restarts: int) -> SparkTFError:
    """A failure's first line, its stack, and the rest of its message, in at most MAX_LINES."""
    outcome = next((o for o in outcomes if o.rank == failure.rank), None)
    host, tail = (outcome.host, outcome.log_tail) if outcome else (None, [])
    head, *rest = failure.message.splitlines()
    who = "A worker" if failure.rank is None else f"Rank {failure.rank}"
    lines = [f"{who}{f' on {host}' if host else ''} {head}"]
    stack = [line for frame in failure.frames[-5:] for line in _describe(*frame)]
    lines += ["Traceback (most recent call last):"] * bool(stack) + stack
    rest = [line for line in rest if line.strip()]
    lines += rest if len(rest) <= 9 else [*rest[:5], "  ...", *rest[-3:]]
    if failure.kind in RESTARTABLE:
        lines.append(
            f"The run was restarted {restarts} times, which is all that max_restarts allows."
            if restarts
            else "To recover from this automatically, pass max_restarts and checkpoint_dir."
        )
    room = min(MAX_LINES - len(lines) - 1, 8)
    if tail and room > 0 and (not failure.traceback or (outcome and not outcome.heard)):
        lines += ["Its last output:", *(f"  {line}" for line in tail[-room:])]
    message = "\n".join(line[:400] for line in lines)
    if failure.kind in ("setup", "port"):
        return ClusterError(message)
    return TrainingError(message, failure.rank, host, failure.traceback, "\n".join(tail))


def _describe(file: str, number: int, function: str, text: str) -> list[str]:
    return [f'  File "{file}", line {number}, in {function}', *[f"    {text}"] * bool(text)]

"""Barrier task of rank 0: pure decisions on whether a run has stalled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparktf._context import Phase, Role
from sparktf.runner._protocol import Failure, FailureKind

# Sleeping on a slow disk or service looks like a deadlock, so reading data gets more time.
PATIENCE = 3
_AFTER_RETURN_SECONDS = 15.0


@dataclass(frozen=True)
class Status:
    role: Role = Role.WORKER
    phase: Phase = Phase.STARTING
    silent: float = 0.0  # seconds since the process last gave a sign of life
    idle: float = 0.0  # seconds since it last used the processor or moved on
    waiting: bool = False  # inside TensorFlow, where the only long waits are for other ranks
    frames: Sequence[Sequence[Any]] = ()

    def __post_init__(self) -> None:  # JSON brings both as text
        object.__setattr__(self, "role", Role(self.role))
        object.__setattr__(self, "phase", Phase(self.phase))

    @property
    def has_ended(self) -> bool:
        return self.phase in (Phase.DONE, Phase.FAILED)


def spins(status: Status, on_gpu: bool) -> bool:
    """Whether its use of the processor proves nothing: a wait in NCCL keeps a core busy."""
    return on_gpu and status.waiting and status.phase == Phase.TRAINING


def find_silent(statuses: Sequence[Status], timeout: float) -> Failure | None:
    for rank, status in enumerate(statuses):
        if status.role != Role.EVALUATOR and status.silent > timeout:
            silence = f"has not responded for {status.silent:.0f} s"
            return _stall(rank, f"{silence}: it is frozen, or cut off from rank 0", status)
    return None


def find_stall(statuses: Sequence[Status], timeout: float) -> Failure | None:
    """A stall is a rank that is frozen, or a wait for a rank while no rank does any work."""
    group = {rank: status for rank, status in enumerate(statuses) if status.role != Role.EVALUATOR}
    running = {rank: status for rank, status in group.items() if status.phase != Phase.DONE}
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
        return Failure(FailureKind.USER, returned[0], message, running[waiters[0]].frames)
    serving = (
        {Role.PS, Role.WORKER}
        if any(status.role == Role.PS for status in group.values())
        else set()
    )
    for rank, status in running.items():
        limit = timeout * (1 if status.phase == Phase.TRAINING else PATIENCE)
        if not status.waiting and status.role not in serving and idle > limit:
            return _stall(rank, f"has kept the other ranks waiting for {limit:g} s", status)
    if idle > timeout * PATIENCE:
        cause = f"and all other ranks have waited for each other for {timeout * PATIENCE:g} s"
        return _stall(waiters[0], cause, running[waiters[0]])
    return None


def _stall(rank: int, cause: str, status: Status) -> Failure:
    message = f"stalled: it {cause}. Its last stack:\nIf it is only slow, raise stall_timeout."
    return Failure(FailureKind.STALL, rank, message, status.frames)

"""Driver: a failure as the exception that the user sees."""

from __future__ import annotations

from collections.abc import Sequence

from sparktf.errors import ClusterError, SparkTFError, TrainingError
from sparktf.runner._protocol._messages import Failure, FailureKind, Outcome

MAX_LINES = 25


def to_error(
    failure: Failure,
    outcomes: Sequence[Outcome],
    restarts: int,
    remedy: str | None = "pass max_restarts and checkpoint_dir",
) -> SparkTFError:
    """A failure's first line, its stack, and the rest of its message, in at most MAX_LINES."""
    outcome = next((o for o in outcomes if o.rank == failure.rank), None)
    host, tail = (outcome.host, outcome.log_tail) if outcome else (None, [])
    if failure.kind == FailureKind.SLOTS:
        return ClusterError(failure.message)
    head, *rest = failure.message.splitlines()
    who = "A worker" if failure.rank is None else f"Rank {failure.rank}"
    lines = [f"{who}{f' on {host}' if host else ''} {head}"]
    stack = [line for frame in failure.frames[-5:] for line in _describe(*frame)]
    if stack:
        lines += ["Traceback (most recent call last):", *stack]
    rest = [line for line in rest if line.strip()]
    lines += rest if len(rest) <= 9 else [*rest[:5], "  ...", *rest[-3:]]
    if failure.kind.is_restartable and remedy:
        lines.append(
            f"The run was restarted {restarts} times, which is all that max_restarts allows."
            if restarts
            else f"To recover from this automatically, {remedy}."
        )
    room = min(MAX_LINES - len(lines) - 1, 8)
    if tail and room > 0 and (not failure.traceback or (outcome and not outcome.heard)):
        lines += ["Its last output:", *(f"  {line}" for line in tail[-room:])]
    message = "\n".join(line[:400] for line in lines)
    if failure.kind == FailureKind.SETUP:
        return ClusterError(message)
    return TrainingError(message, failure.rank, host, failure.traceback, "\n".join(tail))


def _describe(file: str, number: int, function: str, text: str) -> list[str]:
    place = f'  File "{file}", line {number}, in {function}'
    return [place, f"    {text}"] if text else [place]


def summary(error: SparkTFError) -> str:
    """In one line, for a log."""
    head, *rest = str(error).splitlines()
    causes = [line for line in rest if not line.startswith((" ", "Traceback"))]
    return f"{head} {causes[0]}" if head.endswith(":") and causes else head

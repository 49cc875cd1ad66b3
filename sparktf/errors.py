"""Any process: the exceptions that sparktf raises."""

from __future__ import annotations

__all__ = ["ClusterError", "DataError", "SparkTFError", "TrainingError"]


class SparkTFError(Exception):
    """The base of every sparktf error."""


class ClusterError(SparkTFError):
    """The job cannot start on this cluster."""


class TrainingError(SparkTFError):
    """Training started and failed.

    `rank` and `host` name the first worker to fail, or are None where Spark does not say.
    `traceback` is that worker's whole traceback, and `log_tail` its last lines of output.
    `result` is what `train_fn` returned, where only the evaluator failed.
    """

    result: object = None

    def __init__(
        self,
        message: str,
        rank: int | None = None,
        host: str | None = None,
        traceback: str = "",
        log_tail: str = "",
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host
        self.traceback = traceback
        self.log_tail = log_tail


class DataError(SparkTFError, ValueError):
    """The data cannot be turned into tensors, or back, without loss."""

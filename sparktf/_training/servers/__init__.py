"""Child process: asynchronous training under parameter servers."""

from sparktf._training.servers._asynchronous import AsynchronousSteps
from sparktf._training.servers._cluster import connect, serve
from sparktf._training.servers._worker_data import WorkersRows, register_datasets

__all__ = ["AsynchronousSteps", "WorkersRows", "connect", "register_datasets", "serve"]

"""Child process: an exception as a short failure, with the user's own frames alone."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from typing import Any

import sparktf
from sparktf import _context
from sparktf._comm._communicator import OutOfStep, PeerLost
from sparktf._platform import storage
from sparktf.errors import SparkTFError
from sparktf.runner._protocol._messages import Failure, FailureKind

_OURS = os.path.dirname(sparktf.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "mlflow", "optree", "wrapt")
# What AutoGraph and Keras add to a message: libraries' frames, each layer's arguments, bold type.
_CLUTTER = re.compile(
    r' *File "[^"]*(-packages/|sparktf/_(training|compat)/|__autograph_gen)[^"]*", line .*\n.*\n'
    r"| *(Call a|A)rguments received by .*(\n *•.*)*|\x1b\[\d+m"
)
_PEER_ERRORS = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")
#: The purpose of the exchange that each rank comes to when its function has returned.
RETURNED = "the end of train_fn"
_BEYOND = re.compile(r"indices\S* = (-?\d+) is not in \[0, (\d+)\)")


class BadResult(SparkTFError):
    """The function ran, but its result cannot go to the driver."""


class Unreachable(SparkTFError):
    """The child cannot connect to the driver, and needs to."""


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages" not in file


def users_own(frames: Iterable[Any]) -> list[Any]:
    def is_users(file: str) -> bool:
        return not (
            file.startswith((_OURS, "<string>", "<frozen"))
            or "__autograph_generated_file" in file
            or _is_standard(file)
            or any(f"-packages{os.sep}{name}{os.sep}" in file for name in _LIBRARIES)
        )

    return [frame for frame in frames if is_users(frame[0])]


def describe(error: BaseException, of_communicator: Exception | None = None) -> Failure:
    """Inside a graph, the communicator's failure has become an error of TensorFlow's."""
    frames = [tuple(frame) for frame in users_own(traceback.extract_tb(error.__traceback__))]
    if of_communicator is not None and isinstance(error, Exception):
        error = of_communicator
    name, text = type(error).__name__, _CLUTTER.sub("", str(error))
    blamed = None  # the task knows its own rank
    from_tensorflow = type(error).__module__.startswith("tensorflow")
    kind, head, last = FailureKind.USER, "failed:", f"{name}: {text}"
    if from_tensorflow:
        # What comes before is TensorFlow's own stack at the time that it built the graph.
        cause = getattr(error, "message", text).rpartition("\n\n")[2]
        ours = text.rfind("DataError: ")
        last = text[ours:].split("\n\n")[0] if ours >= 0 else f"{name}: {cause or text}"
    if isinstance(error, OutOfStep) and error.purposes[1] == RETURNED:
        blamed = error.other
        head = f"returned from train_fn while rank {_context.context().rank} waits for it, here:"
        last = "Every rank must build the same models and call fit and evaluate alike."
    elif isinstance(error, OutOfStep) and error.purposes[0] == RETURNED:
        kind = FailureKind.PEER  # the rank that waits has the stack that explains it
    elif isinstance(error, PeerLost) or (from_tensorflow and name in _PEER_ERRORS):
        kind, head = FailureKind.PEER, "lost its connection to another rank:"
    elif storage.is_passing(last):
        kind, head = FailureKind.STORAGE, "lost its storage for longer than it retries:"
    elif isinstance(error, Unreachable):
        kind, head, last = FailureKind.SETUP, text, ""
    elif isinstance(error, BadResult):
        kind, head, last = FailureKind.RESULT, text, ""
    elif from_tensorflow and (beyond := _BEYOND.search(text)):
        last += (
            f"\nThe id {beyond[1]} is beyond a table of {int(beyond[2]):,} rows. Give the "
            "Embedding more rows, or number the ids with a Vocabulary."
        )
    elif isinstance(error, ImportError) and "TF_USE_LEGACY_KERAS" in text:
        last = (
            "ImportError: TensorFlow Recommenders needs tf-keras, and this worker runs Keras 3.\n"
            "Install tf-keras, and set TF_USE_LEGACY_KERAS=1 on the driver before TensorFlow is "
            "imported. It reaches the workers by itself. Or use keras-rs."
        )
    elif isinstance(error, ModuleNotFoundError):
        last += (
            f"\nThe worker's Python is {sys.executable}. Install it there, or see `sparktf pack`."
        )
    elif error.__cause__ is not None:
        last += f"\n(caused by {type(error.__cause__).__name__}: {error.__cause__})"
    whole = "".join(traceback.format_exception(error))
    return Failure(kind, blamed, f"{head}\n{last[:20_000]}", frames[-20:], whole[-100_000:])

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
from sparktf.errors import SparkTFError
from sparktf.runner._protocol import FailureKind, MeetingFailed

_OURS = os.path.dirname(sparktf.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib")
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "mlflow", "optree", "wrapt")
# What AutoGraph and Keras add to a message: libraries' frames, each layer's arguments, bold type.
_CLUTTER = re.compile(
    r' *File "[^"]*(-packages/|sparktf/_(training|compat)/|__autograph_gen)[^"]*", line .*\n.*\n'
    r"| *(Call a|A)rguments received by .*(\n *•.*)*|\x1b\[\d+m"
)
_PEER_ERRORS = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")
_PEER_PHRASES = ("Collective ops is aborted", "coordination service", "CoordinationService")
_BEYOND = re.compile(r"indices\S* = (-?\d+) is not in \[0, (\d+)\)")
_MISMATCH = re.compile(r"(Shape mismatch in the collective|Inconsistent output shapes)[^\n]*")


class BadResult(SparkTFError):
    """The function ran, but its result cannot go to the driver."""


class Unreachable(SparkTFError):
    """The child cannot connect to the driver, and needs to."""


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages" not in file


def users_own(frames: Iterable[Any]) -> list[Any]:
    def is_users(file: str) -> bool:
        return not (
            file.startswith((_OURS, "<string>", "<frozen"))
            or "__autograph_generated_file" in file
            or is_standard(file)
            or any(f"-packages{os.sep}{name}{os.sep}" in file for name in _LIBRARIES)
        )

    return [frame for frame in frames if is_users(frame[0])]


def describe(error: BaseException) -> dict[str, Any]:
    name, text = type(error).__name__, _CLUTTER.sub("", str(error))
    frames = [tuple(frame) for frame in users_own(traceback.extract_tb(error.__traceback__))]
    from_tensorflow = type(error).__module__.startswith("tensorflow")
    kind, head, last = FailureKind.USER, "failed:", f"{name}: {text}"
    if from_tensorflow:
        # What comes before is TensorFlow's own stack at the time that it built the graph.
        cause = getattr(error, "message", text).rpartition("\n\n")[2]
        ours = text.rfind("DataError: ")
        last = text[ours:].split("\n\n")[0] if ours >= 0 else f"{name}: {cause or text}"
    if isinstance(error, MeetingFailed):
        kind, head = FailureKind.PEER, "lost its connection to another rank:"
    elif isinstance(error, Unreachable):
        kind, head, last = FailureKind.SETUP, text, ""
    elif isinstance(error, BadResult):
        kind, head, last = FailureKind.RESULT, text, ""
    elif from_tensorflow and "Could not start gRPC server" in text:
        kind, head = FailureKind.PORT, "could not listen on its port, which another process took."
    elif from_tensorflow and (mismatch := _MISMATCH.search(text)):
        last = (
            f"The workers exchange tensors of different shapes: {mismatch[0]}\n"
            "Every worker must build the same model, and make the same calls in the same order."
        )
    elif from_tensorflow and (name in _PEER_ERRORS or any(p in text for p in _PEER_PHRASES)):
        kind, head = FailureKind.PEER, "lost its connection to another rank:"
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
    return {
        "kind": kind,
        "message": f"{head}\n{last[:20_000]}",
        "frames": frames[-20:],
        "traceback": whole[-100_000:],
    }

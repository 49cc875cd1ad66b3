"""Child process: its life from start to exit, and its reports to the task."""

from __future__ import annotations

import atexit
import base64
import contextlib
import gc
import json
import linecache
import os
import pickle
import re
import socket
import sys
import sysconfig
import threading
import time
import traceback
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparktf import _context
from sparktf.errors import SparkTFError
from sparktf.io._feed import SpillSource
from sparktf.runner import _spark_state
from sparktf.runner._job import Job

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib")
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "optree", "wrapt")
# What AutoGraph and Keras add to a message: libraries' frames, each layer's arguments, bold type.
_CLUTTER = re.compile(
    r' *File "[^"]*(-packages/|sparktf/training/|__autograph_gen)[^"]*", line .*\n.*\n'
    r"| *(Call a|A)rguments received by .*(\n *•.*)*|\x1b\[\d+m"
)
_PEER_ERRORS = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")
_PEER_PHRASES = ("Collective ops is aborted", "coordination service", "CoordinationService")


@dataclass(frozen=True)
class Briefing:
    job: Job
    rank: int
    frames: Mapping[str, SpillSource]
    spark: _spark_state.State


class BadResult(SparkTFError):
    """The function ran, but its result cannot go to the driver."""


class Link:
    """The child's end of its socket to the task."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()
        self.trained = threading.Event()
        self.released = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, message: Mapping[str, Any]) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for word in self._socket.makefile():
                if word.strip() == "exit":
                    self.released.set()
                self.trained.set()
        os._exit(1)

    def _beat(self) -> None:
        while True:
            self.report()
            time.sleep(0.5)

    def report(self) -> None:
        top = sys._current_frames()[threading.main_thread().ident or 0]
        stack = [
            (f.f_code.co_filename, n or 0, f.f_code.co_name) for f, n in traceback.walk_stack(top)
        ]
        activity = _context.activity
        file, _, function = next((f for f in stack if not _is_standard(f[0])), stack[0])
        in_tensorflow = f"{os.sep}tensorflow{os.sep}python{os.sep}" in file
        status = {
            "phase": activity.phase,
            "waiting": activity.waiting or (in_tensorflow and "iterator" not in function),
            "frames": [
                (*frame, linecache.getline(*frame[:2]).strip())
                for frame in _users_own(reversed(stack))[-5:]
            ],
        }
        self.send({"status": status, "position": [activity.steps, hash(tuple(stack))]})


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages" not in file


def _users_own(frames: Iterable[Any]) -> list[Any]:
    def is_users(file: str) -> bool:
        return not (
            file.startswith((_OURS, "<string>", "<frozen"))
            or "__autograph_generated_file" in file
            or _is_standard(file)
            or any(f"-packages{os.sep}{name}{os.sep}" in file for name in _LIBRARIES)
        )

    return [frame for frame in frames if is_users(frame[0])]


def _describe(error: BaseException) -> dict[str, Any]:
    name, text = type(error).__name__, _CLUTTER.sub("", str(error))
    frames = [tuple(frame) for frame in _users_own(traceback.extract_tb(error.__traceback__))]
    from_tensorflow = type(error).__module__.startswith("tensorflow")
    kind, head, last = "user", "failed:", f"{name}: {text}"
    if from_tensorflow:
        # What comes before is TensorFlow's own stack at the time that it built the graph.
        cause = getattr(error, "message", text).rpartition("\n\n")[2]
        ours = text.rfind("DataError: ")
        last = text[ours:].split("\n\n")[0] if ours >= 0 else f"{name}: {cause or text}"
    if isinstance(error, BadResult):
        kind, head, last = "result", text, ""
    elif from_tensorflow and "Could not start gRPC server" in text:
        kind, head = "port", "could not listen on its port, which another process took."
    elif from_tensorflow and (name in _PEER_ERRORS or any(p in text for p in _PEER_PHRASES)):
        kind, head = "peer", "lost its connection to another rank:"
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


def _unpack_modules(scratch: Path) -> None:
    """As plain files, so that a module can open the data files beside it."""
    archive, folder = scratch / "modules.zip", scratch / "modules"
    with zipfile.ZipFile(archive) as modules:
        modules.extractall(folder)
    sys.path[sys.path.index(str(archive))] = str(folder)


def main() -> None:
    scratch, link = Path(sys.argv[1]), Link(int(sys.argv[2]))
    del sys.argv[1:]
    try:
        briefing: Briefing = pickle.loads((scratch / "briefing").read_bytes())
        _unpack_modules(scratch)
        _spark_state.restore(briefing.spark)
        _context.current = briefing.job.topology.context(briefing.rank, briefing.job.attempt)
        _context.activity.report = link.send

        from sparktf.runner import _roles

        # What the imports made stays for good, so looking among it for garbage only takes time.
        gc.freeze()
        gc.enable()
        _roles.play(briefing, scratch, link)
        link.send({"accumulators": base64.b64encode(_spark_state.accumulated()).decode()})
        _context.activity.phase = "done"
        link.report()
    except BaseException as error:
        link.send({"failure": _describe(error)})
    # TensorFlow treats a peer that leaves as a failure, so all ranks leave together.
    link.released.wait()
    with contextlib.suppress(BaseException):
        atexit._run_exitfuncs()
        sys.stdout.flush()
    os._exit(0)

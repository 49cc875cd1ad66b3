"""Fork server: its life from the import of TensorFlow to its exit.

It never starts TensorFlow's runtime and never runs the user's code, so each fork of it is as a new
Python would be after the same imports. Whenever it leaves or declines, the task starts such a one.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import os
import select
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from sparktf.runner._protocol._fork_request import ForkRequest, is_same_user

_AT_START = frozenset([*sys.modules, "__mp_main__"])  # multiprocessing's name for __main__
_IMPORT_SECONDS = 600
_TASKS_DESCRIPTORS = 200  # the low numbers, which a child keeps as its task had them
# The child's parent, in a Python that holds no memory to speak of. It reports the exit status.
# It is given the child's arguments, so that `ps` shows whose parent it is.
_WAITER = "import os; print(os.waitstatus_to_exitcode(os.wait()[1]))"


def main() -> None:
    os.setpgid(0, 0)  # Ctrl-C in a terminal is for the driver
    listener = socket.socket(fileno=int(sys.argv[1]))
    owner, prefix, idle = psutil.Process(int(sys.argv[2])), sys.argv[3], float(sys.argv[4])
    printed = _import_quietly()
    if _has_started_a_device():
        return
    with listener:
        found = _serve(listener, owner, prefix, idle)
    if found is None:
        os._exit(0)
    connection, request, descriptors = found
    _become_child(connection, request, descriptors)
    sys.stderr.buffer.write(printed)
    importlib.import_module(request.module).main()


def _import_quietly() -> bytes:
    """Gives what the imports printed, for each child to repeat."""
    from sparktf.runner._child._main import import_for_training

    with tempfile.TemporaryFile(buffering=0) as log:
        os.dup2(log.fileno(), 2)
        reserved = [os.dup(0) for _ in range(_TASKS_DESCRIPTORS)]
        signal.alarm(_IMPORT_SECONDS)
        import_for_training()
        signal.alarm(0)
        for descriptor in reserved:
            os.close(descriptor)
        os.dup2(1, 2)
        gc.freeze()  # a collection would touch, and so copy, every page that the forks share
        log.seek(0)
        return log.read()


def _has_started_a_device() -> bool:
    """Some import may have. Neither TensorFlow's runtime nor CUDA survives a fork."""
    from tensorflow.python.eager import context

    eager = context.context_safe()
    opened = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    has_gpu = any(path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")) for path in opened)
    return has_gpu or (eager is not None and eager._physical_devices is not None)


def _serve(
    listener: socket.socket, owner: psutil.Process, prefix: str, idle: float
) -> tuple[socket.socket, ForkRequest, list[int]] | None:
    """It returns a request in each fork, and None in the fork server when that is to leave."""
    imported, used = set(sys.modules) - _AT_START, time.monotonic()
    while _is_alive(owner):
        if select.select([listener], [], [], 0.25)[0]:
            used, (connection, _) = time.monotonic(), listener.accept()
            if is_same_user(connection) and not os.fork():
                request, descriptors = ForkRequest.receive(connection)
                if imported.isdisjoint(request.own_modules):
                    return connection, request, descriptors
                return None
            connection.close()
        elif _has_children():
            used = time.monotonic()
        elif time.monotonic() - used > idle or _has_successor(listener, prefix):
            break
    return None


def _is_alive(owner: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE)
    return False


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False


def _has_successor(listener: socket.socket, prefix: str) -> bool:
    """Runs with ever new variables would otherwise leave a fork server each."""
    own, start = b"@" + listener.getsockname()[1:], f"@{prefix}".encode()
    names = Path("/proc/net/unix").read_bytes().split()
    return any(name.startswith(start) and name != own for name in names)


def _become_child(
    connection: socket.socket, request: ForkRequest, descriptors: Sequence[int]
) -> None:
    *descriptors, folder = descriptors
    os.fchdir(folder)  # the fork server's own may have been renamed or replaced
    os.close(folder)
    np.random.seed()  # Python's stream starts anew in a fork, and NumPy's does not
    above = max(request.numbers) + 1
    reply, *moved = (_moved(one, above) for one in (connection.detach(), *descriptors))
    if any(os.path.lexists(f"/proc/self/fd/{n}") for n in request.numbers if n > 2):
        os._exit(0)  # an import keeps a file open under that number
    _reopen_files(except_for=moved)
    if os.fork():
        os.dup2(reply, 1)
        os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAITER, *request.arguments])
    os.setsid()
    os.write(reply, f"{os.getpid()}\n".encode())
    os.close(reply)
    for descriptor, number in zip(moved, request.numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.update({**request.env, **os.environ})
    sys.argv[1:] = request.arguments
    sys.path[:] = [*request.path, *(entry for entry in sys.path if entry not in request.path)]
    importlib.invalidate_caches()


def _moved(descriptor: int, lowest: int) -> int:
    copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
    os.close(descriptor)
    return copy


def _reopen_files(except_for: Sequence[int]) -> None:
    """Imports leave archives open, and forks would move each other's place in them."""
    for path in list(Path("/proc/self/fd").iterdir()):
        number = int(path.name)
        if path.is_file() and number not in except_for:
            own = os.open(path, fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, number, inheritable=False)
            os.close(own)

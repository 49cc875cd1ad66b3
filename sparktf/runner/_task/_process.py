"""Barrier task: the child process, which never outlives its task.

It usually comes from the executor's fork server, which has imported TensorFlow. That serves only
children whose Python would have started exactly as its own did. Its address is a digest of all that
bears on that, so a task finds the right one or starts it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from pyspark import TaskContext

from sparktf.errors import ClusterError
from sparktf.runner._protocol._fork_request import ForkRequest, is_same_user
from sparktf.runner._protocol._messages import Order

IDLE_VARIABLE = "SPARKTF_SPARE_SECONDS"
ORPHANED = -1000  # in place of an exit status, which the child's parent did not live to tell
_IDLE_SECONDS = 300.0
# These are read only when TensorFlow's runtime starts, or by sparktf itself.
_READ_LATER = ("TF_CONFIG", "CUDA_VISIBLE_DEVICES", "SPARKTF_LOCAL_DIR", "MLFLOW_")
# TensorFlow sets these when it is imported, as it is in a Python worker that has scored.
_SET_BY_IMPORT = ("TF2_BEHAVIOR", "TPU_ML_PLATFORM", "ENABLE_RUNTIME_UPTIME_TELEMETRY")
#: Starts Python with these variables, path, arguments and descriptors.
Launch = Callable[
    [Mapping[str, str], Sequence[str], Sequence[str], Sequence[int]], "subprocess.Popen[bytes]"
]

# Its input closes however the task ends, SIGKILL included. It then ends the child's process
# group, frozen or not, and removes the scratch folder.
_CLEANER = """
read group; read never
[ -n "$group" ] && kill -s KILL -- "-$group" 2>/dev/null
rm -rf -- "$1" 2>/dev/null || { sleep 1; rm -rf -- "$1"; }
"""
_CHILD = "sparktf.runner._child._main"
_START = (
    "import gc, json, os, sys; gc.disable();"  # until `main` has imported TensorFlow
    "sys.path[:] = json.loads(os.environ.pop('SPARKTF_PATH'));"
    "from {} import main; main()"
)


class ForkedChild:
    """The fork server answers with the child's id, and later with its exit status."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._received, self._is_over = connection, b"", False

    def _numbers(self) -> list[int]:
        while not self._is_over:
            try:
                data = self._connection.recv(64, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            self._received, self._is_over = self._received + data, not data
        return [int(line) for line in self._received.split(b"\n")[:-1]]

    @property
    def pid(self) -> int | None:
        return next(iter(self._numbers()), None)

    @property
    def is_declined(self) -> bool:
        return self.pid is None and self._is_over

    def poll(self) -> int | None:
        numbers = self._numbers()
        if len(numbers) > 1:
            return numbers[1]
        return ORPHANED if numbers and self._is_over else None

    def close(self) -> None:
        """After a kill. It waits a little for the child to go, and free its memory and its GPU."""
        deadline = time.monotonic() + 10
        while self.pid is not None and self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        self._connection.close()


def idle_seconds(env: Mapping[str, str]) -> float:
    text = env.get(IDLE_VARIABLE) or str(_IDLE_SECONDS)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ClusterError(f"{IDLE_VARIABLE} is {text!r}. Give seconds, or 0 for no fork server.")


def ask(
    request: ForkRequest, shared_path: Sequence[str], descriptors: Sequence[int], launch: Launch
) -> ForkedChild | None:
    """`descriptors` become those that `request` numbers. None where there can be no fork server."""
    idle = idle_seconds(request.env)
    if not idle or sys.platform != "linux":
        return None
    env = {k: v for k, v in request.env.items() if not k.startswith(_READ_LATER + _SET_BY_IMPORT)}
    # A task's parent is Spark's Python daemon, which ends with the executor or the session.
    owner = psutil.Process(os.getppid() if TaskContext.get() else os.getpid())
    prefix = f"sparktf-fork-server-{os.getuid()}-{owner.pid}-{owner.create_time():.2f}-"
    address = f"\0{prefix}{_digest(env, shared_path)}"
    # If the address is taken, that is by the fork server or by a task that starts it.
    with socket.socket(socket.AF_UNIX) as listener, contextlib.suppress(OSError):
        listener.bind(address)
        listener.listen(1024)
        arguments = [str(listener.fileno()), str(owner.pid), prefix, str(idle)]
        server = launch(env, shared_path, arguments, [listener.fileno()])
        threading.Thread(target=server.wait, daemon=True, name="sparktf-fork-server").start()
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        connection.settimeout(10.0)
        connection.connect(address)
        if is_same_user(connection):
            request.send(connection, descriptors)
            connection.settimeout(None)
            return ForkedChild(connection)
    connection.close()
    return None


def _digest(env: Mapping[str, str], path: Sequence[str]) -> str:
    # An installer changes the time of its folder.
    installed = [
        os.stat(p).st_mtime_ns for p in path if p.endswith("-packages") and os.path.isdir(p)
    ]
    limits = [resource.getrlimit(kind) for kind in (resource.RLIMIT_AS, resource.RLIMIT_NOFILE)]
    place = [sys.executable, os.getcwd(), sorted(os.sched_getaffinity(0))]
    text = json.dumps([sorted(env.items()), path, installed, limits, place])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Child:
    """Use as a context manager: `scratch` exists inside it, and the process ends with it."""

    def __init__(self, folder: str | None) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="sparktf-task-", dir=folder))
        self._cleaner = subprocess.Popen(
            ["sh", "-c", _CLEANER, "sparktf-cleaner", self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        self._process: subprocess.Popen[bytes] | ForkedChild | None = None
        self._pid: int | None = None
        self._selector = selectors.DefaultSelector()
        self._control, theirs = socket.socketpair()
        self._theirs = [theirs.detach()]  # the child's ends, until it has them
        self._pending = bytearray()

    def __enter__(self) -> Child:
        return self

    def start(
        self,
        env: Mapping[str, str],
        driver_path: Sequence[str],
        descriptors: Sequence[int],
        module: str = _CHILD,
    ) -> None:
        """It calls the `main` of `module`, with the scratch folder and a socket as arguments.

        `scratch` must hold the user's modules as modules.zip.
        """
        self._selector.register(self._control, selectors.EVENT_READ, "control")
        for stream in ("stdout", "stderr"):
            reading, writing = os.pipe()
            self._selector.register(reading, selectors.EVENT_READ, stream)
            self._theirs.append(writing)
        control, stdout, stderr = self._theirs
        archive, kept = self.scratch / "modules.zip", [control, *descriptors]
        with zipfile.ZipFile(archive) as modules:
            names = {name.split("/")[0].removesuffix(".py") for name in modules.namelist()}
        # The driver's folders come first where it shares this disk, and then the copy of them.
        path, arguments = [*driver_path, str(archive), *sys.path], [str(self.scratch), str(control)]
        self._start_anew = functools.partial(
            _python, module, env, path, arguments, kept, stdout=stdout, stderr=stderr
        )
        request = ForkRequest(module, arguments, dict(env), path, [1, 2, *kept], sorted(names))
        shared_path = [*driver_path, *sys.path]
        forked = ask(request, shared_path, [stdout, stderr, *kept], _start_fork_server)
        self._process = forked or self._start_anew()
        self._note_start()

    def _note_start(self) -> None:
        """A fork server answers only once it has imported TensorFlow."""
        if isinstance(self._process, ForkedChild) and self._process.is_declined:
            self._process.close()
            self._process = self._start_anew()
        if self._pid is None and self._process and self._process.pid is not None:
            assert self._cleaner.stdin
            self._pid = self._process.pid
            self._cleaner.stdin.write(f"{self._pid}\n".encode())
            self._close_theirs()

    def _close_theirs(self) -> None:
        while self._theirs:
            os.close(self._theirs.pop())

    @property
    def is_awaited(self) -> bool:
        """Whether there is no process yet, from which anything could be heard."""
        return self._pid is None

    def poll(self, seconds: float, output: Callable[[str, bytes], None]) -> list[Any]:
        """Pass on output for up to `seconds`, and return the child's messages."""
        deadline = time.monotonic() + seconds
        while not (messages := self._take_messages()):
            ready = self._selector.select(max(deadline - time.monotonic(), 0))
            self._note_start()
            for key, _ in ready:
                try:
                    data = os.read(key.fd, 1 << 16)
                except ConnectionError:
                    data = b""
                if not data:
                    self._forget(key)
                if key.data == "control":
                    self._pending += data
                else:
                    output(key.data, data)
            if time.monotonic() >= deadline:
                return self._take_messages()
        return messages

    def _take_messages(self) -> list[Any]:
        """Each is a pickle, after its size in eight bytes."""
        messages, pending = [], self._pending
        while len(pending) >= (end := 8 + int.from_bytes(pending[:8], "big")):
            messages.append(pickle.loads(pending[8:end]))
            del pending[:end]
        return messages

    def _forget(self, key: selectors.SelectorKey) -> None:
        self._selector.unregister(key.fileobj)
        if key.data != "control":
            os.close(key.fd)

    def send(self, order: Order) -> None:
        with contextlib.suppress(OSError):
            self._control.sendall(order.value)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process and self._pid else None

    def cpu_seconds(self) -> float | None:
        """With those of the processes that it has started.

        They are seen from outside, since a long call that holds the GIL silences the child.
        """
        with contextlib.suppress(psutil.Error):
            if self._pid is not None:
                process = psutil.Process(self._pid)
                return sum(map(_cpu_seconds, [process, *process.children(recursive=True)]))
        return None

    def stop(self, output: Callable[[str, bytes], None], grace: float) -> None:
        """Let the child exit for up to `grace` seconds, end it, and read its last output."""
        assert self._process
        self.send(Order.EXIT)
        deadline = time.monotonic() + grace
        while self.exit_code is None and time.monotonic() < deadline:
            self.poll(0.02, output)
        self._kill()
        deadline = time.monotonic() + 2
        while self._selector.get_map() and time.monotonic() < deadline:
            self.poll(0.01, output)

    def _kill(self) -> None:
        """One that a fork server has yet to start finds its socket closed, and exits."""
        if self._process and self._process.pid is not None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def __exit__(self, *exception: object) -> None:
        self._kill()
        self._cleaner.communicate()
        self._close_theirs()
        for key in list(self._selector.get_map().values()):
            self._forget(key)
        self._selector.close()
        self._control.close()
        if isinstance(self._process, ForkedChild):
            self._process.close()
        elif self._process:
            self._process.wait()


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(process.cpu_times()[:4])  # with those of its children that have ended
    return 0.0


def _python(
    module: str,
    env: Mapping[str, str],
    path: Sequence[str],
    arguments: Sequence[str],
    descriptors: Sequence[int],
    stdout: int = subprocess.DEVNULL,
    stderr: int = subprocess.DEVNULL,
    has_own_session: bool = True,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _START.format(module), *arguments],
        env={**env, "SPARKTF_PATH": json.dumps(list(path))},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=descriptors,
        start_new_session=has_own_session,
    )


# YARN counts the memory of a process whose parent has gone only within the container's session.
_start_fork_server = functools.partial(
    _python, "sparktf.runner._fork_server", has_own_session=False
)


def cause_of_death(code: int) -> str:
    if code == ORPHANED:
        return "was lost with its parent process."
    if code >= 0:
        return f"exited with status {code} before train_fn returned."
    hint = ""
    if -code == signal.SIGKILL:
        hint = "\nThat is often a lack of memory: raise spark.executor.memoryOverhead."
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}.{hint}"

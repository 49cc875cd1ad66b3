"""Barrier task: the child process, which never outlives its task."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from sparktf.runner._protocol import Message

# Its input closes however the task ends, SIGKILL included. It then ends the child's process
# group, frozen or not, and removes the scratch folder.
_CLEANER = """
read group; read never
[ -n "$group" ] && kill -s KILL -- "-$group" 2>/dev/null
rm -rf -- "$1" 2>/dev/null || { sleep 1; rm -rf -- "$1"; }
"""
_START = (
    "import gc, json, os, sys; gc.disable();"  # until `main` has imported TensorFlow
    "sys.path[:] = json.loads(os.environ.pop('SPARKTF_PATH'));"
    "from {} import main; main()"
)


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
        self._process: subprocess.Popen[bytes] | None = None
        self._selector = selectors.DefaultSelector()
        self._control, self._theirs = socket.socketpair()
        self._pending = b""

    def __enter__(self) -> Child:
        return self

    def start(
        self,
        env: Mapping[str, str],
        path: Sequence[str],
        descriptors: Sequence[int],
        package: str = "sparktf.runner._child",
    ) -> None:
        """It calls the `main` of `package`, with the scratch folder and a socket as arguments."""
        self._process = process = subprocess.Popen(
            [
                sys.executable,
                "-u",
                "-c",
                _START.format(package),
                self.scratch,
                str(self._theirs.fileno()),
            ],
            env={**env, "SPARKTF_PATH": json.dumps(list(path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self._theirs.fileno(), *descriptors],
            start_new_session=True,
        )
        assert self._cleaner.stdin and process.stdout and process.stderr
        self._cleaner.stdin.write(f"{process.pid}\n".encode())
        self._theirs.close()
        self._selector.register(process.stdout, selectors.EVENT_READ, "stdout")
        self._selector.register(process.stderr, selectors.EVENT_READ, "stderr")
        self._selector.register(self._control, selectors.EVENT_READ, "control")

    def poll(self, seconds: float, output: Callable[[str, bytes], None]) -> list[Message]:
        """Pass on output for up to `seconds`, and return the child's messages."""
        deadline = time.monotonic() + seconds
        while b"\n" not in self._pending:
            ready = self._selector.select(max(deadline - time.monotonic(), 0))
            for key, _ in ready:
                try:
                    data = os.read(key.fd, 1 << 16)
                except ConnectionError:
                    data = b""
                if not data:
                    self._selector.unregister(key.fileobj)
                if key.data == "control":
                    self._pending += data
                else:
                    output(key.data, data)
            if time.monotonic() >= deadline:
                break
        *lines, self._pending = self._pending.split(b"\n")
        return [json.loads(line) for line in lines]

    def send(self, word: str) -> None:
        with contextlib.suppress(OSError):
            self._control.sendall(word.encode() + b"\n")

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    def cpu_seconds(self) -> float | None:
        """Seen from outside, since a long call that holds the GIL silences the child."""
        assert self._process
        try:
            return sum(psutil.Process(self._process.pid).cpu_times()[:4])  # with ended children's
        except psutil.Error:
            return None

    def stop(self, output: Callable[[str, bytes], None], grace: float) -> None:
        """Let the child exit for up to `grace` seconds, end it, and read its last output."""
        assert self._process
        self.send("exit")
        deadline = time.monotonic() + grace
        while self.exit_code is None and time.monotonic() < deadline:
            self.poll(0.02, output)
        self._kill()
        deadline = time.monotonic() + 2
        while self._selector.get_map() and time.monotonic() < deadline:
            self.poll(0.01, output)

    def _kill(self) -> None:
        if self._process:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def __exit__(self, *exception: object) -> None:
        self._kill()
        self._cleaner.communicate()
        for held in (self._selector, self._control, self._theirs):
            held.close()
        if self._process:
            with self._process:  # closes its pipes and collects its exit status
                pass


def cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code} before train_fn returned."
    hint = ""
    if -code == signal.SIGKILL:
        hint = "\nThat is often a lack of memory: raise spark.executor.memoryOverhead."
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}.{hint}"

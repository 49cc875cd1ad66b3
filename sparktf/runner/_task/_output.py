"""Barrier task: a child's output, on its way to the driver's console."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from sparktf._platform.quiet import is_noise
from sparktf.runner._protocol._coordinator import Address, Channel
from sparktf.runner._protocol._job import Job
from sparktf.runner._protocol._messages import LABEL_MARK, Bar, OutputOf, Printed

_ANSI = re.compile(r"\x1b\[[0-9;]*m")
# A crash prints its cause and then every thread's stack, of which an error shows the user's frames.
_OF_A_CRASH = re.compile(
    r" +@ +0x|\*\*\* Check failure|(Current t|T)hread 0x|Extension modules: |  <no Python frame>"
    r'|  File "(<string>|<frozen .*|.*/(lib(64)?/python[\d.]+|\w+-packages)/.*'
    r'|.*/sparktf/(.*/)?_\w+\.py)", line \S+ in '
)
_LONGEST_LINE = 1 << 16


def redactor(env: Mapping[str, str], keys: Iterable[str] = ()) -> Callable[[str], str]:
    """Hides the values of `env=`, and `keys`. One too short to be a secret would garble text."""
    parts = {
        part for value in (*env.values(), *keys) for part in value.splitlines() if len(part) >= 6
    }
    if not parts:
        return str
    pattern = re.compile("|".join(map(re.escape, sorted(parts, key=len, reverse=True))))
    return lambda text: pattern.sub("***", text)


class Lines:
    """Cuts bytes into lines. A carriage return starts its line again, as a progress bar does."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._open = ""

    def feed(self, data: bytes) -> list[str]:
        """The lines that are now complete. No data means the end."""
        text = self._open + self._decoder.decode(data, final=not data)
        *lines, self._open = text.split("\n")
        self._open = self._open[max(self._open.rstrip("\r\b").rfind("\r"), 0) :]
        if self._open and (not data or len(self._open) > _LONGEST_LINE):
            lines, self._open = [*lines, self._open], ""
        return [_visible(line) for line in lines]

    @property
    def bar(self) -> str:
        return _visible(self._open) if self._open.startswith("\r") else ""


def _visible(line: str) -> str:
    return _ANSI.sub("", line.replace("\b", "").rstrip("\r").rpartition("\r")[2]).rstrip()


class Forwarder:
    """Sends a task's output to the driver, without ever holding up the child."""

    def __init__(self, job: Job, hello: OutputOf) -> None:
        env = job.options.env
        self.tail: deque[str] = deque(maxlen=50)
        self.heard = False
        self.redact = redactor(env, job.secrets())
        self._hello, self._echo = hello, job.has_executors and not job.is_plain
        self._quiet = "TF_CPP_MIN_LOG_LEVEL" not in env
        self._streams = {"stdout": Lines(), "stderr": Lines()}
        self._labels: dict[str, str] = {}  # by stream
        self._bar_sent = 0.0
        self._queue: queue.Queue[object] = queue.Queue(10_000)
        self._thread = threading.Thread(target=self._send, args=(job.coordinator,), daemon=True)
        self._thread.start()

    def feed(self, stream: str, data: bytes) -> None:
        splitter = self._streams[stream]
        lines = splitter.feed(data)
        for is_label, run in itertools.groupby(lines, lambda line: line.startswith(LABEL_MARK)):
            if not is_label:
                self._forward(stream, list(map(self.redact, run)))
            elif (label := [*run][-1].removeprefix(LABEL_MARK)) != self._labels.get(stream):
                if label not in self._labels.values():
                    self.tail.clear()
                self._labels[stream] = label
        if splitter.bar and not self._labels and time.monotonic() - self._bar_sent > 0.2:
            self._bar_sent = time.monotonic()
            self.post(Bar(self.redact(splitter.bar)))

    def _forward(self, stream: str, lines: list[str]) -> None:
        if self._echo:
            print("\n".join(lines), file=sys.stderr, flush=True)
        lines = [line for line in lines if line and not (self._quiet and is_noise(line))]
        self.tail.extend(itertools.filterfalse(_OF_A_CRASH.match, lines))
        if lines:
            self.post(Printed(lines, stream, self._labels.get(stream)))

    def post(self, message: object) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(message)

    def _send(self, address: Address | None) -> None:
        if address is None:
            return
        try:
            with contextlib.closing(Channel.connect(address, 5.0)) as channel:
                self.heard = True
                message: object = self._hello
                while message is not None:
                    channel.send(message)
                    message = self._queue.get()
        except OSError:
            self.heard = False

    def close(self) -> None:
        self.post(None)
        self._thread.join(5.0 if self.heard else 0.0)

"""Driver: TensorBoard, for as long as a run lasts."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator

from sparktf._platform import storage
from sparktf.errors import ClusterError

_START_SECONDS = 120
# It exits when its input closes, so it cannot outlive the driver. Hiding TensorFlow from it
# saves seconds and a gigabyte.
_SERVE = """
import os, sys, types
import tensorboard.compat
tensorboard.compat.notf = types.ModuleType("notf")
from tensorboard import program
board = program.TensorBoard()
board.configure(logdir=sys.argv[1], host=sys.argv[2], load_fast="false", reload_interval=2)
print("URL", board.launch(), flush=True)
sys.stdin.read()
os._exit(0)
"""


@contextlib.contextmanager
def serve(url: str, host: str) -> Iterator[None]:
    if importlib.util.find_spec("tensorboard") is None:
        raise ClusterError(
            "tensorboard= needs TensorBoard. Install the extra sparktf[tensorboard]."
        )
    with contextlib.ExitStack() as held:
        if storage.is_local(url):
            folder = storage.resolve(url)[1]
            os.makedirs(folder, exist_ok=True)
        else:
            folder = held.enter_context(_mirrored(url))
        process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, folder, host],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        held.enter_context(process)
        held.callback(process.kill)
        print(f"TensorBoard: {_address(process)}", flush=True)
        yield


def _address(process: subprocess.Popen[str]) -> str:
    answers: queue.Queue[str] = queue.Queue()

    def read() -> None:
        last = ""
        with contextlib.suppress(ValueError):
            for line in process.stdout or ():
                last = line.strip() or last
                if line.startswith("URL "):
                    answers.put(last)
        answers.put(last)

    threading.Thread(target=read, daemon=True).start()
    try:
        answer = answers.get(timeout=_START_SECONDS)
    except queue.Empty:
        answer = f"no answer in {_START_SECONDS} s"
    if not re.match("URL ", answer):
        raise ClusterError(f"TensorBoard did not start: {answer}\nCheck tensorboard_host.")
    return answer.removeprefix("URL ")


@contextlib.contextmanager
def _mirrored(url: str) -> Iterator[str]:
    """A local copy of a remote log folder: TensorBoard cannot read S3 or HDFS by itself."""
    ended = threading.Event()

    def follow(folder: str) -> None:
        copied: set[str] = set()
        while not ended.wait(3.0):
            with contextlib.suppress(OSError, ValueError):
                for name in storage.list_files(url):
                    if name not in copied and "tfevents" in name and ".." not in name.split("/"):
                        storage.write_bytes(f"{folder}/{name}", storage.read_bytes(f"{url}/{name}"))
                        copied.add(name)

    with tempfile.TemporaryDirectory(prefix="sparktf-board-") as folder:
        thread = threading.Thread(target=follow, args=(folder,), daemon=True)
        thread.start()
        try:
            yield folder
        finally:
            ended.set()
            thread.join(30)

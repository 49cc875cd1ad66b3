"""Child process: saving a model from any rank, or from all ranks to one path."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sparktf import _storage
from sparktf.training._tensorflow import outside_strategy

_thread = threading.local()


def save(write: Callable[[Any], Any], target: Any, scratch: Path) -> Any:
    """Have `write` fill a private folder, and move the finished files to `target`.

    No rank waits for another, and each finds a whole result on its own disk afterwards.
    """
    if getattr(_thread, "saving", False) or not isinstance(target, (str, os.PathLike)):
        with outside_strategy():
            return write(target)
    url = _storage.absolute(target)
    parent, name = url.rsplit("/", 1)
    local = Path(_storage.resolve(url)[1]).parent if _storage.is_local(url) else None
    if local is not None:
        local.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sparktf-", dir=local or scratch) as folder:
        _thread.saving = True
        try:
            with outside_strategy():
                result = write(os.path.join(folder, name))
        finally:
            _thread.saving = False
        made = sorted(Path(folder).rglob("*"))
        if local is not None:
            with _locked(local):
                for path in made:
                    place = local / path.relative_to(folder)
                    place.mkdir(exist_ok=True) if path.is_dir() else path.replace(place)
        else:
            for path in filter(Path.is_file, made):
                _storage.write_bytes(f"{parent}/{path.relative_to(folder)}", path.read_bytes())
    return result


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that the files of a SavedModel all come from one rank."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

"""Child process: the files that the user's function reads and saves, and that of its result."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from sparktf._models._pickling import histories_without_models, write_result
from sparktf._platform import saved_files, storage
from sparktf._platform.folders import CACHE_DIR_SETTING
from sparktf.errors import DataError
from sparktf.runner._child._tracebacks import BadResult
from sparktf.runner._protocol._job import Job
from sparktf.runner._protocol._stored_result import StoredResult, WithFiles

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr")
_CODE = (".py", ".pyc", ".so")
_LARGEST_IN_SPARK = 128 << 20


def direct_files(scratch: Path, is_remote: bool, has_result: bool) -> None:
    """`scratch` is removed with the process. The flags are those of `saved_files`."""
    from sparktf._compat._checking import assign
    from sparktf._compat._patches import Patch
    from sparktf._training._saving import patch_saving

    saved_files.is_remote, saved_files.has_result = is_remote, has_result
    patch_saving(scratch)
    in_scratch = functools.partial(tempfile.NamedTemporaryFile, dir=scratch)
    lenient = {"getmodule": lambda value: inspect.getmodule(value) or sys.modules["__main__"]}
    assign(
        Patch.AUTOGRAPH,
        types.SimpleNamespace(NamedTemporaryFile=in_scratch),
        types.SimpleNamespace(**{**vars(inspect), **lenient}),
    )


class OpenedFiles:
    def __init__(self, scratch: Path) -> None:
        packages = [entry for entry in sys.path if entry.endswith(("-packages", ".zip"))]
        folders = (str(scratch), sys.prefix, sys.base_prefix, *_SYSTEM, *packages)
        self._left_out = tuple(os.path.join(folder, "") for folder in folders)
        self._read: set[str] = set()
        self._written: set[str] = set()
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            is_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
            (self._read if is_read else self._written).add(os.fsdecode(arguments[0]))

    def checksums(self) -> dict[str, int]:
        """Of all that this process has read, since a module may keep what an earlier trial read."""
        paths = [path for path in self._read - self._written if not path.endswith(_CODE)]
        return {
            path: storage.checksum(path)
            for path in paths
            if os.path.isfile(path) and not f"{os.path.abspath(path)}/".startswith(self._left_out)
        }


def write(result: object, path: Path, job: Job, read: dict[str, int]) -> None:
    """A History takes its model along, unless the result would then not arrive."""
    if (saved := saved_files.take_for_driver()) or read:
        result = WithFiles(result, saved, read)

    def attempt() -> None:
        _write(result, path)
        if job.work is None:  # a work item's result does not pass through Spark
            _store_if_large(path, job)

    try:
        attempt()
    except BadResult as error:
        with histories_without_models():
            attempt()
        cause = str(error).splitlines()[0]
        print(f"WARNING: A History comes without its model. Rank 0 {cause}", file=sys.stderr)


def _write(result: object, path: Path) -> None:
    try:
        write_result(result, path)
    except Exception as error:
        raise BadResult(
            f"returned a result that cannot be pickled for the driver: {error}\n"
            "Return models, arrays and plain Python values."
        ) from error


def _store_if_large(path: Path, job: Job) -> None:
    size, limit, problem = path.stat().st_size, job.max_result_bytes, ""
    # Spark's driver holds a result several times over, in a heap that is often 1 GB.
    if job.result_folder is not None and size > min(limit // 2 or size, _LARGEST_IN_SPARK):
        try:
            write_result(StoredResult.of(path, job.result_folder), path)
            return
        except (OSError, DataError) as error:
            problem = f" It could not be written to {job.result_folder}: {error}"
    if limit and size > limit:
        raise BadResult(
            f"returned a result of {size / 2**20:.0f} MiB, and spark.driver.maxResultSize allows "
            f"{limit / 2**20:.0f} MiB.{problem}\nSet {CACHE_DIR_SETTING} to a folder on S3, HDFS "
            "or a shared mount, which it then passes through, or return less."
        )

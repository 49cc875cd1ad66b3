"""Driver: refusing folders whose files hold rows that were deleted, or never committed."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections.abc import Collection, Iterator

from sparktf._platform import storage
from sparktf.errors import DataError

PASS_THE_DATAFRAME = "Read it with Spark and pass the DataFrame."
_TABLE_FORMATS = re.compile(
    r"(^|/)(_delta_log/|\.hoodie/|\.hoodie_partition_metadata|metadata/[^/]*\.metadata\.json)"
)
_DATABRICKS_MARKER = re.compile(r"_(started|committed)_(\w+)")


def require_finished(url: str, seen: Collection[str]) -> None:
    if "_SUCCESS" not in seen and any(name.startswith("_temporary/") for name in seen):
        raise DataError(
            f"{url} holds an unfinished write: it has _temporary and no _SUCCESS. "
            "Wait for the job that writes it, or run that job again."
        )


def require_plain_table(url: str, chosen: Collection[str], seen: Collection[str]) -> None:
    """`seen` are the files that were listed below `url`. A pattern lists only some of them."""
    roots = tuple({name[: log.end(1)] for name in seen if (log := _TABLE_FORMATS.search(name))})
    is_below = "" in roots or any(name.startswith(roots) for name in chosen)
    if is_below or any(map(_has_table_log, _possible_roots(url, "" in seen))):
        raise DataError(
            f"{url} belongs to a Delta, Hudi or Iceberg table, whose files include deleted rows. "
            + PASS_THE_DATAFRAME
        )


def _possible_roots(url: str, is_file: bool) -> Iterator[str]:
    """This folder, and those above it of which it may be a partition. Iceberg's are in `data`."""
    url = posixpath.dirname(url) if is_file else url
    yield url
    while "=" in (name := posixpath.basename(url)) or name == "data":
        if "/" not in (url := posixpath.dirname(url)):
            return
        yield url


def _has_table_log(url: str) -> bool:
    with contextlib.suppress(OSError, ValueError):  # a user may be let into one partition only
        if storage.exists(f"{url}/_delta_log") or storage.exists(f"{url}/.hoodie"):
            return True
        return any(
            name.endswith(".metadata.json") for name in storage.list_folder(f"{url}/metadata")
        )
    return False


def require_committed(url: str, chosen: Collection[str], seen: Collection[str]) -> None:
    """Databricks leaves a failed or overwritten job's files in place, and markers that say so."""
    started, committed = set(), set()
    removed: set[str] = set()
    for path in seen:
        folder, name = posixpath.split(path)
        if (marker := _DATABRICKS_MARKER.fullmatch(name)) is None:
            continue
        started.add((folder, marker[2]))
        if marker[1] == "committed":
            with contextlib.suppress(ValueError, KeyError, TypeError):  # it is still being written
                names = json.loads(storage.read_bytes(storage.join(url, path)))["removed"]
                removed.update(posixpath.join(folder, name) for name in names)
                committed.add((folder, marker[2]))
    unfinished = started - committed
    for path in chosen if started else ():
        folder, name = posixpath.split(path)
        job = re.search(r"-tid-(\d+)-", name)
        if path in removed or (job and (folder, job[1]) in unfinished):
            raise DataError(
                f"Databricks's markers in {url} say that {path} was removed or never committed. "
                "Read the table with Spark on Databricks and pass the DataFrame, or run VACUUM."
            )

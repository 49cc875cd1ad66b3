"""Driver: the files that Spark would read for a path or a pattern, and their partitions."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import logging
import math
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import fs as pafs
from pyspark.sql import DataFrame, SparkSession

from sparktf._platform import dataframes, hadoop, patterns, sessions, storage
from sparktf.errors import DataError

PASS_THE_DATAFRAME = "Read it with Spark and pass the DataFrame."
_TABLE_FORMATS = re.compile(
    r"(^|/)(_delta_log/|\.hoodie/|\.hoodie_partition_metadata|metadata/[^/]*\.metadata\.json)"
)
_DATABRICKS_MARKER = re.compile(r"_(started|committed)_(\w+)")
_log = logging.getLogger("sparktf")
_SINK_LOG = "_spark_metadata/"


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
            "Read it with Spark and pass the DataFrame, with copy=False to read it in place."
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


def _as_spark_reads(
    spark: SparkSession, base: str, is_sink: bool
) -> tuple[DataFrame, list[str]] | None:
    """With its files' paths below `base`. None where Spark sees other files, or cannot tell."""
    if storage.is_local(base) and not (is_sink or base.startswith("dbfs:")):
        if not sessions.on_one_host(spark):  # executors would list their own disks
            return None
    elif not hadoop.spark_opens(spark, base):
        return None
    if dataframes.literal_path(base) != base and not is_sink:
        return None  # it would be a pattern to Spark
    try:
        # With a schema, Spark opens no file, so the files may be of any format.
        frame = spark.read.schema("_sparktf int").parquet(base)
        urls = frame.inputFiles()
    except Exception:  # each version and kind of session has its own errors
        return None
    root, names = _path(base), []
    for url in urls:
        found = _path(unquote(url))
        if not f"{found}/".startswith(f"{root.rstrip('/')}/"):
            raise DataError(
                f"For {base}, Spark reads {url}, which lies elsewhere. {PASS_THE_DATAFRAME}"
            )
        names.append(found[len(root) :].lstrip("/"))
    return frame, names


def _path(url: str) -> str:
    """Without the scheme and the host, which Spark may spell in another way."""
    rest = url.partition(":")[2]
    if rest.startswith("//") and not url.startswith("dbfs:"):
        rest = rest[2:].partition("/")[2]
    return posixpath.normpath("/" + rest.lstrip("/"))


def columns(names: Sequence[str], ignore_case: bool = True) -> dict[str, pa.Array]:
    """Each key's value as text, for each file, by their paths below the table's folder."""
    spellings: dict[str, str] = {}

    @functools.cache
    def parse(folder: str) -> tuple[str, str | None]:
        key, value = _parse(folder)
        return spellings.setdefault(key.lower() if ignore_case else key, key), value

    found = [dict(parse(part) for part in name.split("/")[:-1] if "=" in part) for name in names]
    return {
        key: pa.array([values.get(key) for values in found], pa.string())
        for key in spellings.values()
    }


def _parse(folder: str) -> tuple[str, str | None]:
    key = unquote(folder.partition("=")[0])
    # Left to infer the type, Arrow would read "007" as 7.
    hive = ds.HivePartitioning(pa.schema([(key, pa.string())]))
    try:
        return key, ds.get_partition_keys(hive.parse(f"/{folder}/")).get(key)
    except pa.ArrowInvalid:
        raise DataError(
            f"The partition folder {folder!r} has a % escape that is not UTF-8. "
            "Read the table with Spark and pass the DataFrame."
        ) from None


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)  # to Spark, "nan" and "inf" are text
    return value


def typed(column: pa.Array) -> pa.Array:
    """Folder names as integers, doubles or dates where that loses nothing ("007" stays text)."""
    texts = column.to_pylist()
    attempts: list[tuple[Any, pa.DataType]] = [
        (int, pa.int32()),
        (int, pa.int64()),
        (_finite, pa.float64()),
        (datetime.date.fromisoformat, pa.date32()),
    ]
    for parse, kind in attempts:
        try:
            values = [None if text is None else parse(text) for text in texts]
            # Months and hours are padded to two digits, and are numbers all the same.
            if all(
                t is None or t in (str(v), f"{v!s:0>2}") for t, v in zip(texts, values, strict=True)
            ):
                return pa.array(values, kind)
        except (ValueError, OverflowError):
            continue
    return column


@dataclass(frozen=True)
class Listing:
    url: str
    files: dict[str, pafs.FileInfo]  # by their paths below `url`, in order
    partition_texts: dict[str, pa.Array]  # each key's value for each file
    frame: DataFrame | None = None  # Spark's own reading of them

    @property
    def partitions(self) -> dict[str, pa.Array]:
        return {key: typed(texts) for key, texts in self.partition_texts.items()}


def list_own_files(url: str) -> Listing:
    """For a flat folder that we had Spark write."""
    files = storage.list_files(url)
    require_finished(url, files)
    return Listing(url, {name: found for name, found in files.items() if _is_data(name, found)}, {})


def list_table(url: str, spark: SparkSession | None, ignore_case: bool) -> Listing:
    base, pattern = patterns.split(url)
    inner, seen = _below_pattern(base, pattern) if pattern else _below_folder(base)
    require_finished(base, seen)
    is_sink = not pattern and any(name.startswith(_SINK_LOG) for name in seen)
    # For a pattern Spark reads no sink's log, so it could only tell what we know, and it would
    # print a stack trace as it looked for one.
    sparks = _as_spark_reads(spark, base, is_sink) if spark and seen and not pattern else None
    frame, named = sparks or (None, None)
    if is_sink and named is None:
        raise DataError(
            f"{url} is a streaming query's output, and only its log tells which files were "
            f"committed. Spark is not running, or cannot read that log. {PASS_THE_DATAFRAME}"
        )
    for name in set(named or ()) - seen.keys():  # written since we listed
        seen[name], inner[name] = storage.info(storage.join(base, name)), name
        if not seen[name].is_file:
            raise DataError(f"Spark reads {name} for {url}, which is missing. {PASS_THE_DATAFRAME}")
    names = sorted(
        name
        for name in (inner if not (named or is_sink) else inner.keys() & set(named or ()))
        if _is_data(inner[name], seen[name])
    )
    names = _at_table_depth(names, inner)
    require_plain_table(base, names, seen)
    require_committed(base, names, seen)
    if not is_sink:
        _warn_of_others(url, names, inner, seen)
    partitions = columns([inner[name] for name in names], ignore_case)
    return Listing(base, {name: seen[name] for name in names}, partitions, frame)


def _below_folder(url: str) -> tuple[dict[str, str], dict[str, pafs.FileInfo]]:
    files = storage.list_files(url)
    return {name: name for name in files}, files


def _below_pattern(base: str, pattern: str) -> tuple[dict[str, str], dict[str, pafs.FileInfo]]:
    """Each file's path below the folder that matched, and all files that were seen."""
    matches, listed = patterns.expand(base, pattern)
    seen = {name: found for name, found in listed.items() if found.is_file}
    inner = {name: posixpath.basename(name) for name in matches if name in seen}
    folders = [name for name in matches if name not in seen]
    with ThreadPoolExecutor(1 if storage.is_local(base) else 16) as pool:
        contents = pool.map(storage.list_files, (f"{base}/{name}" for name in folders))
        for folder, files in zip(folders, contents, strict=True):
            seen.update((f"{folder}/{name}", found) for name, found in files.items())
            inner.update((f"{folder}/{name}", name) for name in files)
    return inner, seen


def _is_data(path: str, found: pafs.FileInfo) -> bool:
    hidden = path.endswith(("_$folder$", "._COPYING_")) or any(
        part.startswith(".") or (part.startswith("_") and "=" not in part)
        for part in path.split("/")
    )
    return bool(found.size) and not hidden


def _at_table_depth(names: list[str], inner: dict[str, str]) -> list[str]:
    """Spark reads the partitions if there are any, and otherwise a folder's own files.

    Where that leaves nothing, Spark fails, so no answer of its is contradicted by reading on.
    """
    partitioned = [name for name in names if "=" in posixpath.dirname(inner[name])]
    return partitioned or [name for name in names if "/" not in inner[name]] or names


def _warn_of_others(
    url: str, names: list[str], inner: dict[str, str], seen: dict[str, pafs.FileInfo]
) -> None:
    others = [name for name in inner.keys() - names if _is_data(name, seen[name])]
    if others:
        _log.warning(
            "%d files below %s are not part of its table, as Spark reads it, and are left out. "
            "One is %s. To read files in other folders, name them with a pattern.",
            *(len(others), url, min(others)),
        )

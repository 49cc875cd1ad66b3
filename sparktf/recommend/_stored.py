"""Any process: a vocabulary's folder, as docs/formats.md describes it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from sparktf._platform import manifests, storage
from sparktf.errors import DataError
from sparktf.io._listing import list_own_files
from sparktf.io._parquet._source import open_file, reading

VERSION = 1
COLUMNS = ["index", "value", "count"]
INTEGERS = ("tinyint", "smallint", "int", "bigint")
_MANIFEST = "sparktf-vocabulary.json"


@dataclass(frozen=True)
class Facts:
    type: str  # Spark's name for it
    size: int  # with the unknown id
    unknown_count: int
    extends: tuple[str, ...] = ()  # the fingerprints of the vocabularies that this one begins with


def write_manifest(url: str, facts: Facts) -> None:
    """Last of all, since it marks the folder as whole."""
    manifest = {"version": VERSION, **asdict(facts)}
    manifest["checksum"] = _checksum(url, manifest)
    storage.write_bytes(f"{url}/{_MANIFEST}", json.dumps(manifest).encode())


def _checksum(url: str, manifest: dict[str, Any]) -> int:
    return manifests.checksum([manifest, sorted(map(storage.checksum, _files(f"{url}/ids")))])


def read_manifest(url: str) -> Facts:
    """Also checks the files of ids against it."""
    if not storage.exists(f"{url}/{_MANIFEST}"):
        raise DataError(f"{url} has no {_MANIFEST}: it is no vocabulary, or was not finished.")
    path, remedy = f"{url}/{_MANIFEST}", "Restore it, or build it again."
    with manifests.opened(storage.read_bytes(path), VERSION, path, remedy) as found:
        sizes = int(found["size"]), int(found["unknown_count"])
        facts = Facts(found["type"], *sizes, tuple(found.get("extends", ())))
        if facts.type not in ("string", *INTEGERS):
            raise ValueError(facts.type)
    rows = 0
    for file in _files(f"{url}/ids"):
        with reading(file):
            rows += open_file(file).metadata.num_rows
    if rows != facts.size - 1:
        raise DataError(f"{url}/ids has {rows} of {facts.size - 1} ids. A file is missing.")
    if (stated := found.pop("checksum", None)) is not None and stated != _checksum(url, found):
        raise DataError(f"{url} is damaged: its checksum does not match. {remedy}")
    return facts


def copy(url: str, target: str) -> Facts:
    """Copy a vocabulary's folder, and check that the copy is of one whole vocabulary."""
    facts = read_manifest(url)
    try:
        for name in (*(f"ids/{file}" for file in list_own_files(f"{url}/ids").files), _MANIFEST):
            storage.copy(f"{url}/{name}", f"{target}/{name}")
        is_whole = read_manifest(target) == facts
    except (FileNotFoundError, DataError):
        is_whole = False
    if not is_whole:
        raise DataError(f"{url} changed while it was loaded. Load it again.")
    return facts


def _files(url: str) -> list[str]:
    return [f"{url}/{name}" for name in list_own_files(url).files]


def read_ids(url: str) -> pa.Table:
    files = _files(url)
    batches: list[pa.RecordBatch] = []
    if not files:
        raise DataError(f"The vocabulary's files at {url} are gone. Build it again.")
    for file in files:
        with reading(file):
            batches += open_file(file).batches(1 << 20, COLUMNS)
    return pa.Table.from_batches(batches)

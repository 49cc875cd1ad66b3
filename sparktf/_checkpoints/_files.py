"""Driver and child process: the files in a `checkpoint_dir`, as docs/formats.md describes them."""

from __future__ import annotations

import enum
import functools
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparktf._platform import manifests, storage
from sparktf.errors import ClusterError, DataError, SparkTFError

CHUNK_BYTES = 2 << 20
#: The number of a first row, and the rows from there on.
RowRun = tuple[int, NDArray[Any]]
VERSION = 3
KEEP = 3
_RUN = "sparktf-run.json"
_NAME = re.compile(r"fit-(\d+)-step-(\d+)-(batch|epoch|final)\.npz")
_PART = re.compile(r"(fit-\d+-step-\d+-(?:batch|epoch|final))\.[0-9a-f]{8}\.part-\d+")


class Unreadable(SparkTFError):
    """Half-written, damaged, or removed since it was listed."""


class DamagedPart(Unreadable):
    """The checkpoint was complete once, since its manifest is written last."""


class Chunk(NamedTuple):
    start: int
    stop: int
    part: int
    offset: int
    checksum: int


def chunk_ranges(
    shape: Sequence[int], itemsize: int, start: int = 0, stop: int | None = None
) -> Iterator[tuple[int, int]]:
    """Runs of rows of about CHUNK_BYTES."""
    step = max(1, CHUNK_BYTES // max(1, itemsize * math.prod(shape[1:])))
    end = shape[0] if stop is None else stop
    return ((at, min(at + step, end)) for at in range(start, end, step))


def write_chunks(file: BinaryIO, part: int, chunks: Iterable[RowRun]) -> list[Chunk]:
    written = []
    for start, rows in chunks:
        data = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).data
        written.append(Chunk(start, start + len(rows), part, file.tell(), zlib.crc32(data)))
        file.write(data)
    return written


@dataclass(frozen=True)
class StoredArray:
    """Read only when, and as far as, it is asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Sequence[Chunk]
    parts: Sequence[str]  # URLs

    @classmethod
    def of(cls, facts: Mapping[str, Any], parts: Sequence[str]) -> StoredArray:
        chunks = [Chunk(*chunk) for chunk in facts["chunks"]]
        return cls(tuple(facts["shape"]), np.dtype(facts["dtype"]), chunks, parts)

    def read(
        self, is_wanted: Callable[[int, int], bool] = lambda start, stop: True
    ) -> Iterator[RowRun]:
        row_bytes, opened = self.dtype.itemsize * math.prod(self.shape[1:]), {}
        for chunk in (chunk for chunk in self.chunks if is_wanted(chunk.start, chunk.stop)):
            url, count = self.parts[chunk.part], chunk.stop - chunk.start
            try:
                if url not in opened:
                    opened = {url: storage.open_input(url)}
                read = functools.partial(opened[url].read_at, count * row_bytes, chunk.offset)
                data = storage.retrying(url, read)
            except OSError as error:
                if storage.is_passing(error):
                    raise
                raise DamagedPart(f"{url} cannot be read ({error})") from None
            if zlib.crc32(data) != chunk.checksum:
                raise DamagedPart(f"{url} is damaged (a checksum does not match)")
            yield chunk.start, np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])


Array = StoredArray | np.ndarray


def section(arrays: Mapping[str, Array], name: str) -> list[Array]:
    """The arrays `name/0`, `name/1` and so on."""
    count = sum(key.startswith(f"{name}/") for key in arrays)
    return [arrays[f"{name}/{at}"] for at in range(count)]


def rows_of(array: Array, is_wanted: Callable[[int, int], bool]) -> Iterator[RowRun]:
    return array.read(is_wanted) if isinstance(array, StoredArray) else iter([(0, array)])


def whole(array: Array) -> NDArray[Any]:
    if not isinstance(array, StoredArray):
        return array
    found = np.empty(array.shape, array.dtype)
    for start, rows in array.read():
        found[start : start + len(rows)] = rows
    return found


class Point(enum.IntEnum):
    """When a checkpoint was taken. At the same step, a later point is the newer one."""

    BATCH = 0
    EPOCH = 1
    FINAL = 2


@dataclass(frozen=True)
class RunRecord:
    id: str
    seed: int
    finished: bool = False
    version: int = VERSION

    @property
    def checksum(self) -> int:
        # From version 3 on, the version decides the order of rows.
        return manifests.checksum(
            [self.id, self.seed, *([self.version] if self.version > 2 else [])]
        )


@dataclass(frozen=True, order=True)
class Entry:
    """One checkpoint: of which call of `fit`, after how many steps, and at what point."""

    fit: int
    step: int
    point: Point

    @property
    def name(self) -> str:
        return f"fit-{self.fit:04d}-step-{self.step:010d}-{self.point.name.lower()}.npz"

    def part_name(self, token: str, rank: int) -> str:
        return f"{self.name.removesuffix('.npz')}.{token}.part-{rank:05d}"


def _read_run(url: str) -> RunRecord:
    path, remedy = f"{url}/{_RUN}", "Restore it, or pass a new checkpoint_dir."
    with manifests.opened(storage.read_bytes(path), VERSION, path, remedy) as found:
        record = RunRecord(
            str(found["id"]), int(found["seed"]), bool(found["finished"]), int(found["version"])
        )
        if found.get("checksum", record.checksum) != record.checksum:
            raise ValueError(found)
    return record


def _write_run(url: str, record: RunRecord) -> None:
    try:
        text = json.dumps({**asdict(record), "checksum": record.checksum})
        storage.write_bytes(f"{url}/{_RUN}", text.encode())
    except OSError as error:
        raise ClusterError(f"Cannot write to checkpoint_dir {url}: {error}") from None


def open_run(url: str, fresh: RunRecord) -> RunRecord:
    """The unfinished run in this folder, or else `fresh`."""
    storage.require_writable(url)
    has_checkpoints = bool(entries(url))
    if storage.exists(f"{url}/{_RUN}"):
        record = _read_run(url)
        if not record.finished and (has_checkpoints or record.version == VERSION):
            return record
    if has_checkpoints:
        raise ClusterError(
            f"{url} holds the checkpoints of a finished run, which would be resumed or replaced.\n"
            "To train again, pass a new checkpoint_dir or empty that folder."
        )
    _write_run(url, fresh)
    return fresh


def finish_run(url: str) -> None:
    _write_run(url, replace(_read_run(url), finished=True))


def entries(url: str) -> list[Entry]:
    """Oldest first."""
    matches = filter(None, map(_NAME.fullmatch, storage.list_files(url)))
    return sorted(Entry(int(m[1]), int(m[2]), Point[m[3].upper()]) for m in matches)


def newest(url: str, argument: str) -> Entry:
    """The last checkpoint of a run, once its manifest is checked and its parts are found."""
    if not (found := entries(url)):
        raise DataError(f"There is no checkpoint in {url}. Pass {argument} a run's checkpoint_dir.")
    try:
        read(url, found[-1])
    except Unreadable as error:
        raise cannot_use(error) from None
    return found[-1]


def run_id(url: str, entry: Entry) -> str:
    return str(read(url, entry)[0]["run"])


def cannot_use(error: Unreadable) -> DataError:
    return DataError(
        f"{error}.\nRestore that file. Or move that checkpoint's .npz file away, so that the one "
        "before it is used."
    )


def frozen(facts: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON gives them back."""
    return json.loads(json.dumps(facts, default=lambda value: value.tolist()))


def write(
    url: str, entry: Entry, facts: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]
) -> None:
    buffer = io.BytesIO()
    text = json.dumps({**frozen(facts), "version": VERSION})
    members: dict[str, Any] = {"facts": np.frombuffer(text.encode(), np.uint8), **arrays}
    np.savez(buffer, **members)
    storage.write_bytes(f"{url}/{entry.name}", buffer.getbuffer())


def read(url: str, entry: Entry) -> tuple[dict[str, Any], dict[str, Array]]:
    try:
        small = _members(storage.read_bytes(f"{url}/{entry.name}"))
        facts = json.loads(small.pop("facts").tobytes())
    except (FileNotFoundError, KeyError, ValueError) as error:
        raise Unreadable(f"{url}/{entry.name} cannot be read ({error})") from None
    manifests.require_version(facts["version"], VERSION, f"{url}/{entry.name}")
    parts = [f"{url}/{part['name']}" for part in facts.get("parts", ())]
    found = storage.list_folder(url) if parts else {}
    for part, path in zip(facts.get("parts", ()), parts, strict=True):
        if part["name"] not in found:
            raise DamagedPart(f"{path} is missing")
        if (size := found[part["name"]].size) != part["size"]:
            raise DamagedPart(f"{path} is damaged (it has {size} of {part['size']} bytes)")
    large = {name: StoredArray.of(one, parts) for name, one in facts.get("arrays", {}).items()}
    return facts, {**small, **large}


def _members(data: bytes) -> dict[str, NDArray[Any]]:
    """`np.load` trusts the archive's directory, and reads an array before its checksum is known."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            # The archive's last record counts the members, up to the most that two bytes hold.
            if min(len(set(names)), 0xFFFF) != int.from_bytes(data[-12:-10], "little"):
                raise ValueError("a member is missing")
            return {n.removesuffix(".npy"): np.load(io.BytesIO(archive.read(n))) for n in names}
    except MemoryError:
        raise
    except Exception as error:  # what zipfile raises depends on the field that is damaged
        raise ValueError(str(error)) from None


def surplus(found: Sequence[Entry], newest: Entry) -> list[Entry]:
    """All but the last few, the last whole epoch, and the end of each earlier `fit`."""
    own = [entry for entry in found if entry.fit == newest.fit and entry <= newest]
    kept = own[-KEEP:] + [entry for entry in own if entry.point >= Point.EPOCH][-1:]
    earlier = [entry for entry in found if entry.fit < newest.fit and entry.point != Point.FINAL]
    return earlier + [entry for entry in own if entry not in kept]


def prune(url: str, newest: Entry, parts: Sequence[str] = ()) -> None:
    """`parts` are those of `newest`. An earlier attempt may have left others for the same step."""
    found = entries(url)
    for entry in surplus(found, newest):
        storage.remove(f"{url}/{entry.name}")
    others = {entry.name for entry in found} - {e.name for e in [*surplus(found, newest), newest]}
    for name in storage.list_files(url):
        part = _PART.fullmatch(name)
        is_unused = part and f"{part[1]}.npz" not in others and name not in parts
        # A partial file is left by a process that was killed while writing.
        if is_unused or re.fullmatch(
            rf"\.({_NAME.pattern}|{_PART.pattern})\.[0-9a-f]{{32}}\.partial", name
        ):
            storage.remove(f"{url}/{name}")

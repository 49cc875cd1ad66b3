"""Any process: which id each row of a table stands for, and whether that has stayed the same."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sparktf._checkpoints._parts import DamagedPart
from sparktf._platform import arrow, storage

_IDS, _COLUMN = "ids", "column"


class Ids:
    """Integers or bytes, each with its row."""

    def __init__(self, indices: pa.Array, values: pa.Array) -> None:
        kind = pa.large_binary() if arrow.is_bytes(values.type) else pa.int64()
        table = pa.table({"index": indices.cast(pa.int64()), "value": values.cast(kind)})
        self.table = table.sort_by(
            [("index", "ascending"), ("value", "ascending")]
        ).combine_chunks()
        self.indices: NDArray[np.int64] = arrow.to_numpy(self.table["index"])
        self.size = int(self.indices.max(initial=0)) + 1

    def _digest(self, size: int) -> str:
        """Of the ids that have the first `size` rows."""
        count = int(np.searchsorted(self.indices, size))
        values, digest = (
            arrow.plain(self.table["value"])[:count],
            hashlib.sha256(self.indices[:count].tobytes()),
        )
        if arrow.is_bytes(values.type):
            sizes = arrow.to_numpy(pc.binary_length(values))
            digest.update(sizes.tobytes())
            digest.update(memoryview(values.buffers()[2] or b"")[: sizes.sum()])
        else:
            digest.update(arrow.to_numpy(values).tobytes())
        return digest.hexdigest()[:32]

    @functools.cached_property
    def fingerprint(self) -> str:
        return f"{_IDS}:{self.size}:{self._digest(self.size)}"

    def extends(self, fingerprint: str) -> bool:
        kind, size, digest = fingerprint.split(":")
        return kind == _IDS and self._digest(int(size)) == digest

    def save(self, url: str) -> None:
        if not storage.exists(path := ids_file(url, self.fingerprint)):
            sink = pa.BufferOutputStream()
            pq.write_table(self.table, sink)
            storage.write_bytes(path, memoryview(sink.getvalue()))

    @classmethod
    def load(cls, url: str, fingerprint: str) -> Ids:
        path = ids_file(url, fingerprint)
        try:
            table = pq.ParquetFile(storage.open_input(path)).read()
            found = cls(table["index"], table["value"])
        except (OSError, KeyError, UnicodeError, pa.ArrowException) as error:
            raise DamagedPart(f"{path} cannot be read ({error})") from None
        if found.fingerprint != fingerprint:
            raise DamagedPart(f"{path} is damaged (its digest does not match)")
        return found


def ids_file(url: str, fingerprint: str) -> str:
    return f"{url}/ids-{fingerprint.rpartition(':')[2]}.parquet"


@dataclass(frozen=True)
class Encoded:
    """A column that `Vocabulary.encode` made. Its vocabulary is last in `lineage`."""

    lineage: Sequence[str]

    @property
    def size(self) -> int:
        return int(self.lineage[-1].partition(":")[0])

    @property
    def fingerprint(self) -> str:
        return f"{_COLUMN}:{self.lineage[-1]}"

    def extends(self, fingerprint: str) -> bool:
        return fingerprint in (f"{_COLUMN}:{one}" for one in self.lineage)


Numbering = Ids | Encoded


@dataclass(frozen=True)
class TableIds:
    """What is known of the ids that a step looks up in one table."""

    lookup: Ids | None = None  # of the model's lookup layer, whose results are the rows
    possible: Sequence[Numbering] = field(default_factory=list)  # where it is not known for sure
    is_computed: bool = False  # by the step, as by hashing or by adding an offset

    @property
    def all(self) -> Sequence[Numbering]:
        return self.possible if self.lookup is None else [self.lookup]

    def facts(self) -> dict[str, Any]:
        return {
            "lookup": self.lookup and self.lookup.fingerprint,
            "numberings": sorted({one.fingerprint for one in self.all}),
        }


def keeps_rows(saved: Sequence[str], table: TableIds, run: Sequence[Numbering]) -> bool:
    """Whether all that is known on both sides says that every id has the row that it had."""
    kinds = {_kind(one) for one in saved} & {_kind(one.fingerprint) for one in table.all}
    if not kinds:
        return not saved and not table.all
    old = [one for one in saved if _kind(one) in kinds]
    new = [one for one in table.all if _kind(one.fingerprint) in kinds]
    return all(any(now.extends(one) for now in run) for one in old) and all(
        any(map(now.extends, old)) for now in new
    )


def _kind(fingerprint: str) -> str:
    return fingerprint.partition(":")[0]


def moved_rows(old: Ids, new: Ids, rows: int) -> NDArray[np.int64] | None:
    """The new row for each of the old table's, or -1. None where the ids do not decide that."""
    if old.table.schema != new.table.schema or old.size > rows:
        return None
    if any((np.diff(ids.indices) == 0).any() for ids in (old, new)):  # some ids share a row
        return None
    places = arrow.to_numpy(
        pc.index_in(old.table["value"], arrow.plain(new.table["value"])).fill_null(-1)
    )
    if not (places >= 0).any():
        return None
    moved = np.full(rows, -1)
    moved[old.indices] = np.where(places >= 0, new.indices[places], -1)
    # The rows for padding and for unknown ids come first.
    spare = [
        np.setdiff1d(np.arange(ids.size), ids.indices, assume_unique=True) for ids in (old, new)
    ]
    if np.array_equal(spare[0], spare[1]):
        moved[spare[0]] = spare[1]
    return moved

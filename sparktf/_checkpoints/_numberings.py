"""Any process: which id each row of a table stands for, and whether that has stayed the same."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sparktf._checkpoints._files import DamagedPart
from sparktf._platform import arrow, storage

_IDS, _COLUMN, _HASH = "ids", "column", "hash"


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

    def __contains__(self, value: float | str) -> bool:
        values = self.table["value"]
        if isinstance(value, str) != arrow.is_bytes(values.type) or value != value:
            return False
        return bool(values.index(value if isinstance(value, str) else int(value)).as_py() >= 0)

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
            if storage.is_passing(error):
                raise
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


@dataclass(frozen=True)
class Hashed:
    """The buckets of a hash function. `digest` covers its kind, its salt and their number."""

    digest: str
    size: int = 1

    @property
    def fingerprint(self) -> str:
        return f"{_HASH}:{self.size}:{self.digest}"

    def extends(self, fingerprint: str) -> bool:
        return fingerprint == self.fingerprint


Numbering = Ids | Encoded | Hashed
#: Stands for integers of which nothing tells how they were numbered.
UNKNOWN = Hashed("unknown")


@dataclass(frozen=True)
class WeightIds:
    """What is known of the ids that index one weight."""

    known: Sequence[Numbering] = ()
    possible: Sequence[Numbering] = ()  # the run's vocabularies, where the ids' origin is unknown
    is_table: bool = False  # the step looks up its rows
    is_computed: bool = False  # its ids are, as by hashing or by adding an offset
    lookup: Ids | None = None  # of the model's lookup layer, whose results are the table's rows

    def facts(self) -> dict[str, Any]:
        return {
            "lookup": self.lookup and self.lookup.fingerprint,
            "numberings": sorted({one.fingerprint for one in (*self.known, *self.possible)}),
        }


@dataclass(frozen=True)
class ModelIds:
    weights: Mapping[int, WeightIds] = field(default_factory=dict)  # by the variable's `id`
    all: Sequence[Numbering] = ()  # that the run uses in any way

    def of(self, weight: object) -> WeightIds:
        return self.weights.get(id(weight), WeightIds())

    def changed(self, weight: object, facts: Mapping[str, Any], at: int) -> list[str]:
        """The numberings that differ between `weight` and the weight `at` of a checkpoint."""
        now, described = self.of(weight), facts["weights"]
        saved, known = saved_numberings(described[at]), now.known
        run = facts.get("numberings")
        if run is None:  # format 2 knows no hashes, and knows tables' vocabularies by their sizes
            run = [one for other in described for one in saved_numberings(other)]
            known = [one for one in known if not isinstance(one, Hashed)]
            kinds = {_kind(one.fingerprint) for one in (*known, *now.possible)}
            saved = [one for one in saved if _kind(one) in kinds] or saved
        had = saved if now.is_table or "numberings" in facts else run
        return [
            *(one for one in saved if not any(new.extends(one) for new in self.all)),
            *(new.fingerprint for new in known if not any(map(new.extends, had))),
            *(new.fingerprint for new in now.possible if not any(map(new.extends, run))),
        ]


def saved_numberings(weight: Mapping[str, Any]) -> Sequence[str]:
    return weight.get("table", weight).get("numberings", ())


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

"""Any process: a source of rows, and pure functions from its sizes to shares and batches."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparktf.errors import DataError
from sparktf.io._schema._columns import STRING, Leaf, plan_leaves, sparse_leaves
from sparktf.io._schema._profile import ITEM, STORED, Profile, ValueFacts

_WIDE_VECTOR = 4096  # entries


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of one row group."""

    row_group: int
    start: int
    stop: int


@dataclass(frozen=True)
class EqualBatches:
    """`steps` batches in a row, each of `size` rows."""

    size: int
    steps: int


def even_shares(rows: int, workers: int) -> list[int]:
    return [rows // workers + (index < rows % workers) for index in range(workers)]


def deal(shares: int, workers: int, index: int) -> range:
    """The shares that one worker reads. They are adjacent, so a step's rows keep their order."""
    counts = even_shares(shares, workers)
    return range(sum(counts[:index]), sum(counts[: index + 1]))


def plan_pieces(
    group_rows: NDArray[np.int64], index: int, workers: int, seed: int | None = None
) -> list[Piece]:
    """One worker's even share of the row groups laid end to end, shuffled if there is a seed."""
    count = len(group_rows)
    order = np.arange(count) if seed is None else np.random.RandomState(seed).permutation(count)
    edges = np.concatenate([[0], np.cumsum(group_rows[order])])
    shares = even_shares(int(edges[-1]), workers)
    first = sum(shares[:index])
    last = first + shares[index]
    pieces = []
    for at in range(np.searchsorted(edges, first, "right") - 1, np.searchsorted(edges, last)):
        start, stop = max(first, edges[at]) - edges[at], min(last, edges[at + 1]) - edges[at]
        if stop > start:
            pieces.append(Piece(int(order[at]), int(start), int(stop)))
    return pieces


def plan_batches(
    shares: Sequence[int], index: int, batch_size: int, drop_remainder: bool = False
) -> list[EqualBatches]:
    """One worker's batch sizes, given how many rows each worker holds.

    Every worker gets the same number of steps, and at each step but the last their sizes add up
    to `batch_size`. A worker has at most four entries, so that batches can be cut in bulk.
    """
    total = sum(shares)
    steps, remainder = divmod(total, batch_size)
    last = _apportion(shares, remainder)
    schedule = []
    if steps:
        # Rows that do not divide by `steps` make some batches one row larger. The workers take
        # turns at those, wrapping around, so each step has the same number of larger batches.
        extras = [(share - tail) % steps for share, tail in zip(shares, last, strict=True)]
        size = (shares[index] - last[index]) // steps
        begin = sum(extras[:index]) % steps
        end = begin + extras[index]
        if end <= steps:
            schedule = [
                EqualBatches(size, begin),
                EqualBatches(size + 1, end - begin),
                EqualBatches(size, steps - end),
            ]
        else:
            wrapped = end - steps
            schedule = [
                EqualBatches(size + 1, wrapped),
                EqualBatches(size, begin - wrapped),
                EqualBatches(size + 1, steps - begin),
            ]
    if remainder and not drop_remainder:
        schedule.append(EqualBatches(last[index], 1))
    return [batches for batches in schedule if batches.steps]


def side_by_side(schedules: Sequence[Sequence[EqualBatches]]) -> list[tuple[list[int], int]]:
    """Schedules of equally many steps as one: each one's batch size, and for how many steps."""
    ends = [np.cumsum([batches.steps for batches in schedule]) for schedule in schedules]
    stretches = []
    for start, stop in itertools.pairwise([0, *np.unique(np.concatenate(ends)).tolist()]):
        places = [int(np.searchsorted(own, start, "right")) for own in ends]
        sizes = [schedule[at].size for schedule, at in zip(schedules, places, strict=True)]
        stretches.append((sizes, stop - start))
    return stretches


def _apportion(shares: Sequence[int], amount: int) -> list[int]:
    """Split `amount` in proportion to `shares`, by largest remainder."""
    total = sum(shares) or 1
    parts = [share * amount // total for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: -(shares[i] * amount % total))
    for index in by_remainder[: amount - sum(parts)]:
        parts[index] += 1
    return parts


class Source(Protocol):
    schema: pa.Schema
    profile: Profile
    rows: int
    ignore_case: bool  # as the session did in which the rows were given

    def shares(self, workers: int) -> list[int]:
        """How many rows each worker gets."""

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        """Where one worker's rows are."""

    def check(self, pieces: Sequence[Piece]) -> None:
        """Raise a DataError if these rows can no longer be read."""

    def read(self, piece: Piece, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """The piece's rows in order, about `rows` at a time."""


class RowSize(NamedTuple):
    bytes: int
    tensors: int


def row_size(source: Source, leaves: Sequence[Leaf], as_released: bool = False) -> RowSize:
    """On average. Formats 1 and 2 of checkpoints count a string as long as it is in its file."""

    def per_row(path: tuple[str, ...]) -> float:
        seen = source.profile.get(path, ValueFacts())
        return (seen.size if as_released else max(seen.size, seen.decoded)) / source.rows

    def of(leaf: Leaf) -> float:
        last = max((at for at, step in enumerate(leaf.path) if at and step == ITEM), default=0)
        items = per_row(leaf.path[:last]) if last else 1
        if leaf.dtype == STRING:
            return items * 16 + per_row(leaf.path)
        return items * int(np.dtype(leaf.dtype).itemsize) + 8 * leaf.ragged_rank

    return RowSize(max(1, int(sum(map(of, leaves)))), len(leaves))


def whole_row_size(source: Source) -> RowSize:
    """Of all columns, so that it is the same for every dataset of a table."""
    leaves: list[Leaf] = []
    for name, kind in zip(source.schema.names, source.schema.types, strict=True):
        with contextlib.suppress(DataError):  # no dataset has a column without a tensor
            found = plan_leaves(name, kind, {}, "float32")
            leaves += sparse_leaves(found[0]) if is_mostly_zeros(source, name) else found
    return row_size(source, leaves)


def is_mostly_zeros(source: Source, name: str) -> bool:
    """Whether a column holds wide ML vectors that store few entries. Those are shuffled sparse."""
    seen, stored = source.profile.get((name,), ValueFacts()), source.profile.get((name, STORED))
    is_wide = seen.shortest == seen.longest and (seen.longest or 0) > _WIDE_VECTOR
    return stored is not None and is_wide and 8 * stored.size < seen.size

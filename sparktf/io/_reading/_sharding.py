"""Any process: pure functions from row counts to each worker's rows and batch sizes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of one row group."""

    group: int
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

"""Executor: the tasks of `top_k`, which find the best candidates for blocks of queries.

A result is a 64-bit key: a score's bits, made to sort like the score, over the complement of the
candidate's position. Sorting keys thus breaks ties in favour of the earlier candidate.

The rows that a task gets have the columns "id" and "embedding", and may have "within", "block" and
"seen".
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparktf._platform import arrow, messages
from sparktf.errors import DataError

Matrix = NDArray[np.float32]
Keys = NDArray[np.uint64]
EMPTY = np.uint64(0)
RECALL = 0.97
_QUERY_ROWS, _TILE = 256, 1024
_SIGN, _LOW, _HALF = np.uint32(1 << 31), np.uint64(0xFFFFFFFF), np.uint64(32)
MESSAGES = messages.schema("route", "is_query")
_MESSAGE_ROWS = 2048


@dataclass(frozen=True)
class ExcludedPairs:
    """Pairs to leave out, sorted by query."""

    queries: NDArray[np.int64]
    candidates: NDArray[np.int64]

    def of(self, chosen: NDArray[np.int64]) -> ExcludedPairs:
        """The pairs of some queries, which are numbered anew."""
        first, last = (np.searchsorted(self.queries, chosen, side) for side in ("left", "right"))
        sizes = last - first
        places = np.repeat(first - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
        return ExcludedPairs(np.repeat(np.arange(len(chosen)), sizes), self.candidates[places])


def encode(scores: Matrix, positions: NDArray[Any]) -> Keys:
    bits = (scores + np.float32(0)).view(np.uint32)  # -0.0 becomes 0.0
    bits = np.where(bits & _SIGN, ~bits, bits | _SIGN)
    return bits.astype(np.uint64) << _HALF | (_LOW - positions.astype(np.uint64))


def decode(keys: Keys) -> tuple[Matrix, NDArray[np.int64]]:
    bits = (keys >> _HALF).astype(np.uint32)
    scores = np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float32)
    return scores, (_LOW - (keys & _LOW)).astype(np.int64)


def exact(queries: Matrix, candidates: Matrix, k: int, seen: ExcludedPairs) -> Keys:
    """Each query's keys, best first, with EMPTY where fewer than k candidates remain."""
    blocks = np.split(np.arange(len(queries)), range(_QUERY_ROWS, len(queries), _QUERY_ROWS))
    return np.concatenate([_exact(queries[rows], candidates, k, seen.of(rows)) for rows in blocks])


def _exact(queries: Matrix, candidates: Matrix, k: int, seen: ExcludedPairs) -> Keys:
    """Tiles of scores stay in the processor's cache, and only those above the k-th best leave."""
    count = len(queries)
    order = np.argsort(seen.candidates, kind="stable")
    seen_by, seen_at = seen.queries[order], seen.candidates[order]
    best = np.zeros((count, k), np.uint64)
    floor = np.full((count, 1), -np.inf, np.float32)
    scores, above = np.empty((count, _TILE), np.float32), np.empty((count, _TILE), bool)
    found: list[tuple[NDArray[Any], NDArray[Any], Matrix]] = []
    pending = 0
    for start in range(0, len(candidates), _TILE):
        tile = candidates[start : start + _TILE]
        size = len(tile)
        if size < _TILE:  # the same shape throughout, so that equal vectors get equal scores
            tile = np.pad(tile, [(0, _TILE - size), (0, 0)])
        np.matmul(queries, tile.T, out=scores)
        scores[:, size:] = -np.inf
        first, last = np.searchsorted(seen_at, [start, start + size])
        scores[seen_by[first:last], seen_at[first:last] - start] = -np.inf
        if not start and k < _TILE:
            kth = np.partition(scores, -k, axis=1)[:, -k, None]
            floor = np.nextafter(kth, np.float32(-np.inf))
        hits = np.flatnonzero(np.greater(scores, floor, out=above))
        found.append((hits // _TILE, hits % _TILE + start, scores.ravel()[hits]))
        pending += len(hits)
        if pending >= count * k or start + size == len(candidates):
            rows, positions, values = map(np.concatenate, zip(*found, strict=True))
            best, found, pending = _merge(best, rows, encode(values, positions)), [], 0
            floor = np.where(best[:, :1] == EMPTY, np.float32(-np.inf), decode(best[:, :1])[0])
    return best[:, ::-1]


def _merge(best: Keys, rows: NDArray[Any], keys: Keys) -> Keys:
    """Each row of `best`, which ascends, with its new keys taken in."""
    sizes = np.bincount(rows, minlength=len(best))
    order = np.argsort(rows.astype(np.int16), kind="stable")
    wide = np.zeros((len(best), sizes.max()), np.uint64)
    wide[np.arange(wide.shape[1]) < sizes[:, None]] = keys[order]
    return np.sort(np.concatenate([best, wide], axis=1), axis=1)[:, -best.shape[1] :]


class Approximate:
    """A faiss index of clusters. It searches as few as still give RECALL on the first queries."""

    def __init__(self, candidates: Matrix, k: int) -> None:
        self._candidates, self._k = candidates, k
        self._index: Any = None
        self._is_tuned = False
        if len(candidates) >= max(10_000, 20 * k):  # below that, the exact search is as fast
            import faiss

            size, clusters = candidates.shape[1], int(len(candidates) ** 0.5)
            metric = faiss.METRIC_INNER_PRODUCT
            self._index = faiss.IndexIVFFlat(faiss.IndexFlatIP(size), size, clusters, metric)
            self._index.cp.max_points_per_centroid = 64
            self._index.train(candidates)
            self._index.add(candidates)

    def __call__(self, queries: Matrix, seen: ExcludedPairs) -> Keys:
        if self._index is not None and not self._is_tuned:
            sample = np.unique(np.linspace(0, len(queries) - 1, _QUERY_ROWS).astype(np.int64))
            self._tune(queries[sample], seen.of(sample))
            self._is_tuned = len(sample) >= _QUERY_ROWS // 4
        if self._index is None:
            return exact(queries, self._candidates, self._k, seen)
        return self._search(queries, seen)

    def _tune(self, queries: Matrix, seen: ExcludedPairs) -> None:
        truth = exact(queries, self._candidates, self._k, seen)
        offsets = np.arange(len(queries))[:, None] << 32
        wanted = (decode(truth)[1] + offsets)[truth != EMPTY]
        self._index.nprobe = 1
        while np.isin(
            wanted, decode(self._search(queries, seen))[1] + offsets
        ).sum() < RECALL * len(wanted):
            self._index.nprobe += 1 + self._index.nprobe // 3
            if self._index.nprobe > self._index.nlist // 4:  # no clusters to speak of
                self._index = None
                return

    def _search(self, queries: Matrix, seen: ExcludedPairs) -> Keys:
        k, best = self._k, np.zeros((len(queries), self._k), np.uint64)
        history = np.bincount(seen.queries, minlength=len(queries))
        # Queries are grouped by the length of their history, so that a long one costs only itself.
        spare = np.where(history > 0, 2 ** np.ceil(np.log2(np.clip(history, 16, 1024))), 0)
        for extra in np.unique(spare):
            rows = np.flatnonzero(spare == extra)
            scores, positions = self._index.search(queries[rows], k + int(extra))
            keys = np.where(positions < 0, EMPTY, encode(scores, positions))
            if extra:
                own = seen.of(rows)
                pairs = positions + (np.arange(len(rows))[:, None] << 32)
                keys[np.isin(pairs, own.candidates + (own.queries << 32))] = EMPTY
            best[rows] = np.sort(keys, axis=1)[:, : -k - 1 : -1]
        short = np.flatnonzero(best[:, -1] == EMPTY)
        if len(short):
            best[short] = exact(queries[short], self._candidates, k, seen.of(short))
        return best


@dataclass(frozen=True)
class Request:
    k: int
    approximate: bool
    is_cosine: bool


def as_matrix(batch: pa.RecordBatch, is_cosine: bool, side: str = "rows") -> Matrix:
    ids, vectors = batch.column("id"), arrow.plain(batch.column("embedding"))

    def refuse(rows: np.ndarray, problem: str) -> None:
        if rows.any():
            raise DataError(
                f"Among the {side}, the embedding of {ids[int(rows.argmax())].as_py()!r} "
                f"{problem}. Drop or mend such rows first."
            )

    refuse(arrow.rows_with_nulls(vectors), "is null, or holds a null")
    sizes = arrow.lengths(vectors)
    refuse(sizes == 0, "is empty")
    refuse(sizes != sizes[0], f"has another length than the {sizes[0]} of the first")
    values = arrow.as_list(vectors).flatten().cast(pa.float32(), safe=False)
    matrix = arrow.to_numpy(values).reshape(len(batch), -1)
    refuse(~np.isfinite(matrix).all(axis=1), "holds NaN or an infinite value")
    if is_cosine:
        norms = np.linalg.norm(matrix.astype(np.float64), axis=1, keepdims=True)
        refuse(norms == 0, "is all zeros, which has no cosine")
        return (matrix / norms).astype(np.float32)
    return matrix


def _split(batch: pa.RecordBatch, name: str) -> Iterator[tuple[Any, pa.RecordBatch]]:
    """The rows for each value of a column. Without that column, all rows have the value None."""
    if name not in batch.schema.names:
        yield None, batch
        return
    coded = batch.column(name).dictionary_encode()
    codes = arrow.to_numpy(coded.indices)
    ordered = batch.take(np.argsort(codes, kind="stable"))
    edges = itertools.pairwise(arrow.offsets(np.bincount(codes)))
    for value, (start, end) in zip(coded.dictionary.to_pylist(), edges, strict=True):
        yield value, ordered.slice(start, end - start)


def _messages_to(
    sender: messages.Sender, routes: Iterable[int], is_query: bool, batch: pa.RecordBatch
) -> Iterator[pa.RecordBatch]:
    data = arrow.serialize(batch)
    return (sender.parts({"route": route, "is_query": is_query}, data) for route in routes)


def route_candidates(
    routes: np.ndarray, part_bytes: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    sender = messages.Sender(part_bytes)
    for batch in batches:
        for block, rows in _split(batch, "block"):
            yield from _messages_to(sender, routes[:, block], False, rows)


def route_queries(
    routes: np.ndarray, part_bytes: int, count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """A query that names no block goes to all."""
    sender = messages.Sender(part_bytes)
    turns = itertools.count(sender.partition)
    step = min(_MESSAGE_ROWS, max(256, count // len(routes) // 16))
    for batch in batches:
        for start in range(0, len(batch), step):
            tasks = routes[next(turns) % len(routes)]
            for block, rows in _split(batch.slice(start, step), "block"):
                yield from _messages_to(
                    sender, tasks if block is None else [tasks[block]], True, rows
                )


def answer(request: Request, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Candidates arrive before queries."""
    held: dict[Any, list[tuple[pa.Array, Matrix]]] = {}
    searches: dict[Any, _Candidates] = {}
    for labels, data in messages.joined(batches):
        (part,) = arrow.deserialize(data).to_batches()
        for value, rows in _split(part, "within"):
            if not labels["is_query"]:
                found = rows.column("id"), as_matrix(rows, request.is_cosine)
                held.setdefault(value, []).append(found)
                continue
            if value in held:
                searches[value] = _Candidates(held.pop(value), request)
            if value in searches:
                yield searches[value].answer(rows)


class _Candidates:
    def __init__(self, parts: Sequence[tuple[pa.Array, Matrix]], request: Request) -> None:
        ids = pa.concat_arrays([ids for ids, _ in parts])
        order = arrow.to_numpy(pc.sort_indices(ids))
        self._ids, self._k = ids.take(order), min(request.k, len(ids))
        self._is_cosine = request.is_cosine
        self._matrix = np.concatenate([matrix for _, matrix in parts])[order]
        self._index = Approximate(self._matrix, self._k) if request.approximate else None

    def answer(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        seen = ExcludedPairs(np.zeros(0, np.int64), np.zeros(0, np.int64))
        if "seen" in batch.schema.names:
            histories = batch.column("seen")
            places = arrow.to_numpy(pc.index_in(histories.flatten(), self._ids).fill_null(-1))
            rows = np.repeat(np.arange(len(batch)), arrow.lengths(histories))
            seen = ExcludedPairs(rows[places >= 0], places[places >= 0].astype(np.int64))
        queries = as_matrix(batch, self._is_cosine)
        if self._index is None:
            keys = exact(queries, self._matrix, self._k, seen)
        else:
            keys = self._index(queries, seen)
        found = keys != EMPTY
        rows, ranks = np.nonzero(found)
        scores, positions = decode(keys[found])
        columns = {
            "query": batch.column("id").take(rows),
            "rank": (ranks + 1).astype(np.int32),
            "id": self._ids.take(positions),
            "score": scores,
        }
        if "within" in batch.schema.names:
            columns["within"] = batch.column("within").take(rows)
        return pa.RecordBatch.from_pydict(columns)

"""Executor: the tasks of `top_k`. Each holds one block of candidates and streams queries.

Rows have the columns "id" and "embedding", and may have "within", "block" and "seen".
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktf._platform import arrow, messages
from sparktf.errors import DataError
from sparktf.recommend import _search

MESSAGES = messages.schema("route", "is_query")
_MESSAGE_ROWS = 2048


@dataclass(frozen=True)
class Request:
    k: int
    approximate: bool
    is_cosine: bool


def as_matrix(batch: pa.RecordBatch, is_cosine: bool, side: str = "rows") -> _search.Matrix:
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
            group = routes[next(turns) % len(routes)]
            for block, rows in _split(batch.slice(start, step), "block"):
                yield from _messages_to(
                    sender, group if block is None else [group[block]], True, rows
                )


def answer(request: Request, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Candidates arrive before queries."""
    held: dict[Any, list[tuple[pa.Array, _search.Matrix]]] = {}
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
    def __init__(self, parts: Sequence[tuple[pa.Array, _search.Matrix]], request: Request) -> None:
        ids = pa.concat_arrays([ids for ids, _ in parts])
        order = arrow.to_numpy(pc.sort_indices(ids))
        self._ids, self._k = ids.take(order), min(request.k, len(ids))
        self._is_cosine = request.is_cosine
        self._matrix = np.concatenate([matrix for _, matrix in parts])[order]
        self._index = _search.Approximate(self._matrix, self._k) if request.approximate else None

    def answer(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        seen = _search.ExcludedPairs(np.zeros(0, np.int64), np.zeros(0, np.int64))
        if "seen" in batch.schema.names:
            histories = batch.column("seen")
            places = arrow.to_numpy(pc.index_in(histories.flatten(), self._ids).fill_null(-1))
            rows = np.repeat(np.arange(len(batch)), arrow.lengths(histories))
            seen = _search.ExcludedPairs(rows[places >= 0], places[places >= 0].astype(np.int64))
        queries = as_matrix(batch, self._is_cosine)
        if self._index is None:
            keys = _search.exact(queries, self._matrix, self._k, seen)
        else:
            keys = self._index(queries, seen)
        found = keys != _search.EMPTY
        rows, ranks = np.nonzero(found)
        scores, positions = _search.decode(keys[found])
        columns = {
            "query": batch.column("id").take(rows),
            "rank": (ranks + 1).astype(np.int32),
            "id": self._ids.take(positions),
            "score": scores,
        }
        if "within" in batch.schema.names:
            columns["within"] = batch.column("within").take(rows)
        return pa.RecordBatch.from_pydict(columns)

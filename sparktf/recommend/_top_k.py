"""Driver and executors: `top_k`. Each task holds one block of candidates and streams queries."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._checks import whole_number
from sparktf._platform import arrow, dataframes, jobs, messages, shipping
from sparktf.errors import ClusterError, DataError
from sparktf.io._schema import require_columns
from sparktf.recommend import _search

_MESSAGES = messages.schema("route", "is_query")
_MESSAGE_ROWS = 2048
_PAIRS_A_TASK = 2e10  # about a minute of one core


@dataclass(frozen=True)
class _Side:
    """What one pass shows of the queries or the candidates."""

    count: int
    size: int
    largest: float


def top_k(
    queries: DataFrame,
    candidates: DataFrame,
    k: int,
    *,
    query_id: str,
    candidate_id: str,
    embedding: str = "embedding",
    exclude: DataFrame | None = None,
    approximate: bool = False,
    block_bytes: int = 256 << 20,
) -> DataFrame:
    """Return each query's `k` candidates with the highest dot product.

    The columns are `query_id`, "rank" (from 1), `candidate_id` and "score". Where both ids have
    one name, they are called "query_id" and "candidate_id". Ties go to the smaller id.

    Args:
        embedding: The column of arrays or ML vectors, in both DataFrames.
        exclude: Pairs to leave out: the two id columns by name, or else its only two columns.
        approximate: Search a faiss index, tuned to find about 97% of the exact results.
        block_bytes: The most bytes of candidates that a task holds.
    """
    k, block_bytes = whole_number("k", k), whole_number("block_bytes", block_bytes)
    if approximate and importlib.util.find_spec("faiss") is None:
        raise ClusterError("approximate=True needs faiss. Install the extra sparktf[recommend].")
    left = _select("queries", queries, query_id, embedding)
    right = _select("candidates", candidates, candidate_id, embedding)
    names = [query_id, "rank", candidate_id, "score"]
    if len({name.lower() for name in names}) < 4:
        names = ["query_id", "rank", "candidate_id", "score"]
    kinds = [left.schema[0].dataType, T.IntegerType(), right.schema[0].dataType, T.FloatType()]
    seen = None if exclude is None else _histories(exclude, names[::2], kinds[::2])
    spark = queries.sparkSession
    shipping.prepare(spark)
    asking, offered = _survey("queries", left, query_id), _survey("candidates", right, candidate_id)
    schema = T.StructType(list(map(T.StructField, ["query", "rank", "id", "score"], kinds)))
    if not asking.count or not offered.count:
        return spark.createDataFrame([], schema).toDF(*names)
    _require_comparable(asking, offered)
    blocks = math.ceil(offered.count * (4 * offered.size + 32) / block_bytes)
    for_time = asking.count * offered.count / (_PAIRS_A_TASK * (10 if approximate else 1))
    slots = jobs.parallelism(spark)
    groups = min(
        math.ceil(math.ceil(for_time / slots) * slots / blocks), math.ceil(asking.count / 256)
    )
    routes = np.reshape(jobs.routing_keys(spark, groups * blocks), (groups, blocks))
    right = right.withColumn("block", F.pmod(F.xxhash64("id"), F.lit(blocks)))
    size = messages.part_bytes(spark)
    sent = right.mapInArrow(functools.partial(_route_candidates, routes, size), _MESSAGES).union(
        (left if seen is None else left.join(seen, "id", "left")).mapInArrow(
            functools.partial(_route_queries, routes, size, asking.count), _MESSAGES
        )
    )
    tasks = sent.repartition(routes.size, "route").sortWithinPartitions("is_query", "message")
    found = tasks.mapInArrow(functools.partial(_answer, k, approximate), schema)
    if blocks > 1:
        order = Window.partitionBy("query").orderBy(F.desc("score"), "id")
        found = found.withColumn("rank", F.row_number().over(order)).where(F.col("rank") <= k)
    return found.toDF(*names)


def _select(side: str, df: DataFrame, id_column: str, embedding: str) -> DataFrame:
    dataframes.require_dataframe(side, df)
    require_columns([id_column, embedding], df.columns)
    kind, vectors = df.schema[id_column].dataType, df.schema[embedding].dataType
    if not isinstance(kind, (T.IntegralType, T.StringType, T.BinaryType)):
        raise DataError(
            f"Column {id_column!r} is {kind.simpleString()}. Cast it to long or string."
        )
    numbers = isinstance(getattr(vectors, "elementType", None), T.NumericType)
    if not numbers and type(vectors).__name__ != "VectorUDT":
        raise DataError(
            f"Column {embedding!r} of the {side} is {vectors.simpleString()}. "
            "An embedding is an array of numbers, or an ML vector."
        )
    return df.select(dataframes.column(id_column), dataframes.column(embedding)).toDF(
        "id", "embedding"
    )


def _histories(exclude: DataFrame, names: Sequence[str], kinds: Sequence[T.DataType]) -> DataFrame:
    dataframes.require_dataframe("exclude", exclude)
    if len(exclude.columns) != 2 or set(names) & set(exclude.columns):
        require_columns(names, exclude.columns)
        exclude = exclude.select(*map(dataframes.column, names))
    for field, kind in zip(exclude.schema, kinds, strict=True):
        whole = isinstance(kind, T.IntegralType) and isinstance(field.dataType, T.IntegralType)
        if field.dataType != kind and not whole:
            raise DataError(
                f"Column {field.name!r} of exclude is {field.dataType.simpleString()}, and those "
                f"ids are {kind.simpleString()}. Cast it."
            )
    item = F.expr(f"try_cast(item as {kinds[1].simpleString()})")
    pairs = exclude.toDF("id", "item").select(
        F.expr(f"try_cast(id as {kinds[0].simpleString()}) as id"), item.alias("item")
    )
    return pairs.groupBy("id").agg(F.collect_list("item").alias("seen"))


def _matrix(batch: pa.RecordBatch, side: str = "rows") -> _search.Matrix:
    ids, vectors = batch.column(0), arrow.plain(batch.column(1))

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
    return matrix


def _survey(side: str, rows: DataFrame, id_column: str) -> _Side:
    def look(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Each id, beside what its batch shows."""
        for batch in filter(len, batches):
            size, largest, problem = 0, 0.0, ""
            try:
                matrix = _matrix(batch, side)
                size, largest = matrix.shape[1], float(np.abs(matrix).max())
            except DataError as error:
                problem = str(error)
            facts = [pa.repeat(fact, len(batch)) for fact in (size, largest, problem)]
            yield pa.RecordBatch.from_arrays([batch.column(0), *facts], schema.names)

    schema = T.StructType([rows.schema[0]])
    schema = schema.add("size", "long").add("largest", "double").add("problem", "string")
    totals = F.count(F.lit(1)), F.countDistinct("id"), F.collect_set("size")
    found = rows.mapInArrow(look, schema).agg(*totals, F.max("largest"), F.max("problem"))
    count, distinct, sizes, largest, problem = found.collect()[0]
    if count != distinct:
        raise DataError(
            f"The {side} have {count} rows and {distinct} different ids in {id_column!r}. "
            "Drop the rows whose id is null or repeated."
        )
    if problem:
        raise DataError(problem)
    if len(sizes) > 1:
        raise DataError(
            f"The {side} have embeddings of the lengths {sorted(sizes)}. All must be alike."
        )
    return _Side(count, max(sizes, default=0), largest or 0)


def _require_comparable(queries: _Side, candidates: _Side) -> None:
    if queries.size != candidates.size:
        raise DataError(
            f"The queries' embeddings have the length {queries.size}, and the candidates' "
            f"{candidates.size}. Both must come from the same model."
        )
    if queries.largest * candidates.largest * queries.size > float(np.finfo(np.float32).max):
        raise DataError("The embeddings are so large that a score may overflow. Scale them down.")


def _messages_to(
    sender: messages.Sender, routes: Iterable[int], is_query: bool, batch: pa.RecordBatch
) -> Iterator[pa.RecordBatch]:
    data = arrow.serialize(batch)
    return (sender.parts({"route": route, "is_query": is_query}, data) for route in routes)


def _route_candidates(
    routes: np.ndarray, part_bytes: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    sender = messages.Sender(part_bytes)
    for batch in batches:
        blocks = arrow.to_numpy(batch.column(2))
        for block in np.unique(blocks):
            yield from _messages_to(sender, routes[:, block], False, batch.filter(blocks == block))


def _route_queries(
    routes: np.ndarray, part_bytes: int, count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    sender = messages.Sender(part_bytes)
    turns = itertools.count(sender.partition)
    step = min(_MESSAGE_ROWS, max(256, count // len(routes) // 16))
    for batch in batches:
        for start in range(0, len(batch), step):
            group = routes[next(turns) % len(routes)]
            yield from _messages_to(sender, group, True, batch.slice(start, step))


def _answer(
    k: int, approximate: bool, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Candidates arrive before queries."""
    held, search = [], None
    for labels, data in messages.joined(batches):
        (part,) = arrow.deserialize(data).to_batches()
        if not labels["is_query"]:
            held.append((part.column(0), _matrix(part)))
            continue
        if search is None and held:
            search, held = _Block(held, k, approximate), []
        if search is not None:
            yield search.answer(part)


class _Block:
    def __init__(
        self, parts: Sequence[tuple[pa.Array, _search.Matrix]], k: int, approximate: bool
    ) -> None:
        ids = pa.concat_arrays([ids for ids, _ in parts])
        order = arrow.to_numpy(pc.sort_indices(ids))
        self._ids, self._k = ids.take(order), min(k, len(ids))
        self._matrix = np.concatenate([matrix for _, matrix in parts])[order]
        self._index = _search.Approximate(self._matrix, self._k) if approximate else None

    def answer(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        seen = _search.ExcludedPairs(np.zeros(0, np.int64), np.zeros(0, np.int64))
        if batch.num_columns > 2:
            histories = batch.column(2)
            places = arrow.to_numpy(pc.index_in(histories.flatten(), self._ids).fill_null(-1))
            rows = np.repeat(np.arange(len(batch)), arrow.lengths(histories))
            seen = _search.ExcludedPairs(rows[places >= 0], places[places >= 0].astype(np.int64))
        if self._index is None:
            keys = _search.exact(_matrix(batch), self._matrix, self._k, seen)
        else:
            keys = self._index(_matrix(batch), seen)
        found = keys != _search.EMPTY
        rows, ranks = np.nonzero(found)
        scores, positions = _search.decode(keys[found])
        columns = [
            batch.column(0).take(rows),
            (ranks + 1).astype(np.int32),
            self._ids.take(positions),
            scores,
        ]
        return pa.RecordBatch.from_arrays(columns, ["query", "rank", "id", "score"])

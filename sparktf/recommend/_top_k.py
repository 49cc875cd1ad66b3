"""Driver: `top_k`, which checks both sides and divides the search among tasks."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._checks import whole_number
from sparktf._platform import dataframes, jobs, keys, messages, shipping
from sparktf._platform.backends import backend_of
from sparktf.errors import ClusterError, DataError
from sparktf.io._schema._names import columns_of, folding, has_column, ignores_case
from sparktf.recommend import _search

_ID_TYPES = T.IntegralType, T.StringType, T.BinaryType
_PAIRS_A_TASK = 2e10  # about a minute of one core


@dataclass(frozen=True)
class _Side:
    """What one pass shows of the queries or the candidates."""

    count: int
    size: int
    largest: float
    values: int  # about how many different ones `within` has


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
    metric: str = "dot",
    within: str | None = None,
) -> DataFrame:
    """Return each query's `k` candidates with the highest dot product or cosine.

    The columns are `query_id`, "rank" (from 1), `candidate_id` and "score". Where both ids have
    one name, they are called "query_id" and "candidate_id". Ties go to the smaller id.

    Args:
        embedding: The column of arrays or ML vectors, in both DataFrames.
        exclude: Pairs to leave out: the two id columns by name, or else its only two columns.
        approximate: Search a faiss index, tuned to find about 97% of the exact results.
        block_bytes: The most bytes of candidates that a task holds.
        metric: "dot" or "cosine".
        within: A column of both DataFrames. A query then gets only candidates with its value.
            An id may occur once for each value, and the result has this column as its last.
    """
    k, block_bytes = whole_number("k", k), whole_number("block_bytes", block_bytes)
    if approximate and importlib.util.find_spec("faiss") is None:
        raise ClusterError("approximate=True needs faiss. Install the extra sparktf[recommend].")
    if metric not in ("dot", "cosine"):
        raise ValueError(f'metric must be "dot" or "cosine", not {metric!r}.')
    request = _search.Request(k, approximate, metric == "cosine")
    left = _select("queries", queries, query_id, embedding, within)
    right = _select("candidates", candidates, candidate_id, embedding, within)
    names = [query_id, "rank", candidate_id, "score"]
    fold = folding(ignores_case(queries))
    if len(set(map(fold, names))) < 4:
        names = ["query_id", "rank", "candidate_id", "score"]
    kinds = [left.schema[0].dataType, T.IntegerType(), right.schema[0].dataType, T.FloatType()]
    seen = None if exclude is None else _histories(exclude, names[::2], kinds[::2])
    schema = T.StructType(list(map(T.StructField, ["query", "rank", "id", "score"], kinds)))
    if within is not None:
        _require_joinable(within, left, right)
        if fold(within) in map(fold, names):
            raise ValueError(f"The result has a column {within!r} already. Rename that of within=.")
        names, schema = [*names, within], schema.add("within", left.schema["within"].dataType)
    spark = queries.sparkSession
    shipping.prepare(spark)
    asking = _survey("queries", left, query_id, request)
    offered = _survey("candidates", right, candidate_id, request)
    if not asking.count or not offered.count:
        return spark.createDataFrame([], schema).toDF(*names)
    _require_comparable(asking, offered)
    block_rows = block_bytes / (4 * offered.size + 32)
    blocks = math.ceil(offered.count / block_rows)
    pairs = asking.count * offered.count / offered.values
    for_time, slots = (
        pairs / (_PAIRS_A_TASK * (10 if approximate else 1)),
        backend_of(spark).parallelism(),
    )
    copies = min(
        math.ceil(math.ceil(for_time / slots) * slots / blocks), math.ceil(asking.count / 256)
    )
    routes = np.reshape(jobs.routing_keys(spark, copies * blocks), (copies, blocks))
    left = left if seen is None else left.join(seen, "id", "left")
    left, right = _with_blocks(left, right, blocks, block_rows)
    size = messages.part_bytes(spark)
    offer = functools.partial(_search.route_candidates, routes, size)
    ask = functools.partial(_search.route_queries, routes, size, asking.count)
    sent = right.mapInArrow(offer, _search.MESSAGES).union(left.mapInArrow(ask, _search.MESSAGES))
    tasks = sent.repartition(routes.size, "route").sortWithinPartitions("is_query", "message")
    found = tasks.mapInArrow(functools.partial(_search.answer, request), schema)
    if blocks > 1:
        order = Window.partitionBy("query", *schema.names[4:]).orderBy(F.desc("score"), "id")
        found = found.withColumn("rank", F.row_number().over(order)).where(F.col("rank") <= k)
    return found.toDF(*names)


def _with_blocks(
    queries: DataFrame, candidates: DataFrame, blocks: int, block_rows: float
) -> tuple[DataFrame, DataFrame]:
    """Each candidate's block. A value of `within` spans few, and its queries go only to those."""
    if "within" not in queries.columns:
        return queries, candidates.withColumn("block", F.pmod(F.xxhash64("id"), F.lit(blocks)))
    # Pieces of an eighth of a block fill the blocks about evenly.
    span = F.least(F.ceil(F.count(F.lit(1)) * 8 / block_rows), F.lit(blocks)).alias("span")
    spans = candidates.groupBy("within").agg(span)
    first = F.pmod(F.xxhash64(F.col("within").cast("string")), F.lit(blocks))

    def placed(rows: DataFrame, piece: Column) -> DataFrame:
        rows = rows.join(spans, "within").withColumn("block", piece)
        rows = rows.withColumn("block", (first + F.col("block")) % blocks)
        return rows.drop("span").sortWithinPartitions("within")

    return (
        placed(queries, F.explode(F.sequence(F.lit(0), F.col("span") - 1))),
        placed(candidates, F.pmod(F.xxhash64("id"), "span")),
    )


def _select(
    side: str, df: DataFrame, id_column: str, embedding: str, within: str | None
) -> DataFrame:
    dataframes.require_batch(side, df)
    id_column, embedding = columns_of(df, [id_column, embedding])
    kind, vectors = df.schema[id_column].dataType, df.schema[embedding].dataType
    if not isinstance(kind, _ID_TYPES):
        raise DataError(
            f"Column {id_column!r} is {kind.simpleString()}. Cast it to long or string."
        )
    keys.require_plain_text(id_column, kind)
    numbers = isinstance(getattr(vectors, "elementType", None), T.NumericType)
    if not numbers and type(vectors).__name__ != "VectorUDT":
        raise DataError(
            f"Column {embedding!r} of the {side} is {vectors.simpleString()}. "
            "An embedding is an array of numbers, or an ML vector."
        )
    chosen = {"id": id_column, "embedding": embedding}
    if within is not None:
        if not has_column(df, within):
            raise DataError(
                f"The {side} have no column {within!r}, and within= needs it on both sides. For a "
                "list in every category, cross-join the queries with the categories."
            )
        chosen["within"] = columns_of(df, [within])[0]
    return df.select(*map(dataframes.column, chosen.values())).toDF(*chosen)


def _require_joinable(within: str, queries: DataFrame, candidates: DataFrame) -> None:
    left, right = (df.schema["within"].dataType for df in (queries, candidates))
    is_key = isinstance(left, (*_ID_TYPES, T.BooleanType, T.DateType))
    if not is_key or not dataframes.are_comparable(left, right):
        raise DataError(
            f"Column {within!r} is {left.simpleString()} for the queries, and "
            f"{right.simpleString()} for the candidates. Cast both to string or to long, and "
            "explode an array first."
        )
    keys.require_plain_text(within, left)


def _histories(exclude: DataFrame, names: Sequence[str], kinds: Sequence[T.DataType]) -> DataFrame:
    dataframes.require_batch("exclude", exclude)
    if len(exclude.columns) != 2 or any(has_column(exclude, name) for name in names):
        exclude = exclude.select(*map(dataframes.column, columns_of(exclude, names)))
    for field, kind in zip(exclude.schema, kinds, strict=True):
        if not dataframes.are_comparable(field.dataType, kind):
            raise DataError(
                f"Column {field.name!r} of exclude is {field.dataType.simpleString()}, and those "
                f"ids are {kind.simpleString()}. Cast it."
            )
    item = F.expr(f"try_cast(item as {kinds[1].simpleString()})")
    pairs = exclude.toDF("id", "item").select(
        F.expr(f"try_cast(id as {kinds[0].simpleString()}) as id"), item.alias("item")
    )
    return pairs.groupBy("id").agg(F.collect_list("item").alias("seen"))


def _survey(side: str, rows: DataFrame, id_column: str, request: _search.Request) -> _Side:
    ids = rows.drop("embedding").schema

    def look(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Each id, beside what its batch shows."""
        for batch in filter(len, batches):
            size, largest, problem = 0, 0.0, ""
            try:
                matrix = _search.as_matrix(batch, request.is_cosine, side)
                size, largest = matrix.shape[1], float(np.abs(matrix).max())
            except DataError as error:
                problem = str(error)
            facts = [pa.repeat(fact, len(batch)) for fact in (size, largest, problem)]
            yield pa.RecordBatch.from_arrays([*map(batch.column, ids.names), *facts], schema.names)

    schema = T.StructType(list(ids))
    schema = schema.add("size", "long").add("largest", "double").add("problem", "string")
    totals = F.count(F.lit(1)), F.countDistinct(*ids.names), F.collect_set("size")
    values = F.approx_count_distinct("within") if len(ids) > 1 else F.lit(1)
    found = rows.mapInArrow(look, schema).agg(*totals, F.max("largest"), F.max("problem"), values)
    count, distinct, sizes, largest, problem, value_count = found.collect()[0]
    if count != distinct:
        what = "ids in" if len(ids) == 1 else "pairs of within= and"
        raise DataError(
            f"The {side} have {count} rows and {distinct} different {what} {id_column!r}. "
            "Drop the rows where that is null or repeated."
        )
    if problem:
        raise DataError(problem)
    if len(sizes) > 1:
        raise DataError(
            f"The {side} have embeddings of the lengths {sorted(sizes)}. All must be alike."
        )
    return _Side(count, max(sizes, default=0), largest or 0, max(value_count, 1))


def _require_comparable(queries: _Side, candidates: _Side) -> None:
    if queries.size != candidates.size:
        raise DataError(
            f"The queries' embeddings have the length {queries.size}, and the candidates' "
            f"{candidates.size}. Both must come from the same model."
        )
    if queries.largest * candidates.largest * queries.size > float(np.finfo(np.float32).max):
        raise DataError("The embeddings are so large that a score may overflow. Scale them down.")

"""Driver: `ranking_metrics`, as Spark aggregations."""

from __future__ import annotations

from collections.abc import Iterable

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._checks import whole_number
from sparktf._platform import dataframes
from sparktf.errors import DataError
from sparktf.io._schema._names import columns_of, has_column


def ranking_metrics(
    recommended: DataFrame,
    truth: DataFrame,
    *,
    query_id: str,
    candidate_id: str,
    k: int | Iterable[int],
    candidates: DataFrame | int | None = None,
    order_by: str | Column | None = None,
) -> dict[str, float]:
    """Recall, precision, NDCG, MAP, MRR and coverage, under names such as "recall@100".

    All but coverage are means over the queries in `truth`. One that has no list scores 0, and a
    list whose query is not in `truth` is left out.

    Args:
        recommended: The lists, ordered by "rank" as `top_k` gives it, or else by falling "score".
            If it has both, they must agree.
        truth: The relevant pairs. A repeated pair counts once.
        k: How much of each list counts: one length, or several.
        candidates: What coverage is a share of: a number, or a DataFrame with `candidate_id`.
            By default it is every candidate that occurs in `recommended` or `truth`.
        order_by: What orders each list: "rank", the name of a score, of which the highest comes
            first, or an ordering such as `F.asc("distance")`.
    """
    lengths = sorted({whole_number("k", n) for n in (k if isinstance(k, Iterable) else [k])})
    if not lengths:
        raise ValueError("k is empty. Pass a length such as 100, or several.")
    ids = [query_id, candidate_id]
    listed, relevant = _listed(recommended, ids, order_by), _pairs("truth", truth, ids).distinct()
    for name, left, right in zip(ids, listed.schema, relevant.schema, strict=False):
        if not dataframes.are_comparable(left.dataType, right.dataType):
            raise DataError(
                f"Column {name!r} is {left.dataType.simpleString()} in recommended, and "
                f"{right.dataType.simpleString()} in truth. Cast one of them."
            )
    pairs = listed.join(relevant.withColumn("relevant", F.lit(True)), ["query", "item"], "full")
    by_item = pairs.groupBy("item").agg(
        F.min("place").alias("place"),
        F.max("is_unordered").alias("is_unordered"),
        F.max("contradicts").alias("contradicts"),
        F.max(F.col("query").isNull() | F.col("item").isNull()).alias("has_null"),
    )
    known, is_unordered, contradicts, has_null, *covered = by_item.agg(
        F.count(F.lit(1)),
        F.max("is_unordered"),
        F.max("contradicts"),
        F.max("has_null"),
        *(F.count_if(F.col("place") <= n) for n in lengths),
    ).collect()[0]
    if has_null:
        raise DataError(f"Some rows have a null in {query_id!r} or {candidate_id!r}. Drop them.")
    if is_unordered:
        raise DataError(
            "A list in recommended has a repeated candidate, a repeated rank, or a null or NaN "
            f"for a rank or score. Pass one list for each {query_id!r}."
        )
    if contradicts:
        raise DataError(
            'In recommended, a candidate has a higher "score" than one that "rank" puts before '
            'it, as after re-ranking. Say which counts: order_by="score" or order_by="rank".'
        )
    means = _means(pairs, lengths)
    catalogue = known if candidates is None else _count(candidates, candidate_id)
    if catalogue < covered[-1]:
        raise DataError(
            f"The lists name {covered[-1]} candidates, and candidates= has only {catalogue}."
        )
    return means | {
        f"coverage@{n}": count / catalogue for n, count in zip(lengths, covered, strict=True)
    }


def _pairs(name: str, df: DataFrame, columns: list[str]) -> DataFrame:
    dataframes.require_batch(name, df)
    columns = columns_of(df, columns)
    return df.select(*map(dataframes.column, columns)).toDF("query", "item")


def _listed(recommended: DataFrame, ids: list[str], order_by: str | Column | None) -> DataFrame:
    """Each pair with its place in the list, from 1."""
    dataframes.require_batch("recommended", recommended)
    query, item = map(dataframes.column, columns_of(recommended, ids))
    is_unordered = F.count(F.lit(1)).over(Window.partitionBy(query, item)) > 1
    contradicts = F.lit(False)
    if order_by is None or isinstance(order_by, str):
        name, is_rank = _ordering(recommended, order_by)
        order = dataframes.column(name)
        window = Window.partitionBy(query).orderBy(order if is_rank else order.desc(), item)
        is_unordered |= order.isNull() | F.isnan(order)
        if is_rank:
            is_unordered |= order.eqNullSafe(F.lag(order).over(window))
        if is_rank and order_by is None and (score := _numbers(recommended, "score")):
            contradicts = F.col(score) > F.lag(score).over(window)
    elif type(order_by).__name__ == "Column":
        window = Window.partitionBy(query).orderBy(order_by, item)
    else:
        raise TypeError(f"order_by must be a column's name or a Column, not {order_by!r}.")
    return recommended.select(
        query, item, F.row_number().over(window), is_unordered, contradicts
    ).toDF("query", "item", "place", "is_unordered", "contradicts")


def _numbers(df: DataFrame, name: str) -> str | None:
    """The column of this name as `df` spells it, if it has one and that holds numbers."""
    spelled = columns_of(df, [name])[0] if has_column(df, name) else None
    return spelled if spelled and isinstance(df.schema[spelled].dataType, T.NumericType) else None


def _ordering(recommended: DataFrame, order_by: str | None) -> tuple[str, bool]:
    """The column that orders the lists, and whether it holds ranks and not scores."""
    if order_by is None:
        order_by = "rank" if has_column(recommended, "rank") else "score"
    else:
        columns_of(recommended, [order_by])
    if (name := _numbers(recommended, order_by)) is None:
        raise DataError(
            'recommended needs a column of numbers called "rank" or "score", as top_k gives, or '
            f"one that order_by= names. It has {recommended.dtypes}."
        )
    is_integer = isinstance(recommended.schema[name].dataType, T.IntegralType)
    if name.lower().endswith(("rank", "score")) or not is_integer:
        return name, name.lower().endswith("rank")
    raise DataError(
        f"Column {name!r} holds integers, which may be ranks or scores. Pass "
        f"order_by=F.asc({name!r}) if the lowest comes first, and else F.desc({name!r})."
    )


def _means(pairs: DataFrame, lengths: list[int]) -> dict[str, float]:
    place, ordinal = F.col("place"), F.col("ordinal")
    # The nth relevant candidate of a query is the nth hit, and would ideally be in place n.
    window = Window.partitionBy("query").orderBy(place.asc_nulls_last())
    relevant = pairs.where("relevant").withColumn("ordinal", F.row_number().over(window))
    size = F.count(F.lit(1))

    def total(value: Column, condition: Column) -> Column:
        return F.sum(F.when(condition, value).otherwise(0))

    scores: dict[str, Column] = {}
    for n in lengths:
        is_hit = place <= n
        ideal = total(1 / F.log2(ordinal + 1), ordinal <= n)
        scores |= {
            f"recall@{n}": F.count_if(is_hit) / size,
            f"precision@{n}": F.count_if(is_hit) / n,
            f"ndcg@{n}": total(1 / F.log2(place + 1), is_hit) / ideal,
            f"map@{n}": total(ordinal / place, is_hit) / F.least(size, F.lit(n)),
            f"mrr@{n}": total(1 / place, is_hit & (ordinal == 1)),
        }
    each = relevant.groupBy("query").agg(*(score.alias(name) for name, score in scores.items()))
    means = each.agg(*map(F.avg, scores)).collect()[0]
    if means[0] is None:
        raise DataError("truth has no rows, so there is nothing to compare the lists with.")
    return dict(zip(scores, means, strict=True))


def _count(candidates: DataFrame | int, column: str) -> int:
    if isinstance(candidates, int) or not dataframes.is_dataframe(candidates):
        return whole_number("candidates", candidates)
    dataframes.require_batch("candidates", candidates)
    (column,) = columns_of(candidates, [column])
    return int(candidates.agg(F.countDistinct(dataframes.column(column))).collect()[0][0])

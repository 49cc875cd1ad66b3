import numpy as np
import pytest
from pyspark.mllib.evaluation import RankingMetrics

import sparktf
from tests.sessions import session
from tests.stacks import on_both

pytestmark = [pytest.mark.slow, on_both]

IDS = {"query_id": "u.id", "candidate_id": "item"}


@pytest.fixture
def spark():
    return session("local[1]")


def test_they_equal_sparks_own(spark):
    random = np.random.RandomState(0)
    lists = {u: random.permutation(30)[: random.randint(12)].tolist() for u in range(5, 60)}
    liked = {u: random.randint(35, size=random.randint(1, 15)).tolist() for u in range(50)}
    rows = [(u, 2 * at, i, -at / 3) for u, items in lists.items() for at, i in enumerate(items)]
    listed = spark.createDataFrame(rows, "`u.id` int, rank int, item long, score double")
    pairs = [(u, i) for u, items in liked.items() for i in items]
    truth = spark.createDataFrame(pairs, "`u.id` long, item int")
    found = sparktf.ranking_metrics(listed, truth, k=[1, 5, 20], **IDS)
    both = [(lists.get(u, []), sorted(set(items))) for u, items in liked.items()]
    sparks = RankingMetrics(spark.sparkContext.parallelize(both, 1).cache())
    known = len({row[2] for row in rows} | {i for _, i in pairs})
    want = {}
    for k in (1, 5, 20):
        firsts = [[1 / at for at, i in enumerate(a[:k], 1) if i in b] for a, b in both]
        want |= {
            f"recall@{k}": sparks.recallAt(k),
            f"precision@{k}": sparks.precisionAt(k),
            f"ndcg@{k}": sparks.ndcgAt(k),
            f"map@{k}": sparks.meanAveragePrecisionAt(k),
            f"mrr@{k}": np.mean([max(hits, default=0) for hits in firsts]),
            f"coverage@{k}": len({i for items in lists.values() for i in items[:k]}) / known,
        }
    assert found == pytest.approx(want, abs=1e-12)
    by_score = sparktf.ranking_metrics(listed.drop("rank"), truth, k=5, candidates=2 * known, **IDS)
    want["coverage@5"] /= 2
    assert by_score == pytest.approx({name: want[name] for name in want if name.endswith("@5")})


def test_bad_input_is_named(spark):
    def rows(*values):
        return spark.sql(f"select * from values {', '.join(values)} t(`u.id`, item, rank)")

    fine = rows("(1, 1, 1)")
    for listed, truth, message in [
        (rows("(1, 1, 1)", "(1, 1, 2)"), fine, "repeated"),
        (rows("(1, 1, 1)", "(1, 2, 1)"), fine, "repeated"),
        (fine, rows("(1, 1, 1)", "(null, 2, 1)"), "null"),
        (fine, rows("('1', 1, 1)"), "int in recommended, and string in truth"),
        (fine.drop("rank"), fine, '"rank" or "score"'),
        (fine, fine.limit(0), "truth has no rows"),
    ]:
        with pytest.raises(sparktf.DataError, match=message):
            sparktf.ranking_metrics(listed, truth, k=3, **IDS)


def test_lists_that_were_ranked_again(spark):
    from pyspark.sql import functions as F

    listed = spark.sql("values (1, 7, 1, 0.1d), (1, 8, 2, 0.9d)").toDF(
        "u.id", "item", "rank", "score"
    )
    truth = listed.where("item = 8")
    listed = listed.selectExpr("*", "score blend", "rank place")
    for order_by, want in (("score", 1), ("rank", 0), ("blend", 1), (F.asc("blend"), 0)):
        found = sparktf.ranking_metrics(listed, truth, k=1, order_by=order_by, **IDS)
        assert found["recall@1"] == want
    for order_by, said in (
        (None, 'order_by="score"'),
        ("place", "F.asc"),
        ("scor", "Did you mean"),
    ):
        with pytest.raises(sparktf.DataError, match=said):
            sparktf.ranking_metrics(listed, truth, k=1, order_by=order_by, **IDS)

import random

import pytest

import sparktf
from tests import seeds


@pytest.mark.parametrize("seed", [0, *seeds.fresh(1)])
def test_they_equal_plain_pythons(spark, seed):
    draw = random.Random(seed)
    length, least = draw.randint(1, 5), draw.randint(0, 1)
    rows = [
        (n, draw.choice(["a", "b", None]), draw.randrange(12), draw.choice([None, 0.5, 2.0]))
        for n in range(80)
    ]
    df = spark.createDataFrame(draw.sample(rows, 80), "`the.n` int, key string, t int, x double")
    found = sparktf.windows(df, ["the.n", "X"], "KEY", "t", length=length, min_length=least)
    assert found.columns == [*df.columns, "the.n_window", "X_window"]
    want = []
    for row in rows:
        earlier = sorted((r for r in rows if r[1] == row[1] and r[2] < row[2]), key=lambda r: r[2])
        if len(last := earlier[-length:]) >= least:
            want.append((*row, [r[0] for r in last], [r[3] for r in last]))
    assert sorted(map(tuple, found.collect())) == want


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_one_huge_key_with_a_huge_tie(spark):
    """Work that grew with the square of the rows would take hours."""
    df = spark.range(400_000).selectExpr("id", "least(id, 200000) t")
    found = sparktf.windows(df, "id", by=None, order_by="t", length=3, min_length=3)
    assert found.where("id_window = array(t - 3, t - 2, t - 1)").count() == 399_997


def test_mistakes(spark):
    df = spark.sql("select 1 x, 1 x_window, 1.5d real, int(null) t, map(1, 1) m")
    for change, said in [
        ({"columns": "x"}, "'x_window' already"),
        ({"columns": "reel"}, "Did you mean 'real'"),
        ({"by": "real"}, "cannot be a key"),
        ({"order_by": "m"}, "has no order"),
        ({"min_length": 3}, "above length"),
    ]:
        with pytest.raises(ValueError, match=said):
            sparktf.windows(
                df, **{"columns": "m", "by": "x", "order_by": "t", "length": 2} | change
            )
    with pytest.raises(Exception, match="'t' has a null"):
        sparktf.windows(df, "m", by="x", order_by="t", length=2).collect()

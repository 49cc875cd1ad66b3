"""The main job in small, for programs that run it on different kinds of cluster."""

import numpy as np

import sparktf


def fit(train):
    import keras

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(train.dataset(len(train), features="x", label="y"), epochs=5, verbose=0)
    print("trained with", sparktf.context().world_size)
    return model


def rows(spark):
    return spark.range(0, 101, 1, 3).selectExpr("id", "array(id / 100) x", "id / 50 + 1 y")


def check(df, model, **options):
    """Against gradient descent in NumPy."""
    x, weights = np.stack([np.arange(101) / 100, np.ones(101)], axis=1), np.zeros(2)
    for _ in range(5):
        weights -= 0.5 * 2 * x.T @ (x @ weights - x @ [2, 1]) / 101
    scored = sorted(sparktf.score(df, model, inputs="x", **options).collect())
    np.testing.assert_allclose([row.prediction for row in scored], x @ weights, atol=1e-5)


def check_many_models(df):
    runner = sparktf.MirroredStrategyRunner(num_slots=2, startup_timeout=120)
    model, failed = runner.map(
        lambda n, train: fit(train) if n else 1 / n, [{"n": 1}, {"n": 0}], train=df
    )
    check(df, model)
    assert "ZeroDivisionError" in str(failed)
    df = df.selectExpr("*", "'all' shop")
    check(df, sparktf.fit_by_group(df, "shop", fit), by="shop")


def check_recommending(df):
    items = df.selectExpr("id item", "x embedding")
    best = sparktf.top_k(
        df.limit(2).selectExpr("id", "array(1d) embedding"),
        items,
        2,
        query_id="id",
        candidate_id="item",
    )
    assert sorted(row.item for row in best.collect()) == [99, 99, 100, 100]
    vocabulary = sparktf.build_vocabulary(df, "id")
    assert {row["index"] - row.id for row in vocabulary.encode(df, "id", "index").collect()} == {1}
    assert vocabulary.counts.sum() == 101

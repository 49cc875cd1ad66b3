"""examples/recommender.py on 20 million ratings of 100,000 items by 1 million users.

    python -m benchmarks.recommender [whole] [averaged] [exact] [als]

`whole` wraps each of its stages, to report its time and memory. `averaged` and `exact` only train,
and `als` fits Spark's implicit ALS to the same rows. We train for one epoch. The driver has 2 GB.
"""

import sys
import tempfile
import time

from pyspark.ml.recommendation import ALS

import sparktf
from benchmarks.measuring import report, session, stage
from examples import recommender

RATINGS, USERS, ITEMS = 20_000_000, 1_000_000, 100_000


def measured(owner, name, label, then=lambda result: result):
    stock = getattr(owner, name)

    def wrapper(*args, **kwargs):
        with stage(label):
            return then(stock(*args, **kwargs))

    setattr(owner, name, wrapper)


def train(seen, exact):
    users, films = (sparktf.build_vocabulary(seen, name) for name in ("userId", "title"))

    def fit(rows):
        keras, times = recommender.tf.keras, []
        model = recommender.TwoTowers(users, films)
        model.compile(keras.optimizers.Adagrad(0.1))

        def clock(*_):
            times.append(time.perf_counter())

        hooks = keras.callbacks.LambdaCallback(on_epoch_begin=clock, on_epoch_end=clock)
        model.fit(rows.dataset(1024, shuffle=True), verbose=0, callbacks=[hooks])
        return times[1] - times[0]

    with stage(f"run with exact={exact}"):
        epoch = sparktf.MirroredStrategyRunner(num_slots=2, exact=exact).run(fit, rows=seen)
    report(f"the epoch: {epoch:.0f} s, {epoch / RATINGS * 1024e3:.1f} ms a step")


def als(seen):
    rows = seen.selectExpr("userId user", "int(substring(title, 6)) item", "1f rating")
    with stage("ALS of rank 32, 10 iterations"):
        ALS(rank=32, implicitPrefs=True, alpha=3.0, regParam=0.3).fit(rows).userFactors.count()


def main(folder, parts):
    spark = session(settings={"spark.driver.memory": "2g", "spark.sql.shuffle.partitions": "32"})
    # Users and items fall into 200 tastes, within which some items are far more popular.
    item = (
        f"concat('film ', int(pow(rand(1), 2) * {ITEMS // 200}) * 200 + id % {USERS} % 200) title"
    )
    with stage("generate"):
        spark.range(0, RATINGS, 1, 16).selectExpr(f"int(id % {USERS}) userId", item).write.parquet(
            f"{folder}/ratings"
        )
    seen = spark.read.parquet(f"{folder}/ratings")
    for exact in (part == "exact" for part in parts if part in ("averaged", "exact")):
        train(seen, exact)
    if "als" in parts:
        als(seen)
    if "whole" in parts:
        whole(spark, seen, folder)


def whole(spark, seen, folder):
    measured(sparktf, "build_vocabulary", "vocabulary")
    measured(sparktf.MirroredStrategyRunner, "run", "train one epoch")
    measured(sparktf, "score", "embed", lambda df: df.localCheckpoint())
    measured(sparktf, "top_k", "top 100, written", lambda df: df.write.parquet(f"{folder}/top"))
    recommender.recommend(seen, seen.where("userId < 2000"), epochs=1)
    top = spark.read.parquet(f"{folder}/top")
    sample = top.where("userId % 101 = 0")
    liked = sample.where("int(substring(title, 6)) % 200 = userId % 200").count() / sample.count()
    again = sample.join(seen, ["userId", "title"], "semi").count()
    report(
        f"{top.count()} recommendations. Of every 101st user's, {liked:.3f} are of that user's "
        f"taste (0.005 by chance), and {again} were seen before"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, sys.argv[1:] or ["averaged", "exact", "als", "whole"])

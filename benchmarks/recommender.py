"""examples/recommender.py on 20 million ratings of 100,000 items by 1 million users.

    python -m benchmarks.recommender

Each of its stages is wrapped, to report its time and memory. It trains for one epoch, and the
driver has 2 GB.
"""

import tempfile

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


def main(folder):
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
        main(scratch)

"""Our lists against tuned implicit ALS and popularity, on MovieLens's ml-latest-small.

    python -m benchmarks.quality FOLDER

The ratings are split at random: 70% to train, 10% to tune on and 20% to test. Each contender is
then trained on the first two parts, and tested once. Seen films are left out of every list.
"""

import sys

import numpy as np
import pandas as pd
from pyspark.ml.linalg import Vectors
from pyspark.ml.recommendation import ALS
from pyspark.sql import functions as F

import sparktf
from benchmarks import history_model
from benchmarks.measuring import report, session

IDS = {"query_id": "userId", "candidate_id": "movieId"}
ALS_CHOICES = {
    "regParam": [0.1, 0.3, 1.0],
    "alpha": [1.0, 3.0, 10.0],
    "rank": [32, 64, 128],
    "ratingCol": ["one", "rating"],
}


def frame(ratings):
    return spark.createDataFrame(ratings[["userId", "movieId", "rating"]].assign(one=1.0))


def measured(users, films, seen, truth):
    lists = sparktf.top_k(users, films, 100, exclude=frame(seen), **IDS)
    found = sparktf.ranking_metrics(lists, frame(truth), k=100, **IDS)
    return np.array([found["recall@100"], found["ndcg@100"]])


def popular(seen):
    rows = frame(seen)
    users = rows.select("userId", F.array(F.lit(1.0)).alias("embedding")).distinct()
    return users, rows.groupBy("movieId").agg(F.array(F.count("*")).alias("embedding"))


def als(seen, settings):
    columns = {"userCol": "userId", "itemCol": "movieId", "numUserBlocks": 2, "numItemBlocks": 2}
    model = ALS(implicitPrefs=True, maxIter=15, seed=0, **columns, **settings).fit(frame(seen))
    return model.userFactors.toDF("userId", "embedding"), model.itemFactors.toDF(
        "movieId", "embedding"
    )


def tuned_als(train, valid):
    """One setting after another, twice over, by the product of the two metrics."""
    best, tried = {"regParam": 0.3, "alpha": 3.0, "rank": 64, "ratingCol": "one"}, {}

    def worth(settings):
        if (key := tuple(settings.values())) not in tried:
            tried[key] = measured(*als(train, settings), train, valid)
            report(f"validation, ALS {settings}: {tried[key].round(4)}")
        return tried[key].prod()

    for name, values in [*ALS_CHOICES.items()] * 2:
        best = max(({**best, name: value} for value in values), key=worth)
    return best


def ours(seen):
    films = (
        seen.groupby("movieId")
        .agg(
            title=("title", "first"),
            genres=("genres", "first"),
            ratings=("rating", "size"),
            liking=("rating", lambda stars: (stars - 3.5).sum() / (len(stars) + 3)),
        )
        .query("ratings >= 2")
    )
    rows = []
    for user, own in seen.groupby("userId"):
        places = sorted(set(films.index.get_indexer(own.movieId).tolist()) - {-1})
        times = history_model.time_features([own.timestamp.max(), own.timestamp.median()])
        rows.append(
            (int(user), Vectors.sparse(len(films), places, [1.0] * len(places)), times.tolist())
        )
    users = spark.createDataFrame(rows, ["userId", "history", "times"])
    given = {"features": history_model.film_features(films), "counts": films.ratings.to_numpy()}
    model = sparktf.MirroredStrategyRunner(num_slots=2).run(history_model.fit, rows=users, **given)
    vectors = zip(films.index.tolist(), model.candidates().numpy().tolist(), strict=True)
    asking = sparktf.score(users, model, inputs=["history", "times"], output="embedding")
    return asking, spark.createDataFrame(list(vectors), ["movieId", "embedding"])


if __name__ == "__main__":
    spark = session(settings={"spark.sql.shuffle.partitions": "2"})
    ratings = pd.read_csv(f"{sys.argv[1]}/ratings.csv").merge(
        pd.read_csv(f"{sys.argv[1]}/movies.csv")
    )
    lot = np.random.RandomState(0).rand(len(ratings))
    seen, test = ratings[lot < 0.8], ratings[lot >= 0.8]
    found = {
        "sparktf": measured(*ours(seen), seen, test),
        "popularity": measured(*popular(seen), seen, test),
    }
    settings = tuned_als(ratings[lot < 0.7], ratings[(lot >= 0.7) & (lot < 0.8)])
    found[f"ALS {settings}"] = peer = measured(*als(seen, settings), seen, test)
    for name, figures in found.items():
        report(f"{name}: recall@100 and NDCG@100 {figures.round(4)}, {(figures / peer).round(3)}x")

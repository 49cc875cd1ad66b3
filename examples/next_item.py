"""Predict each user's next film with GRU4Rec, beside popularity and Spark's ALS.

    python examples/next_item.py FOLDER [tune]

FOLDER is MovieLens's ml-latest-small (GroupLens; Harper and Konstan 2015). The ratings at each
user's last time are the test, and those at the time before it are for validation. With `tune`, the
settings of ALS are searched again, on the validation rows.
"""

import itertools
import os
import sys
import tempfile

from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F

import sparktf

IDS = {"query_id": "user", "candidate_id": "film"}
LENGTH, WIDTH, EPOCHS = 10, 64, 5
BEST_ALS = {"rank": 64, "regParam": 0.1, "alpha": 10}


def recall(users, films, seen, truth):
    """Of the ten unseen films whose embeddings are nearest to each user's."""
    lists = sparktf.top_k(users, films, 10, exclude=seen.select("user", "film"), **IDS).cache()
    return sparktf.ranking_metrics(lists, truth, k=10, **IDS)["recall@10"]


def popularity(seen, truth):
    users = truth.selectExpr("user", "array(1F) embedding").distinct()
    films = seen.groupBy("film").agg(F.array(F.count("*")).alias("embedding"))
    return recall(users, films, seen, truth)


def als(seen, truth, settings):
    method = ALS(implicitPrefs=True, userCol="user", itemCol="film", **settings)
    method.setSeed(0).setNumBlocks(2).setCheckpointInterval(5)
    model = method.fit(seen.withColumn("rating", F.lit(1.0)))
    users, films = model.userFactors.toDF("user", "embedding"), model.itemFactors
    return recall(users, films.toDF("film", "embedding"), seen, truth)


def tuned_als(train, valid):
    found = {}
    for values in itertools.product([16, 32, 64, 128], [0.03, 0.1, 0.3], [1, 3, 10]):
        found[values] = als(train, valid, dict(zip(BEST_ALS, values, strict=True)))
        print("Validation of ALS with", values, found[values])
    return dict(zip(BEST_ALS, max(found, key=found.get), strict=True))


def gru4rec(ratings, held_out):
    """It trains on the ratings that are older than those at the place `held_out`."""
    rows = sparktf.windows(ratings, "film", by="user", order_by="time", length=LENGTH).cache()
    seen, truth = ratings.where(F.col("age") > held_out), rows.where(F.col("age") == held_out)
    films = sparktf.build_vocabulary(seen, "film", min_count=5)
    pad = sparktf.Pad(LENGTH, value=films.unknown, side="left")
    features = sparktf.Features("film_window", pad={"film_window": pad})

    def fit(train):
        import keras

        keras.utils.set_random_seed(0)
        history = keras.Input([LENGTH], dtype="int64")
        table = keras.layers.Embedding(len(films), WIDTH, name="films")
        x = keras.layers.Dropout(0.3)(table(films.layer()(history)))
        tower = keras.Model(history, keras.layers.GRU(WIDTH, unroll=True)(x))
        scores = keras.layers.Dense(len(films), use_bias=False, name="scores")
        model = keras.Model(history, scores(keras.layers.Dropout(0.3)(tower.output)))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01), loss)
        batches = train.dataset(512, features=features, label="target", shuffle=True)
        model.fit(batches, epochs=EPOCHS, verbose=2)
        return tower, scores.get_weights()[0].T

    train = films.encode(rows.where(F.col("age") > held_out), "film", "target").where("target > 0")
    tower, table = sparktf.MirroredStrategyRunner(num_slots=2).run(fit, train=train)
    asking = truth.select("user", "film_window").distinct()
    users = sparktf.score(asking, tower, inputs=features, output="embedding").cache()
    numbered = ratings.sparkSession.createDataFrame(enumerate(table.tolist()), ["n", "embedding"])
    return recall(users, films.decode(numbered.where("n > 0"), "n", "film"), seen, truth)


def read(folder, scratch):
    builder = SparkSession.builder.master("local[2]").config("spark.sql.shuffle.partitions", 2)
    spark = builder.getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    spark.sparkContext.setCheckpointDir(scratch)  # without one, ALS overflows the JVM's stack
    ratings = spark.read.csv(
        f"{folder}/ratings.csv", "user int, film int, stars float, time long", header=True
    )
    age = F.dense_rank().over(Window.partitionBy("user").orderBy(F.desc("time")))
    return ratings.withColumn("age", age).cache()


def main(folder, tune, scratch):
    ratings, settings = read(folder, scratch), BEST_ALS
    if tune:
        settings = tuned_als(ratings.where("age > 2"), ratings.where("age = 2"))
    seen, test = ratings.where("age > 1"), ratings.where("age = 1")
    print("Recall@10 of popularity:", popularity(seen, test))
    print("Recall@10 of ALS:", als(seen, test, settings), "with", settings)
    print("Recall@10 of GRU4Rec:", gru4rec(ratings, held_out=1))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["tune"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(os.path.abspath(sys.argv[1]), bool(sys.argv[2:]), scratch)

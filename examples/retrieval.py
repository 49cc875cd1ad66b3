"""Recommend films with two towers in Keras 3 and keras-rs, and retrain on the next day's ratings.

    python examples/retrieval.py FOLDER OUTPUT

FOLDER is MovieLens's ml-latest-small (GroupLens; Harper and Konstan 2015). Each user's ratings are
split by time: 70% stand for the first day, 15% for the second and 15% for the third.
"""

import os
import sys

import keras
import keras_rs
from keras import layers
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F

import sparktf

WIDTH, BATCH = 64, 1024
IDS = {"query_id": "userId", "candidate_id": "movieId"}
COLUMNS = ("userId", "movieId", "genres", "words", "year")  # each gets a vocabulary


def embedded(name, vocabulary, is_list=False):
    """An input, and its vector. Named tables are found again by the next day's run."""
    given = keras.Input([None] if is_list else [], dtype="string", ragged=is_list, name=name)
    table = layers.Embedding(len(vocabulary), WIDTH, name=f"{name}_table")
    vectors = table(vocabulary.layer(keras)(given))
    return given, keras.ops.mean(vectors, axis=1) if is_list else vectors


def tower(vocabularies, names):
    parts = {n: embedded(n, vocabularies[n], n in ("genres", "words")) for n in names}
    vector = layers.Add()([vector for _, vector in parts.values()])
    return keras.Model({name: given for name, (given, _) in parts.items()}, vector)


class TwoTowers(keras.Model):
    """Each row's own film is to score higher than the other films of its batch."""

    def __init__(self, vocabularies):
        super().__init__()
        self.user = tower(vocabularies, ["userId", "year"])
        self.film = tower(vocabularies, ["movieId", "genres", "words"])
        self.correct = keras_rs.layers.SamplingProbabilityCorrection()

    def call(self, row):
        return [part({name: row[name] for name in part.input}) for part in (self.user, self.film)]

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        users, films = y_pred
        logits = self.correct(keras.ops.matmul(users, keras.ops.transpose(films)), y)
        labels = keras.ops.eye(keras.ops.shape(users)[0])
        return keras.ops.sum(keras.losses.categorical_crossentropy(labels, logits, True)) / BATCH


def fit(rows, vocabularies, epochs):
    model = TwoTowers(vocabularies)
    model.compile(sparktf.optimizers.LazyAdam(0.005))
    options = {"label": "chance", "ragged": ["genres", "words"], "shuffle": True}
    model.fit(rows.dataset(BATCH, features=COLUMNS, **options), epochs=epochs, verbose=2)
    return model


def night(seen, vocabularies, epochs, **options):
    """Train on all ratings so far, and return each user's top 100 unseen films."""
    chance = F.count("*").over(Window.partitionBy("movieId")) / seen.count()
    runner = sparktf.MirroredStrategyRunner(num_slots=2, **options)
    rows = seen.withColumn("chance", chance).orderBy(F.xxhash64("userId", "movieId"))
    model = runner.run(fit, rows=rows, vocabularies=vocabularies, epochs=epochs)
    users = seen.groupBy("userId").agg(F.max("year").alias("year"))
    films = seen.select("movieId", "genres", "words").distinct()
    asking = sparktf.score(users, model.user, output="embedding")
    offered = sparktf.score(films, model.film, output="embedding")
    return sparktf.top_k(asking, offered, 100, exclude=seen, **IDS)


def show(name, lists, truth):
    found = sparktf.ranking_metrics(lists, truth, k=100, **IDS)
    print(name, ", ".join(f"{metric}: {value:.3f}" for metric, value in found.items()))


def main(folder, output):
    spark = (
        SparkSession.builder.master("local[2]")
        .config("spark.sql.shuffle.partitions", 2)
        .getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    read = spark.read.options(header=True, escape='"').csv
    time = F.col("timestamp").cast("long")
    ratings = (
        read(f"{folder}/ratings.csv")
        .join(read(f"{folder}/movies.csv"), "movieId")
        .select(
            "userId",
            "movieId",
            F.split("genres", r"\|").alias("genres"),
            F.split(F.lower("title"), r"\W+").alias("words"),
            F.year(F.timestamp_seconds(time)).cast("string").alias("year"),
            F.percent_rank()
            .over(Window.partitionBy("userId").orderBy(time, "movieId"))
            .alias("age"),
        )
        .cache()
    )
    first, second, third = (
        ratings.where(part) for part in ("age < 0.7", "age >= 0.7 and age < 0.85", "age >= 0.85")
    )

    vocabularies = {name: sparktf.build_vocabulary(first, name) for name in COLUMNS}
    lists = night(first, vocabularies, 3, checkpoint_dir=f"{output}/night-1")
    show("After the first night:", lists, second)

    vocabularies = {name: known.extend(second, name) for name, known in vocabularies.items()}
    folders = {"warm_start": f"{output}/night-1", "checkpoint_dir": f"{output}/night-2"}
    night(first.union(second), vocabularies, 1, **folders).write.parquet(f"{output}/lists")
    show("After the second night:", spark.read.parquet(f"{output}/lists"), third)
    for name, vocabulary in vocabularies.items():  # for the third night to load and extend
        vocabulary.save(f"{output}/vocabularies/{name}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(os.path.abspath, sys.argv[1:]))

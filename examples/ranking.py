"""Predict whether a user will like a film, with a Deep & Cross Network on raw columns with nulls.

    python examples/ranking.py FOLDER

FOLDER is MovieLens's ml-latest-small (GroupLens; Harper and Konstan 2015). Each user's last fifth
of ratings is held out.
"""

import os
import sys

import keras
import keras_rs
from keras import layers
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F

import sparktf

CATEGORIES = ["userId", "movieId", "genre"]
NUMBERS = ["released", "last_rating", "users_mean"]
MISSING = -1.0  # no year and no rating is negative


def prepared(spark, folder):
    """A film may lack a genre or a year, and a user's first rating has none before it."""
    read = spark.read.options(header=True, inferSchema=True, escape='"').csv
    by_time = Window.partitionBy("userId").orderBy("timestamp", "movieId")
    return (
        read(f"{folder}/ratings.csv")
        .join(read(f"{folder}/movies.csv"), "movieId")
        .select(
            "userId",
            "movieId",
            F.expr("nullif(substring_index(genres, '|', 1), '(no genres listed)') genre"),
            F.expr(r"try_cast(regexp_extract(title, '\\((\\d{4})\\) *$') as float) released"),
            F.lag("rating").over(by_time).alias("last_rating"),
            F.avg("rating")
            .over(by_time.rowsBetween(Window.unboundedPreceding, -1))
            .alias("users_mean"),
            (F.col("rating") >= 4).cast("double").alias("liked"),
            F.percent_rank().over(by_time).alias("age"),
        )
    )


def build(vocabularies, moments):
    given, parts = {}, []
    for name, vocabulary in vocabularies.items():
        given[name] = keras.Input([], dtype="string" if name == "genre" else "int64", name=name)
        table = layers.Embedding(len(vocabulary), 16, name=f"{name}_table")
        parts.append(table(vocabulary.layer(keras)(given[name])))
    for name, (mean, deviation) in moments.items():
        given[name] = keras.Input([], name=name)
        value = layers.Reshape([1])(given[name])
        is_known = keras.ops.cast(keras.ops.not_equal(value, MISSING), "float32")
        parts += [is_known, is_known * (value - mean) / deviation]
    features = layers.Concatenate()(parts)
    crossed = keras_rs.layers.FeatureCross()(features, keras_rs.layers.FeatureCross()(features))
    deep = layers.Dense(64, "relu")(features)
    model = keras.Model(given, layers.Dense(1, "sigmoid")(layers.Concatenate()([crossed, deep])))
    model.compile(sparktf.optimizers.LazyAdam(0.002), "binary_crossentropy")
    return model


def main(folder):
    spark = (
        SparkSession.builder.master("local[2]")
        .config("spark.sql.shuffle.partitions", 2)
        .getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    rows = prepared(spark, folder).cache()
    train, test = rows.where("age < 0.8").orderBy(F.rand(0)), rows.where("age >= 0.8")
    vocabularies = {name: sparktf.build_vocabulary(train, name, min_count=3) for name in CATEGORIES}
    moments = {name: tuple(train.agg(F.avg(name), F.stddev(name)).first()) for name in NUMBERS}
    # The same values stand in for nulls in training and in scoring.
    fill = {"genre": vocabularies["genre"].unknown, **dict.fromkeys(NUMBERS, MISSING)}

    def fit(train):
        model = build(vocabularies, moments)
        options = {"features": CATEGORIES + NUMBERS, "label": "liked", "fill": fill}
        model.fit(train.dataset(1024, shuffle=True, **options), epochs=2, verbose=2)
        return model

    model = sparktf.MirroredStrategyRunner(num_slots=2).run(fit, train=train)
    scored = sparktf.score(test, model, fill=fill).withColumn(
        "prediction", F.expr("double(prediction)")
    )
    area = BinaryClassificationEvaluator(rawPredictionCol="prediction", labelCol="liked").evaluate
    print("Rows with a null:", rows.count() - rows.dropna().count())
    print("AUC of the model:", area(scored))
    print("AUC of the user's mean alone:", area(test.withColumn("prediction", F.col("users_mean"))))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(os.path.abspath(sys.argv[1]))

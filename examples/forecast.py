"""Forecast how many ratings each genre gets next week, beside the last value.

    python examples/forecast.py FOLDER

FOLDER is MovieLens's ml-latest-small (GroupLens; Harper and Konstan 2015). The weeks from 2016 on
are the test.
"""

import os
import sys

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import sparktf

WEEKS, FIRST_TEST_WEEK = 26, 2400  # since 1970


def build():
    import keras

    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([WEEKS]), *layers])
    model.compile(keras.optimizers.Adam(0.003), "mae")
    return model


def weekly_counts(spark, folder):
    """Their logarithms, with a row for every week, since a window counts rows and not time."""
    read = spark.read.options(header=True, inferSchema=True, escape='"').csv
    ratings = read(f"{folder}/ratings.csv").join(read(f"{folder}/movies.csv"), "movieId")
    pairs = ratings.selectExpr("explode(split(genres, '[|]')) genre", "timestamp div 604800 week")
    weeks = pairs.selectExpr("explode(sequence(min(week), max(week))) week")
    grid = weeks.crossJoin(pairs.select("genre").distinct())
    counts = grid.join(pairs.groupBy("genre", "week").count(), ["genre", "week"], "left")
    return counts.fillna(0).select("genre", "week", F.log1p("count").alias("ratings"))


def main(folder):
    builder = SparkSession.builder.master("local[2]").config("spark.sql.shuffle.partitions", 2)
    spark = builder.getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    counts = weekly_counts(spark, folder)
    rows = sparktf.windows(counts, "ratings", "genre", "week", WEEKS, min_length=WEEKS).cache()
    is_test = F.col("week") >= FIRST_TEST_WEEK
    estimator = sparktf.KerasEstimator(
        build, features="ratings_window", labelCol="ratings", epochs=8, batchSize=256
    )
    scored = estimator.fit(rows.where(~is_test)).transform(rows.where(is_test))
    forecasts = {
        "the model": "prediction",
        "the last value": "element_at(ratings_window, -1)",
        "the window's mean": f"aggregate(ratings_window, 0d, (a, b) -> a + b) / {WEEKS}",
    }
    errors = scored.selectExpr([f"avg(abs({value} - ratings))" for value in forecasts.values()])
    for name, error in zip(forecasts, errors.first(), strict=True):
        print(f"Mean error of {name}:", error)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(os.path.abspath(sys.argv[1]))

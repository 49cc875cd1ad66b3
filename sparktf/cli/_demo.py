"""Driver: the main job in small, on generated data."""

from __future__ import annotations

import re
from typing import Any

from pyspark.sql import functions as F

import sparktf
from sparktf._platform import quiet, sessions

_SPARKS_GREETING = re.compile(
    "Using incubator modules|default log4j profile|Setting .*log level|To adjust logging level"
    "|WARN (NativeCodeLoader|Utils): "
)


def run() -> float:
    """Learn which points lie within a circle, and return the accuracy on fresh points."""
    with quiet.filtered_stderr(lambda line: _SPARKS_GREETING.search(line) is not None):
        spark = sessions.session(2)
    x, y = F.col("point")[0], F.col("point")[1]
    points = spark.range(0, 24_000, 1, 4).select(
        "id", F.array(F.randn(1), F.randn(2)).alias("point")
    )
    points = points.withColumn("inside", (x * x + y * y < 1.4).cast("int"))

    print("1. Converting 20,000 rows of a DataFrame.", flush=True)
    train = sparktf.make_spark_converter(points.where("id < 20000"))

    def fit() -> Any:
        import tensorflow as tf

        keras = tf.keras
        layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input([2]), *layers])
        model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
        batches = train.dataset(256, features="point", label="inside", shuffle=True)
        model.fit(batches, epochs=3, verbose=2)
        return model

    print("2. Training a Keras model on two workers.", flush=True)
    model = sparktf.MirroredStrategyRunner(num_slots=2).run(fit)

    print("3. Scoring 4,000 other rows back into a DataFrame.", flush=True)
    scored = sparktf.score(points.where("id >= 20000"), model, inputs="point").cache()
    scored.show(5, truncate=False)
    right = (F.round("prediction") == F.col("inside")).cast("int")
    return float(scored.agg(F.avg(right)).collect()[0][0])

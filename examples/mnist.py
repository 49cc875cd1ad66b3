"""Train on MNIST with 8 workers, and score the test set in Spark.

    python examples/mnist.py FOLDER

FOLDER holds the four gzipped IDX files of MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0).
"""

import gzip
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import sparktf


def read_idx(folder, name):
    def read(kind, header):
        data = gzip.decompress(Path(folder, f"{name}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    pixels = read("images-idx3", 16).reshape(-1, 784).astype("float32") / 255
    return pixels, read("labels-idx1", 8).astype("int32")


def main(folder, lake):
    for name in ("train", "t10k"):  # your own data would be in Parquet already
        pixels, digits = read_idx(folder, name)
        rows = pd.DataFrame({"id": range(len(digits)), "pixels": list(pixels), "digit": digits})
        rows.to_parquet(f"{lake}/{name}", row_group_size=5000)
    spark = (
        SparkSession.builder.master("local[8]").config("spark.driver.memory", "3g").getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    train_df, test_df = spark.read.parquet(f"{lake}/train"), spark.read.parquet(f"{lake}/t10k")

    train = sparktf.make_spark_converter(train_df.where("id < 57000"))
    valid = sparktf.make_spark_converter(train_df.where("id >= 57000"))

    def fit():
        layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input([784]), *layers])
        rate = keras.optimizers.schedules.CosineDecay(0.008, 4 * len(train) // 512)
        model.compile(
            keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        model.fit(
            train.dataset(512, features="pixels", label="digit", shuffle=True),
            validation_data=valid.dataset(512, features="pixels", label="digit"),
            epochs=4,
        )
        return model

    model = sparktf.MirroredStrategyRunner(num_slots=8).run(fit)

    scored = sparktf.score(test_df, model, inputs="pixels").drop("pixels").cache()
    guess = F.expr("array_position(prediction, array_max(prediction)) - 1")
    print("Test accuracy:", scored.agg(F.avg((guess == F.col("digit")).cast("int"))).first()[0])
    in_spark = np.array([row.prediction for row in scored.orderBy("id").collect()])
    print(
        "Largest difference from predict:", abs(in_spark - model.predict(pixels, verbose=0)).max()
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)

"""Scoring beside Spark's predict_batch_udf with `predict_on_batch`, warm.

python -m benchmarks.scoring
"""

import tempfile

import keras
import pyarrow as pa
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType

import sparktf
from benchmarks.measuring import drain, in_turns, record, report, session

PIXELS = ["transform(sequence(1, 784), i -> float(pmod(hash(id, i), 256) / 255)) x"]


def mlp(width):
    return keras.Sequential(
        [keras.Input([width]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    )


def no_model(columns):
    """What the JVM and Arrow cost."""
    nulls = F.arrow_udf(lambda *arrays: pa.nulls(len(arrays[0]), pa.float32()), "float")
    return nulls(*columns)


def peer(path, columns):
    def load():
        import keras

        return keras.models.load_model(path).predict_on_batch

    shapes = [[784]] if len(columns) == 1 else None
    udf = predict_batch_udf(
        load, return_type=ArrayType(FloatType()), batch_size=1024, input_tensor_shapes=shapes
    )
    return udf(*columns) if shapes else udf(F.struct(*columns))


def run(spark, folder, name, columns, width, rows):
    url, path = f"{folder}/{width}", f"{folder}/{width}.keras"
    spark.range(0, rows, 1, 2).selectExpr("id", *columns).write.parquet(url)
    df = spark.read.parquet(url).where(
        "id >= 0"
    )  # no plain scan, which `score` would read in place
    inputs = df.columns[1:]
    model = mlp(width)
    model.save(path)
    peers = df.withColumn("p", peer(path, inputs))
    # Each of ours is compared with the peer that gives the same columns.
    frames = {
        "peer": peers,
        "DataFrame": sparktf.score(df, model, inputs=inputs),
        "predict_udf": df.withColumn("p", sparktf.predict_udf(model)(*inputs)),
        "UDF with no model": df.withColumn("p", no_model(inputs)),
        "peer, ids": peers.select("id", "p"),
        "DataFrame, ids": sparktf.score(df, model, inputs=inputs, keep="id"),
        "files, ids": sparktf.score(url, model, inputs=inputs, keep="id"),
    }
    contenders = {who: lambda frame=frame: drain(frame) for who, frame in frames.items()}
    in_turns(contenders, 1)
    took = in_turns(contenders)
    for who, time in took.items():
        ratio = took["peer, ids" if "ids" in who else "peer"] / time
        report(f"{name}, {who}: {rows / time / 1000:.1f} thousand rows a second, {ratio:.2f}x")
    record(f"scoring {name} from Parquet", took["peer, ids"] / took["files, ids"])
    record(f"scoring {name} in a DataFrame", took["peer"] / took["DataFrame"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(session(), scratch, "784 floats", PIXELS, 784, 240_000)
        run(
            session(),
            scratch,
            "40 columns",
            [f"float(rand({i})) f{i}" for i in range(40)],
            40,
            1_200_000,
        )

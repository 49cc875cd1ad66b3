"""Scoring beside Spark's predict_batch_udf, warm.

python -m benchmarks.scoring
"""

import tempfile

import keras
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType

import sparktf
from benchmarks.measuring import drain, in_turns, report, session


def peer(path, method, columns):
    def load():
        import keras

        model = keras.models.load_model(path)
        return (
            (lambda x: model.predict(x, verbose=0))
            if method == "predict"
            else model.predict_on_batch
        )

    shapes = [[784]] if len(columns) == 1 else None
    udf = predict_batch_udf(
        load, return_type=ArrayType(FloatType()), batch_size=1024, input_tensor_shapes=shapes
    )
    return udf(*columns) if shapes else udf(F.struct(*columns))


def run(spark, folder, name, columns, width, rows):
    spark.range(0, rows, 1, 2).selectExpr(*columns).write.parquet(f"{folder}/{width}")
    df, path = spark.read.parquet(f"{folder}/{width}"), f"{folder}/{width}.keras"
    model = keras.Sequential(
        [keras.Input([width]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    )
    model.save(path)
    frames = {
        "score": sparktf.score(df, model, inputs=df.columns),
        "predict_udf": df.withColumn("p", sparktf.predict_udf(model)(*df.columns)),
        "peer with predict_on_batch": df.withColumn(
            "p", peer(path, "predict_on_batch", df.columns)
        ),
        "Arrow round trip": df.mapInArrow(lambda batches: batches, df.schema),
    }
    if width == 784:
        frames["peer with predict"] = df.withColumn("p", peer(path, "predict", df.columns))
    contenders = {who: lambda frame=frame: drain(frame) for who, frame in frames.items()}
    in_turns(contenders, 1)
    took = in_turns(contenders, 5)
    report(
        f"{name}, thousand rows a second: "
        + ", ".join(f"{who} {rows / t / 1000:.1f}" for who, t in took.items())
    )
    for ours in ("score", "predict_udf"):
        report(
            f"  {ours}: "
            + ", ".join(f"{took[who] / took[ours]:.2f}x {who}" for who in list(took)[2:])
        )


if __name__ == "__main__":
    pixels = ["transform(sequence(1, 784), i -> float(pmod(hash(id, i), 256) / 255)) x"]
    with tempfile.TemporaryDirectory() as scratch:
        run(session(), scratch, "784 floats", pixels, 784, 80_000)
        run(
            session(),
            scratch,
            "40 columns",
            [f"float(rand({i})) f{i}" for i in range(40)],
            40,
            600_000,
        )

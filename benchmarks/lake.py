"""A table read in place: scoring beside `predict_batch_udf`, and the first step beside a copy's.

python -m benchmarks.lake [score] [first_step]
"""

import functools
import sys
import tempfile

import keras

import sparktf
from benchmarks.measuring import drain, in_turns, report, session
from benchmarks.reading import WIDE
from benchmarks.scoring import PIXELS, mlp, peer


def score(spark, folder):
    model, path = mlp(784), f"{folder}/model.keras"
    model.save(path)
    for rows in (60_000, 600_000):
        spark.range(0, rows, 1, 2).selectExpr("id", *PIXELS).write.parquet(f"{folder}/{rows}")
        df = spark.read.parquet(f"{folder}/{rows}")
        udf = peer(path, ["x"])  # made once, so that its workers keep the model
        calls = {
            "peer": functools.partial(df.withColumn, "p", udf),
            "ours": functools.partial(sparktf.score, df, model, inputs="x"),
            "peer, ids": functools.partial(df.select, "id", udf),
            "ours, ids": functools.partial(sparktf.score, df, model, inputs="x", keep="id"),
        }
        contenders = {who: lambda call=call: drain(call()) for who, call in calls.items()}
        contenders |= {f"{who}, call": call for who, call in calls.items() if "ours" in who}
        in_turns(contenders, 1)
        took = in_turns(contenders)
        for kind in ("", ", ids"):
            ours, theirs = took[f"ours{kind}"], took[f"peer{kind}"]
            call = took[f"ours{kind}, call"]
            report(
                f"{rows} rows{kind}: {ours:.2f} s, of which the call {call:.2f}; "
                f"the peer {theirs:.2f} s; {theirs / ours:.2f}x"
            )


def first_step(spark, folder):
    spark.range(0, 20_000_000, 1, 20).selectExpr(*WIDE).write.saveAsTable(
        "wide", path=f"{folder}/t"
    )
    floats = [f"f{at}" for at in range(13)]

    def one_step(copy):
        options = {"cache_dir": f"{folder}/cache"} if copy else {"copy": False}
        train = sparktf.make_spark_converter(
            spark.table("wide").select(*floats, "label"), **options
        )

        def fit():
            inputs = {name: keras.Input([1], name=name) for name in floats}
            joined = keras.layers.Concatenate()(list(inputs.values()))
            model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(joined))
            model.compile("adam", "binary_crossentropy")
            rows = train.dataset(1024, features=floats, label="label", shuffle=True)
            model.fit(rows, steps_per_epoch=1, verbose=0)

        sparktf.MirroredStrategyRunner(num_slots=2).run(fit)
        train.delete()

    one_step(False)
    took = in_turns({"copy": lambda: one_step(True), "in place": lambda: one_step(False)})
    report(
        f"first step: {took['in place']:.1f} s in place, {took['copy']:.1f} s with a copy, "
        f"{took['in place'] / took['copy']:.2f}x"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["score", "first_step"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"score": score, "first_step": first_step}[part](session(), scratch)

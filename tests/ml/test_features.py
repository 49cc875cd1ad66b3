"""An estimator with Features and fitParams, from a table to an export."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyspark.ml import PipelineModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler

import sparktf
from sparktf import Features, KerasEstimator, KerasModel, Pad
from tests import sessions
from tests.programs import ROOT, run
from tests.serving import tables
from tests.stacks import on_both

WITHOUT_SPARKTF = """
import glob, json, sys
sys.modules.update(sparktf=None, pyspark=None)
import tensorflow as tf
served = tf.saved_model.load(sys.argv[1] + "/1").signatures
records = next(iter(tf.data.TFRecordDataset(glob.glob(sys.argv[1] + "/records/part-*")).batch(99)))
request = dict(age=tf.ones(1), kind=tf.constant(["b"]), seen=tf.ones([1, 1], "int64"))
found = served["examples"](examples=records), served["serving_default"](**request)
print(json.dumps([one["prediction"].numpy().tolist() for one in found]))
"""


def frame():
    return (
        sessions.session()
        .range(0, 60, 1, 1)
        .selectExpr(
            "float(nullif(id % 7, 3)) age",
            "nullif(char(97 + id % 3), 'c') kind",
            "if(id = 5, null, array_repeat(id, int(id % 4))) seen",
            "double(id % 10 = 0) label",
            "id >= 40 held",
        )
    )


def build(rate):
    model = keras.Sequential([keras.Input([6]), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(rate), "binary_crossentropy")
    return model


def features_of(df):
    kinds = sparktf.build_vocabulary(df, "kind")
    lookup = kinds.layer(keras, output_mode="one_hot")

    def prepare(row):
        parts = row["age"][:, None], lookup(row["kind"]), row["seen"]
        return tf.concat([tf.cast(part, "float32") for part in parts], 1) / 10

    fill = {"age": -1, "kind": kinds.unknown, "seen": [9]}
    pad = {"seen": Pad(2, -1, "left", truncate=True)}
    return Features(["age", "kind", "seen"], fill, pad, preprocess=prepare)


class Spoil(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.set_weights([weight + 50 for weight in self.model.get_weights()])


@pytest.mark.slow
@on_both
def test_from_a_table_to_an_export(tmp_path):
    df = frame()
    features = features_of(df)
    stop = keras.callbacks.EarlyStopping(restore_best_weights=True)
    estimator = KerasEstimator(
        build,
        modelParams={"rate": 0.0},
        features=features,
        fitParams={"class_weight": {0: 1, 1: 9}, "callbacks": [Spoil(), stop]},
        validationIndicatorCol="held",
        epochs=9,
        batchSize=40,
        numSlots=2,
    )
    estimator.save(str(tmp_path / "estimator"))
    fitted = KerasEstimator.load(str(tmp_path / "estimator")).fit(df)
    rows = df.collect()
    x = [
        [
            -1 if r.age is None else r.age,
            *(r.kind == kind for kind in (None, "a", "b")),
            *[-1, -1, *([9] if r.seen is None else r.seen)][-2:],
        ]
        for r in rows
    ]
    weights, bias = fitted.model.get_weights()
    want = 1 / (1 + np.exp(-(np.array(x) / 10 @ weights + bias)[:, 0]))
    losses = [
        -9 * np.log(p) if r.label else -np.log(1 - p) for r, p in zip(rows, want, strict=True)
    ]
    assert len(fitted.history["loss"]) == 2 and bias == 0
    assert fitted.history["loss"][0] == pytest.approx(np.mean(losses[:40]), rel=1e-4)

    fitted.save(str(tmp_path / "stage"))
    loaded = KerasModel.load(str(tmp_path / "stage"))
    scored = sparktf.score(df, loaded)
    np.testing.assert_allclose([row.prediction for row in scored.collect()], want, atol=1e-5)
    area = BinaryClassificationEvaluator(rawPredictionCol="prediction").evaluate(scored)
    assert area == pytest.approx(BinaryClassificationEvaluator().evaluate(fitted.transform(df)))

    sparktf.export(PipelineModel([loaded]), tmp_path / "1")
    sparktf.write_tfrecords(df, tmp_path / "records")
    printed = run("-c", WITHOUT_SPARKTF, tmp_path, cwd=tmp_path)
    examples, (request,) = json.loads(next(s for s in printed.splitlines() if s.startswith("[[")))
    np.testing.assert_allclose([*examples, request], [*want, want[1]], atol=1e-5)
    with pytest.raises(TypeError, match="VectorAssembler"):
        sparktf.export(PipelineModel([VectorAssembler(), loaded]), tmp_path / "2")


@pytest.mark.slow
def test_a_stage_gives_the_tensors_of_every_type(spark, tmp_path):
    table = tables.table(spark, 1)
    model, loss = tables.echo(table.inputs), {"name": "mse", "from_logits": False}
    stage = KerasModel._of(model, table.df, table.features, "real", {}, loss)
    stage.save(str(tmp_path / "stage"))
    rows = sparktf.score(table.df, KerasModel.load(str(tmp_path / "stage"))).collect()
    found = [[row[f"out{at}"] for row in rows] for at in range(len(table.want))]
    assert found == list(table.want.values())


@pytest.mark.slow
def test_a_null_never_reaches_an_evaluator(spark):
    """The stored model computes 2a + 3b + 1."""
    stage = KerasModel.load(str(ROOT / "tests/formats/keras-model-1"))
    df = spark.sql("values (array(1d, 1d), 6d), (null, 0d)").toDF("features", "label")
    with pytest.raises(Exception, match="null in 'features'.*handleInvalid") as raised:
        RegressionEvaluator().evaluate(stage.transform(df))
    assert "MatchError" not in str(raised.value)
    assert RegressionEvaluator().evaluate(stage.setHandleInvalid("skip").transform(df)) == 0
    kept = stage.setHandleInvalid("keep").transform(df)
    assert [row.prediction for row in kept.collect()] == [6, None]


def test_mistakes_fail_before_any_job():
    for options, said in [
        ({"fitParams": {"epochs": 3}}, "Set epochs"),
        ({"fitParams": {"class_weights": {}}}, "can hold only"),
        ({"fitParams": {"callbacks": [keras.callbacks.EarlyStopping()]}}, "no rows are held out"),
        ({"features": Features(["age"], pad={"seen": 2})}, "no column 'seen'"),
        ({"features": Features(["age"], fill=0), "fill": 1}, "Both the Features"),
        ({"handleInvalid": "drop"}, "must be one of"),
    ]:
        with pytest.raises(ValueError, match=said):
            KerasEstimator(build, **{"features": "age", **options}).fit(frame())


def test_pickled_features_name_only_public_paths():
    features = Features(["a", "b"], {"a": 1}, {"b": Pad(3, "x", "left")})
    data = pickle.dumps(features)
    assert pickle.loads(data) == features and b"._" not in data
    stored = (ROOT / "tests/formats/features-1.pickle").read_bytes()
    assert pickle.loads(stored) == features


@pytest.mark.slow
@on_both
def test_format_3_opens():
    """It fills with [5], pads to 3 with 1 on the left, doubles, and weighs by 1, 10 and 100."""
    df = sessions.session().sql("values (array(2L)), (null)").toDF("seen")
    stage = KerasModel.load(str(ROOT / "tests/formats/keras-model-3"))
    assert [row.prediction for row in stage.transform(df).collect()] == [422, 1022]

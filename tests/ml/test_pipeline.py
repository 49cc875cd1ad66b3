import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler

import sparktf
from sparktf.ml import KerasEstimator, KerasModel
from sparktf.ml._model import describe_loss
from tests.sessions import session
from tests.stacks import on_both

LOAD = """
import json, sys
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[1]").getOrCreate()
model = PipelineModel.load(sys.argv[1] + "/model")
rows = model.transform(spark.read.parquet(sys.argv[1] + "/rows")).orderBy("id").collect()
print(json.dumps([model.stages[-1].history, [row.probability.tolist() for row in rows]]))
"""


def build(rate=0.01):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    return model


@pytest.mark.slow
@on_both
def test_a_pipeline_fits_is_evaluated_and_loads_in_a_new_process(spark, tmp_path):
    df = spark.range(0, 400, 1, 1).selectExpr(
        "id", "randn(1) a", "randn(2) b", "id % 5 = 0 held", "id % 2 + 1d w"
    )
    df.selectExpr("*", "double(a > b) label").write.parquet(str(tmp_path / "rows"))
    df = spark.read.parquet(str(tmp_path / "rows"))
    estimator = KerasEstimator(build, weightCol="w", validationIndicatorCol="held", numSlots=2)
    pipeline = Pipeline(
        stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), estimator.setEpochs(4)]
    )
    fitted = pipeline.fit(df, {estimator.modelParams: {"rate": 0.2}})
    stage, scored = fitted.stages[-1], fitted.transform(df).cache()
    assert BinaryClassificationEvaluator().evaluate(scored) > 0.99
    assert MulticlassClassificationEvaluator(metricName="accuracy").evaluate(scored) > 0.95
    rows = scored.orderBy("id").toPandas()
    powers = np.exp(stage.model.predict(rows[["a", "b"]].to_numpy(), verbose=0))
    want = powers / powers.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(list(map(list, rows.probability)), want, atol=1e-5)
    losses = -np.log(want[np.arange(400), rows.label.astype(int)]) * rows.w
    assert stage.history["val_loss"][3] == pytest.approx(losses[rows.held].mean(), abs=1e-4)
    fitted.save(str(tmp_path / "model"))
    printed = subprocess.check_output(
        [sys.executable, "-c", LOAD, tmp_path], timeout=200, cwd=Path(__file__).parents[2]
    )
    history, probabilities = json.loads(printed.splitlines()[-1])
    assert history == stage.history
    np.testing.assert_allclose(probabilities, want, atol=1e-5)


def test_an_estimator_saves_and_refuses_mistakes(tmp_path):
    spark = session("local[1]")
    KerasEstimator(build, modelParams={"rate": 1}, epochs=3, labelCol="y").save(str(tmp_path / "e"))
    loaded = KerasEstimator.load(str(tmp_path / "e"))
    assert (loaded.getEpochs(), loaded.getModelParams(), loaded.getModelFn()) == (
        3,
        {"rate": 1},
        build,
    )
    with pytest.raises(sparktf.DataError, match="no column 'y'"):
        loaded.fit(spark.sql("select array(1) features"))
    with pytest.raises(sparktf.DataError, match="not a sparktf.ml.KerasModel"):
        KerasModel.load(str(tmp_path / "e"))


def test_format_1_opens_and_a_later_one_is_refused(tmp_path):
    """The stored model computes 2a + 3b + 1."""
    spark = session("local[1]")
    path = shutil.copytree(Path(__file__).parents[1] / "formats/keras-model-1", tmp_path / "m")
    scored = KerasModel.load(str(path)).transform(spark.sql("select array(1d, 10d) features"))
    assert scored.dtypes[-1] == ("prediction", "double") and scored.first().prediction == 33
    (metadata,) = (path / "metadata").glob("part-*")
    metadata.write_text(metadata.read_text().replace('"version":1', '"version":4'))
    with pytest.raises(sparktf.DataError, match="format version 4"):
        KerasModel.load(str(path))


def own_crossentropy(y, logits):
    return tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(y, logits.dtype), logits)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


LOGITS = keras.losses.BinaryCrossentropy(from_logits=True)
MEANINGS = {
    "several labels": (None, LOGITS, "labels", "auto", sigmoid),
    "a sigmoid under from_logits": ("sigmoid", LOGITS, "labels", "auto", lambda p: p),
    "an own loss on logits": (None, own_crossentropy, "labels", "auto", None),
    "the same, with a task": (None, own_crossentropy, "labels", "classification", sigmoid),
    "an own loss on a sigmoid": ("sigmoid", own_crossentropy, "labels", "auto", lambda p: p),
    "the same, on shares": ("sigmoid", own_crossentropy, "shares", "auto", None),
    "no probabilities": (None, "binary_crossentropy", "labels", "auto", "not between 0 and 1"),
}


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("name", MEANINGS)
def test_what_an_output_means_is_read_from_the_model(name):
    activation, loss, label, task, link = MEANINGS[name]
    df = session("local[1]").sql(
        "select array(2F, 1F) features, array(1, 0, 1) labels, array(.5, .2, .1) shares"
    )
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(3, activation, use_bias=False)])
    model.set_weights([np.array([[1, -2, 3], [0, 1, 1]])])
    model.compile("sgd", loss)
    stage = KerasModel._of(model, df, sparktf.Features("features"), label, {}, describe_loss(model))
    scored = stage.setTask(task).transform(df)
    output = model(np.array([[2.0, 1.0]])).numpy()[0]
    if isinstance(link, str):
        with pytest.raises(Exception, match=link):
            scored.collect()
    elif link is None:
        assert "probability" not in scored.columns and np.allclose(
            scored.first().prediction, output
        )
    else:
        row = scored.first()
        assert np.allclose(row.probability, link(output)) and row.prediction == [1, 0, 1]


@pytest.mark.slow
@on_both
def test_format_2_opens():
    """The stored model gives each of two labels the logit of its feature."""
    df = session("local[1]").sql("select array(-1d, 2d) features")
    row = (
        KerasModel.load(str(Path(__file__).parents[1] / "formats/keras-model-2"))
        .transform(df)
        .first()
    )
    assert np.allclose(row.probability, sigmoid(np.array([-1, 2]))) and row.prediction == [0, 1]

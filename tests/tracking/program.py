"""A driver that uses the MLflow server at the given URL, and checks what arrives there."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import sparktf
from tests.sessions import session

EPOCHS = 3
IS_KERAS_3 = tf.keras.Model.__module__.startswith("keras.")


def fit(rows, rate=0.1, explicit=False):
    import mlflow

    flavour = mlflow.keras if IS_KERAS_3 else mlflow.tensorflow
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(rate), "mse")
    data = rows.dataset(16, features="x", label="y", shuffle=True)
    callbacks = [flavour.MlflowCallback()] * explicit
    history = model.fit(data, epochs=EPOCHS, verbose=0, callbacks=callbacks)
    return history, mlflow.active_run() and mlflow.active_run().info.run_id


def with_a_run_of_its_own(rows, run_id):
    """As programs did before workers had the driver's run."""
    import mlflow

    found = fit(rows, explicit=True)
    with mlflow.start_run(run_id=run_id):
        mlflow.log_metric(f"rank {sparktf.context().rank}", 1)
    return found


def main(url):
    df = session("local[2]").range(64).selectExpr("array(id / 64) x", "id / 32 y").coalesce(1)
    runner = sparktf.MirroredStrategyRunner(num_slots=2)
    assert "mlflow" not in sys.modules
    import mlflow

    mlflow.set_tracking_uri(url)
    mlflow.set_experiment(f"on Keras 3: {IS_KERAS_3}")
    client, flavour = mlflow.MlflowClient(), mlflow.keras if IS_KERAS_3 else mlflow.tensorflow

    def assert_logged_once(run_id, history):
        found = sorted(client.get_metric_history(run_id, "loss"), key=lambda one: one.step)
        np.testing.assert_allclose([one.value for one in found], history.history["loss"], 1e-6)

    other = client.create_run(
        mlflow.get_experiment_by_name(f"on Keras 3: {IS_KERAS_3}").experiment_id
    )
    with mlflow.start_run() as run:
        history, seen = runner.run(with_a_run_of_its_own, rows=df, run_id=other.info.run_id)
        assert seen == run.info.run_id and client.get_run(seen).info.status == "RUNNING"
        assert_logged_once(seen, history)
        assert sorted(client.get_run(other.info.run_id).data.metrics) == ["rank 0", "rank 1"]

    flavour.autolog(registered_model_name=f"line-{IS_KERAS_3}")
    with mlflow.start_run() as run:
        history, seen = runner.run(fit, rows=df)
    assert_logged_once(run.info.run_id, history)
    assert len(client.search_model_versions(f"name = 'line-{IS_KERAS_3}'")) == 1
    want = np.ravel(history.model(np.arange(64)[:, None] / 64))
    scored = sparktf.score(df, f"models:/line-{IS_KERAS_3}/1", inputs="x")
    scored = scored.withColumn("udf", sparktf.predict_udf(f"runs:/{seen}/model")("x")).collect()
    np.testing.assert_allclose(
        [(row.prediction, row.udf) for row in scored], np.c_[want, want], atol=1e-5
    )
    with pytest.raises(sparktf.SparkTFError, match="cannot give models:/nothing/1"):
        sparktf.score(df, "models:/nothing/1")

    flavour.autolog(log_models=False)
    with mlflow.start_run() as run:
        results = runner.map(fit, [{"rate": rate} for rate in (0.1, 0.2, 0.3)], rows=df)
    below = f"tags.mlflow.parentRunId = '{run.info.run_id}'"
    runs = {one.info.run_name: one for one in client.search_runs([run.info.experiment_id], below)}
    for number, (history, _) in enumerate(results):
        assert runs[f"trial {number}"].info.status == "FINISHED"
        assert_logged_once(runs[f"trial {number}"].info.run_id, history)
    assert len(client.search_runs([run.info.experiment_id])) == 7
    print("all checked")


if __name__ == "__main__":
    main(sys.argv[1])

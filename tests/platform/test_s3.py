"""Against a real S3 server, SeaweedFS, on loopback."""

import shutil

import numpy as np
import pytest

import sparktf
from sparktf._platform import storage
from tests import s3, sessions
from tests.runner import resumable
from tests.serving.test_files import check_storage

pytestmark = pytest.mark.slow


@pytest.fixture
def env(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on PATH")
    with s3.server(tmp_path) as endpoint:
        variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": s3.KEY,
            "AWS_SECRET_ACCESS_KEY": s3.SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield variables


def test_rows_checkpoints_and_models_on_s3(spark, env, tmp_path):
    import keras

    local = resumable.table(tmp_path / "rows")
    storage.write_bytes("s3://lake/a b/day=1/part.parquet", (tmp_path / "rows").read_bytes())
    storage.write_bytes("s3://lake/a b/_SUCCESS", b"")
    rows = sparktf.make_spark_converter("s3a://lake/a b/")

    def on_step(worker, step):
        if (worker.attempt, step) == (0, 13):
            resumable.die()

    def train():
        found = resumable.train(local), resumable.train(rows, on_step)
        resumable.build(keras).save("s3://lake/model.keras")
        return found

    runner = sparktf.MirroredStrategyRunner(
        num_slots=1, env=env, max_restarts=1, checkpoint_dir="s3://lake/saved"
    )
    resumable.assert_same(*runner.run(train))
    scored = sparktf.score(spark.sql("select array_repeat(1f, 4)"), "s3a://lake/model.keras")
    assert scored.first().prediction == pytest.approx(
        resumable.build(keras)(np.ones((1, 4))).numpy()[0, 0], abs=1e-5
    )

    rows.delete()
    assert storage.exists("s3://lake/a b/day=1/part.parquet")
    storage.remove("s3://lake/a b/day=1/part.parquet")
    with pytest.raises(sparktf.DataError, match="day=1/part.parquet is missing"):
        rows.dataset(4)


def test_exports_and_keras_files(env):
    check_storage("s3://lake/models")


def test_tfrecord_files_too_large_to_copy_are_uploaded_again(env, monkeypatch):
    spark = sessions.session("local[2]", {f"spark.executorEnv.{n}": v for n, v in env.items()})
    monkeypatch.setattr("sparktf.io._tfrecords._write._LARGEST_COPY", 1000)
    df = spark.range(0, 400, 1, 2).where("id < 203")  # one file above that, and one below
    sparktf.write_tfrecords(df, "s3://lake/records")
    sizes = [file.size for file in storage.list_files("s3://lake/records").values()]
    assert len(sizes) == 3 and sum(size > 1000 for size in sizes) == 1
    assert sorted(sparktf.read_tfrecords("s3://lake/records").collect()) == df.collect()

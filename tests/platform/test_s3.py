"""Against a real S3 server, SeaweedFS, on loopback."""

import itertools
import shutil

import numpy as np
import pyarrow as pa
import pytest

import sparktf
from sparktf._platform import paths, storage
from sparktf.io._parquet._source import to_parquet_bytes
from tests import s3, sessions
from tests.runner import resumable
from tests.serving.test_files import check_storage, doubling

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on PATH")
    with s3.server(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def proxy(endpoint):
    with s3.proxy(endpoint) as started:
        yield started


@pytest.fixture
def env(endpoint, monkeypatch):
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": s3.KEY,
        "AWS_SECRET_ACCESS_KEY": s3.SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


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


def through(proxy, **more):
    """Hadoop's settings, for a server that only the proxy leads to."""
    values = {"proxy.host": "127.0.0.1", "proxy.port": proxy.server_port, **more}
    return {f"fs.s3a.{name}": str(value) for name, value in values.items()}


def test_throttling_resets_and_stalls_are_waited_out(spark, env, proxy):
    faults = {"PUT": [503] * 6, "HEAD": ["reset"] * 2, "GET": ["stall", 503, "reset"]}
    proxy.fault = lambda method, path: faults[method].pop() if faults.get(method) else None
    with sessions.configured(spark, through(proxy)):
        storage.write_bytes(url := paths.to_url("s3://lake/patient"), b"whole")
        assert storage.read_bytes(url) == b"whole" and not any(faults.values())
        storage.write_bytes("s3://lake/tiny", to_parquet_bytes(pa.table({"id": [1, 2]})))
        proxy.busy += b" " * 999  # longer than any read
        answers = itertools.cycle([None, 503, None, None, None, 503, None])
        proxy.fault = lambda method, path: next(answers) if method == "GET" else None
        rows = sparktf.make_spark_converter("s3://lake/tiny")
        for _ in range(3):
            assert next(iter(rows.dataset(2, features="id"))).numpy().tolist() == [1, 2]


def test_a_longer_outage_restarts_the_run(spark, env, proxy, tmp_path):
    local = resumable.table(tmp_path / "rows")
    storage.write_bytes("s3://lake/outage/part.parquet", (tmp_path / "rows").read_bytes())
    rows, down = sparktf.make_spark_converter("s3://lake/outage"), tmp_path / "down"
    proxy.fault = lambda method, path: 503 if method == "GET" and down.exists() else None

    def train():
        down.unlink() if (attempt := sparktf.context().attempt) else down.touch()
        return resumable.train(rows), resumable.train(local), attempt

    with sessions.configured(spark, through(proxy, **{"retry.limit": 0})):
        *found, attempt = sparktf.MirroredStrategyRunner(num_slots=1, env=env, max_restarts=1).run(
            train
        )
    resumable.assert_same(*found)
    assert attempt == 1


def test_nothing_is_written_without_the_encryption_that_spark_asks_for(spark, env):
    with sessions.configured(spark, {"fs.s3a.encryption.algorithm": "SSE-KMS"}):
        for write in (
            sparktf.Vocabulary.from_ids([1]).save,
            lambda url: sparktf.write_tfrecords(spark.range(1), url),
            lambda url: sparktf.save_model(doubling(), url),
            lambda url: sparktf.MirroredStrategyRunner(num_slots=1, checkpoint_dir=url).run(int),
        ):
            with pytest.raises(sparktf.ClusterError, match="SSE-KMS, and sparktf cannot encrypt"):
                write("s3://lake/secret")
    assert not storage.list_files(paths.to_url("s3://lake/secret"))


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

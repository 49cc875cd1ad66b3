"""The driver program of test_yarn.py. It notes how each of its scenarios ended."""

import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from pyspark.sql import SparkSession

import sparktf
from sparktf._platform import storage
from tests import s3
from tests.deploy import main_job
from tests.runner import resumable

Runner = sparktf.MirroredStrategyRunner
# The same few folders: with no host, with no scheme, relative to the user's home, and on S3.
FOLDERS = ["hdfs:///data/a", "/data/b [1]", "relative", "s3a://lake/c d"]


def files(spark, folder):
    """As Hadoop's own client sees them."""
    path = spark._jvm.org.apache.hadoop.fs.Path(folder)
    listing, names = path.getFileSystem(spark._jsc.hadoopConfiguration()).listFiles(path, True), []
    while listing.hasNext():
        names.append(listing.next().getPath().getName())
    return names


def rows_on_hdfs(spark, folder):
    with tempfile.TemporaryDirectory() as local:
        resumable.table(f"file://{local}/rows")
        storage.write_bytes(f"hdfs://{folder}/rows.parquet", Path(local, "rows").read_bytes())
    return sparktf.make_spark_converter(folder)


def doctor_passes(spark, root):
    report = sparktf.doctor(spark, num_slots=2, timeout=200)
    assert report and "/user/analyst/.sparktf" in str(report), str(report)


def tables_vocabularies_and_tfrecords(spark, root):
    df = main_job.rows(spark).selectExpr("id", "id % 2 odd").coalesce(1)
    vocabulary = sparktf.build_vocabulary(df, "id")
    for folder in FOLDERS:
        df.write.partitionBy("odd").parquet(f"{folder}/table")
        cached = sparktf.make_spark_converter(df, cache_dir=f"{folder}/cache")
        assert any(name.endswith(".parquet") for name in files(spark, f"{folder}/cache"))
        for rows in (cached, sparktf.make_spark_converter(f"{folder}/table")):
            (batch,) = rows.dataset(200).as_numpy_iterator()
            found = sorted(zip(batch["id"], batch["odd"], strict=True))
            assert found == [(n, n % 2) for n in range(101)]
        cached.delete()
        vocabulary.save(f"{folder}/vocabulary")
        assert files(spark, f"{folder}/vocabulary")
        loaded = sparktf.Vocabulary.load(f"{folder}/vocabulary")
        assert {r["index"] - r.id for r in loaded.encode(df, "id", "index").collect()} == {1}
        sparktf.write_tfrecords(df, f"{folder}/records")
        assert len(files(spark, f"{folder}/records")) == 2
        assert sorted(sparktf.read_tfrecords(f"{folder}/records").collect()) == sorted(df.collect())


def tables_are_read_in_place(spark, root):
    from tests.lake import tables

    rows = spark.range(0, 40, 1, 1).selectExpr("id", "array(float(id), 0.5F) x", "id % 2 odd")
    for folder in ("hdfs:///data/in place", "s3a://lake/in place"):
        rows.write.partitionBy("odd").parquet(folder)
        df = spark.read.parquet(folder).where("odd = 1")
        assert tables.check(df)
        tables.check_scores(df)


def a_model_is_saved_where_spark_would_look(spark, root):
    def save():
        import keras

        model = keras.Sequential(
            [keras.Input([1], name="x"), keras.layers.Dense(1, None, False, "ones")]
        )
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.fit(
            np.ones(2), np.ones(2), verbose=0, callbacks=[keras.callbacks.CSVLogger("log.csv")]
        )
        with tempfile.TemporaryDirectory() as folder:
            for path in ("m.keras", f"{folder}/m.keras"):
                model.save(path)
                assert keras.models.load_model(path).count_params() == 1
        return folder

    folder = Runner(num_slots=1).run(save)
    assert files(spark, "m.keras") + files(spark, "log.csv") == ["m.keras", "log.csv"]
    assert not storage.exists(f"hdfs://{folder}")
    assert sparktf.score(spark.sql("select array(2F) x"), "m.keras").first().prediction == 2


def refusals_are_short_and_a_bare_path_is_never_local(spark, root):
    with pytest.raises((sparktf.SparkTFError, OSError), match="(?i)permission") as raised:
        sparktf.make_spark_converter(main_job.rows(spark), cache_dir="hdfs:///forbidden")
    assert len(str(raised.value)) < 900 and "\tat " not in str(raised.value)
    with pytest.raises(sparktf.DataError, match="hdfs://.*/data/missing"):
        sparktf.make_spark_converter("/data/missing")
    assert len(resumable.table(f"file://{root}/local rows")) == 157
    with pytest.raises(sparktf.DataError, match="hdfs://.*/local rows"):
        sparktf.make_spark_converter(root / "local rows")


def a_killed_container_with_checkpoints_on_s3_and_curves_on_hdfs(spark, root):
    def on_step(worker, step):
        if (worker.attempt, worker.rank, step) == (0, 1, 15):
            next(p for p in psutil.Process().parents() if p.name() == "java").kill()
            time.sleep(60)

    def train(train):
        print("A careless line with", s3.SECRET)
        want = resumable.train(rows)
        found, model = resumable.train(rows, on_step), main_job.fit(train)
        for url in ("hdfs:///data/model.keras", "s3a://lake/model.keras"):
            model.save(url)
        model.export("hdfs:///data/exported", verbose=False)
        return found, want, sparktf.context().attempt, model

    rows, df = rows_on_hdfs(spark, "/data/rows"), main_job.rows(spark)
    options = {"checkpoint_dir": "s3a://lake/run", "tensorboard": "hdfs:///data/curves"}
    runner = Runner(num_slots=2, max_restarts=1, checkpoint_every=4, **options)
    found, want, attempt, model = runner.run(train, train=sparktf.make_spark_converter(df))
    resumable.assert_same(found, want)
    assert attempt == 1 and files(spark, "s3a://lake/run")
    assert any("tfevents" in name for name in files(spark, "/data/curves"))
    model.save(root / "local.keras")
    saved = ("/data/model.keras", "s3a://lake/model.keras", "hdfs:///data/exported")
    for path in (*saved, root / "local.keras"):
        main_job.check(df, path)
    for url in ("hdfs:///data/to-score", "s3a://lake/to-score"):
        df.write.mode("overwrite").parquet(url)
        main_job.check(url, model, keep="id")


def pipeline_stages(spark, root):
    import keras

    def build():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    df = main_job.rows(spark).selectExpr("id", "x features", "y label")
    fitted = sparktf.KerasEstimator(build, epochs=1, numSlots=1).fit(df)
    want = sorted(fitted.transform(df).collect())
    for folder in ("/data/stage", "s3a://lake/stage"):
        fitted.save(folder)
        assert sorted(sparktf.KerasModel.load(folder).transform(df).collect()) == want


def many_models(spark, root):
    main_job.check_many_models(main_job.rows(spark))


def a_second_attempt_of_the_application(spark, root):
    """With room for fewer slots than it asks for, checkpoints on HDFS and curves on S3."""
    driver, is_first = psutil.Process().ppid(), not (root / "killed").exists()

    def on_step(worker, step):
        if is_first and worker.is_chief and step == 15:
            (root / "killed").touch()
            psutil.Process(driver).kill()
            time.sleep(60)

    def train():
        want = resumable.train(rows)
        assert sys.prefix.endswith("environment"), sys.prefix
        return resumable.train(rows, on_step), want, sparktf.context().world_size

    rows = rows_on_hdfs(spark, f"/data/rows {is_first}")
    options = {"checkpoint_dir": "hdfs:///data/run", "tensorboard": "s3a://lake/curves"}
    runner = Runner(num_slots=4, min_slots=1, checkpoint_every=4, **options)
    found, want, workers = runner.run(train)
    resumable.assert_same(found, want, 1e-5)
    assert not is_first and workers < 4
    assert any("tfevents" in name for name in files(spark, "s3a://lake/curves"))


IN_CLIENT_MODE = [
    tables_vocabularies_and_tfrecords,
    tables_are_read_in_place,
    a_model_is_saved_where_spark_would_look,
    refusals_are_short_and_a_bare_path_is_never_local,
    a_killed_container_with_checkpoints_on_s3_and_curves_on_hdfs,
    pipeline_stages,
    many_models,
    doctor_passes,
]


def main(folder, names):
    session, ended = SparkSession.builder.getOrCreate(), {}
    for name in names:
        began = time.monotonic()
        try:
            globals()[name](session, Path(folder))
            ended[name] = "well"
        except BaseException:
            ended[name] = traceback.format_exc()
        print(f"{name} took {time.monotonic() - began:.0f} s")
    Path(folder, "ended.json").write_text(json.dumps(ended))
    session.stop()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

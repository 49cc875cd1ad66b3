import datetime
import importlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import sparktf
from sparktf._models._pickling import from_bytes, to_bytes
from sparktf._platform import devices, jobs
from sparktf.scoring._executor import _predictor
from tests.sessions import session

both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
X = np.random.RandomState(0).randn(7, 4).astype("float32")
BIG = 2**53 + 1


@pytest.fixture
def spark():
    """Few Python workers, since each imports TensorFlow."""
    return session("local[1]")


@pytest.fixture
def rows(spark):
    return spark.createDataFrame(list(enumerate(X.tolist())), "id int, x array<float>")


def mlp(k, outputs=3):
    return k.Sequential(
        [k.Input([4], name="x"), k.layers.Dense(5, "tanh"), k.layers.Dense(outputs)]
    )


def values(df, column="prediction"):
    return [row[column] for row in df.orderBy("id").collect()]


def close(found, want):
    np.testing.assert_allclose(found, want, atol=1e-5)


def export(path, function, *specs):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=specs)
    tf.saved_model.save(module, str(path), {"serving_default": module.serve})
    return path


@pytest.mark.parametrize(
    "k", [keras, pytest.param(tf_keras, marks=pytest.mark.slow)], ids=["keras", "tf_keras"]
)
def test_every_form_of_a_model_gives_predicts_values(k, rows, tmp_path):
    model = mlp(k)
    model.save(str(tmp_path / "m.keras"))
    model.save(str(tmp_path / "m.h5"))
    model.export(str(tmp_path / "exported"))
    forms = [model, tmp_path / "m.keras", (tmp_path / "m.h5").as_uri(), str(tmp_path / "exported")]
    scored = rows.repartition(9)  # with empty partitions, and batches of one row
    for at, form in enumerate(forms):
        scored = sparktf.score(scored, form, inputs="x", output=f"p{at}", batch_size=at + 1)
    scored = scored.withColumn("udf", sparktf.predict_udf(model)("x"))
    assert scored.dtypes[:3] == [("id", "int"), ("x", "array<float>"), ("p0", "array<float>")]
    for found in zip(*(row[2:] for row in scored.orderBy("id").collect()), strict=True):
        close(found, model.predict(X, verbose=0))


def test_scalars_vectors_nulls_and_fill(spark):
    model, names = mlp(keras, 1), ["a b", "c.d", "e`f", "select"]
    data = [(i, *x, Vectors.sparse(4, dict(enumerate(x)))) for i, x in enumerate(X.tolist())]
    df = spark.createDataFrame([*data, (7, None, 0.0, 0.0, 0.0, None)], ["id", *names, "v"])
    want = model.predict(np.vstack([X, [9, 0, 0, 0]]), verbose=0)[:, 0]
    udf = sparktf.predict_udf(model)
    scored = sparktf.score(df, model, inputs=names)
    scored = sparktf.score(scored, model, inputs="v", output="vector")
    scored = sparktf.score(scored, model, inputs=names, output="filled", fill={"a b": 9})
    quoted = ["`" + name.replace("`", "``") + "`" for name in names]
    scored = scored.withColumns({"udf": udf(*quoted), "udf_vector": udf("v")}).cache()
    assert scored.columns[:6] == df.columns and dict(scored.dtypes)["prediction"] == "double"
    for column in ("prediction", "vector", "udf", "udf_vector"):
        *found, last = values(scored, column)
        close(found, want[:7])
        assert last is None
    close(values(scored, "filled"), want)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("ansi", ["true", "false"])
def test_arrays_from_files_keep_their_rows_order_and_pruning(spark, ansi, in_place, tmp_path):
    model, data = mlp(keras), [(0, None, None), *((i + 1, [], x) for i, x in enumerate(X.tolist()))]
    df = spark.createDataFrame(data, "id int, `a.b` array<int>, x array<float>")
    df.withColumn("day", F.lit(1)).write.partitionBy("day").parquet(str(tmp_path / "rows"))
    before = spark.conf.get("spark.sql.ansi.enabled")
    spark.conf.set("spark.sql.ansi.enabled", ansi)
    reader = spark.read if in_place else spark.read.option("datetimeRebaseMode", "corrected")
    try:
        scored = sparktf.score(reader.parquet(str(tmp_path / "rows")), model).where("day = 1")
        first, *others = scored.collect()
    finally:
        spark.conf.set("spark.sql.ansi.enabled", before)
    assert tuple(first) == (0, None, None, 1, None)
    close([row.prediction for row in others], model(X))
    plan = scored._jdf.queryExecution().executedPlan().toString()
    # Without Arrow UDFs, Spark cannot move a filter ahead of the model.
    assert ("PartitionFilters: [isnotnull(day" in plan) == hasattr(F, "arrow_udf")
    assert "ColumnarToRow" in plan.splitlines()[-2] and ("row_index" in plan) == in_place
    # There Spark also leaves the other columns to the tasks, and its scan gives only places.
    reads_input = re.search(r"FileScan parquet \[[^\]]*\bx#", plan) is not None
    assert reads_input == (not in_place or hasattr(F, "arrow_udf"))


@both
def test_several_inputs_and_outputs_strings_and_images(k, spark):
    word, image = k.Input([1], dtype="string", name="word"), k.Input([2, 2, 1], name="image")
    index = k.layers.StringLookup(vocabulary=["é", "a\nb"])(word)
    parts = [k.layers.Flatten()(part) for part in (k.layers.Embedding(3, 2)(index), image)]
    hidden = k.layers.Concatenate()(parts)
    model = k.Model([word, image], [k.layers.Dense(n, name=f"out{n}")(hidden) for n in (2, 1)])
    words = ["é", "a\nb", "", "x", "é", "y", "z"]
    data = [(i, words[i], x.tolist(), x.reshape(2, 2).tolist()) for i, x in enumerate(X)]
    schema = "id int, word string, image array<float>, square array<array<double>>"
    df = spark.createDataFrame([*data, (7, None, [0.0] * 4, None)], schema)
    want = model([tf.constant(words)[:, None], tf.reshape(X, [-1, 2, 2, 1])])
    udf = sparktf.predict_udf(model)
    assert udf.inputs == ["word", "image"]
    scored = sparktf.score(df, model)
    scored = sparktf.score(scored, model, inputs={"image": "square", "word": "word"}, output="b")
    *found, last = scored.withColumn("u", udf("word", "image")).orderBy("id").collect()
    for read in (lambda r, n: r[n], lambda r, n: r[f"b_{n}"], lambda r, n: r.u[n]):
        close([read(row, "out2") for row in found], want[0])
        close([read(row, "out1") for row in found], want[1][:, 0])
    assert last.out1 is last.b_out2 is last.u is None


def test_large_ids_dates_and_times_beside_nulls(spark, tmp_path):
    same = export(tmp_path / "one", lambda v: v, tf.TensorSpec([None], tf.int64))
    pair = export(tmp_path / "two", lambda v: v[:, 0], tf.TensorSpec([None, 2], tf.int64))
    moment = datetime.datetime(2020, 6, 1, tzinfo=datetime.timezone.utc)
    data = [
        (0, BIG, [BIG, 1], moment, datetime.date(9999, 12, 31)),
        (1, None, [1, None], None, None),
    ]
    df = spark.createDataFrame(
        data, "id int, n long, ns array<long>, t timestamp, d date"
    ).coalesce(1)
    spark.conf.set("spark.sql.session.timeZone", "Asia/Kolkata")
    try:
        wanted = {"n": BIG, "ns": BIG, "t": int(moment.timestamp()) * 10**6, "d": 2932896}
        for column, want in wanted.items():
            model = pair if column == "ns" else same
            scored = sparktf.score(df, model, inputs=column)
            scored = scored.select(
                "id", "prediction", sparktf.predict_udf(model)(column).alias("u")
            )
            assert values(scored) == values(scored, "u") == [want, None]
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    spark.udf.register("same", sparktf.predict_udf(same))
    assert values(df.selectExpr("id", "same(coalesce(n, 0)) prediction")) == [BIG, 0]
    with pytest.raises(Exception, match="pandas has rounded ids"):
        df.selectExpr("same(n)").collect()


def test_ragged_and_open_lengths_are_never_padded(spark, tmp_path):
    lists = [[1, 2], [], [3], [0, 1, 2], [2, 2]]
    df = spark.createDataFrame(list(enumerate(lists)), "id int, items array<long>")
    spec = tf.RaggedTensorSpec([None, None], tf.int64)
    ragged = export(tmp_path / "ragged", lambda items: items * 2, spec)
    assert values(sparktf.score(df, ragged, inputs="items")) == [[2 * n for n in r] for r in lists]
    layers = [keras.layers.Embedding(4, 2), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input([None], dtype="int32"), *layers])
    found = values(sparktf.score(df.where("id != 1"), model, inputs="items"))
    close(found, [model(np.array([row]))[0] for row in lists if row])


@both
def test_a_subclassed_model_gets_what_the_converter_gave_it(k, spark):
    class Tower(k.Model):
        def __init__(self):
            super().__init__()
            self.lookup = k.layers.IntegerLookup(vocabulary=[BIG, BIG - 1])
            self.table = k.layers.Embedding(3, 2)

        def call(self, row):
            return (
                self.table(self.lookup(row["user"])) * row["s"]["w"][:, None]
                + tf.reduce_sum(row["seen"], 1)[:, None]
            )

    data = [(i, BIG - i, (float(i + 1),), [1.0] * i) for i in range(3)]
    df = spark.createDataFrame(data, "id int, user long, s struct<w: double>, seen array<double>")
    model, (batch,) = Tower(), sparktf.make_spark_converter(df).dataset(3, features=df.columns[1:])
    want = model(batch)
    close(values(sparktf.score(df, model, inputs=df.columns[1:])), want)


@both
def test_a_udf_of_a_subclassed_model(k, rows):
    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.out = k.layers.Dense(2)

        def call(self, x):
            return self.out(x)

    model = Net()
    want = model(X)
    close(values(rows.withColumn("prediction", sparktf.predict_udf(model)("x"))), want)


def test_signatures_and_a_fixed_batch_size(rows, tmp_path):
    module = tf.Module()
    module.a = tf.function(lambda x: x + 1, input_signature=[tf.TensorSpec([3, 4])])
    module.b = tf.function(
        lambda x: {"low": x[:, 0], "text": tf.as_string(x[:, 0] > 0)},
        input_signature=[tf.TensorSpec([None, 4])],
    )
    tf.saved_model.save(module, str(tmp_path), {"a": module.a, "b": module.b})
    close(values(sparktf.score(rows, tmp_path, signature="a")), X + 1)
    scored = sparktf.score(rows, tmp_path, signature="b", output={"text": "sign"})
    assert values(scored, "sign") == [str(x > 0).lower() for x in X[:, 0]]
    with pytest.raises(ValueError, match=r"no signature 'serving_default'. It has \['a', 'b'\]"):
        sparktf.score(rows, tmp_path)


def test_a_udf_keeps_its_version_and_each_process_loads_it_once(spark, tmp_path):
    def counter(start):
        module = tf.Module()
        module.calls = tf.Variable(start)
        module.serve = tf.function(
            lambda x: x * 0 + module.calls.assign_add(1),
            input_signature=[tf.TensorSpec([None], tf.int32)],
        )
        tf.saved_model.save(module, str(tmp_path), module.serve)
        return sparktf.predict_udf(tmp_path)

    def share(batches):
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        return os.getpid(), threads if _predictor._models else 1

    first, second, df = counter(0), counter(100), spark.range(0, 16, 1, 16)
    shutil.rmtree(tmp_path)
    calls = [row[0] for row in df.select(first("id")).collect()]
    workers = dict(jobs.collect(df, share))
    assert max(calls) <= 16 and 1 <= calls.count(1) <= len(workers) < 16
    assert set(workers.values()) == {1}
    assert df.limit(1).select(second("id")).collect()[0][0] > 100


def test_the_cache_drops_the_model_used_least_recently(tmp_path):
    from sparktf.scoring._driver import _tracing

    model = _tracing.to_servable(export(tmp_path, lambda x: x, tf.TensorSpec([None])))
    loaded = []
    for digest in "abcdaeab":
        _predictor.loaded_endpoint(
            digest, model.endpoint, lambda d=digest: loaded.append(d) or model.archive
        )
    assert "".join(loaded) == "abcdeb"


def test_structured_streaming(spark, rows, tmp_path):
    model = mlp(keras)
    rows.write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(rows.schema).parquet(str(tmp_path / "in"))
    scored = sparktf.score(stream, model).withColumn("u", sparktf.predict_udf(model)("x"))
    query = (
        scored.writeStream.format("memory").queryName("scored").trigger(availableNow=True).start()
    )
    assert query.awaitTermination(120)
    for column in ("prediction", "u"):
        close(values(spark.table("scored"), column), model(X))


def test_mistakes_fail_on_the_driver_with_expected_and_found(rows):
    from sparktf.scoring._driver import _tracing

    model = _tracing.to_servable(mlp(keras))
    df = rows.withColumns({"short": F.slice("x", 1, 3), "text": F.lit("a")})
    expected = r"expects 'x' \(float32, shape \(None, 4\)\), and found "
    for options, message in [
        ({"inputs": "xx"}, "no column 'xx'. Did you mean 'x'"),
        ({"inputs": "short"}, expected + "an array of 3 in column 'short'"),
        ({"inputs": "text"}, expected + "column 'text' of the type string"),
        ({"inputs": "id"}, expected + "column 'id' of the type int32"),
        ({"inputs": ["id", "id"]}, expected + "2 columns"),
        ({"inputs": {"y": "x"}}, r"takes 'x'.*names \['y'\]"),
        ({"output": "ID"}, "column 'ID' already"),
        ({"fill": {"x": "zero"}}, "does not fit"),
    ]:
        with pytest.raises(sparktf.DataError, match=message):
            sparktf.score(df, model, **options)
    with pytest.raises(sparktf.DataError, match="no column is named 'x'"):
        sparktf.score(df.drop("x"), model)
    with pytest.raises(sparktf.DataError, match="2 columns"):
        sparktf.predict_udf(model)("id", "id")


@both
@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_code_in_a_file_runs_only_when_asked(k, suffix, rows, tmp_path):
    path = str(tmp_path / f"m.{suffix}")
    k.Sequential(
        [k.Input([4], name="x"), k.layers.Lambda(lambda x: x * 2, output_shape=(4,))]
    ).save(path)
    with pytest.raises(sparktf.SparkTFError, match="safe_mode=False"):
        sparktf.score(rows, path)
    close(values(sparktf.score(rows, path, safe_mode=False)), X * 2)
    os.truncate(path, 200)
    with pytest.raises(sparktf.SparkTFError, match="is damaged"):
        sparktf.predict_udf(path)


def test_a_tasks_gpu_is_found_among_the_visible_ones():
    assert devices.gpu_position("1", []) == devices.gpu_position("1", ["4", "6"]) == 1
    assert devices.gpu_position("MIG-b", ["MIG-a", "MIG-b"]) == 1
    with pytest.raises(sparktf.ClusterError, match="GPU-c"):
        devices.gpu_position("GPU-c", ["GPU-a"])


@both
def test_exporting_is_quiet_and_leaves_other_threads_their_output(k, rows, capsys, monkeypatch):
    kind = type(k.export.ExportArchive())
    write_out = kind.write_out

    def midway(*arguments, **options):
        with ThreadPoolExecutor() as pool:
            pool.submit(print, "from another thread").result()
        write_out(*arguments, **options)

    monkeypatch.setattr(kind, "write_out", midway)
    sparktf.score(rows, mlp(k), inputs="x", check_shapes=False)
    assert capsys.readouterr().out == "from another thread\n"
    assert k.utils.is_interactive_logging_enabled()


def test_a_udf_on_a_named_array_is_the_udf_on_its_column(spark, tmp_path):
    """A name takes a faster way through Spark."""
    given = keras.Input([None])
    udf = sparktf.predict_udf(keras.Model(given, given * 3 - given))
    arrays = [[0.5, 2.0], [2.0**-100], [], None, [1.0, None]]
    spark.createDataFrame(list(enumerate(arrays)), "id int, x array<float>").write.parquet(
        str(tmp_path / "rows")
    )
    df = spark.read.parquet(str(tmp_path / "rows")).coalesce(1)
    for wrapped in (lambda column: column, F.struct):
        by_name, by_column = (df.select(wrapped(udf(x))).schema for x in ("x", F.col("x")))
        assert wrapped is F.struct or by_name == by_column
        assert by_name[0].dataType == by_column[0].dataType
    want = [(np.float32(row) * 2).tolist() for row in arrays[:3]] + [None, None]
    for x in ("x", F.col("x")):
        assert values(df.withColumn("prediction", udf(x))) == want
    endless = spark.createDataFrame([([float("inf"), 1.0],)], "x array<float>")
    np.testing.assert_equal(endless.select(udf("x")).first()[0], [np.nan, 2.0])


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
def test_a_recurrent_model_traced_beside_a_gpu_runs_on_a_cpu(spark, kind, monkeypatch):
    layer = keras.layers.Bidirectional(kind(2))
    model = keras.Sequential([keras.Input([4]), keras.layers.Reshape([4, 1]), layer])
    want = model(X).numpy()
    backend = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(backend, "_is_gpu_available", lambda: True)
    traced = tf.function(model).get_concrete_function(X).graph.get_operations()
    assert any("Cudnn" in op.type for op in traced)
    df = spark.createDataFrame([(row,) for row in X.tolist()], "x array<float>")
    found = [row.prediction for row in sparktf.score(df, model, inputs="x").collect()]
    np.testing.assert_allclose(found, want, atol=1e-6)
    assert layer.forward_layer.use_cudnn == "auto"


def test_the_driver_starts_tensorflow_with_growing_gpu_memory(monkeypatch):
    class Reads:
        def __reduce__(self):
            return os.getenv, ("TF_FORCE_GPU_ALLOW_GROWTH",)

    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    assert from_bytes(to_bytes(Reads())) == "true" and "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ

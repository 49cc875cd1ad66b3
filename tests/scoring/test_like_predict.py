"""A prediction is what `model.predict` gives, from the columns that the names say."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import sparktf
from sparktf._training.step._row_use import RowUse, row_use
from sparktf.scoring._driver._files import FileRows
from tests.sessions import configured, session

pytestmark = pytest.mark.slow


@pytest.fixture
def spark():
    return session("local[1]")


def predictions(df):
    return [row[-1] for row in df.collect()]


@pytest.mark.parametrize("flavour", ["keras", "tf_keras"])
def test_predict_step_counts_and_a_squeeze_takes_one_row(spark, flavour):
    k = __import__(flavour)

    class Prices(k.Model):
        def predict_step(self, data):
            return tf.squeeze(tf.exp(super().predict_step(data)))

    class OwnPredict(k.Model):
        def predict(self, x):
            return super().predict(x) + 1

    given = k.Input([None], name="x")
    output = k.layers.Lambda(lambda x: tf.reduce_sum(x, 1, keepdims=True))(given)
    df, model = spark.range(0, 3, 1, 1).selectExpr("array(float(id)) x"), Prices(given, output)
    want = model.predict(np.arange(3.0)[:, None], verbose=0)
    udf = sparktf.predict_udf(model, batch_size=2)
    for scored in (sparktf.score(df, model, batch_size=2), df.select(udf("x"))):
        np.testing.assert_allclose(predictions(scored), want, rtol=1e-6)
    with pytest.raises(sparktf.SparkTFError, match="overrides predict.*predict_step"):
        sparktf.score(df, OwnPredict(given, output))


def test_the_folders_of_keras_and_of_mlflow_load(spark, tmp_path):
    model = keras.Sequential(
        [keras.Input([1], name="x"), keras.layers.Dense(1, None, False, "ones")]
    )
    model.save(tmp_path / "keras", zipped=False)
    (tmp_path / "mlflow/data").mkdir(parents=True)
    (tmp_path / "mlflow/MLmodel").write_text("flavors: {keras: {}}")
    model.save(tmp_path / "mlflow/data/model.keras")
    for name in ("keras", "mlflow"):
        assert predictions(sparktf.score(spark.sql("select array(2F) x"), tmp_path / name)) == [2]


DENSE, RAGGED = tf.TensorSpec([None, None]), tf.RaggedTensorSpec([None, None])


@pytest.mark.parametrize(
    ("function", "spec", "use"),
    [
        (lambda x: tf.nn.l2_normalize(x, 1)[:, :2] * 2, DENSE, RowUse.APART),
        (lambda x: tf.reshape(x, [tf.shape(x)[0], 2, 2]), tf.TensorSpec([None, 4]), RowUse.APART),
        (lambda x: x.to_tensor(shape=[None, 4]), RAGGED, RowUse.APART),
        (lambda x: x.to_tensor(), RAGGED, RowUse.UNPROVED),
        (lambda x: x / tf.cast(tf.shape(x)[0], tf.float32), DENSE, RowUse.UNPROVED),
        (lambda x: tf.cumsum(x), DENSE, RowUse.UNPROVED),
        (lambda x: tf.sort(x, 0), DENSE, RowUse.UNPROVED),
        (lambda x: x - tf.reduce_min(x, 0), DENSE, RowUse.REDUCED),
    ],
)
def test_only_what_is_proved_gets_whole_batches(function, spec, use):
    assert row_use(function, spec) == use


def test_preprocess_gives_a_row_the_same_in_any_batch(spark):
    df = spark.range(0, 40, 1, 1).selectExpr(
        "repeat('ww ', id + 1) text",
        "array_repeat(1F, if(id < 35, 4, 2)) history",
        "array(1F, 2F) x",
    )

    def mean_of(width):
        given = keras.Input([width])
        return keras.Model(given, keras.ops.mean(given, axis=1))

    def lengths(text):
        return tf.cast(tf.strings.length(tf.strings.split(text)).to_tensor(), tf.float32)

    def padded(row):
        return row["history"].to_tensor(shape=[None, 4]) * tf.matmul(row["x"], [[1.0], [0.0]])

    def padded_if_ragged(x):
        return x.to_tensor(shape=[None, 4]) if isinstance(x, tf.RaggedTensor) else x

    for width, inputs, function, want in [
        (None, "history", padded_if_ragged, [1] * 35 + [0.5] * 5),
        (None, "text", lengths, [2] * 40),
        (2, "x", lambda x: x * tf.cast(tf.shape(x[:, 0])[0], tf.float32), [1.5] * 40),
        (4, ["history", "x"], padded, [1] * 35 + [0.5] * 5),
    ]:
        scored = sparktf.score(df, mean_of(width), inputs=inputs, preprocess=function)
        assert predictions(scored) == want


def test_names_follow_spark_and_a_dict_has_no_positions(spark):
    given = {name: keras.Input([], name=name) for name in ("price", "age")}
    model = keras.Model(given, given["price"] - given["age"])
    df, udf = spark.sql("select 10F Price, 3F AGE, 10F cost, 3F years"), sparktf.predict_udf(model)
    spark.udf.register("by_name", udf)
    for scored in (
        sparktf.score(df, model, keep="COST", fill={"age": 0}),
        sparktf.score(df, model, inputs=["cost", "age"]),
        df.select(udf("Price", "AGE"), udf(PRICE="cost", age="years")),
        df.selectExpr("by_name(struct(Price, AGE))"),
    ):
        assert predictions(scored) == [7]
    for mistake in (
        lambda: sparktf.score(df, model, inputs=["cost", "years"]),
        lambda: udf("cost", "years"),
        lambda: df.selectExpr("by_name(price, age)").collect(),
    ):
        with pytest.raises(Exception, match="(?s)has no order.*named_struct"):
            mistake()
    with (
        configured(spark, {"spark.sql.caseSensitive": "true"}),
        pytest.raises(sparktf.DataError, match="no column is named"),
    ):
        sparktf.score(df, model)


@pytest.mark.parametrize("values", ["strings", "lists"])
def test_files_are_read_in_batches_of_few_decoded_bytes(spark, tmp_path, values):
    row = "x" * 50_000 if values == "strings" else np.zeros(6000)
    pq.write_table(pa.table({"x": [row] * 1000}), tmp_path / "rows", compression="zstd")
    assert (tmp_path / "rows").stat().st_size < 200_000
    (first,) = FileRows.of(tmp_path / "rows").sample(["x"], 10_000)
    assert 2 << 20 < first.nbytes <= 8 << 20

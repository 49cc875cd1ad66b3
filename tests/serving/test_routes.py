"""One `Features` gives the same tensors on every route, and those that plain Python expects."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import sparktf
from sparktf import Features, Pad
from tests import seeds
from tests.serving import tables


def records_of(df, folder):
    sparktf.write_tfrecords(df, folder)
    return next(iter(tf.data.TFRecordDataset(list(map(str, folder.glob("part-*")))).batch(999)))


def outputs(rows, count):
    return [[row[f"out{at}"] for row in rows] for at in range(count)]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in seeds.fresh(2))]
)
def test_every_route_gives_the_same_tensors(spark, tmp_path, seed):
    table = tables.table(spark, seed)
    df, features, want = table.df, table.features, list(table.want.values())
    model, count = tables.echo(table.inputs), len(want)
    (batch,) = sparktf.make_spark_converter(df).dataset(99, features=features)
    assert {name: tables.plain(batch[name]) for name in batch} == table.want
    assert {name: batch[name].dtype.name for name in batch} == table.dtypes

    sparktf.export(model, tmp_path / "1", features)
    served = tf.saved_model.load(str(tmp_path / "1")).signatures
    found = served["examples"](examples=records_of(df, tmp_path / "records"))
    assert [tables.plain(found[f"out{at}"]) for at in range(count)] == want
    stored = saved_model_pb2.SavedModel.FromString((tmp_path / "1/saved_model.pb").read_bytes())
    assert set(stored.meta_graphs[0].signature_def["serving_default"].inputs) == set(df.columns)
    found = served["serving_default"](**batch)
    assert [tables.plain(found[f"out{at}"]) for at in range(count)] == want

    assert outputs(sparktf.score(df, model, inputs=features).collect(), count) == want
    predict = sparktf.predict_udf(model, inputs=features)
    rows = df.select(predict(*map(df.__getitem__, df.columns)).alias("p")).select("p.*").collect()
    assert outputs(rows, count) == want


def mean_of(dims=(None,), **options):
    given = keras.Input(dims, name="seen", **options)
    return keras.Model(given, keras.ops.mean(given, axis=1))


def test_an_export_pads_a_request_and_refuses_what_score_refuses(tmp_path):
    features = Features("seen", pad={"seen": Pad(4, side="left")})
    sparktf.export(mean_of(), tmp_path / "m", features)
    served = tf.saved_model.load(str(tmp_path / "m")).signatures
    assert served["serving_default"](seen=tf.ones([1, 1]))["prediction"].numpy() == [0.25]
    with pytest.raises(tf.errors.InvalidArgumentError, match="seen is longer than its padding"):
        served["serving_default"](seen=tf.ones([1, 5]))
    text = tf.train.Example()
    text.features.feature["seen"].bytes_list.value.append(b"a")
    for example, said in ((tf.train.Example(), "seen is missing"), (text, "must hold float32")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=said):
            served["examples"](examples=tf.constant([example.SerializeToString()]))


def scaled(row):
    return tf.stack([row["age"] / 10, tf.cast(row["id"] % 7, "float32")], 1)


class Summed(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(9, 1)

    def call(self, ids):
        return tf.reduce_sum(self.table(ids), axis=1)


def subclassed():
    model = Summed()
    model(np.zeros((1, 4), "int64"))
    return model


def dense(width, **options):
    return keras.Sequential([keras.Input([width], **options), keras.layers.Dense(1)])


def ragged_sum():
    import tf_keras

    given = tf_keras.Input([None], ragged=True, name="seen")
    return tf_keras.Model(given, tf.reduce_sum(given, axis=1))


def looked_up():
    lookup = sparktf.Vocabulary.from_ids(["a", "b"]).layer(keras, output_mode="one_hot")
    return dense(3), Features("kind", fill={"kind": "?"}, preprocess=lookup)


def per_row(text):
    return tf.fill(
        [2], tf.cast(tf.size(tf.strings.bytes_split(tf.ensure_shape(text, []))), "float32")
    )


SHAPES = {
    "one number fills": lambda: (dense(2), Features(["age", "id"], fill=0, preprocess=scaled)),
    "a lookup layer": looked_up,
    "a function of one row": lambda: (dense(2), Features("kind", {"kind": ""}, preprocess=per_row)),
    "a subclassed model": lambda: (subclassed(), Features("seen", 0, {"seen": Pad(4, 8, "left")})),
    "a ragged input": lambda: (ragged_sum(), Features("seen", 0, ragged="seen")),
    "a sparse input": lambda: (dense(3, sparse=True), Features("words", sparse="words")),
    "a struct": lambda: (dense(2), Features("both", 0, preprocess=scaled)),
}


@pytest.fixture
def people(spark):
    from pyspark.ml.functions import array_to_vector

    df = spark.range(0, 6, 1, 1).selectExpr(
        "id + 16777217 id",
        "float(nullif(id, 2)) age",
        "nullif(char(97 + id), 'd') kind",
        "if(id = 4, null, slice(array(1L, 2L, 3L), 1, id)) seen",
        "array(0d, id, 0d) words",
    )
    return df.withColumn("words", array_to_vector("words")).selectExpr("*", "struct(age, id) both")


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_preprocessing_and_each_form_of_input(people, tmp_path, name):
    model, features = SHAPES[name]()
    (batch,) = sparktf.make_spark_converter(people).dataset(9, features=features)
    want = np.ravel(model(batch))
    sparktf.export(model, tmp_path / "m", features)
    flat = people.selectExpr("*", "age `both.age`", "id `both.id`").drop("both")
    served = tf.saved_model.load(str(tmp_path / "m")).signatures["examples"]
    found = served(examples=records_of(flat, tmp_path / "records"))["prediction"]
    np.testing.assert_allclose(found, want, atol=1e-5)
    predict = sparktf.predict_udf(model, inputs=features)
    scored = sparktf.score(people, model, inputs=features).withColumn("u", predict(*predict.inputs))
    np.testing.assert_allclose(
        scored.select("prediction", "u").collect(), np.c_[want, want], atol=1e-5
    )


@pytest.mark.slow
def test_types_that_nothing_has_shown_never_round_an_id(people, tmp_path):
    def parity(row):
        return tf.stack([row["age"], tf.cast(tf.cast(row["id"], "int64") % 2, "float32")], 1)

    cases = [
        (dense(2), Features(["age", "id"], preprocess=parity), "id"),
        (subclassed(), "seen", "seen"),
    ]
    for at, (model, features, name) in enumerate(cases):
        sparktf.export(model, tmp_path / str(at), features)
        served = tf.saved_model.load(str(tmp_path / str(at))).signatures["serving_default"]
        assert served.structured_input_signature[1][name].dtype == tf.int64
    small = Features("id", preprocess=lambda x: tf.cast(tf.stack([x, x], 1), "float32"))
    sparktf.export(dense(2), tmp_path / "like", small, like=people.selectExpr("tinyint(1) id"))
    served = tf.saved_model.load(str(tmp_path / "like")).signatures["serving_default"]
    assert served.structured_input_signature[1]["id"].dtype == tf.int8


@pytest.mark.slow
def test_rows_of_any_length_and_columns_side_by_side(people, tmp_path):
    df = people.where("size(seen) > 0 and age is not null")
    records = records_of(df.drop("both"), tmp_path / "records")
    for at, (model, inputs) in enumerate([(mean_of(), None), (dense(2), ["age", "id"])]):
        sparktf.export(model, tmp_path / str(at), inputs)
        served = tf.saved_model.load(str(tmp_path / str(at))).signatures["examples"]
        want = [row.prediction for row in sparktf.score(df, model, inputs=inputs).collect()]
        np.testing.assert_allclose(served(examples=records)["prediction"], want, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "kind", "said"),
    [
        (lambda: Pad(-1), ValueError, "pad"),
        (lambda: Pad(3, side="up"), ValueError, "side must be"),
        (lambda: Pad(truncate=True), ValueError, "needs a length"),
        (lambda: Pad(3, value=None), TypeError, "number or a string"),
        (lambda: Features("x", pad=3), TypeError, "pad must be"),
        (lambda: Features("x", fill="none"), TypeError, "fill must be"),
        (lambda: Features([1]), TypeError, "name or a list"),
        (lambda: Features("x", ragged="x", sparse="x"), ValueError, "both sparse and"),
    ],
)
def test_wrong_descriptions(make, kind, said):
    with pytest.raises(kind, match=said):
        make()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"pad": {"sene": 3}}, "Did you mean 'seen'"),
        ({"pad": {"seen": None}}, "not known to what length"),
        ({"pad": {"seen": Pad(3, "none")}}, "'none' cannot pad it"),
        ({"pad": {"seen": 2}}, "as long as \\[3\\].*truncate=True"),
        ({"inputs": Features("seen", pad={"seen": 3}), "pad": {"seen": 4}}, "Both the Features"),
    ],
)
def test_wrong_padding_fails_on_the_driver(people, options, said):
    with pytest.raises(ValueError, match=said):
        sparktf.score(people, mean_of(), **options)

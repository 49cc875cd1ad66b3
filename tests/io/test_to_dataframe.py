import numpy as np
import pytest
import tensorflow as tf

from sparktf import DataError, make_spark_converter, to_dataframe


def tuples(df):
    return [tuple(row) for row in df.collect()]


def test_to_dataframe(spark):
    rows = {
        "id": np.array([2**53 + 1, 2]),
        "image": np.arange(8, dtype="u1").reshape(2, 2, 2),
        "raw": [b"\xff", b""],
        "user": {"name": ["é", "b"], "seen": tf.ragged.constant([[1], []])},
    }
    want = [
        (2**53 + 1, [[0, 1], [2, 3]], b"\xff", ("é", [1])),
        (2, [[4, 5], [6, 7]], b"", ("b", [])),
    ]
    dataset = tf.data.Dataset.from_tensor_slices(rows)
    for form in (dataset, dataset.batch(2, drop_remainder=True), dataset.batch(1)):
        assert tuples(to_dataframe(form)) == want
    assert to_dataframe(dataset.take(0)).count() == 0
    varying = tf.data.Dataset.range(3).map(tf.range)
    assert tuples(to_dataframe(varying, batched=False)) == [([],), ([0],), ([0, 1],)]
    df = spark.range(10).selectExpr("id", "id * 2 y")
    back = to_dataframe(make_spark_converter(df).dataset(3, label="y"))
    assert (back.columns, tuples(back)) == (["id", "label"], tuples(df))
    with pytest.raises(DataError, match="for ever"):
        to_dataframe(dataset.repeat())

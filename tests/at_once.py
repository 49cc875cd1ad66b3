"""A program whose threads all make their first call of sparktf at the same moment."""

import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import sparktf
from tests.sessions import session

spark = session("local[4]")
df = spark.range(8).selectExpr("id", "id % 3 AS word", "array(float(id), 1F) AS x")


def vocabulary():
    assert sparktf.build_vocabulary(df, "word").layer()([0, 1, 2]).numpy().tolist() == [1, 2, 3]


def nearest():
    rows = df.selectExpr("id", "x AS embedding")
    items = rows.withColumnRenamed("id", "item")
    assert sparktf.top_k(rows, items, 2, query_id="id", candidate_id="item").count() == 16


def converted():
    batch = next(iter(sparktf.make_spark_converter(df).dataset(8)))
    assert sorted(batch["id"].numpy()) == list(range(8))


def examined():
    report = sparktf.doctor(spark, num_slots=1, timeout=300)
    assert report.ok, str(report)


def trained(factor):
    def build():
        import keras

        ones = keras.layers.Dense(1, lambda x: x * factor, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([2]), ones])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    def work():
        fitted = sparktf.KerasEstimator(build, featuresCol="x", labelCol="id", verbose=0).fit(df)
        found = [row.prediction for row in fitted.transform(df).sort("id").collect()]
        np.testing.assert_allclose(found, factor * np.arange(1, 9))

    return work


if __name__ == "__main__":
    jobs = [vocabulary, nearest, converted, examined, examined, trained(2), trained(3)]
    start = threading.Barrier(len(jobs))
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(lambda job: (start.wait(), job()), job) for job in jobs]
    errors = [future.exception() for future in futures if future.exception()]
    for error in errors:
        traceback.print_exception(error)
    assert not errors
    print("All agree.")

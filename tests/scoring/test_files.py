"""`score` on files gives what it gives on Spark's own reading of them."""

import datetime
import decimal

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.functions import array_to_vector

import sparktf
from tests.sessions import session

X = np.random.RandomState(0).randn(600, 4).astype("float32")


@pytest.fixture
def spark():
    return session("local[1]")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    built = keras.Sequential([keras.Input([4], name="x"), keras.layers.Dense(2)])
    path = tmp_path_factory.mktemp("model") / "saved"
    built.export(str(path), verbose=False)
    return path, *built.get_weights()


def assert_same(found, want):
    assert found.dtypes == want.dtypes
    for ours, theirs in zip(*(df.orderBy("id").collect() for df in (found, want)), strict=True):
        assert ours[:-1] == theirs[:-1]
        assert ours[-1] == pytest.approx(theirs[-1], abs=1e-5)


def test_every_type_that_spark_writes(spark, model, tmp_path):
    df = spark.range(0, 40, 1, 2).selectExpr(
        "id + 9007199254740992 id",
        "if(id = 3, null, array(float(id), 1F, if(id = 4, null, 2F), 3F)) x",
        "concat('é', id) `a.b`",
        "timestamp'2020-03-08 02:30:00.000001' + make_interval(0, 0, 0, int(id)) t",
        "timestamp_ntz'2020-03-08 02:30:00' ntz",
        "date'1600-01-01' d",
        "cast(id / 7 as decimal(20, 5)) money",
        "named_struct('n', id, 'ids', array(id)) s",
        "map('k', if(id = 1, null, id)) m",
        "binary('b') b",
        "id % 2 = 0 flag",
        "array(double(id), 2D) v",
        "int(id % 3) part",
    )
    url = str(tmp_path / "rows")
    df.withColumn("v", array_to_vector("v")).write.partitionBy("part").parquet(url)
    want = sparktf.score(spark.read.parquet(url), model[0])
    assert want.where("prediction is null").count() == 2
    assert_same(sparktf.score(url, model[0]), want)


def test_the_types_of_other_writers(spark, model, tmp_path):
    moment = datetime.datetime(2020, 3, 8, 2, 30)
    columns = {
        "id": pa.array([1, 2**32 - 1], pa.uint32()),
        "x": pa.array(X[:2].tolist(), pa.list_(pa.float64(), 4)),
        "huge": pa.array([1, 2**64 - 1], pa.uint64()),
        "name": pa.array(["a", None]).dictionary_encode(),
        "text": pa.array(["a", "b"], pa.large_string()),
        "ntz": pa.array([moment, None], pa.timestamp("ms")),
        "zoned": pa.array([moment, None], pa.timestamp("us", "Asia/Tokyo")),
        "money": pa.array([decimal.Decimal("1.50"), None]),
    }
    for name, is_int96 in (("new", False), ("old", True)):
        url = str(tmp_path / name)
        pq.write_table(pa.table(columns), url, use_deprecated_int96_timestamps=is_int96)
        assert_same(sparktf.score(url, model[0]), sparktf.score(spark.read.parquet(url), model[0]))


@pytest.mark.slow
def test_keep_on_files_converters_and_dataframes(spark, model, tmp_path):
    path, kernel, bias = model
    rows = pa.table({"x": pa.array(X.tolist()), "prediction": np.ones(600), "id": np.arange(600)})
    url = tmp_path / "rows"
    pq.write_table(rows, url, row_group_size=70)
    df = spark.read.parquet(str(url))
    converter = sparktf.make_spark_converter(df, cache_dir=tmp_path)
    for source in (url, converter, df):
        scored = sparktf.score(source, path, keep="id")
        assert scored.columns == ["id", "prediction"]
        ids, found = zip(*scored.collect(), strict=True)
        assert ids == tuple(range(600))
        np.testing.assert_allclose(found, X @ kernel + bias, atol=1e-5)
    assert sparktf.score(url, path, keep=[]).columns == ["prediction"]
    with pytest.raises(sparktf.DataError, match="no column 'di'"):
        sparktf.score(url, path, keep=["di"])
    converter.delete()
    with pytest.raises(sparktf.DataError, match="was deleted"):
        sparktf.score(converter, path)
    lazy = sparktf.score(url, path, keep="id")
    pq.write_table(rows[:10], url)
    with pytest.raises(Exception, match="truncated or rewritten"):
        lazy.collect()


def test_files_that_are_empty_or_cannot_be_scored(spark, model, tmp_path):
    rows = pa.table({"x": [[1.0, 2.0, 3.0]], "at": pa.array([1], pa.duration("ns"))})
    pq.write_table(rows[:0], tmp_path / "empty")
    assert sparktf.score(tmp_path / "empty", model[0], keep="x").collect() == []
    pq.write_table(rows, tmp_path / "short")
    with pytest.raises(sparktf.DataError, match="an array of 3 in column 'x'"):
        sparktf.score(tmp_path / "short", model[0], keep=[])
    with pytest.raises(sparktf.DataError, match="no Parquet files"):
        sparktf.score(tmp_path / "absent", model[0])

import datetime as dt
import random
from decimal import Decimal

import numpy as np
import pytest
import tensorflow as tf
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf import DataError, make_spark_converter
from tests.io.rows import columns

SCALARS = [
    (T.BooleanType(), lambda r: r.random() < 0.5, False),
    (T.ByteType(), lambda r: r.randint(-128, 127), -1),
    (T.ShortType(), lambda r: r.randint(-(2**15), 2**15 - 1), -1),
    (T.IntegerType(), lambda r: r.randint(-(2**31), 2**31 - 1), -1),
    (T.LongType(), lambda r: r.randint(2**53, 2**63 - 1), 2**62 + 1),
    (T.FloatType(), lambda r: r.uniform(-9, 9), 0.5),
    (T.DoubleType(), lambda r: r.choice([r.uniform(-9, 9), 1e300, float("inf")]), 0.5),
    (T.DecimalType(30, 9), lambda r: Decimal(r.randint(-(10**20), 10**20)) / 10**9, 0.5),
    (T.StringType(), lambda r: r.choice(["", "a\nb", "日本語", "nul\0", "None"]), "?"),
    (T.BinaryType(), lambda r: r.randbytes(r.randint(0, 3)), b"\xff"),
    (T.DateType(), lambda r: r.choice([dt.date(9999, 12, 31), dt.date(1500, 1, 2)]), 7),
]
NAMES = ["a b", "a.b", "a", "`x`", "select", "列", "it's", "a,b;{}()=", "[]", "__"]


def random_column(r, depth):
    """A Spark type, a maker of values, and a fill for its nulls."""
    shape = r.choice(["scalar", "array", "fixed", "struct", "map"] if depth else ["scalar"])
    if shape == "scalar":
        kind, make, fill = r.choice(SCALARS)
    else:
        inner, item, fill = random_column(r, depth - 1)
        kind, make = {
            "array": (T.ArrayType(inner), lambda r: [item(r) for _ in range(r.randint(0, 3))]),
            "fixed": (T.ArrayType(inner), lambda r: [item(r), item(r)]),
            "struct": (T.StructType([T.StructField("f.g", inner)]), lambda r: (item(r),)),
            "map": (
                T.MapType(T.LongType(), inner),
                lambda r: {k: item(r) for k in range(r.randint(0, 2))},
            ),
        }[shape]
    nulls = r.choice([0, 0.3])
    return kind, (lambda r: None if r.random() < nulls else make(r)), fill


def expected(values, kind, fill):
    """The type table, applied to collected values one at a time."""
    if isinstance(kind, T.StructType):
        return {"f.g": expected([v and v[0] for v in values], kind[0].dataType, fill)}
    if isinstance(kind, T.MapType):
        rows = [sorted((v or {}).items()) for v in values]
        items = expected([v for row in rows for _, v in row], kind.valueType, fill)
        return {"keys": [[k for k, _ in row] for row in rows], "values": regroup(items, rows)}
    if isinstance(kind, T.ArrayType):
        sizes = {len(v) for v in values if v is not None}
        blank = [None] * (sizes.pop() if len(sizes) == 1 else 0)
        rows = [blank if v is None else v for v in values]
        return regroup(expected([v for row in rows for v in row], kind.elementType, fill), rows)
    convert = {
        str: str.encode,
        bytearray: bytes,
        Decimal: float,
        dt.date: lambda day: (day - dt.date(1970, 1, 1)).days,
    }
    values = [fill if v is None else v for v in values]
    return [convert.get(type(v), lambda same: same)(v) for v in values]


def regroup(items, rows):
    if isinstance(items, dict):
        return {key: regroup(value, rows) for key, value in items.items()}
    stream = iter(items)
    return [[next(stream) for _ in row] for row in rows]


def random_frame(spark, seed):
    r = random.Random(seed)
    plan = {name: random_column(r, r.randint(0, 3)) for name in NAMES}
    schema = T.StructType([T.StructField(name, kind) for name, (kind, _, _) in plan.items()])
    rows = [tuple(make(r) for _, make, _ in plan.values()) for _ in range(r.randint(1, 40))]
    df = spark.createDataFrame(rows, schema)
    fill = {name: fill for name, (_, _, fill) in plan.items()}
    found = df.collect()
    want = {
        field.name: expected([row[at] for row in found], field.dataType, fill[field.name])
        for at, field in enumerate(schema)
    }
    return df, fill, want


@pytest.mark.parametrize("seed", range(12))
def test_random_frames_equal_collect(spark, seed):
    df, fill, want = random_frame(spark, seed)
    converter = make_spark_converter(df, dtype=None)
    assert columns(converter.dataset(7, fill=fill)) == want
    for index in range(3):  # empty batches, and shuffling, of every type
        shard = converter.dataset(2, fill=fill, shard=(index, 3), shuffle=True)
        assert sum(1 for _ in shard) == -(-len(converter) // 2)


def test_widths_and_shapes(spark):
    df = spark.sql(
        "select true b, 1Y i8, 1S i16, 1 i32, 1L i64, 1F f, 1D d, 1.5BD n, 's' s, date'2020-01-01' "
        "day, timestamp'2020-01-01' t, array(array(1, 2, 3), array(4, 5, 6)) grid, map(1, 2) m"
    )
    spec = make_spark_converter(df).dataset(4).element_spec
    assert " ".join(spec[name].dtype.name for name in df.columns[:-1]) == (
        "bool int8 int16 int32 int64 float32 float32 float32 string int32 int64 int32"
    )
    assert spec["grid"] == tf.TensorSpec([None, 2, 3], tf.int32)
    assert isinstance(spec["m"]["keys"], tf.RaggedTensorSpec)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kathmandu", "America/Los_Angeles"])
def test_timestamps_are_utc_microseconds(spark, zone):
    micros = [0, 1, 253402300799999999, -(2 * 10**16)]
    spark.conf.set("spark.sql.session.timeZone", zone)
    try:
        df = spark.createDataFrame([(m,) for m in micros], "m long")
        converter = make_spark_converter(df.selectExpr("timestamp_micros(m) t"))
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    assert columns(converter.dataset(3, features="t")) == micros
    assert spark.conf.get("spark.sql.parquet.outputTimestampType") == "INT96"


def test_vectors_dense_sparse_and_null(spark):
    vectors = [Vectors.dense(1, 2, 3), Vectors.sparse(3, [2], [7]), None, Vectors.sparse(3, [], [])]
    converter = make_spark_converter(spark.createDataFrame([(v,) for v in vectors], ["v"]))
    dataset = converter.dataset(3, features="v", fill={"v": [4, 5, 6]})
    assert dataset.element_spec == tf.TensorSpec([None, 3])
    assert columns(dataset) == [[1, 2, 3], [0, 0, 7], [4, 5, 6], [0, 0, 0]]
    assert columns(converter.dataset(3, features="v", fill={"v": 9}))[2] == [9, 9, 9]


def test_forcing_dense_or_ragged(spark):
    df = spark.createDataFrame([([1], ["a"]), ([2, 3], ["b"]), ([], ["c"])], ["n", "s"])
    converter = make_spark_converter(df)
    padded = converter.dataset(2, pad={"n": None, "s": 2})
    assert padded.element_spec["n"] == tf.TensorSpec([None, 2], tf.int64)
    assert columns(padded) == {
        "n": [[1, 0], [2, 3], [0, 0]],
        "s": [[c, b""] for c in (b"a", b"b", b"c")],
    }
    assert isinstance(converter.dataset(2, ragged="s").element_spec["s"], tf.RaggedTensorSpec)
    with pytest.raises(DataError, match="'n'.*cannot hold"):
        converter.dataset(2, pad={"n": 1})


def test_nothing_is_changed_in_silence(spark):
    df = spark.sql(
        "select id, if(id = 3, null, id) gap, array(1, if(id = 2, null, 2)) inside, "
        "id * 1e38 huge, "
        "named_struct('a', if(id = 0, null, 1)) record from range(9)"
    )
    converter = make_spark_converter(df)
    assert columns(converter.dataset(4, features="id")) == list(range(9))
    for options, message in [
        ({"features": "gap"}, "'gap' has nulls"),
        ({"features": "inside"}, "'inside' has nulls"),
        ({"features": "record"}, r"nulls at record\.a"),
        ({"features": "huge"}, "'huge'.*float32"),
        ({"features": "gap", "fill": {"gap": 0.5}}, "does not fit"),
        ({"features": "gap", "fill": {"gap": "0"}}, "does not fit"),
        ({"features": "id", "fill": {"gaps": 0}}, "Did you mean 'gap'"),
        ({"features": "id", "label": "ids"}, "Did you mean 'id'"),
        ({"features": "id", "drop_remainder": True}, "leaves nothing"),
    ]:
        with pytest.raises(DataError, match=message):
            converter.dataset(10, **options)
    wide = make_spark_converter(df, dtype="float64").dataset(4, features="huge")
    assert columns(wide) == list(np.arange(9) * 1e38)


def test_frames_that_cannot_be_converted(spark):
    base = spark.range(3)
    for df, message in [
        (base.withColumn("gap", F.expr("interval 1 day")), "'gap' has the type interval"),
        (base.withColumn("void", F.lit(None)), "'void'"),
        (base.select("id", "id"), "'id'.*same name"),
    ]:
        with pytest.raises(DataError, match=message):
            make_spark_converter(df)
    empty = make_spark_converter(base.where("id < 0"))
    assert len(empty) == 0
    with pytest.raises(DataError, match="empty"):
        empty.dataset(2)

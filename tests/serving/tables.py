"""Seeded tables of every column type, their Features, and the tensors that plain Python expects."""

import datetime
import decimal
import random
from types import SimpleNamespace

import keras
import numpy as np
import tensorflow as tf
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types as T

import sparktf

ROWS = 12
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
#: Spark's type, the tensor's type, and the value that stands for a small number.
SCALARS = {
    "flag": (T.BooleanType(), "bool", lambda n: n % 2 == 1),
    "tiny": (T.ByteType(), "int8", lambda n: n),
    "Whole Number": (T.IntegerType(), "int32", lambda n: -n),
    "userId": (T.LongType(), "int64", lambda n: 2**60 + n),
    "real": (T.FloatType(), "float32", lambda n: n / 4),
    "wide": (T.DoubleType(), "float32", lambda n: n / 8),
    "price": (T.DecimalType(9, 2), "float32", lambda n: decimal.Decimal(n) / 4),
    "key": (T.DecimalType(19, 0), "int64", lambda n: decimal.Decimal(2**60 - n)),
    "text": (T.StringType(), "string", lambda n: "é" * n),
    "day": (T.DateType(), "int32", lambda n: datetime.date(2020, 1, 1 + n)),
    "time": (T.TimestampType(), "int64", lambda n: EPOCH + datetime.timedelta(days=n, hours=1)),
}
ITEMS = ("userId", "real", "text", "Whole Number")


def as_number(value):
    if isinstance(value, list):
        return list(map(as_number, value))
    if isinstance(value, datetime.datetime):
        return (value - EPOCH) // datetime.timedelta(microseconds=1)
    if isinstance(value, datetime.date):
        return (value - EPOCH.date()).days
    return float(value) if isinstance(value, decimal.Decimal) and value < 100 else value


def padded(row, lengths, pad, blank):
    length, *inner = lengths
    row = [padded(one, inner, pad, blank) if inner else one for one in row]
    more = [padded([], inner, pad, blank) if inner else blank] * max(length - len(row), 0)
    return more + row[-length:] if pad.side == "left" else row[:length] + more


def table(spark, seed):
    """`want` has each tensor's rows, and `inputs` the model's inputs, under the same names."""
    draw = random.Random(seed)
    found = SimpleNamespace(want={}, inputs={}, dtypes={})
    fields, columns, fill, pad = [], [], {}, {}

    def holed(values):
        return [None if at and draw.random() < 0.25 else one for at, one in enumerate(values)]

    def add(name, kind, dtype, dims, values, want):
        fields.append(T.StructField(name, kind))
        columns.append(values)
        found.want[name], found.dtypes[name] = as_number(want), dtype
        found.inputs[name] = keras.Input(dims, dtype=dtype, name=name)

    for name, (kind, dtype, make) in SCALARS.items():
        values, fill[name] = holed(make(draw.randrange(9)) for _ in range(ROWS)), make(9)
        add(name, kind, dtype, (), values, [fill[name] if v is None else v for v in values])
    for at, item in enumerate(ITEMS):
        name, (kind, dtype, make) = f"list{at}", SCALARS[item]
        values = holed(
            [make(draw.randrange(9)) for _ in range(draw.randrange(5))] for _ in range(ROWS)
        )
        truncate = draw.random() < 0.5
        value, side = draw.choice([0, make(11)]), draw.choice(["left", "right"])
        pad[name] = sparktf.Pad(3 if truncate else 5, value, side, truncate)
        fill[name] = draw.choice([make(9), [make(9), make(10)]])
        stand_in = fill[name] if isinstance(fill[name], list) else []
        blank = "" if dtype == "string" and value == 0 else value
        rows = [stand_in if row is None else row for row in values]
        want = [padded(row, [pad[name].length], pad[name], blank) for row in rows]
        add(name, T.ArrayType(kind), dtype, (draw.choice([None, pad[name].length]),), values, want)
    values = [[[n] * draw.randrange(4) for n in range(draw.randrange(4))] for _ in range(ROWS)]
    pad["nested"] = sparktf.Pad((2, 2), -1, draw.choice(["left", "right"]), truncate=True)
    want = [padded(row, [2, 2], pad["nested"], -1) for row in values]
    add("nested", T.ArrayType(T.ArrayType(T.LongType())), "int64", (2, 2), values, want)
    values = [[[n, n + 1]] * (n % 3) for n in range(ROWS)]
    pad["pairs"] = sparktf.Pad((3, 3), side=draw.choice(["left", "right"]))
    want = [padded(row, [3, 3], pad["pairs"], 0) for row in values]
    add("pairs", T.ArrayType(T.ArrayType(T.LongType())), "int64", (3, 3), values, want)
    values, fill["vector"] = holed([n, 0.0, 2.5] for n in range(ROWS)), 7
    vectors = [row and Vectors.dense(row) for row in values]
    add("vector", VectorUDT(), "float32", (3,), vectors, [row or [7] * 3 for row in values])
    found.df = spark.createDataFrame(list(zip(*columns, strict=True)), T.StructType(fields))
    found.df = found.df.coalesce(1)
    found.features = sparktf.Features(list(found.want), fill=fill, pad=pad)
    return found


class Echo(keras.layers.Layer):
    def call(self, x):
        return tf.identity(x)

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape, x.dtype)


def echo(inputs):
    """A model whose output `outN` is its Nth input."""
    outputs = {f"out{at}": Echo()(one) for at, one in enumerate(inputs.values())}
    return keras.Model(inputs, outputs)


def plain(tensor):
    values = np.asarray(tensor)
    return (
        np.char.decode(values.astype("S"), "utf8").tolist()
        if values.dtype == "O"
        else values.tolist()
    )

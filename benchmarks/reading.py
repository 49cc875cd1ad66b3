"""Rows a second into tf.data, beside petastorm (where it runs) and TFRecord + parse_example.

python -m benchmarks.reading
"""

import glob
import importlib.util
import tempfile
import warnings

import pyarrow.parquet as pq
import tensorflow as tf

import sparktf
from benchmarks.measuring import in_turns, record, report, seconds, session

WIDE = [f"float(rand({i})) f{i}" for i in range(13)]
WIDE += [f"pmod(xxhash64(id, {i}), 100000) c{i}" for i in range(26)] + ["int(id % 2) label"]
IDS = [
    "concat('user', pmod(hash(id), 1000000)) user",
    "concat('item', pmod(hash(id, 1), 100000)) item",
    "float(rand(0)) rating",
]
IMAGES = [
    "transform(sequence(1, 784), i -> float(pmod(hash(id, i), 256) / 255)) pixels",
    "int(id % 10) label",
]
WORKLOADS = {
    "wide": (WIDE, 500_000, (256, 4096)),
    "ids": (IDS, 1_500_000, (4096,)),
    "images": (IMAGES, 40_000, (128,)),
}
ROUNDS = 3


def consume(dataset):
    """In the graph, as `fit` does, so that the pace of a Python loop is not what is measured."""
    return int(dataset.reduce(0, lambda rows, batch: rows + tf.shape(tf.nest.flatten(batch)[0])[0]))


def tfrecords(folder, df, size):
    def feature(kind):
        dtype = tf.string if kind == "string" else tf.float32 if "float" in kind else tf.int64
        return tf.io.FixedLenFeature([784] if "array" in kind else [], dtype)

    features = {name: feature(kind) for name, kind in df.dtypes}
    records = tf.data.TFRecordDataset(glob.glob(f"{folder}/records/part-*"), num_parallel_reads=2)
    return (
        records.batch(size)
        .map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
    )


def petastorm(df, folder):
    from petastorm.spark import SparkDatasetConverter, make_spark_converter

    df.sparkSession.conf.set(
        SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF, f"file://{folder}/peer"
    )
    converter = make_spark_converter(df)

    def epoch(size):
        with converter.make_tf_dataset(size, num_epochs=1) as dataset:
            return consume(dataset)

    return epoch


def run(spark, name, folder):
    columns, rows, sizes = WORKLOADS[name]
    spark.range(0, rows, 1, 4).selectExpr(*columns).write.parquet(f"{folder}/source")
    df = spark.read.parquet(f"{folder}/source")
    plain = df.write.mode("overwrite")
    took = in_turns(
        {
            "plain": lambda: plain.parquet(f"{folder}/plain"),
            "ours": lambda: sparktf.make_spark_converter(df, cache_dir=folder).delete(),
        }
    )
    report(
        f"{name}: conversion {took['ours']:.2f} s, "
        f"{took['ours'] / took['plain']:.2f}x a plain write"
    )
    converter = sparktf.make_spark_converter(df, cache_dir=folder)
    sparktf.write_tfrecords(df, f"{folder}/records")
    peer = petastorm(df, folder) if importlib.util.find_spec("petastorm") else None

    def whole(count):
        assert count == rows

    for size in sizes:
        later, records = converter.dataset(size, shuffle=True), tfrecords(folder, df, size)
        consume(later)
        fresh = [converter.dataset(size, shuffle=True) for _ in range(ROUNDS)]
        contenders = {
            "first epoch": lambda fresh=fresh: whole(consume(fresh.pop())),
            "later epochs": lambda later=later: whole(consume(later)),
            "TFRecord": lambda records=records: whole(consume(records)),
            "decode alone": lambda: whole(len(pq.read_table(f"{folder}/source"))),
        }
        took = in_turns(contenders, ROUNDS)
        if peer:
            took["petastorm"] = seconds(lambda size=size: whole(peer(size)))
        speeds = ", ".join(f"{who} {rows / time / 1000:.0f}" for who, time in took.items())
        ratios = "; ".join(
            f"{took[who] / took['first epoch']:.1f}x and "
            f"{took[who] / took['later epochs']:.1f}x {who}"
            for who in ("TFRecord", "petastorm")
            if who in took
        )
        report(f"{name}, batch {size}, thousand rows a second: {speeds}. First and later: {ratios}")
        who = {("wide", 256): "petastorm", ("images", 128): "TFRecord"}.get((name, size))
        if who in took and (who == "petastorm") == bool(peer):
            for epoch in ("first epoch", "later epochs"):
                record(f"reading {name}, {epoch}", took[who] / took[epoch])


if __name__ == "__main__":
    import sys

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        for workload in sys.argv[1:] or WORKLOADS:
            run(session(), workload, f"{scratch}/{workload}")

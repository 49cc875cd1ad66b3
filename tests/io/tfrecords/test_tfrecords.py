import os

import numpy as np
import pytest
import tensorflow as tf

from sparktf import DataError, read_tfrecords, write_tfrecords
from sparktf.io._tfrecords._decoding import decode
from sparktf.io._tfrecords._read import _batches, _compression
from tests.sessions import configured, session

SCHEMA = "id long, `a.b` float, s string, raw binary, ns array<long>, steps array<array<float>>"
ROWS = [
    (-(2**63), 0.5, "日本", b"\xff", [1, -1, 2**62 + 1], [[1.0, 2.0], []]),
    (0, None, "", b"", [], []),
    (300, -2.0, None, b"x" * 200, None, None),
]


@pytest.fixture
def spark():
    """Few Python workers, since each imports TensorFlow."""
    return session("local[1]")


def tuples(df):
    return [tuple(row) for row in df.collect()]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tensorflow_reads_what_we_write(spark, tmp_path, compression):
    df = spark.createDataFrame(ROWS, SCHEMA)
    write_tfrecords(df, tmp_path / "out", compression=compression)
    files = sorted(map(str, (tmp_path / "out").glob("part-*")))
    records = tf.data.TFRecordDataset(files, (compression or "").upper())
    first, second, third = (tf.train.SequenceExample.FromString(r.numpy()) for r in records)
    feature = first.context.feature
    assert feature["id"].int64_list.value == [-(2**63)]
    assert feature["a.b"].float_list.value == [0.5]
    assert feature["s"].bytes_list.value == ["日本".encode()]
    assert feature["ns"].int64_list.value == ROWS[0][4]
    steps = first.feature_lists.feature_list["steps"].feature
    assert [step.float_list.value for step in steps] == ROWS[0][5]
    assert sorted(second.context.feature) == ["id", "ns", "raw", "s"]
    assert sorted(third.context.feature) == ["a.b", "id", "raw"]
    inferred = read_tfrecords(tmp_path / "out")
    assert inferred.dtypes == sorted(df.dtypes)
    assert tuples(read_tfrecords(tmp_path / "out", SCHEMA)) == ROWS
    with pytest.raises(FileExistsError):
        write_tfrecords(df, tmp_path / "out")


def test_a_timestamp_is_written_as_microseconds(spark, tmp_path):
    write_tfrecords(spark.sql("select timestamp_micros(7) t"), tmp_path / "out")
    assert tuples(read_tfrecords(tmp_path / "out")) == [(7,)]


def test_examples_parse_with_parse_example(spark, tmp_path):
    write_tfrecords(
        spark.range(0, 3000, 1, 1).selectExpr("id * id n", "array(id, 0.5F) v"), tmp_path
    )
    records = next(
        iter(tf.data.TFRecordDataset(list(map(str, tmp_path.glob("part-*")))).batch(3000))
    )
    spec = {"n": tf.io.FixedLenFeature([], tf.int64), "v": tf.io.FixedLenFeature([2], tf.float32)}
    parsed = tf.io.parse_example(records, spec)
    assert np.array_equal(parsed["n"], np.arange(3000) ** 2)
    assert np.array_equal(parsed["v"], [[i, 0.5] for i in range(3000)])


def test_we_read_what_tensorflow_writes(spark, tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "train-0"), "GZIP") as writer:
        for i in range(5000):
            example = tf.train.Example()
            example.features.feature["id"].int64_list.value.append(i)
            if i == 4999:  # a feature that sampling would miss
                example.features.feature["late"].bytes_list.value.extend([b"a", b"b"])
            writer.write(example.SerializeToString())
    (tmp_path / "notes.txt").write_text("not a record, and long enough")
    rows = tuples(read_tfrecords(tmp_path / "train-*"))
    assert rows == [(i, None) for i in range(4999)] + [(4999, ["a", "b"])]
    with pytest.raises(DataError, match="notes.txt"):
        read_tfrecords(tmp_path)
    with pytest.raises(Exception, match="'late' has several values"):
        read_tfrecords(tmp_path / "train-0", "late string").collect()
    os.truncate(tmp_path / "train-0", 5000)
    with pytest.raises(DataError, match="train-0"):
        read_tfrecords(tmp_path / "train-0")


def test_what_a_record_cannot_hold_is_refused_and_leaves_nothing(spark, tmp_path):
    for query in ["array(1, null) bad", "named_struct('a', 1) bad", "1e300 bad"]:
        with pytest.raises(DataError, match="'bad'"):
            write_tfrecords(spark.sql(f"select {query}"), tmp_path)
        assert not list(tmp_path.iterdir())


def test_partition_folders_patterns_and_every_compression(spark, tmp_path):
    for number, compression in enumerate(["", "GZIP", "ZLIB"]):
        (folder := tmp_path / f"label=0{number}").mkdir()
        record = tf.train.Example()
        record.features.feature["id"].int64_list.value.append(10 + number)
        with tf.io.TFRecordWriter(str(folder / "part-0"), compression) as writer:
            writer.write(record.SerializeToString())
    assert sorted(tuples(read_tfrecords(tmp_path))) == [(10, 0), (11, 1), (12, 2)]
    found = tuples(read_tfrecords(tmp_path, "Label string, id long"))
    assert sorted(found) == [("00", 10), ("01", 11), ("02", 12)]
    assert sorted(tuples(read_tfrecords(tmp_path / "*[02]/part-*"))) == [(10,), (12,)]
    with pytest.raises(DataError, match="The folders label=... do not fit date32"):
        read_tfrecords(tmp_path, "label date")


def test_a_length_and_a_header_are_told_apart(tmp_path):
    """Read as a length, GZIP's header is 559,903 and ZLIB's starts with 40,056."""
    for compression in ("", "GZIP", "ZLIB"):
        for size in (0, 40_056, 559_903, 700_000):
            with tf.io.TFRecordWriter(str(tmp_path / "file"), compression) as writer:
                writer.write(np.random.RandomState(size).bytes(size))
            assert _compression(str(tmp_path / "file")) == compression


def example(name, value):
    feature = tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))
    return tf.train.Example(features=tf.train.Features(feature={name: feature})).SerializeToString()


def written(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB", ""])
def test_a_file_that_is_cut_anywhere_is_an_error(tmp_path, compression):
    path = written(tmp_path / "cut", [example("id", 1000 + n) for n in range(3)], compression)
    data = path.read_bytes()
    assert sum(_batches([str(path)], len)) == 3
    for size in range(1, len(data)):
        if not compression and size % (len(data) // 3) == 0:
            continue  # that is a whole file of fewer records
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match="Cannot read .*cut"):
            list(_batches([str(path)], len))


@pytest.mark.slow
def test_records_of_another_message_are_refused_and_can_be_read_raw(spark, tmp_path):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    one = example("grade", 1)
    others = [
        field(1, one),
        field(1, one) * 2 + field(2, one),
        one + field(3, b"x"),
        b"\x08\x01",
        b"text",
    ]
    for record in others:
        with pytest.raises(DataError, match="(?s)no Example.*raw=True"):
            list(_batches([str(written(tmp_path / "other", [one, record]))], decode))
    assert set(decode(tf.constant([one, example("id", 2), b""]))) == {"grade", "id"}
    raw = read_tfrecords(written(tmp_path / "raw", others, "GZIP"), raw=True)
    assert raw.dtypes == [("value", "binary")] and tuples(raw) == [(record,) for record in others]


def test_a_schema_finds_features_as_spark_finds_columns(spark, tmp_path):
    path = written(tmp_path / "records", [example("userId", 7)])
    assert tuples(read_tfrecords(path, "userid long")) == [(7,)]
    with configured(spark, {"spark.sql.caseSensitive": "true"}):
        assert tuples(read_tfrecords(path, "userid long, userId long")) == [(None, 7)]


def folders_in(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_dir())


def test_partitions_are_the_folders_that_spark_writes(spark, tmp_path):
    keys = ["a b", "x/y=%z", "é:[1]", None, "a b"]
    df = spark.createDataFrame(list(enumerate(keys)), "n long, `the key` string")
    df = df.selectExpr("*", "date'2020-01-02' day")
    write_tfrecords(df, tmp_path / "ours", partition_by=["day", "THE KEY"])
    df.write.partitionBy("day", "the key").parquet(str(tmp_path / "sparks"))
    assert folders_in(tmp_path / "ours") == folders_in(tmp_path / "sparks")
    assert sorted(read_tfrecords(tmp_path / "ours").select(df.columns).collect()) == df.collect()


@pytest.mark.slow
def test_save_modes_lose_nothing(spark, tmp_path):
    def write(rows, mode, by="odd"):
        write_tfrecords(rows.selectExpr("id", "id % 2 odd"), tmp_path, mode, by)
        return sorted(row.id for row in read_tfrecords(tmp_path).collect())

    assert write(spark.range(2), "ignore") == write(spark.range(9), "Ignore") == [0, 1]
    assert write(spark.range(2, 4), "append") == [0, 1, 2, 3]
    with pytest.raises(FileExistsError, match="already holds"):
        write(spark.range(1), "errorifexists")
    with pytest.raises(DataError, match=r"partitioned by \['odd'\]"):
        write(spark.range(1), "append", None)
    with pytest.raises(Exception, match="broken"):
        write(spark.range(1).selectExpr("nvl(bigint(raise_error('broken')), 1) id"), "overwrite")
    with configured(spark, {"spark.sql.sources.partitionOverwriteMode": "dynamic"}):
        assert write(spark.range(4, 5), "overwrite") == [1, 3, 4]
    assert write(read_tfrecords(tmp_path).where("id < 4"), "overwrite") == [1, 3]
    assert folders_in(tmp_path) == ["odd=1"]
    (tmp_path / "odd=1/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="notes.txt, which write_tfrecords did not write"):
        write(spark.range(1), "overwrite")
    with pytest.raises(ValueError, match="mode must be"):
        write(spark.range(1), "replace")

import collections
import json
import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import sparktf
from tests.sessions import configured, session

TEXTS = ["", " ", "a", "A", "a\nb", "[UNK]", "é", "\U0001f600", "\uffff", "null", "0", "'; --"]
NUMBERS = [-1, 0, -2, 2**53, 2**53 + 1, -(2**63), 2**63 - 1, 7]


@pytest.fixture
def spark():
    return session("local[1]")


def frame(spark, values, kind):
    return spark.createDataFrame(list(enumerate(values)), f"n int, `the.id` {kind}").repartition(3)


def column(df, name):
    return [row[name] for row in df.orderBy("n").collect()]


@pytest.mark.parametrize(
    ("pool", "kind"), [(TEXTS, "string"), pytest.param(NUMBERS, "long", marks=pytest.mark.slow)]
)
def test_spark_layers_files_and_pickles_agree_with_a_counter(spark, pool, kind, tmp_path):
    random = np.random.RandomState(0)
    values = [None] * 9 + [value for value in pool for _ in range(random.randint(1, 4))]
    counted = collections.Counter(value for value in values if value is not None)
    order = sorted(counted, key=lambda v: (-counted[v], v.encode() if kind == "string" else v))
    spark.conf.set("spark.sql.adaptive.coalescePartitions.enabled", "false")
    built = sparktf.build_vocabulary(frame(spark, values, kind), "the.id")
    spark.conf.unset("spark.sql.adaptive.coalescePartitions.enabled")
    built.save(tmp_path / "a [b]")
    asked = [*order, None, "other" if kind == "string" else 12345]
    df, want = frame(spark, asked, kind), [*range(1, len(order) + 1), 0, 0]
    for vocabulary in (
        built,
        sparktf.Vocabulary.load(tmp_path / "a [b]"),
        pickle.loads(pickle.dumps(built)),
    ):
        assert len(vocabulary) == len(order) + 1
        both = vocabulary.decode(vocabulary.encode(df, "the.id", "index"), "index", "back")
        assert both.columns == ["n", "the.id", "index", "back"]
        assert [row[2:] for row in both.orderBy("n").collect()] == list(
            zip(want, [*order, None, None], strict=True)
        )
        assert vocabulary.counts.tolist() == [9, *(counted[value] for value in order)]
    dtype = "string" if kind == "string" else "int64"
    filled = tf.constant([built.unknown if value is None else value for value in asked], dtype)
    for k in (keras, tf_keras):
        model = k.Sequential([k.Input([], dtype=dtype), built.layer(k)])
        assert model(filled).numpy().tolist() == want
        path = str(tmp_path / f"{k.__name__}.keras")
        model.save(path)
        assert column(sparktf.score(df, path, inputs="the.id"), "prediction") == [
            *want[:-2],
            None,
            0,
        ]


def test_limits_and_a_source_that_changes(spark, tmp_path):
    frame(spark, list("aaabbcd"), "string").write.parquet(str(tmp_path / "rows"))
    df = spark.read.parquet(str(tmp_path / "rows"))
    common = sparktf.build_vocabulary(df, "the.id", min_count=2)
    small = sparktf.build_vocabulary(df, "the.id", max_size=4)
    frame(spark, list("dcb"), "string").write.mode("overwrite").parquet(str(tmp_path / "rows"))
    changed = spark.read.parquet(str(tmp_path / "rows"))
    assert column(common.encode(changed, "the.id", "the.id"), "the.id") == [0, 0, 2]
    assert column(small.encode(changed, "the.id", "i"), "i") == [0, 3, 2]
    assert (common.counts.tolist(), small.counts.tolist()) == ([2, 3, 2], [1, 3, 2, 1])
    for call, message in [
        (lambda: sparktf.build_vocabulary(changed, "the.id", min_count=9), "no id that occurs"),
        (lambda: sparktf.build_vocabulary(changed.selectExpr("0.5 f"), "f"), "Cast it"),
        (lambda: small.encode(changed, "n", "i"), "'n' is int, and this needs string"),
        (lambda: small.encode(changed, "the.id", "n"), "'n' already"),
    ]:
        with pytest.raises(sparktf.DataError, match=message):
            call()
    with pytest.raises(FileExistsError):
        small.save(tmp_path / "rows")


def test_format_1_opens_and_damage_is_named(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "formats/vocabulary-1", tmp_path / "v")
    vocabulary = sparktf.Vocabulary.load(path)
    assert vocabulary.layer()(["b", "a", "?"]).numpy().tolist() == [1, 2, 0]
    assert vocabulary.counts.tolist() == [1, 2, 1]
    manifest = path / "sparktf-vocabulary.json"
    whole = json.loads(manifest.read_text())
    for text, message in [
        (json.dumps({**whole, "version": 2}), "format version 2"),
        (json.dumps({**whole, "size": 9}), "2 of 8 ids"),
        ("[", "damaged"),
    ]:
        manifest.write_text(text)
        with pytest.raises(sparktf.DataError, match=message):
            sparktf.Vocabulary.load(path)


def ids_of(vocabulary):
    return vocabulary.layer(keras).get_vocabulary()[1:]


@pytest.mark.slow
def test_extending_keeps_every_index(spark, tmp_path):
    first = sparktf.Vocabulary.from_ids(np.array([30, 10, 20], np.int32))
    first.save(tmp_path / "first")
    day = frame(spark, [20, 20, 20, 5, 2**40, 2**40, None, 4, 7], "long")
    second = sparktf.Vocabulary.load(tmp_path / "first").extend(day, "the.id", max_size=7)
    assert (ids_of(first), ids_of(second)) == ([30, 10, 20], [30, 10, 20, 2**40, 4, 5])
    assert second.counts.tolist() == [2, 1, 1, 4, 2, 1, 1]
    second.save(tmp_path / "second")
    assert sparktf.Vocabulary.load(tmp_path / "second").counts.tolist() == second.counts.tolist()
    assert ids_of(first.extend(day, "the.id", min_count=3)) == [30, 10, 20]
    with pytest.raises(ValueError, match="max_size must be at least 4"):
        first.extend(day, "the.id", max_size=3)
    with pytest.raises(sparktf.DataError, match="this needs bigint"):
        first.extend(frame(spark, ["20"], "string"), "the.id")


def test_given_ids():
    for ids in (TEXTS, np.array(TEXTS), iter(TEXTS), [text.encode() for text in TEXTS]):
        assert ids_of(sparktf.Vocabulary.from_ids(ids)) == TEXTS
    for ids, message in [
        ([], "empty"),
        (["a", None], "null"),
        ([1, 2, 1], "1 more than once"),
        ([1, "a"], "all strings or all"),
        ([2**63], "64-bit"),
        ([0.5], "double"),
        ({1, 2}, "in the order"),
        ("abc", "a list or an array"),
    ]:
        with pytest.raises((sparktf.DataError, TypeError), match=message):
            sparktf.Vocabulary.from_ids(ids)


@pytest.mark.slow
def test_arrays_of_ids(spark):
    rows = [["b", "a", "b"], [], None, ["c", None, "b"], ["b", "a", "b"], ["a"]]
    df = frame(spark, rows, "array<string>")
    genres = sparktf.build_vocabulary(df, "the.id", min_count=2)
    assert (ids_of(genres), genres.counts.tolist()) == (["b", "a"], [2, 5, 3])
    both = genres.decode(genres.encode(df, "the.id", "i"), "i", "the back").orderBy("n").collect()
    assert [row.i for row in both] == [[1, 2, 1], [], None, [0, 0, 1], [1, 2, 1], [2]]
    assert [row["the back"] for row in both] == [*rows[:3], [None, None, "b"], *rows[4:]]
    assert ids_of(genres.extend(df, "the.id")) == ["b", "a", "c"]


@pytest.mark.parametrize("ids", [TEXTS[:5], NUMBERS[1:]])
def test_tf_keras_saves_a_layers_ids_and_does_not_search_them_for_weights(ids, tmp_path):
    layer = sparktf.Vocabulary.from_ids(ids).layer(tf_keras)
    assert ids not in layer._self_tracked_trackables
    model = tf_keras.Sequential([tf_keras.Input([], dtype=layer.vocabulary_dtype), layer])
    for name in ("model.keras", "saved_model"):
        model.save(tmp_path / name)
        loaded = tf_keras.models.load_model(tmp_path / name)
        assert loaded(tf.constant(ids)).numpy().tolist() == list(range(1, len(ids) + 1))


@pytest.mark.slow
def test_many_columns_in_one_pass(spark):
    from pyspark.sql import functions as F

    reads = spark.sparkContext.accumulator(0)

    def counted(n):
        reads.add(1)
        return n

    df = spark.range(0, 60, 1, 2).select(
        F.udf(counted, "int").asNondeterministic()("id").alias("n")
    )
    df = df.selectExpr("n % 7 a", "nullif(string(n % 11), '3') b", "array(n % 3, n % 50) c")
    with configured(spark, {"spark.sql.adaptive.coalescePartitions.enabled": "false"}):
        found = sparktf.build_vocabularies(df, ["a", "B", "c"], min_count=2, max_size=9)
    assert reads.value == 60 and list(found) == ["a", "B", "c"]
    for at, vocabulary in enumerate(found.values()):
        values = [v for row in df.collect() for v in (row[at] if at == 2 else [row[at]])]
        counts = collections.Counter(value for value in values if value is not None)
        order = sorted((v for v in counts if counts[v] >= 2), key=lambda v: (-counts[v], v))[:8]
        assert vocabulary.layer().get_vocabulary()[1:] == order
        known = [counts[value] for value in order]
        assert vocabulary.counts.tolist() == [len(values) - sum(known), *known]

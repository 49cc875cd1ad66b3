import datetime as dt
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparktf import DataError, make_spark_converter
from sparktf.io._parquet import _source
from tests.io.rows import columns


def write_ids(folder, sizes, group_rows=None):
    start = 0
    for at, size in enumerate(sizes):
        table = pa.table({"id": np.arange(start, start + size)})
        pq.write_table(table, folder / f"{at:04d}.parquet", row_group_size=group_rows)
        start += size
    return make_spark_converter(folder)


@pytest.mark.parametrize("seed", range(15))
def test_every_row_once_and_equal_steps_for_any_layout(tmp_path, seed):
    r = random.Random(seed)
    sizes = [r.choice([0, 1, 2, 50, 300]) for _ in range(r.randint(0, 5))] + [1]
    converter = write_ids(tmp_path, sizes, r.choice([7, 1000]))
    workers, batch, shuffle = r.randint(1, 8), r.choice([3, 16, 100]), r.random() < 0.5
    shards = [
        converter.dataset(batch, features="id", shard=(i, workers), shuffle=shuffle)
        for i in range(workers)
    ]
    for _ in range(2):
        steps = [np.concatenate(step) for step in zip(*shards, strict=True)]
        assert len(steps) == len(shards[0])
        assert {len(step) for step in steps[:-1]} <= {batch}
        assert sorted(np.concatenate(steps)) == list(range(sum(sizes)))


def test_shuffle_is_seeded_anew_each_epoch_and_mixes_one_huge_row_group(tmp_path, monkeypatch):
    rows = 3_000_000
    converter = write_ids(tmp_path, [rows], rows)

    def epochs(seed):
        dataset = converter.dataset(
            50_000, features="id", shuffle=True, seed=seed, shuffle_bytes=8 << 20
        )
        return [np.concatenate(list(dataset.map(lambda x: x))) for _ in range(2)]

    first, second = epochs(1)
    assert np.array_equal(np.sort(second), np.arange(rows))
    assert (first != second).mean() > 0.99
    assert np.ptp(first[:1000]) > rows / 2
    assert (epochs(2)[0] != first).mean() > 0.99
    monkeypatch.setenv("SPARKTF_LOCAL_COPY", "0")
    assert np.array_equal(epochs(1), [first, second])


def test_element_forms(spark):
    converter = make_spark_converter(
        spark.range(5).selectExpr("id a", "id + 1 b", "id + 2 y", "1D w")
    )
    assert list(converter.dataset(2).element_spec) == ["a", "b", "y", "w"]
    x, y, w = columns(converter.dataset(2, label="y", weight="w", drop_remainder=True))
    assert (x, y, w) == ({"a": [0, 1, 2, 3], "b": [1, 2, 3, 4]}, [2, 3, 4, 5], [1.0] * 4)
    for bad in [
        {"batch_size": 0},
        {"batch_size": 2, "shard": (2, 2)},
        {"batch_size": 2, "weight": "w"},
    ]:
        with pytest.raises(ValueError):
            converter.dataset(**bad)


def test_handle_is_small_and_workers_open_only_their_files(tmp_path, monkeypatch):
    handle = pickle.dumps(write_ids(tmp_path, [10] * 400))
    assert len(handle) < 10_000
    opened, real = set(), _source.open_file
    monkeypatch.setattr(_source, "open_file", lambda u, *a, **k: opened.add(u) or real(u, *a, **k))
    assert len(columns(pickle.loads(handle).dataset(80, features="id", shard=(3, 8)))) == 500
    assert len(opened) == 50


def test_cache_is_never_stale_and_only_ours_is_deleted(spark, tmp_path):
    source, cache = str(tmp_path / "source"), tmp_path / "my cache #1%20"
    cache.mkdir()
    (cache / "theirs").write_text("keep")
    for start in (0, 10):
        spark.range(start, start + 2, 1, 1).selectExpr("id a", "-id b").write.parquet(
            source, "overwrite"
        )
        df = spark.read.parquet(source)
        for frame, name in ((df, "a"), (df.toDF("b", "a"), "b")):
            converter = make_spark_converter(frame, cache_dir=cache)
            assert columns(converter.dataset(9, features=name)) == [start, start + 1]
            converter.delete()
            converter.delete()
    with pytest.raises(DataError, match="deleted"):
        converter.dataset(1)
    with pytest.raises(Exception, match="half-way"):
        dying = spark.range(9).selectExpr("if(id = 8, int(raise_error('half-way')), 1) n")
        make_spark_converter(dying, cache_dir=cache)
    in_place = make_spark_converter(Path(source).as_uri())
    in_place.delete()
    assert len(columns(in_place.dataset(9, features="a"))) == 2
    assert (cache / "theirs").read_text() == "keep"
    assert not list(cache.rglob("*.parquet"))


def test_cache_goes_at_exit_and_import_leaves_tensorflow_out(tmp_path):
    program = (
        "import sys, sparktf; from pyspark.sql import SparkSession;"
        "df = SparkSession.builder.master('local[1]').getOrCreate().range(3);"
        "assert len(sparktf.make_spark_converter(df, cache_dir=sys.argv[1])) == 3;"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=120)
    assert not list(tmp_path.iterdir())


def test_missing_truncated_and_foreign_files_are_named(tmp_path):
    converter = write_ids(tmp_path, [5, 5, 5])
    dataset = converter.dataset(4)
    os.truncate(tmp_path / "0001.parquet", 40)
    with pytest.raises(DataError, match="0001.parquet was truncated"):
        iter(dataset)
    with pytest.raises(DataError, match="Cannot read .*0001.parquet"):
        make_spark_converter(tmp_path)
    os.remove(tmp_path / "0001.parquet")
    with pytest.raises(DataError, match="0001.parquet is missing"):
        converter.dataset(4)
    for marker, message in [("_temporary", "unfinished"), ("_delta_log", "Delta")]:
        folder = tmp_path / message
        (folder / marker).mkdir(parents=True)
        (folder / marker / "0").write_text("")
        with pytest.raises(DataError, match=message):
            make_spark_converter(folder)
    with pytest.raises(DataError, match="no Parquet files"):
        make_spark_converter(tmp_path / "nothing")


def test_partition_folders_and_int96_from_spark(spark, tmp_path):
    spark.sql(
        "select id, timestamp_micros(253402300799000000 + id) t, int(id % 2) n, "
        "date'2020-01-02' day, elt(id + 1, 'a/b c', null, '007') s from range(3)"
    ).write.partitionBy("n", "day", "s").parquet(str(tmp_path / "t"))
    converter = make_spark_converter(tmp_path / "t")
    found = columns(converter.dataset(2, fill={"s": "?"}))
    day = (dt.date(2020, 1, 2) - dt.date(1970, 1, 1)).days
    assert sorted(zip(*(found[name] for name in ("id", "t", "n", "day", "s")), strict=True)) == [
        (i, 253402300799000000 + i, i % 2, day, s) for i, s in enumerate([b"a/b c", b"?", b"007"])
    ]
    assert columns(converter.dataset(2, features="n")) == [0, 0, 1]


def test_files_from_pandas_with_all_null_and_absent_columns(tmp_path):
    big = 2**53 + 1
    first = {"id": pd.array([big, None], "Int64"), "s": pd.Categorical(["x", "y"]), "new": [1, 2]}
    pd.DataFrame(first).assign(t=pd.Timestamp("2020-01-01", tz="UTC")).to_parquet(tmp_path / "a")
    pd.DataFrame({"id": [None], "s": [None]}).to_parquet(tmp_path / "b")
    converter = make_spark_converter(tmp_path)
    with pytest.raises(DataError, match="'new' has nulls"):
        converter.dataset(2, features="new")
    assert columns(converter.dataset(2, fill={"id": -1, "s": "", "new": 0, "t": 0})) == {
        "id": [big, -1, -1],
        "s": [b"x", b"y", b""],
        "new": [1, 2, 0],
        "t": [1577836800 * 10**6] * 2 + [0],
    }
    pd.DataFrame({"id": [0.5]}).to_parquet(tmp_path / "c")
    with pytest.raises(DataError, match="'id' is double in c"):
        make_spark_converter(tmp_path)


def test_all_columns_with_nulls_are_named_at_once_and_early(tmp_path, caplog):
    table = {"a": [1, None], "whole": [1, 2], "b": [[1.0], [None]], "c": ["x", None]}
    pq.write_table(pa.table(table), tmp_path / "t")
    converter = make_spark_converter(tmp_path / "t")
    assert all(f"'{name}'" in caplog.text for name in "abc") and "whole" not in caplog.text
    with pytest.raises(DataError, match=r"The columns 'a', 'b' have nulls at b\[\], and"):
        converter.dataset(2, fill={"c": ""})


@pytest.mark.parametrize("shuffle", [False, True])
def test_many_columns_keep_their_names_and_rows(tmp_path, shuffle):
    ids, kinds = np.arange(9000), ("int64", "float32", "bool")
    table = {f"{k}{n}": (ids * n % 11).astype(k) for n in range(70) for k in kinds}
    table.update(id=ids, text=ids.astype(str), pair=[[n, -n] for n in ids])
    pq.write_table(pa.table(table), tmp_path / "t", row_group_size=7000)
    converter = make_spark_converter(tmp_path / "t")
    parts = [columns(converter.dataset(999, shuffle=shuffle, shard=(n, 2))) for n in range(2)]
    order = np.argsort(parts[0]["id"] + parts[1]["id"])
    for name, want in table.items():
        found = np.array(parts[0][name] + parts[1][name])[order]
        np.testing.assert_array_equal(found, np.array(want).astype(found.dtype), name)


def test_what_reading_would_find_is_raised_before_it(tmp_path):
    nanos = pa.array([1000, 1001], pa.timestamp("ns"))
    pq.write_table(pa.table({"s": [{"a": 1}] * 2, "t": nanos}), tmp_path / "a", version="2.6")
    pq.write_table(pa.table({"s": [{"a": 1, "b": 2}] * 2, "t": nanos}), tmp_path / "b")
    converter = make_spark_converter(tmp_path)
    with pytest.raises(DataError, match="'s' has nulls at s.b"):
        converter.dataset(2, features="s")
    with pytest.raises(DataError, match="'t' has timestamps that microseconds cannot hold"):
        converter.dataset(2, features="t")

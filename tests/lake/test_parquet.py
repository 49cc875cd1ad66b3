import itertools
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F

import sparktf
from sparktf.scoring._driver._scanned import _STRIDE, ScannedRows, _Kind, _PlaceReader, _Run
from tests import seeds
from tests.lake import tables
from tests.sessions import configured
from tests.stacks import on_both

pytestmark = [pytest.mark.slow, on_both]


@pytest.fixture
def folder(spark, tmp_path):
    rows = spark.range(0, 18, 1, 1).selectExpr([f"{v} {n}" for n, v in tables.COLUMNS.items()])
    rows.write.partitionBy("day", "shop").parquet(str(tmp_path / "a b"))
    return tmp_path / "a b"


def test_a_catalog_table(spark, tmp_path):
    spark.sql(f"create database lake location '{tmp_path}'")
    try:
        tables.play(spark, "parquet", "lake.rows", seeds.FIRST)
    finally:
        spark.sql("drop database lake cascade")


def test_paths_and_what_is_refused(spark, folder, tmp_path):
    days = sorted(map(str, folder.glob("day=*")))
    df = spark.read.parquet(str(folder))
    assert tables.check(df) and tables.check(df.select("day"))
    assert tables.check(spark.read.option("basePath", str(folder)).parquet(*days[::2]))
    converter = sparktf.make_spark_converter(df.where("day = '2024-01-02'"), copy=False)
    converter.delete()
    assert len(converter) == 6 and len(converter.file_urls) == 3 and df.count() == 18
    df.select("id").write.orc(str(tmp_path / "orc"))
    for refused, why in [
        (df.where("id > 3"), "filters rows by"),
        (df.where("day > '2024-01-01' and rand() < 2 * price"), "filters rows by"),
        (df.join(df.select("id"), "id"), "has a join"),
        (df.groupBy("day").count(), "aggregation"),
        (df.limit(2), "Limit"),
        (df.union(df), "Union"),
        (df.select(F.col("word").alias("shop")), "'shop' is renamed or computed"),
        (df.select("id", "_metadata"), "metadata"),
        (spark.read.orc(str(tmp_path / "orc")), "not Parquet"),
        (spark.read.schema("price decimal(9, 1)").parquet(str(folder)), "and not decimal"),
        (spark.read.option("datetimeRebaseMode", "legacy").parquet(str(folder)), "the option"),
    ]:
        with pytest.raises(sparktf.DataError, match=f"{why}.*\nLeave out copy=False"):
            sparktf.make_spark_converter(refused, copy=False)
    with pytest.raises(sparktf.DataError, match="is cached"):
        sparktf.make_spark_converter(df.cache().select("*"), copy=False)
    df.unpersist()


def test_scores_of_a_scan_in_small_batches_and_splits(spark, tmp_path):
    """Row groups are shorter than the stride between the rows that Spark tells, and longer."""
    rows = spark.range(0, 12_000, 1, 1).selectExpr("id", "array(float(id), 0.5F) x", "id % 2 odd")
    for part, size in (("id < 5000", 4096), ("id >= 5000", 30_000)):
        writer = rows.where(part).write.option("parquet.block.size", size).partitionBy("odd")
        writer.mode("append").parquet(str(tmp_path / "é %20"))
    small = {
        "spark.sql.execution.arrow.maxRecordsPerBatch": "170",
        "spark.sql.files.maxPartitionBytes": "9000",
    }
    with configured(spark, small):
        df = spark.read.parquet(str(tmp_path / "é %20"))
        tables.check_scores(df)
        later = (
            sparktf.score(df, tables.summing())
            .where("odd = 1 and id % 7 < 2")
            .select("id", "prediction")
        )
        want = [(n, n + 0.5) for n in range(1, 12_000, 2) if n % 7 < 2]
        assert sorted(map(tuple, later.collect())) == want


@pytest.fixture
def table(spark, tmp_path):
    rows = spark.range(0, 9, 1, 1).selectExpr("id", "array(float(id), 0.5F) x", "0d prediction")
    rows.write.saveAsTable("scores", path=str(tmp_path))
    yield spark.table("scores")
    spark.sql("drop table scores")


def test_spark_refuses_to_overwrite_a_table_with_its_own_scores(table, tmp_path):
    """It would delete the files first, and the tasks would then find none."""
    model, kept = tables.summing(), ["id", "x"]
    results = [
        sparktf.score(table.select(kept), model),
        sparktf.score(table, model, keep=kept),
        sparktf.score(sparktf.make_spark_converter(table, copy=False), model, keep=kept),
    ]
    for scored in results:
        with pytest.raises(AnalysisException, match="UNSUPPORTED_OVERWRITE"):
            scored.write.mode("overwrite").saveAsTable("scores")
    for files in (tmp_path, sparktf.make_spark_converter(tmp_path)):
        results.append(sparktf.score(files, model, keep=kept))
    for scored in results:
        with pytest.raises(AnalysisException, match="UNSUPPORTED_OVERWRITE"):
            scored.write.insertInto("scores", overwrite=True)
        assert sorted(row.prediction for row in scored.collect()) == [n + 0.5 for n in range(9)]


def test_a_later_cache_a_view_and_a_later_file_of_another_type(spark, table, tmp_path):
    want = [(n, n + 0.5) for n in range(9)]
    scored = sparktf.score(table, tables.summing(), keep="id")
    table.cache().count()
    assert sorted(map(tuple, scored.select("*").collect())) == want
    table.unpersist()
    viewed = sparktf.score(spark.sql("from {t} select *", t=table), tables.summing(), keep="id")
    assert sorted(map(tuple, viewed.collect())) == want
    table.selectExpr("id", "array(1d, 2d) x").write.mode("append").parquet(str(tmp_path))
    spark.catalog.refreshTable("scores")
    with pytest.raises(Exception, match=r"'x' is list<\w+: double.*\s+Call score\(\) again"):
        scored.select("*").collect()


def test_a_split_in_which_spark_counts_other_rows_is_refused(table):
    """Where a table tells no row's index, that count is what shows a deleted row."""
    reader, _ = ScannedRows.of(table, ["id"], for_udf=False)._reader(["id"])
    reader._kind, (url,) = _Kind.SPLIT, table.inputFiles()

    def read(rows):
        told = [pa.array([value] * rows) for value in (url, 0, 1 << 20)]
        return [ids.to_pylist() for (ids,) in reader.rows_at([told])]

    assert read(9) == [list(range(9))]
    with pytest.raises(sparktf.DataError, match=r"Spark reads 8 rows where .* holds 9"):
        read(8)


@given(st.lists(st.integers(0, 2500), min_size=1, max_size=8), st.randoms())
def test_each_row_group_goes_with_one_of_the_rows_that_spark_tells(group_rows, draw):
    source = SimpleNamespace(files=[SimpleNamespace(group_rows=group_rows)])
    reader = SimpleNamespace(_opened=lambda url: source)
    told = len(range(0, sum(group_rows), _STRIDE))
    cuts, found = sorted({0, told, *(draw.randint(0, told) for _ in range(3))}), []
    for first, stop in itertools.pairwise(cuts):
        run = _PlaceReader._with_row_groups(reader, _Run("", first * _STRIDE, stop - first, []))
        found += range(run.start, run.start + run.rows)
    assert found == list(range(sum(group_rows)))

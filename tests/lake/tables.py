"""Seeded tables, edits and queries. Each is read in place as `collect()` gives it, or refused."""

import contextlib
import datetime
import random

import keras
import numpy as np
import pytest
from py4j.protocol import Py4JJavaError

import sparktf
from tests.serving.tables import as_number, plain
from tests.sessions import configured
from tests.stacks import STACK

DAYS = ["date'2024-01-01'", "date'2024-01-02'", "date'2024-01-03'"]
COLUMNS = {
    "id": "id + 1152921504606846976",
    "x": "array(float(id), 0.5F)",
    "word": "nullif(char(97 + id % 3), 'b')",
    "price": "cast(id / 4 as decimal(9, 2))",
    "seen": "timestamp_micros(1700000000000000 + id)",
    "both": "named_struct('a', int(id), 'b', id % 2 = 0)",
    "day": "date_add(date'2024-01-01', int(id % 3))",
    "shop": "element_at(array('007', 'a b/c=%', null), int(id div 3 % 3) + 1)",
}
FILL = {"word": "?", "shop": "?", "later": -1, "renamed": "?"}


def rows_of(converter):
    found, fill = [], {n: FILL[n.lower()] for n in converter.columns if n.lower() in FILL}
    for batch in converter.dataset(7, fill=fill) if len(converter) else ():
        columns = [
            list(zip(*map(plain, (own["a"], own["b"])), strict=True))
            if isinstance(own, dict)
            else plain(own)
            for own in map(batch.get, converter.columns)
        ]
        found += zip(*columns, strict=True)
    return sorted(map(repr, found))


def collected(df):
    def value(name, given):
        if isinstance(given, datetime.datetime):
            given = given.astimezone(datetime.timezone.utc)
        given = FILL[name.lower()] if given is None else given
        return tuple(given) if isinstance(given, tuple) else as_number(given)

    return sorted(repr(tuple(map(value, df.columns, row))) for row in df.collect())


def check(df, may_refuse=None):
    """`may_refuse` matches the reasons that this table gives for a refusal."""
    try:
        converter = sparktf.make_spark_converter(df, copy=False)
    except sparktf.DataError as error:
        assert may_refuse and any(why in str(error) for why in may_refuse), (error, df.explain())
        return False
    assert converter.columns == df.columns and rows_of(converter) == collected(df)
    return True


def summing():
    return keras.Sequential(
        [keras.Input([2], name="x"), keras.layers.Dense(1, None, False, "ones")]
    )


def check_scores(df, tells_places=True):
    model = summing()
    want = sorted((row.id, row.x[0] + 0.5) for row in df.collect())
    scored = sparktf.score(sparktf.make_spark_converter(df, copy=False), model, keep="id")
    assert sorted(map(tuple, scored.collect())) == want
    assert "x:array" not in scored._jdf.queryExecution().executedPlan().toString()
    for keep in ("id", None):
        scored = sparktf.score(df, model, keep=keep).select("id", "prediction")
        assert sorted(map(tuple, scored.collect())) == want
        read = scored._jdf.queryExecution().executedPlan().toString()
        assert ("x:array" not in read) == bool(keep or tells_places or STACK == "emr7"), read


def check_later_scores(table, edits, is_readable=True):
    """A result that is computed after these edits has the rows that the table then has."""
    names, df = ["id", "day", "shop"], table.spark.table(table.name)
    results = [sparktf.score(df, summing(), keep=keep) for keep in (names, None)]
    for edit in edits:
        edit()
    unscored = df.selectExpr(*names, "double(x[0] + 0.5) prediction")
    want = table.spark.table(table.name).selectExpr(*names, "double(x[0] + 0.5)").collect()
    for scored in (unscored, *results):
        with contextlib.nullcontext() if is_readable else pytest.raises(Py4JJavaError):
            assert sorted(scored.select(*names, "prediction").collect()) == sorted(want)


def check_splits(spark, form, name):
    """A file with many row groups is cut into several tasks' parts."""
    sizes = {"parquet.block.size": "4096", "spark.sql.files.maxPartitionBytes": "7000"}
    own = "'write.parquet.row-group-size-bytes' = 4096, 'read.split.target-size' = 7000"
    small = {**sizes, "spark.sql.execution.arrow.maxRecordsPerBatch": "170"}
    with configured(spark, small):
        spark.sql(
            f"create table {name} using {form} tblproperties ({own}) as "
            "select id, array(float(id), 0.5F) x from range(0, 3000, 1, 1)"
        )
        assert spark.table(name).rdd.getNumPartitions() > len(spark.table(name).inputFiles()) + 1
        check_scores(spark.table(name), tells_places=False)


class Table:
    def __init__(self, spark, form, name, seed):
        self.spark, self.form, self.name, self.draw = spark, form, name, random.Random(seed)
        self.columns, self.reasons, self.rows = dict(COLUMNS), [], 0
        self.sql(f"create table {name} using {form} partitioned by (day, shop) as {self._new()}")
        self.versions = [(self._version(), [])]

    def sql(self, text):
        return self.spark.sql(text)

    def _new(self):
        self.rows += 18
        values = ", ".join(f"{value} {name}" for name, value in self.columns.items())
        return f"select {values} from range({self.rows - 18}, {self.rows}, 1, 1)"

    def _version(self):
        if self.form == "delta":
            return self.sql(f"describe history {self.name} limit 1").first().version
        if self.form == "iceberg":
            return self.sql(f"select snapshot_id from {self.name}.refs").first()[0]
        return None

    def append(self):
        self.sql(self._new()).select(self.spark.table(self.name).columns).write.insertInto(
            self.name
        )

    def drop_day(self):
        if self.form == "parquet":
            self.sql(f"truncate table {self.name} partition (day = {DAYS[1]})")
        else:
            self.sql(f"delete from {self.name} where day = {DAYS[1]}")

    def add_column(self):
        self.sql(f"alter table {self.name} add columns (later int)")
        self.columns["later"] = "int(id)"

    def delete_rows(self):
        self.sql(f"delete from {self.name} where x[0] % 4 = 1")

    def mark_rows_deleted(self):
        own = {"delta": "'delta.enableDeletionVectors' = true"}
        setting = own.get(self.form, "'write.delete.mode' = 'merge-on-read'")
        self.sql(f"alter table {self.name} set tblproperties ({setting})")
        self.append()
        self.sql(f"delete from {self.name} where x[0] = {self.rows - 1}")
        self.reasons.append("deleted rows")

    def _map_columns(self):
        if self.form == "delta":
            setting = "'delta.columnMapping.mode' = 'name'"
            self.sql(f"alter table {self.name} set tblproperties ({setting})")
        self.reasons.append("renamed")

    def rename(self):
        self._map_columns()
        self.sql(f"alter table {self.name} rename column word to renamed")
        self.columns["renamed"] = self.columns.pop("word")

    def replace_column(self):
        self._map_columns()
        name = "word" if "word" in self.columns else "renamed"
        self.sql(f"alter table {self.name} drop column {name}")
        self.sql(f"alter table {self.name} add columns ({name} string)")

    def query(self):
        (version, reasons), df = (None, self.reasons), self.spark.table(self.name)
        if self.form != "parquet" and self.draw.random() < 0.3:
            version, reasons = self.draw.choice(self.versions)
            df = self.sql(f"select * from {self.name} version as of {version}")
        filters = [f"day >= {self.draw.choice(DAYS)}", "shop = '007'", "shop is null", "true"]
        df = df.where(" and ".join(self.draw.sample(filters, self.draw.randint(1, 2))))
        chosen = self.draw.sample(df.columns, self.draw.randint(1, len(df.columns)))
        df = df.select([name.upper() if self.draw.random() < 0.1 else name for name in chosen])
        return check(df, [*reasons, "LocalTableScan"] if df.isEmpty() else reasons)

    def play(self, edits):
        for edit in edits:
            edit()
            self.versions.append((self._version(), list(self.reasons)))
            self.query()
            self.query()


def play(spark, form, name, seed):
    table = Table(spark, form, name, seed)
    check_later_scores(table, [table.drop_day, table.append])
    safe = [table.append, table.add_column]
    safe.append(table.append if form == "parquet" else table.delete_rows)
    table.play(table.draw.sample(safe, len(safe)))
    assert check(spark.table(name))
    check_scores(spark.table(name).where(f"day > {DAYS[0]}"), form == "parquet")
    unsafe = [(table.rename, table.replace_column)[seed % 2], table.mark_rows_deleted]
    for edit in () if form == "parquet" else unsafe:
        table.play([edit])
        with pytest.raises(sparktf.DataError, match=table.reasons[-1]):
            sparktf.make_spark_converter(spark.table(name), copy=False)


def deleted_later(spark, form, name):
    table = Table(spark, form, name, 0)
    # Delta itself cannot read a DataFrame that was made before the table had deletion vectors.
    check_later_scores(table, [table.mark_rows_deleted], is_readable=form != "delta")


def vacuumed(spark, form, name):
    """A Delta table loses the files that a converter reads."""
    spark.sql(f"create table {name} using {form} as select id from range(0, 4, 1, 1)")
    converter = sparktf.make_spark_converter(spark.table(name), copy=False)
    spark.sql(f"insert overwrite {name} values (9)")
    assert np.array_equal(next(iter(converter.dataset(9, features="id"))), range(4))
    spark.sql(f"vacuum {name} retain 0 hours").collect()
    with pytest.raises(sparktf.DataError, match="vacuumed") as raised:
        converter.dataset(9)
    assert converter.file_urls[0] in str(raised.value)

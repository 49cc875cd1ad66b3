"""Driver, or executors for a large table: one look at Parquet files, on behalf of workers."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from sparktf._platform import arrow, jobs, sessions, shipping, storage
from sparktf.errors import DataError
from sparktf.io._listing import Listing, list_own_files, list_table
from sparktf.io._parquet import _source
from sparktf.io._parquet._source import File, ParquetSource
from sparktf.io._parquet._spark_types import SPARKS_SCHEMA, common_type
from sparktf.io._schema._names import find_columns
from sparktf.io._schema._profile import (
    FLOAT32_LIMIT,
    ITEM,
    LINEAGE_KEY,
    FieldPath,
    Profile,
    ValueFacts,
    lineages,
    merge_facts,
    observe_values,
)

# From these on, the calendar of Spark 2 and Hive agrees with today's: 1582-10-15 and 1900-01-01.
_FIRST_SAME_DAY = -141_427
_FIRST_SAME_SECOND = -2_208_988_800
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ON_DRIVER_BYTES = 256 << 20
_BYTES_PER_TASK = 256 << 20
_BATCH_BYTES = 8 << 20
#: From a file and its URL, the names of some of its columns.
Choose = Callable[[pq.ParquetFile, str], list[str]]


@dataclass(frozen=True)
class ReadRules:
    """The session's settings that bear on what a file's names and values mean."""

    ignore_case: bool = True
    old_calendar: bool = False  # for files that do not say which they use
    old_int96_calendar: bool = False
    shifts_int96: bool = False
    nanos_as_long: bool = False

    @classmethod
    def of(cls, spark: SparkSession | None) -> ReadRules:
        def has(name: str, value: str) -> bool:
            found = spark and sessions.setting(spark, f"spark.sql.{name}")
            return (found or "").strip().lower() == value

        return cls(
            not has("caseSensitive", "true"),
            has("parquet.datetimeRebaseModeInRead", "legacy"),
            has("parquet.int96RebaseModeInRead", "legacy"),
            has("parquet.int96TimestampConversion", "true"),
            has("legacy.parquet.nanosAsLong", "true"),
        )

    def changed_columns(self, file: pq.ParquetFile) -> Iterator[tuple[str, str]]:
        """The columns to which Spark would give other values, and what they hold."""
        footer, fields = file.metadata, list(file.schema_arrow)
        notes = footer.metadata or {}
        version = notes.get(b"org.apache.spark.version")
        old = self.old_calendar if version is None else version < b"3.0.0"
        old_int96 = self.old_int96_calendar if version is None else version < b"3.1.0"
        old |= b"org.apache.spark.legacyDateTime" in notes
        old_int96 |= b"org.apache.spark.legacyINT96" in notes
        shifted = self.shifts_int96 and not (footer.created_by or "").startswith("parquet-mr")
        if not (old or old_int96 or shifted or self.nanos_as_long):
            return
        leaves = map(footer.schema.column, range(footer.num_columns))
        int96 = [f"{leaf.path}." for leaf in leaves if leaf.physical_type == "INT96"]
        for field in (field for field in fields if re.search("date|timestamp", str(field.type))):
            is_int96 = any(path.startswith(f"{field.name}.") for path in int96)
            if shifted and is_int96:
                yield field.name, "timestamps that Spark shifts to its time zone"
            elif self.nanos_as_long and "timestamp[ns" in str(field.type):
                yield field.name, "timestamps that Spark reads as nanoseconds"
            elif (old or (old_int96 and is_int96)) and any(
                _has_early_times(batch.column(field.name), old_int96 if is_int96 else old, old)
                for batch in file.iter_batches(columns=[field.name], use_threads=False)
            ):
                yield field.name, "early dates in the calendar of Spark 2 and Hive"


def _has_early_times(array: pa.Array, timestamps: bool, dates: bool) -> bool:
    array = arrow.plain(array)
    kind = array.type
    if pa.types.is_struct(kind):
        return any(_has_early_times(part, timestamps, dates) for part in array.flatten())
    if arrow.is_sequence(kind):
        return _has_early_times(arrow.as_list(array).flatten(), timestamps, dates)
    if dates and pa.types.is_date(kind):
        numbers, first = array.cast(pa.date32()).view(pa.int32()), _FIRST_SAME_DAY
    elif timestamps and pa.types.is_timestamp(kind):
        numbers, first = array.view(pa.int64()), _FIRST_SAME_SECOND * _PER_SECOND[kind.unit]
    else:
        return False
    return (pc.min(numbers).as_py() or 0) < first


@dataclass
class Findings:
    """Columns go by the spelling in the first file that has them."""

    ignore_case: bool
    files: list[File] = dataclasses.field(default_factory=list)
    profile: Profile = dataclasses.field(default_factory=dict)
    types: dict[str, pa.DataType] = dataclasses.field(default_factory=dict)
    rows: Counter[FieldPath] = dataclasses.field(
        default_factory=Counter
    )  # of the files that have the field
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)

    def spelled(self, name: str) -> str:
        return self.spellings.setdefault(name.lower(), name) if self.ignore_case else name

    def add(self, other: Findings) -> Findings:
        names = {name: self.spelled(name) for name in other.types}
        for given, name in names.items():
            kind = other.types[given]
            known = self.types.get(name, kind)
            self.types[name] = common_type(name, known, kind, other.files[0].name, self.ignore_case)
        for path, rows in other.rows.items():
            self.rows[path and (names[path[0]], *path[1:])] += rows
        self.files += other.files
        facts = (((names[path[0]], *path[1:]), seen) for path, seen in other.profile.items())
        merge_facts(self.profile, facts)
        return self


def survey(url: str, spark: SparkSession | None, reads_values: bool = True) -> ParquetSource:
    """The user's files, as Spark would read them.

    Without `reads_values`, the profile has only what the footers tell, and serves no dataset.
    """
    rules = ReadRules.of(spark)
    return _survey(list_table(url, spark, rules.ignore_case), url, spark, rules, reads_values)


def survey_cache(url: str, spark: SparkSession) -> ParquetSource:
    return _survey(list_own_files(url), url, spark, ReadRules(sessions.ignores_case(spark)), True)


def _survey(
    listing: Listing, given: str, spark: SparkSession | None, rules: ReadRules, reads_values: bool
) -> ParquetSource:
    files = [File(name, found.size, found.mtime_ns) for name, found in listing.files.items()]
    if not files:
        raise DataError(f"There are no Parquet files at {given}.")
    found = survey_files(listing.url, files, spark, rules, reads_values)
    _add_partitions(found, listing.partitions)
    schema = pa.schema(found.types)
    return ParquetSource(
        listing.url, schema, found.profile, found.files, found.ignore_case, listing.frame
    )


def survey_files(
    url: str,
    files: Sequence[File],
    spark: SparkSession | None,
    rules: ReadRules,
    reads_values: bool,
    choose: Choose | None = None,
) -> Findings:
    """Of the columns that `choose` gives for each file, or of all."""
    size = sum(file.size for file in files)
    work = functools.partial(_survey_files, url, rules, reads_values, choose)
    if spark is None or sessions.on_one_host(spark) or size < _ON_DRIVER_BYTES:
        found = work(files)
    else:
        tasks = min(len(files), 1 + size // _BYTES_PER_TASK, 2000)
        edges = [len(files) * task // tasks for task in range(tasks + 1)]
        shipping.prepare(spark)
        parts = jobs.run_tasks(spark, lambda at: work(files[edges[at] : edges[at + 1]]), tasks)
        found = functools.reduce(Findings.add, parts)
    for path, rows in found.rows.items():
        if (
            path and (len(path) == 1 or path[-1] != ITEM) and rows < found.rows[path[:-1]]
        ):  # some files lack it
            merge_facts(found.profile, [(path, ValueFacts(nulls=True))])
    return found


def _survey_files(
    url: str, rules: ReadRules, reads_values: bool, choose: Choose | None, files: Sequence[File]
) -> Findings:
    with ThreadPoolExecutor(4 if storage.is_local(url) else 16) as pool:
        look = functools.partial(_survey_file, url, rules, reads_values, choose)
        parts = pool.map(lambda file: storage.retrying(url, lambda: look(file)), files)
        return functools.reduce(Findings.add, parts, Findings(rules.ignore_case))


def _survey_file(
    root: str, rules: ReadRules, reads_values: bool, choose: Choose | None, file: File
) -> Findings:
    url = storage.join(root, file.name)
    with _source.reading(url):
        opened = _source.open_file(url, pre_buffer=False, buffer_size=1 << 18)
        footer, schema = opened.metadata, opened.schema_arrow
        _require_distinct(schema.names, url, rules.ignore_case)
        if choose is not None:
            schema = pa.schema(map(schema.field, choose(opened, url)))
        row_groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        rows = tuple(row_group.num_rows for row_group in row_groups)
        found = Findings(
            rules.ignore_case,
            [file._replace(group_rows=rows, footer_crc=opened.footer_crc())],
            types=dict(zip(schema.names, schema.types, strict=True)),
        )
        leaves = [footer.schema.column(i) for i in range(footer.num_columns)]
        flat = {leaf.name: i for i, leaf in enumerate(leaves) if leaf.path == leaf.name}
        undecided = []
        for name, kind in found.types.items():
            seen = _from_statistics(row_groups, flat[name], kind) if name in flat else None
            if seen is None:
                undecided.append(name)
                continue
            if reads_values and seen.size:
                lengths = opened.dictionary_lengths(0, flat[name])
                repeated = int(lengths.sum()) * footer.num_rows // max(len(lengths), 1)
                seen = seen._replace(decoded=max(seen.size, repeated))
            found.profile[(name,)] = seen
        if reads_values and undecided and footer.num_rows:
            filled = [at for at, row_group in enumerate(row_groups) if row_group.num_rows]
            count = min(1 << 16, opened.rows_within(_BATCH_BYTES, undecided, filled[0]))
            for batch in opened.batches(count, undecided):
                for name in undecided:
                    merge_facts(found.profile, observe_values(batch.column(name), (name,)))
        if LINEAGE_KEY.encode() in (text := (footer.metadata or {}).get(SPARKS_SCHEMA, b"")):
            merge_facts(found.profile, lineages(json.loads(text)))
        for name, problem in rules.changed_columns(opened):
            problem += f" in {url}. Read it with Spark and pass the DataFrame."
            merge_facts(found.profile, [((name,), ValueFacts(problem=problem))])
        found.profile = {
            path: seen for path, seen in found.profile.items() if path[0] in found.types
        }
        paths = [(), *((name,) for name in schema.names), *found.profile]
        found.rows.update(dict.fromkeys(paths, footer.num_rows))
        return found


def _require_distinct(names: Sequence[str], url: str, ignore_case: bool) -> None:
    find_columns(names, names, ignore_case=False)
    first: dict[str, str] = {}
    for name in names if ignore_case else ():
        if first.setdefault(name.lower(), name) != name:
            raise DataError(
                f"{url} has the columns {first[name.lower()]!r} and {name!r}, which Spark takes "
                "for one. Set spark.sql.caseSensitive to true, or rename one."
            )


def _from_statistics(
    row_groups: Sequence[pq.RowGroupMetaData], index: int, kind: pa.DataType
) -> ValueFacts | None:
    """A flat column's facts from the footer, or None where the values must be read."""
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return None
    if pa.types.is_decimal(kind) and kind.scale == 0:
        return None
    highest: list[int] = []
    nulls, size, is_double = False, 0, pa.types.is_float64(kind)
    for row_group in row_groups:
        chunk = row_group.column(index)
        stats = chunk.statistics
        if stats is None or not stats.has_null_count:
            return None
        if is_double and not (stats.has_min_max and max(-stats.min, stats.max) < FLOAT32_LIMIT):
            return None
        if pa.types.is_signed_integer(kind) and stats.has_min_max:
            highest.append(stats.max)
        nulls, size = nulls or stats.null_count > 0, size + chunk.total_uncompressed_size
    return ValueFacts(
        nulls, size=size if arrow.is_bytes(kind) else 0, highest=max(highest, default=None)
    )


def _add_partitions(found: Findings, partitions: Mapping[str, pa.Array]) -> None:
    """Turn `key=value` folders into columns. They come before a stored column of that name."""
    columns = {}
    for key, values in partitions.items():
        key = found.spelled(key)
        found.types[key] = values.type
        found.profile[(key,)] = ValueFacts(nulls=values.null_count > 0)
        columns[key] = values.to_pylist()
    found.files = [
        file._replace(partition=tuple((key, values[at]) for key, values in columns.items()))
        for at, file in enumerate(found.files)
    ]

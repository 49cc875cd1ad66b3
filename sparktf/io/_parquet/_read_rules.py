"""Driver or executor: the values that Spark changes as it reads them, where Arrow does not."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from sparktf._platform import arrow, sessions

# From these on, the calendar of Spark 2 and Hive agrees with today's: 1582-10-15 and 1900-01-01.
_FIRST_SAME_DAY = -141_427
_FIRST_SAME_SECOND = -2_208_988_800
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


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

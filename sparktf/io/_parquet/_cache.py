"""Driver: writing a DataFrame to a cache folder of its own."""

from __future__ import annotations

import re

from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F

from sparktf._platform import sessions, storage
from sparktf._platform.backends import backend_of
from sparktf._platform.folders import CACHE_REMEDY, new_folder, not_shared
from sparktf.errors import DataError
from sparktf.io._parquet._source import ParquetSource
from sparktf.io._parquet._survey import survey_cache
from sparktf.io._reading._reader import widened

# Small row groups let a worker read little beyond its own share.
_ROW_GROUP_BYTES = 2 << 20
CODECS = ("uncompressed", "none", "snappy", "gzip", "lz4", "zstd")
_TIMESTAMP_TYPE = "spark.sql.parquet.outputTimestampType"
# The defaults refuse old dates, or shift them to a calendar that only Spark reads.
_TIME_SETTINGS = {
    _TIMESTAMP_TYPE: "TIMESTAMP_MICROS",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
}


def default_row_group_bytes(columns: int) -> int:
    return min(widened(_ROW_GROUP_BYTES, columns), 128 << 20)


def _with_exact_times(df: DataFrame) -> DataFrame:
    """Where Spark cannot give the write settings of its own, the session's must lose nothing."""
    if (own := backend_of(df.sparkSession).with_settings(df, _TIME_SETTINGS)) is not None:
        return own
    unit = sessions.setting(df.sparkSession, _TIMESTAMP_TYPE) or ""
    if unit.upper() == "TIMESTAMP_MILLIS" and "timestamp" in df.schema.simpleString():
        raise DataError(
            f"{_TIMESTAMP_TYPE} is {unit}, so the cache would round timestamps.\n"
            "Set it to TIMESTAMP_MICROS, or convert unix_micros(column)."
        )
    return df


def write_cache(
    df: DataFrame, parent: str, row_group_bytes: int, codec: str
) -> tuple[str, ParquetSource]:
    spark = df.sparkSession
    backend = backend_of(spark)
    with new_folder(spark, parent) as url:
        counted = None
        if re.search("date|timestamp", df.schema.simpleString()):
            df = _with_exact_times(df)
        if storage.is_local(url) and backend.has_own_jvm and not backend.is_on_this_host:
            # The probe may miss an executor, which would then keep its rows to itself.
            counted = Observation()
            df = df.observe(counted, F.count(F.lit(1)).alias("rows"))
        writer = df.write.option("parquet.block.size", row_group_bytes)
        # In small row groups, most dictionaries of scalars are built only to be thrown away.
        writer = writer.option("parquet.enable.dictionary", "array" in df.schema.simpleString())
        writer.option("compression", codec).parquet(f"{url}/data")
        source = survey_cache(f"{url}/data", spark)
        if counted is not None and counted.get["rows"] != source.rows:
            raise not_shared(url, CACHE_REMEDY)
        return url, source

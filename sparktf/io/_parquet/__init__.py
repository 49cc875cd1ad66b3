"""Any process: Parquet files as a source of rows. The driver writes and surveys them."""

from sparktf.io._parquet._cache import CODECS, default_group_bytes, write_cache
from sparktf.io._parquet._source import ParquetSource, open_file, reading, to_parquet_bytes
from sparktf.io._parquet._source import _restore as _restore  # stored pickles name it here
from sparktf.io._parquet._spark_types import spark_schema
from sparktf.io._parquet._survey import survey

__all__ = [
    "CODECS",
    "ParquetSource",
    "default_group_bytes",
    "open_file",
    "reading",
    "spark_schema",
    "survey",
    "to_parquet_bytes",
    "write_cache",
]

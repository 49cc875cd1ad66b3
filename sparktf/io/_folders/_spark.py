"""Driver: asking Spark which files it would read."""

from __future__ import annotations

import posixpath
from urllib.parse import unquote

from pyspark.sql import SparkSession

from sparktf._platform import dataframes, hadoop, sessions, storage
from sparktf.errors import DataError
from sparktf.io._folders._commits import PASS_THE_DATAFRAME


def input_files(spark: SparkSession, base: str, is_sink: bool) -> list[str] | None:
    """Their paths below `base`. None where Spark sees other files than we do, or cannot tell."""
    if storage.is_local(base) and not (is_sink or base.startswith("dbfs:")):
        if not sessions.on_one_host(spark):  # executors would list their own disks
            return None
    elif not hadoop.spark_opens(spark, base):
        return None
    if dataframes.literal_path(base) != base and not is_sink:
        return None  # it would be a pattern to Spark
    try:
        # With a schema, Spark opens no file, so the files may be of any format.
        urls = spark.read.schema("_sparktf int").parquet(base).inputFiles()
    except Exception:  # each version and kind of session has its own errors
        return None
    root, names = _path(base), []
    for url in urls:
        found = _path(unquote(url))
        if not f"{found}/".startswith(f"{root.rstrip('/')}/"):
            raise DataError(
                f"For {base}, Spark reads {url}, which lies elsewhere. {PASS_THE_DATAFRAME}"
            )
        names.append(found[len(root) :].lstrip("/"))
    return names


def _path(url: str) -> str:
    """Without the scheme and the host, which Spark may spell in another way."""
    rest = url.partition(":")[2]
    if rest.startswith("//") and not url.startswith("dbfs:"):
        rest = rest[2:].partition("/")[2]
    return posixpath.normpath("/" + rest.lstrip("/"))

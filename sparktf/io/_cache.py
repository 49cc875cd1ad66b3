"""Driver: writing a DataFrame to a cache folder of its own, and removing it again."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterator

from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import functions as F

from sparktf import _shipping, _spark, _storage
from sparktf.errors import ClusterError
from sparktf.io._parquet import ParquetSource
from sparktf.io._survey import survey

CACHE_DIR_SETTING = "sparktf.cacheDir"
PETASTORM_CACHE_DIR_SETTING = "petastorm.spark.converter.parentCacheDirUrl"
# Small row groups let a worker read little beyond its own share.
ROW_GROUP_BYTES = 2 << 20
CODECS = ("uncompressed", "none", "snappy", "gzip", "lz4", "zstd")
# The defaults refuse old dates, or shift them to a calendar that only Spark reads.
_TIME_SETTINGS = {
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
}
_CACHE_REMEDY = (
    f"Pass cache_dir= (or set {CACHE_DIR_SETTING}) to a cache folder on S3, HDFS or a shared "
    "mount, or pass the DataFrame to runner.run(), which needs no folder."
)

_written: dict[str, int] = {}  # URL to process id: a forked process must not remove its parent's


def configured_folder(spark: SparkSession) -> str | None:
    own = _spark.setting(spark, CACHE_DIR_SETTING)
    return own or _spark.setting(spark, PETASTORM_CACHE_DIR_SETTING)


def parent_folder(spark: SparkSession, cache_dir: _storage.PathLike | None) -> str:
    return _storage.absolute(cache_dir or configured_folder(spark) or tempfile.gettempdir())


@contextlib.contextmanager
def new_folder(spark: SparkSession, parent: str) -> Iterator[str]:
    """A folder that lasts until exit, unless filling it fails.

    No folder is used twice, so no stale or half-written row can come back.
    """
    url = f"{parent}/sparktf-{uuid.uuid4().hex}"
    _written[url] = os.getpid()
    try:
        if not _spark.on_one_host(spark):
            require_shared(spark, url, _CACHE_REMEDY)
        elif _storage.is_local(url):
            _make_private(_storage.resolve(url)[1])
        yield url
    except BaseException:
        with contextlib.suppress(Exception):
            remove(url)
        raise


def write(df: DataFrame, parent: str, group_bytes: int, codec: str) -> tuple[str, ParquetSource]:
    spark = df.sparkSession
    with new_folder(spark, parent) as url:
        counted = None
        if _storage.is_local(url) and not (_spark.on_one_host(spark) or _spark.is_connect(spark)):
            # The probe may miss an executor, which would then keep its rows to itself.
            counted = Observation()
            df = df.observe(counted, F.count(F.lit(1)).alias("rows"))
        has_times = re.search("date|timestamp", df.schema.simpleString())
        with _spark.settings(spark, _TIME_SETTINGS if has_times else {}):
            writer = df.write.option("parquet.block.size", group_bytes)
            # In small row groups, most dictionaries of scalars are built only to be thrown away.
            writer = writer.option("parquet.enable.dictionary", "array" in df.schema.simpleString())
            writer.option("compression", codec).parquet(f"{url}/data")
        source = survey(f"{url}/data", spark)
        if counted is not None and counted.get["rows"] != source.rows:
            raise _not_shared(url, _CACHE_REMEDY)
        return url, source


def _make_private(path: str) -> None:
    try:
        os.makedirs(path, mode=0o700)
    except OSError as error:
        raise ClusterError(
            f"Cannot make the cache folder {path}: {error.strerror}. Pass another cache_dir."
        ) from None


def require_shared(spark: SparkSession, url: str, remedy: str) -> None:
    """Check that executors see a file that the driver writes below `url`, a folder of ours."""
    probe = f"{url}/probe"

    def look(task: int) -> bool:
        try:
            return _storage.exists(probe)
        except (OSError, ValueError):
            return False

    try:
        _storage.write_bytes(probe, b"")
    except OSError as error:
        raise ClusterError(f"Cannot write to {url}: {error}\n{remedy}") from None
    _shipping.prepare(spark)
    tasks = 8 if _spark.is_connect(spark) else min(spark.sparkContext.defaultParallelism, 256)
    if not all(_spark.run_tasks(spark, look, tasks)):
        raise _not_shared(url, remedy)


def _not_shared(url: str, remedy: str) -> ClusterError:
    folder = url.rpartition("/")[0]
    return ClusterError(f"The workers cannot read {folder}: it is not a shared folder.\n{remedy}")


def remove(url: str) -> None:
    _storage.remove(url)
    _written.pop(url, None)


@atexit.register
def _remove_all() -> None:
    for url in [url for url, owner in _written.items() if owner == os.getpid()]:
        try:
            remove(url)
        except Exception as error:
            logging.getLogger("sparktf").warning("Could not remove the cache %s: %s", url, error)

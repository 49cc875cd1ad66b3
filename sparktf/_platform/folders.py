"""Driver: cache folders that every executor can read, and that go when the program ends."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterator

from pyspark.sql import SparkSession

from sparktf._platform import filesystems, hadoop, jobs, paths, sessions, shipping, storage
from sparktf._platform.backends import backend_of
from sparktf.errors import ClusterError, DataError

CACHE_DIR_SETTING = "spark.sparktf.cacheDir"
PETASTORM_CACHE_DIR_SETTING = "petastorm.spark.converter.parentCacheDirUrl"
CACHE_REMEDY = (
    f"Pass cache_dir= (or set {CACHE_DIR_SETTING}) to a cache folder on S3, HDFS or a shared "
    "mount, or pass the DataFrame to runner.run(), which needs no folder."
)

_SHARED_SCHEMES = ("hdfs:", "viewfs:", "s3:", "s3a:", "gs:")

_IS_FULL = re.compile(
    "No space left on device|Disk quota exceeded|DSQuotaExceededException|DiskOutOfSpaceException"
)

_log = logging.getLogger("sparktf")
_written: dict[str, int] = {}  # URL to process id: a forked process must not remove its parent's


def configured_folder(spark: SparkSession) -> str | None:
    names = (CACHE_DIR_SETTING, PETASTORM_CACHE_DIR_SETTING)
    return next(filter(None, (sessions.setting(spark, name) for name in names)), None)


def shared_folder(spark: SparkSession) -> str | None:
    """The configured folder; else, on a cluster, a private one on its default file system."""
    if configured := configured_folder(spark):
        return paths.to_url(configured, spark)
    settings = hadoop.refresh(spark)
    if sessions.on_one_host(spark) or not settings.default_fs.startswith(_SHARED_SCHEMES):
        return None
    url = f"{settings.home}/.sparktf"
    try:
        filesystems.make_private_folder(*storage.resolve(url))
    except (OSError, DataError) as error:
        _log.warning("Cannot keep caches in %s: %s", url, error)
        return None
    return url


def parent_folder(spark: SparkSession, cache_dir: storage.PathLike | None) -> str:
    if cache_dir:
        return paths.to_url(cache_dir, spark)
    return shared_folder(spark) or storage.absolute(tempfile.gettempdir())


@contextlib.contextmanager
def new_folder(spark: SparkSession, parent: str) -> Iterator[str]:
    """A folder that lasts until exit, unless filling it fails.

    No folder is used twice, so no stale or half-written row can come back.
    """
    url = f"{parent}/sparktf-{uuid.uuid4().hex}"
    _written[url] = os.getpid()
    try:
        if not sessions.on_one_host(spark):
            require_shared(spark, url, CACHE_REMEDY)
        elif storage.is_local(url):
            _make_private(storage.resolve(url)[1])
        yield url
    except BaseException as error:
        with contextlib.suppress(Exception):
            remove(url)
        if full := _IS_FULL.search(str(error)):
            raise ClusterError(
                f"A disk filled up while the cache was written to {parent} ({full[0]}).\n"
                f"Free some space there, or pass cache_dir= (or set {CACHE_DIR_SETTING}) to a "
                "larger disk. If that has room, Spark's own spark.local.dir is full."
            ) from None
        raise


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

    try:
        storage.write_bytes(probe, b"")
    except OSError as error:
        raise ClusterError(f"Cannot write to {url}: {error}\n{remedy}") from None
    if (problem := problem_of_executors(spark, probe)) == "":
        raise not_shared(url, remedy)
    if problem is not None:
        raise ClusterError(f"The workers cannot read {url.rpartition('/')[0]}: {problem}\n{remedy}")


def problem_of_executors(spark: SparkSession, url: str) -> str | None:
    """None if all can read this file, "" if one does not see it, and else what one has met."""

    def look(task: int) -> str | None:
        try:
            if not storage.exists(url):
                return ""
            storage.open_input(url).close()
        except (OSError, ValueError) as error:
            return " ".join(str(error).split())[:500]
        return None

    shipping.prepare(spark)
    found = jobs.run_tasks(spark, look, min(backend_of(spark).parallelism(), 256))
    return max((problem for problem in found if problem is not None), default=None)


def not_shared(url: str, remedy: str) -> ClusterError:
    folder = url.rpartition("/")[0]
    return ClusterError(f"The workers cannot read {folder}: it is not a shared folder.\n{remedy}")


def remove(url: str) -> None:
    storage.remove(url)
    _written.pop(url, None)


@atexit.register
def _remove_all() -> None:
    for url in [url for url, owner in _written.items() if owner == os.getpid()]:
        try:
            remove(url)
        except Exception as error:
            _log.warning("Could not remove the cache %s: %s", url, error)

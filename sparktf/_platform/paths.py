"""Any process: the URL that a user's path stands for.

A path without a scheme means what it means to Spark, which on EMR is HDFS.
"""

from __future__ import annotations

import os
import posixpath
import re

from pyspark.sql import SparkSession

from sparktf._platform import filesystems, hadoop, patterns, storage
from sparktf.errors import DataError


def _meanings(path: storage.PathLike, spark: SparkSession | None) -> tuple[str, str]:
    """Spark's URL and the local one. They are equal where there is no choice."""
    settings, text, local = hadoop.refresh(spark), os.fspath(path), storage.absolute(path)
    default = settings.default_fs
    if storage.has_scheme(text):
        # With its host, the URL also opens in a process that lacks Hadoop's settings.
        hostless = re.fullmatch(r"([a-z]+):(?://)?(/[^/].*)", local, re.DOTALL)
        if hostless and hostless[1] in filesystems.HDFS and default.startswith(hostless[1]):
            local = default + hostless[2]
        return local, local
    if not default or text.startswith(("~", "/dbfs/")):
        return local, local
    within = posixpath.join(settings.home.removeprefix(default), text)
    return default + posixpath.normpath(within).replace("//", "/").rstrip("/"), local


def _holds_files(url: str) -> bool:
    try:
        base, pattern = patterns.split(url)
        return bool(patterns.expand(base, pattern)[0]) if pattern else storage.has_files(url)
    except (OSError, DataError):
        return False


def to_url(path: storage.PathLike, spark: SparkSession | None = None) -> str:
    return _meanings(path, spark)[0]


def to_model(path: storage.PathLike, spark: SparkSession | None = None) -> str:
    """Keras on the driver saves to the local disk, and a training function to Spark's meaning."""
    sparks, local = _meanings(path, spark)
    if sparks == local or not _holds_files(local):
        return sparks
    if _holds_files(sparks) and _checksums(sparks) != _checksums(local):
        raise DataError(
            f"{path} names two different models, {sparks} and {local}. Pass one of those."
        )
    return local


def _checksums(url: str) -> dict[str, int]:
    return {name: storage.checksum(storage.join(url, name)) for name in storage.list_files(url)}

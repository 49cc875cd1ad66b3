"""Any process: clients of S3, Google Cloud Storage and HDFS, set up as Spark's own are."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyarrow import fs as pafs

from sparktf._platform import hadoop

OBJECT_STORES = ("s3", "gs")
HDFS = ("hdfs", "viewfs")
_VARIABLES = (
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "ARROW_LIBHDFS_DIR",
)
_AMAZON = re.compile(r"(?:https://)?s3(?:[.-]([a-z]{2}(?:-[a-z]+)+-\d+))?\.amazonaws\.com/?")


def client(scheme: str, authority: str) -> pafs.FileSystem:
    env = frozenset((name, os.environ[name]) for name in _VARIABLES if os.environ.get(name))
    return _client(scheme, authority, hadoop.current, env, os.getpid())


@functools.lru_cache(maxsize=32)
def _client(
    scheme: str,
    authority: str,
    settings: hadoop.Settings,
    env: frozenset[tuple[str, str]],
    process: int,  # a forked process lacks the threads of its parent's clients
) -> pafs.FileSystem:
    if scheme == "s3":
        options = s3_options(settings.for_bucket(authority), dict(env))
        if "endpoint_override" not in options:
            try:  # at Amazon a bucket knows its region, which need not be the cluster's
                options["region"] = pafs.resolve_s3_region(authority)
            except OSError:
                if "region" not in options:
                    raise
        return pafs.S3FileSystem(**options)
    if scheme == "gs":
        return pafs.FileSystem.from_uri(f"gs://{authority}")[0]
    if "ARROW_LIBHDFS_DIR" in dict(env) or importlib.util.find_spec("hdfs_native") is None:
        if not authority and settings.default_fs.startswith(f"{scheme}://"):
            authority = settings.default_fs.partition("://")[2]
        return pafs.FileSystem.from_uri(f"{scheme}://{authority or 'default'}/")[0]
    from sparktf._platform.hdfs import Hdfs

    return pafs.PyFileSystem(Hdfs(scheme, authority, settings))


def s3_options(s3a: Mapping[str, str], env: Mapping[str, str]) -> dict[str, Any]:
    """The arguments of pyarrow's client: from the environment, and else from S3A's settings."""
    options: dict[str, Any] = {}
    named = s3a.get("endpoint", "")
    amazon = _AMAZON.fullmatch(named)
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or s3a.get("endpoint.region")
    region = region or (amazon and amazon[1]) or None
    # pyarrow 14 does not read the endpoint variables itself.
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    if not endpoint and named and not amazon:
        plain = s3a.get("connection.ssl.enabled", "true").lower() == "false"
        endpoint = named if "://" in named else f"{'http' if plain else 'https'}://{named}"
        # Before 16, pyarrow puts the bucket in the path whenever it has an endpoint.
        can_choose = int(pa.__version__.split(".")[0]) >= 16
        if can_choose and s3a.get("path.style.access", "false").lower() != "true":
            options["force_virtual_addressing"] = True
    if endpoint:
        options["endpoint_override"] = endpoint.rstrip("/")
    if region or endpoint:
        options["region"] = region or "us-east-1"
    has_own = "AWS_ACCESS_KEY_ID" in env or "AWS_PROFILE" in env
    if not has_own and "access.key" in s3a and "secret.key" in s3a:
        options["access_key"], options["secret_key"] = s3a["access.key"], s3a["secret.key"]
        options["session_token"] = s3a.get("session.token")
    return options


def make_private_folder(filesystem: pafs.FileSystem, path: str) -> None:
    """Only its owner may enter it, where the file system has owners."""
    if filesystem.type_name == "py::hdfs":
        filesystem.create_dir(path.rpartition("/")[0])
        filesystem.handler.create_dir(path, True, 0o700)
    else:
        filesystem.create_dir(path)

"""Any process: clients of S3, Google Cloud Storage and HDFS, set up as Spark's own are."""

from __future__ import annotations

import functools
import importlib.util
import os

from pyarrow import fs as pafs

from sparktf._platform import hadoop, s3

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
        return s3.client(authority, settings.for_bucket(authority), dict(env))
    if scheme == "gs":
        return pafs.FileSystem.from_uri(f"gs://{authority}")[0]
    if "ARROW_LIBHDFS_DIR" in dict(env) or importlib.util.find_spec("hdfs_native") is None:
        if not authority and settings.default_fs.startswith(f"{scheme}://"):
            authority = settings.default_fs.partition("://")[2]
        return pafs.FileSystem.from_uri(f"{scheme}://{authority or 'default'}/")[0]
    from sparktf._platform.hdfs import Hdfs

    return pafs.PyFileSystem(Hdfs(scheme, authority, settings))


def make_private_folder(filesystem: pafs.FileSystem, path: str) -> None:
    """Only its owner may enter it, where the file system has owners."""
    if filesystem.type_name == "py::hdfs":
        filesystem.create_dir(path.rpartition("/")[0])
        filesystem.handler.create_dir(path, True, 0o700)
    else:
        filesystem.create_dir(path)

"""Any process: HDFS as a pyarrow file system, through hdfs-native, which needs no JVM or libhdfs.

It uses the client itself, since fsspec's methods take `*` and `[` in a name for a pattern.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from hdfs_native import Client, FileStatus, WriteOptions
from pyarrow import fs as pafs

from sparktf._platform import hadoop

_DEFAULT_PORT = 8020


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    """The client raises RuntimeError for most failures, with the name node's Java stack."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        text = re.split(r"(?:\n|\\n)(?:\t|\\t)at ", str(error))[0]
        kind = type(error) if isinstance(error, OSError) else OSError
        if "AccessControlException" in text or "Permission denied" in text:
            kind = PermissionError
        raise kind(f"HDFS, at {path}: {text}") from None


class _File(io.RawIOBase):
    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file = path, file

    def readable(self) -> bool:
        return self._file.readable()

    seekable = readable

    def writable(self) -> bool:
        return self._file.writable()

    def read(self, size: int = -1) -> bytes:
        with _as_os_errors(self._path):
            return self._file.read(size)

    def write(self, data: Any) -> int:
        with _as_os_errors(self._path):
            return self._file.write(bytes(data))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        if not self.closed:
            super().close()
            with _as_os_errors(self._path):
                self._file.close()


def _info(status: FileStatus, path: str) -> pafs.FileInfo:
    kind = pafs.FileType.Directory if status.isdir else pafs.FileType.File
    size = None if status.isdir else status.length
    return pafs.FileInfo(path, kind, size=size, mtime_ns=status.modification_time * 10**6)


def client_arguments(
    scheme: str, authority: str, settings: hadoop.Settings, env: Mapping[str, str]
) -> tuple[str | None, dict[str, str]]:
    """With each name node's address as Hadoop's own client would complete it."""
    values = settings.for_hdfs()
    has_tokens = "HADOOP_TOKEN_FILE_LOCATION" in env
    # A container's tokens are filed under IP addresses, and the client compares those as text.
    by_ip = has_tokens and values.get("hadoop.security.token.service.use_ip", "true") == "true"

    def completed(url: str) -> str:
        found = re.fullmatch(r"hdfs://([^/:]+)(?::(\d+))?(/.*)?", url.strip(), re.DOTALL)
        if found is None or f"dfs.ha.namenodes.{found[1]}" in values:
            return url
        named = values.get(f"dfs.namenode.rpc-address.{found[1]}")  # a service with one name node
        host, _, port = (named or f"{found[1]}:{found[2] or ''}").partition(":")
        host = socket.gethostbyname(host) if by_ip else host
        return f"hdfs://{host}:{port or _DEFAULT_PORT}{found[3] or ''}"

    links = {
        n: completed(url) for n, url in values.items() if n.startswith("fs.viewfs.mounttable.")
    }
    url = f"{scheme}://{authority}" if authority else settings.default_fs
    return completed(url) if url.startswith(scheme) else None, values | links


class Hdfs(pafs.FileSystemHandler):
    """The operations that `storage` and the Parquet reader use."""

    def __init__(self, scheme: str, authority: str, settings: hadoop.Settings) -> None:
        # YARN runs containers as a user of its own, and the client takes the name only from here.
        if user := settings.user or os.environ.get("SPARK_USER"):
            os.environ.setdefault("HADOOP_USER_NAME", user)
        with _as_os_errors(f"{scheme}://{authority}/"):
            self._client = Client(*client_arguments(scheme, authority, settings, os.environ))

    def get_type_name(self) -> str:
        return "hdfs"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        found = []
        for path in paths:
            try:
                with _as_os_errors(path):
                    found.append(_info(self._client.get_file_info(path or "/"), path))
            except FileNotFoundError:
                found.append(pafs.FileInfo(path, pafs.FileType.NotFound))
        return found

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        found: list[pafs.FileInfo] = []
        folders = [selector.base_dir]
        for folder in folders:  # one by one, since another process may remove any of them
            try:
                with _as_os_errors(folder):
                    listed = [_info(s, s.path) for s in self._client.list_status(folder or "/")]
            except FileNotFoundError:
                if folder == selector.base_dir and not selector.allow_not_found:
                    raise
                continue
            found += listed
            folders += [info.path for info in listed if selector.recursive and not info.is_file]
        return found

    def create_dir(self, path: str, recursive: bool, permission: int = 0o755) -> None:
        with _as_os_errors(path):
            self._client.mkdirs(path or "/", permission, recursive)

    def delete_dir(self, path: str) -> None:
        with _as_os_errors(path):
            self._client.delete(path, recursive=True)

    def delete_file(self, path: str) -> None:
        with _as_os_errors(path):
            self._client.delete(path)

    def move(self, source: str, target: str) -> None:
        with _as_os_errors(target):
            self._client.rename(source, target, overwrite=True)

    def open_input_file(self, path: str) -> pa.NativeFile:
        with _as_os_errors(path):
            return pa.PythonFile(_File(path, self._client.read(path)), mode="r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        with _as_os_errors(path):
            file = self._client.create(path, WriteOptions(overwrite=True))
        return pa.PythonFile(_File(path, file), mode="w")

    def _unused(self, *arguments: object, **keywords: object) -> None:
        raise NotImplementedError("sparktf does not append to, copy or empty anything on HDFS.")

    copy_file = delete_dir_contents = delete_root_dir_contents = open_append_stream = _unused

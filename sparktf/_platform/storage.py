"""Any process: paths and URLs to file systems, and atomic writes."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs as pafs

from sparktf._platform import filesystems, hadoop, s3
from sparktf.errors import ClusterError, DataError

_Result = TypeVar("_Result")
PathLike = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(?://([^/]*)|(?=/))(.*)", re.DOTALL)
_PASSING = re.compile(
    r"AWS Error (SLOW_DOWN|SERVICE_UNAVAILABLE|NETWORK_CONNECTION|INTERNAL_FAILURE|THROTTLING"
    r"|REQUEST_TIMEOUT|UNKNOWN \(HTTP status (429|5\d\d)\))"
    r"|HDFS, at .*(StandbyException|RetriableException|SafeModeException|Connection re(fused|set))"
)
_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}


def _split(url: PathLike) -> tuple[str, str, str]:
    """Scheme, authority and path. As in Hadoop, `#`, `?` and spaces are part of the path."""
    text = os.fspath(url)
    if not text:
        raise ValueError("The path is empty.")
    match = _URL.fullmatch(text)
    if match is None:
        return "file", "", os.path.abspath(os.path.expanduser(text))
    scheme, authority, path = match[1].lower(), match[2] or "", match[3]
    if scheme == "dbfs":
        path = posixpath.normpath("/" + f"{authority}/{path}".lstrip("/"))
        # Databricks mounts Unity Catalog's volumes beside /dbfs, not inside it.
        return (
            "file",
            "",
            path if f"{path}/".startswith("/Volumes/") else f"/dbfs{path}".rstrip("/"),
        )
    if scheme == "file":
        if authority not in ("", "localhost"):
            raise ValueError(
                f"{text} names the host {authority!r}. Write file:///{authority}{path}"
            )
        # Path.as_uri() escapes; Spark does not.
        if not os.path.exists(path) and os.path.exists(unquote(path)):
            path = unquote(path)
        return "file", "", os.path.normpath(path)
    return _ALIASES.get(scheme, scheme), authority, path.rstrip("/")


def has_scheme(path: str) -> bool:
    return _URL.fullmatch(path) is not None


def is_object_store(url: PathLike) -> bool:
    """There a file appears only once it is complete, and renaming it is copying it."""
    return _split(url)[0] in filesystems.OBJECT_STORES


def is_local(url: PathLike) -> bool:
    return _split(url)[0] == "file"


def absolute(url: PathLike) -> str:
    """A URL that means the same in every process. Here no scheme means local; see `paths`."""
    scheme, _, path = _split(url)
    text = os.fspath(url)
    if scheme == "file" and not text.startswith("dbfs:"):
        return f"file://{path}"
    return text.rstrip("/")


def resolve(url: PathLike) -> tuple[pafs.FileSystem, str]:
    """The file system of `url`, and its path there."""
    scheme, authority, path = _split(url)
    if scheme == "file":
        return pafs.LocalFileSystem(), path
    try:
        if scheme in filesystems.OBJECT_STORES:
            return filesystems.client(scheme, authority), authority + path
        if scheme in filesystems.HDFS:
            return filesystems.client(scheme, authority), path
    except (OSError, pa.ArrowException) as error:
        hint = (
            "Check that hdfs-native is installed here, and that the URL or HADOOP_CONF_DIR names "
            "the name node."
            if scheme in filesystems.HDFS
            else "Check the bucket's name and this process's credentials."
        )
        raise DataError(f"Cannot open {url}: {error}\n{hint}") from None
    try:
        from fsspec.core import url_to_fs

        other, path = url_to_fs(os.fspath(url))
    except (ImportError, ValueError) as error:
        raise DataError(
            f"Cannot open {url}: {error}\nInstall fsspec and its package for {scheme}://."
        ) from None
    return pafs.PyFileSystem(pafs.FSSpecHandler(other)), path


def is_passing(error: object) -> bool:
    """Whether an error's text tells of a fault of storage that may be gone on another try."""
    return _PASSING.search(str(error)) is not None


def retrying(url: PathLike, read: Callable[[], _Result]) -> _Result:
    """pyarrow does not retry a read of S3 that is shorter than the text of the error it gets."""
    for pause in (
        s3.pauses(hadoop.current.for_bucket(_split(url)[1])) if is_object_store(url) else ()
    ):
        try:
            return read()
        except (OSError, DataError) as error:
            if "Failed to flush response stream" not in str(error):
                raise
        time.sleep(pause)
    return read()


def require_writable(url: PathLike) -> None:
    """Refuse a place where our files would lack the encryption that Spark's settings ask for."""
    scheme, bucket, _ = _split(url)
    if scheme == "s3" and (setting := s3.missing_encryption(hadoop.current.for_bucket(bucket))):
        raise ClusterError(
            f"{setting}, and sparktf cannot encrypt what it writes to {url}.\nWrite it to HDFS. Or "
            "make that encryption the bucket's default, and unset the setting for this bucket."
        )


def local_folder() -> str | None:
    """The executor's scratch disk, which on YARN and Kubernetes is larger than /tmp."""
    for name in ("SPARKTF_LOCAL_DIR", "SPARK_LOCAL_DIRS", "LOCAL_DIRS"):
        folder = os.environ.get(name, "").split(",")[0]
        if folder and os.access(folder, os.W_OK):
            return folder
    return None


def info(url: PathLike) -> pafs.FileInfo:
    filesystem, path = resolve(url)
    return filesystem.get_file_info(path)


def exists(url: PathLike) -> bool:
    return bool(info(url).type != pafs.FileType.NotFound)


def list_files(url: PathLike) -> dict[str, pafs.FileInfo]:
    """Every file below a folder, by relative path, sorted. A single file has the name ""."""
    filesystem, path = resolve(url)
    try:
        root = filesystem.get_file_info(path)
        if root.is_file:
            return {"": root}
        found = filesystem.get_file_info(pafs.FileSelector(path, True, recursive=True))
    except OSError as error:
        raise DataError(f"Cannot list {url}: {error}") from None
    prefix = len(path.strip("/")) + 1
    return dict(sorted((f.path.lstrip("/")[prefix:], f) for f in found if f.is_file))


def list_folder(url: PathLike) -> dict[str, pafs.FileInfo]:
    """The files and folders directly in a folder, by name."""
    filesystem, path = resolve(url)
    try:
        found = filesystem.get_file_info(pafs.FileSelector(path, True))
    except OSError as error:
        raise DataError(f"Cannot list {url}: {error}") from None
    return {entry.base_name: entry for entry in found}


def has_files(url: PathLike) -> bool:
    return bool(list_files(url))


def join(url: str, name: str) -> str:
    return f"{url}/{name}" if name else url


def read_bytes(url: PathLike) -> bytes:
    filesystem, path = resolve(url)

    def read() -> bytes:
        with filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())

    return retrying(url, read)


def write_bytes(url: PathLike, data: bytes | memoryview) -> None:
    """Write a file that is either whole or absent."""
    if len(data):  # an empty marker has nothing to encrypt
        require_writable(url)
    with _writing(url) as stream:
        stream.write(data)


def copy(source: PathLike, url: PathLike) -> None:
    """As `write_bytes`, from a file of any size."""
    require_writable(url)
    with open_input(source) as given, _writing(url) as stream:
        shutil.copyfileobj(given, stream, 1 << 20)


def publish_folder(source: str, url: str, last: str) -> None:
    """Copy a local folder to where nothing is. It appears whole, or not at all.

    Where a folder cannot be renamed, the file `last`, which readers look for, is written last.
    """
    scheme = _split(url)[0]
    renames, (parent, _, name) = scheme in ("file", *filesystems.HDFS), url.rpartition("/")
    target = f"{parent}/.{name}.{uuid.uuid4().hex}.partial" if renames else url
    taken, written = FileExistsError(f"{url} exists, and is not replaced. Pass a new URL."), []
    if not renames and has_files(url):
        raise taken
    try:
        for file in sorted(list_files(source), key=lambda file: file == last):
            written.append(file)
            copy(f"{source}/{file}", f"{target}/{file}")
        if renames:
            filesystem, path = resolve(url)
            filesystem.move(resolve(target)[1], path)  # which replaces only an empty folder
    except BaseException as error:
        with contextlib.suppress(OSError):
            for own in [target] if renames else [f"{url}/{file}" for file in written[::-1]]:
                remove(own)
        if renames and isinstance(error, OSError) and has_files(url):
            raise taken from None
        raise


def open_input(url: PathLike) -> pa.NativeFile:
    filesystem, path = resolve(url)
    return filesystem.open_input_file(path)


@contextlib.contextmanager
def _writing(url: PathLike) -> Iterator[pa.NativeFile]:
    filesystem, path = resolve(url)
    if is_object_store(url):
        with filesystem.open_output_stream(path, compression=None) as stream:
            yield stream
        return
    folder, name = posixpath.split(path)
    filesystem.create_dir(folder)
    partial = f"{folder}/.{name}.{uuid.uuid4().hex}.partial"
    try:
        with filesystem.open_output_stream(partial, compression=None) as stream:
            yield stream
        filesystem.move(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.delete_file(partial)
        raise


def remove(url: PathLike) -> None:
    """Remove a file or a folder, if it is there."""
    filesystem, path = resolve(url)
    kind = filesystem.get_file_info(path).type
    with contextlib.suppress(FileNotFoundError):
        if kind == pafs.FileType.Directory:
            filesystem.delete_dir(path)
        elif kind == pafs.FileType.File:
            filesystem.delete_file(path)


def checksum(url: str) -> int:
    filesystem, path = resolve(url)
    crc = 0
    with filesystem.open_input_stream(path, compression=None) as stream:
        while data := stream.read(8 << 20):
            crc = zlib.crc32(data, crc)
    return crc

"""Driver and executors: a DataFrame as TFRecord files, with no jar."""

from __future__ import annotations

import functools
import itertools
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession

from sparktf._platform import (
    dataframes,
    devices,
    folders,
    jobs,
    keys,
    paths,
    sessions,
    shipping,
    storage,
)
from sparktf.errors import DataError
from sparktf.io._listing import require_finished
from sparktf.io._schema._columns import require_supported
from sparktf.io._schema._names import columns_of, ignores_case
from sparktf.io._tfrecords import _encoding

_MODES = ("error", "errorifexists", "append", "overwrite", "ignore")
_OWN_FILE = re.compile(
    r"_SUCCESS|_temporary/[0-9a-f]{32}/.*|(.*/)?part-\d+-[0-9a-f]{8}\.tfrecord(\.gz)?", re.DOTALL
)
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_LARGEST_COPY = 5 * 10**9  # an object store renames by copying, which S3 refuses above this


def write_tfrecords(
    df: DataFrame,
    path: storage.PathLike,
    mode: str = "error",
    partition_by: str | Sequence[str] | None = None,
    *,
    compression: str | None = None,
    record_type: str | None = None,
) -> None:
    """Write one TFRecord file for each of Spark's partitions.

    Floats are stored as float32, which is all that the format has. A null leaves its feature out.

    Args:
        mode: What to do if the folder holds files: "error", "append", "overwrite" or "ignore".
            Old files go only once the new ones are written, and only if sparktf wrote them.
        partition_by: Columns whose values become `key=value` folders, and are not in the records.
        compression: None or "gzip".
        record_type: "Example" or "SequenceExample". By default it is the latter where a column
            is an array of arrays, which becomes a feature list.
    """
    dataframes.require_batch("df", df)
    if not isinstance(mode, str) or (mode := mode.lower()) not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}.")
    if (compression or "gzip").lower() != "gzip":
        raise ValueError(f'compression must be None or "gzip", not {compression!r}.')
    if record_type not in (None, "Example", "SequenceExample"):
        raise ValueError(
            f'record_type must be "Example" or "SequenceExample", not {record_type!r}.'
        )
    require_supported(df.schema, ignores_case(df))
    by = [] if not partition_by else columns_of(df, keys.names("partition_by", partition_by))
    keys.require_exact(df.schema, by)
    names = [name for name in df.columns if name not in by]
    if not names:
        raise DataError("partition_by names all columns, which leaves none for the records.")
    schema = dataframes.arrow_schema(df.schema)
    leaves = [_encoding.leaf_of(name, schema.field(name).type) for name in names]
    nested = [leaf.path[0] for leaf in leaves if len(leaf.dims) == 2]
    if nested and record_type == "Example":
        raise DataError(f'Column {nested[0]!r} is nested. Pass record_type="SequenceExample".')
    url, spark = paths.to_url(path, df.sparkSession), df.sparkSession
    storage.require_writable(url)
    found = list(storage.list_files(url))
    if found and mode == "ignore":
        return
    old = _earlier_records(url, found, mode, by)
    staging = f"{url}/_temporary/{uuid.uuid4().hex}"
    write = functools.partial(_write, staging, names, by, bool(compression), bool(nested))
    shipping.prepare(spark)
    filesystem, folder = storage.resolve(staging)
    is_half_moved = False
    try:
        filesystem.create_dir(folder)
        if not sessions.on_one_host(spark):
            folders.require_shared(spark, staging, "Write to S3, HDFS or a shared mount.")
        new = [name for part in jobs.collect(_rows(df, names, by), write) for name in part]
        storage.write_bytes(f"{staging}/_unfinished", b"")  # with no _SUCCESS, readers refuse
        is_half_moved = True
        storage.remove(f"{url}/_SUCCESS")
        _commit(spark, staging, url, new)
        if mode == "overwrite":
            _remove_replaced(spark, url, old, new if by else None)
        storage.write_bytes(f"{url}/_SUCCESS", b"")
        is_half_moved = False
    finally:
        if not is_half_moved:
            storage.remove(staging)
            if not storage.list_folder(f"{url}/_temporary"):
                storage.remove(f"{url}/_temporary")


def _earlier_records(url: str, found: Sequence[str], mode: str, by: Sequence[str]) -> list[str]:
    """The files of earlier writes, once it is clear that `mode` can be carried out beside them."""
    if found and (mode not in ("append", "overwrite") or "" in found):
        raise FileExistsError(
            f'{url} already holds files. Choose a new folder, or pass mode="append" or "overwrite".'
        )
    if mode == "overwrite":
        if foreign := [name for name in found if not _OWN_FILE.fullmatch(name)]:
            raise FileExistsError(
                f"{url} holds {foreign[0]}, which write_tfrecords did not write, and so will not "
                "remove. Choose another folder, or empty this one yourself."
            )
        return [name for name in found if name != "_SUCCESS"]
    require_finished(url, found)
    for name in (name for name in found if not re.search(r"(^|/)[_.][^/=]*(/|$)", name)):
        levels = [unquote(level.partition("=")[0]) for level in name.split("/")[:-1]]
        if list(map(str.lower, levels)) != list(map(str.lower, by)):
            raise DataError(
                f"{url} is partitioned by {levels}, and partition_by is {list(by)}. Pass the same."
            )
    return []


def _remove_replaced(
    spark: SparkSession, url: str, old: Sequence[str], new: Sequence[str] | None
) -> None:
    """`new` is given for a partitioned write, which Spark can be set to replace only in part."""
    setting = sessions.setting(spark, "spark.sql.sources.partitionOverwriteMode") or ""
    if new is not None and setting.lower() == "dynamic":
        written = set(map(posixpath.dirname, new))
        old = [n for n in old if posixpath.dirname(n) in written or n.startswith("_temporary/")]
    for name in old:
        storage.remove(f"{url}/{name}")
    parents = {str(parent) for name in old for parent in PurePosixPath(name).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        if not storage.list_folder(f"{url}/{parent}"):
            storage.remove(f"{url}/{parent}")


def _rows(df: DataFrame, names: Sequence[str], by: Sequence[str]) -> DataFrame:
    """The records' columns, and then the folders' values as text, by which the rows are sorted."""
    texts = [dataframes.column(name).cast("string") for name in by]
    rows = dataframes.by_position(df.select(*map(dataframes.column, names), *texts))
    return rows.sortWithinPartitions(rows.columns[len(names) :]) if by else rows


def _write(
    staging: str,
    names: Sequence[str],
    by: Sequence[str],
    is_gzip: bool,
    is_sequence: bool,
    batches: Iterable[pa.RecordBatch],
) -> list[str]:
    """On an executor. Gives the files that it has written below `staging`."""
    devices.start_in_task()
    import tensorflow as tf

    task = TaskContext.get()
    assert task is not None
    filesystem, root = storage.resolve(staging)
    runs = itertools.groupby(_by_folder(batches, by), lambda run: run[0])
    parts = ((f, (rows for _, rows in own)) for f, own in runs) if by else [("", iter(batches))]
    written = []
    for folder, own in parts:
        # A name for each attempt, so that a retried task cannot leave its rows twice.
        name = f"{folder}part-{task.partitionId():05d}-{uuid.uuid4().hex[:8]}.tfrecord"
        written.append(f"{name}.gz" if is_gzip else name)
        with tempfile.NamedTemporaryFile(dir=storage.local_folder()) as local:
            with tf.io.TFRecordWriter(local.name, "GZIP" if is_gzip else "") as writer:
                for batch in own:
                    for record in _encoding.encode(names, batch, is_sequence).to_pylist():
                        writer.write(record)
            if folder and not storage.is_object_store(staging):
                filesystem.create_dir(f"{root}/{folder[:-1]}")
            with filesystem.open_output_stream(f"{root}/{written[-1]}", compression=None) as stream:
                shutil.copyfileobj(local, stream)
    return written


def _by_folder(
    batches: Iterable[pa.RecordBatch], by: Sequence[str]
) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Runs of rows without their last columns, after the folder that those stand for."""
    for batch in batches:
        width, start = batch.num_columns - len(by), 0
        texts = zip(*(column.to_pylist() for column in batch.columns[width:]), strict=True)
        for values, run in itertools.groupby(texts):
            count = len(list(run))
            pairs = zip(by, values, strict=True)
            folder = "".join(f"{_escaped(k)}={_escaped(v or _NULL_FOLDER)}/" for k, v in pairs)
            yield folder, batch.select(range(width)).slice(start, count)
            start += count


def _escaped(text: str) -> str:
    """As Spark writes it in a folder's name."""
    return re.sub(r"""[\x00-\x1f"#%'*/:=?\\\x7f{\[\]^]""", lambda m: f"%{ord(m[0]):02X}", text)


def _commit(spark: SparkSession, staging: str, url: str, names: list[str]) -> None:
    """Move these files out of `staging`. Tasks upload those anew that are too large to move."""
    staged = storage.list_files(staging) if storage.is_object_store(url) else {}
    large = [name for name in names if name in staged and staged[name].size > _LARGEST_COPY]

    def upload(task: int) -> None:
        filesystem, folder = storage.resolve(url)
        staged = storage.resolve(staging)[1]
        name = large[task]
        with (
            filesystem.open_input_stream(f"{staged}/{name}", compression=None) as source,
            filesystem.open_output_stream(f"{folder}/{name}", compression=None) as target,
        ):
            shutil.copyfileobj(source, target, 16 << 20)

    if large:
        jobs.run_tasks(spark, upload, len(large))
    filesystem, folder = storage.resolve(url)
    for name in sorted(set(names) - set(large)):
        if not storage.is_object_store(url):
            filesystem.create_dir(posixpath.dirname(f"{folder}/{name}"))
        filesystem.move(f"{storage.resolve(staging)[1]}/{name}", f"{folder}/{name}")

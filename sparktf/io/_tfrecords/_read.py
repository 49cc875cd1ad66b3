"""Driver and executors: TFRecord files as a DataFrame, with no jar."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparktf._platform import (
    arrow,
    dataframes,
    devices,
    hadoop,
    jobs,
    paths,
    sessions,
    shipping,
    storage,
)
from sparktf.errors import DataError
from sparktf.io._listing import list_table
from sparktf.io._schema._names import folding
from sparktf.io._tfrecords import _encoding

_BATCH_BYTES = 4 << 20
_FRAME_BYTES = 16  # a record's length and its two checksums
_Result = TypeVar("_Result")


def read_tfrecords(
    path: storage.PathLike, schema: T.StructType | str | None = None, raw: bool = False
) -> DataFrame:
    """Read a TFRecord file, a folder of them, or a pattern such as `*/train-*`; GZIP and ZLIB too.

    The files are chosen as Spark chooses them, and `key=value` folders become columns.
    Without `schema` every record is read once to infer it: a feature that always has one value
    is a scalar column, and bytes that are always UTF-8 are strings. A missing feature is null.

    With `raw`, records of any message are read undecoded, as the one binary column "value".
    """
    if raw and schema is not None:
        raise ValueError("raw=True gives the one column 'value', so it takes no schema.")
    spark = sessions.session()
    url = paths.to_url(path, spark)
    fold = folding(ignore_case := sessions.ignores_case(spark))
    listing = list_table(url, spark, ignore_case)
    files = [storage.join(listing.url, name) for name in listing.files]
    if not files:
        raise DataError(f"There are no TFRecord files at {url}.")
    shipping.prepare(spark)
    tasks = min(len(files), 2000)

    def share(task: int) -> slice:
        return slice(len(files) * task // tasks, len(files) * (task + 1) // tasks)

    def files_of(batches: Iterable[pa.RecordBatch]) -> Iterator[int]:
        hadoop.adopt(settings)
        for task in (task for batch in batches for task in batch.column(0).to_pylist()):
            yield from range(len(files))[share(task)]

    def read_raw(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for at in files_of(batches):
            for values in _batches([files[at]], lambda records: records.numpy()):
                yield pa.record_batch([pa.array(values, pa.binary())], ["value"])

    settings, numbers = hadoop.current, spark.range(0, tasks, 1, tasks)
    if raw:
        return numbers.mapInArrow(read_raw, "value binary")
    if schema is None:
        found: dict[str, _Feature] = {}
        for part in jobs.run_tasks(spark, lambda task: _infer(files[share(task)], fold), tasks):
            _merge(found, part.values(), fold)
        if not found:
            raise DataError(f"{url} has no features to infer a schema from. Pass schema=.")
        types = dict(sorted((one.name, one.spark_type()) for one in found.values()))
        spellings = {fold(name): name for name in types}
        for key, values in listing.partitions.items():
            types[spellings.get(fold(key), key)] = from_arrow_type(values.type)
        schema = T.StructType([T.StructField(name, kind) for name, kind in types.items()])
    elif isinstance(schema, str):
        schema = spark.createDataFrame([], schema).schema
    wanted = dataframes.arrow_schema(schema)
    for field in wanted:
        _encoding.leaf_of(field.name, field.type)

    keys = {fold(key): key for key in listing.partition_texts}
    partitions = {
        field.name: _partition_as(field, listing.partition_texts[keys[fold(field.name)]])
        for field in wanted
        if fold(field.name) in keys
    }

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for at in files_of(batches):
            for rows, columns in _batches([files[at]], functools.partial(_decoded, fold)):
                arrays = [
                    pa.repeat(partitions[f.name][at], rows)
                    if f.name in partitions
                    else _conform(
                        columns.get(fold(f.name), (f.name, None))[1], f.type, f.name, rows
                    )
                    for f in wanted
                ]
                yield pa.RecordBatch.from_arrays(arrays, names=wanted.names)

    return numbers.mapInArrow(read, schema)


def _partition_as(field: pa.Field, values: pa.Array) -> pa.Array:
    try:
        return values.cast(field.type)
    except pa.ArrowException as error:
        raise DataError(
            f"The folders {field.name}=... do not fit {field.type}: {error}. Declare a string."
        ) from None


def _decoded(
    fold: Callable[[str], str], records: Any
) -> tuple[int, dict[str, tuple[str, pa.Array]]]:
    """The number of records, and each feature's spelling and values by its folded name."""
    from sparktf.io._tfrecords import _decoding

    found: dict[str, tuple[str, pa.Array]] = {}
    for name, array in _decoding.decode(records).items():
        if (other := found.setdefault(fold(name), (name, array))[0]) != name:
            raise DataError(
                f"The records have the features {other!r} and {name!r}, which Spark takes for "
                "one. Set spark.sql.caseSensitive to true."
            )
    return len(records), found


def _batches(files: Sequence[str], convert: Callable[[Any], _Result]) -> Iterator[_Result]:
    """What `convert` makes of each tensor of records."""
    devices.start_in_task()
    import tensorflow as tf

    from sparktf.io._tfrecords._decoding import OtherMessage

    for url in files:
        try:
            with _local_file(url) as path:
                compression = _compression(path)
                unread = _decompressed_size(path) if compression else os.path.getsize(path)
                records = tf.data.TFRecordDataset(path, compression)
                size = max((len(record.numpy()) for record in records.take(16)), default=1)
                for batch in records.batch(max(1, min(4096, _BATCH_BYTES // (size or 1)))):
                    try:
                        converted = convert(batch)
                    except (tf.errors.OpError, UnicodeError, OtherMessage):
                        raise DataError(
                            f"{url} holds records that are no Example or SequenceExample.\n"
                            "Pass raw=True, and decode them with their own message."
                        ) from None
                    unread -= int(tf.strings.length(batch).numpy().sum()) + _FRAME_BYTES * len(
                        batch
                    )
                    yield converted
                if unread:
                    raise OSError(f"it is cut short, {unread} bytes into a record")
        except (OSError, tf.errors.OpError) as error:
            cause = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", str(error)).strip()
            raise DataError(f"Cannot read {url} as TFRecords of Examples: {cause}") from None


def _decompressed_size(path: str) -> int:
    """It raises for a stream that is cut short, which TensorFlow may take for a whole one."""
    with pa.input_stream(path, compression="gzip") as stream:  # which reads ZLIB too
        return sum(iter(lambda: stream.read_buffer(_BATCH_BYTES).size, 0))


@contextlib.contextmanager
def _local_file(url: str) -> Iterator[str]:
    filesystem, path = storage.resolve(url)
    if storage.is_local(url):
        yield path
        return
    # TensorFlow cannot open s3:// or hdfs://.
    with tempfile.NamedTemporaryFile(dir=storage.local_folder()) as local:
        with filesystem.open_input_stream(path, compression=None) as stream:
            shutil.copyfileobj(stream, local)
        local.flush()
        yield local.name


def _compression(path: str) -> str:
    """A record's length can look like either header, but what follows it does not decompress."""
    with open(path, "rb") as file:
        start = file.read(4096)
    for name, window_bits in (("GZIP", 31), ("ZLIB", 15)):
        with contextlib.suppress(zlib.error):
            zlib.decompressobj(window_bits).decompress(start, 1 << 16)
            return name if len(start) >= 8 else ""
    return ""


@dataclass(frozen=True)
class _Feature:
    name: str  # as the first file that has it spells it
    item: pa.DataType  # null while no value has been seen
    depth: int
    single: bool
    text: bool

    def spark_type(self) -> T.DataType:
        is_text = pa.types.is_null(self.item) or (pa.types.is_binary(self.item) and self.text)
        kind = T.StringType() if is_text else from_arrow_type(self.item)
        for _ in range(2 if self.depth == 2 else not self.single):
            kind = T.ArrayType(kind)
        return kind


def _infer(files: Sequence[str], fold: Callable[[str], str]) -> dict[str, _Feature]:
    found: dict[str, _Feature] = {}
    for _, columns in _batches(files, functools.partial(_decoded, fold)):
        for name, array in columns.values():
            items, depth = array.flatten(), 1
            if arrow.is_list(items.type):
                items, depth = items.flatten(), 2
            single = bool((arrow.lengths(array.drop_null()) == 1).all())
            text = not pa.types.is_binary(items.type) or arrow.is_utf8(items)
            _merge(found, [_Feature(name, items.type, depth, single, text)], fold)
    return found


def _merge(
    found: dict[str, _Feature], more: Iterable[_Feature], fold: Callable[[str], str]
) -> None:
    for new in more:
        old = found.get(fold(new.name), new)
        items = {old.item, new.item} - {pa.null()} or {pa.null()}
        if len(items) > 1 or old.depth != new.depth:
            raise DataError(
                f"The feature {old.name!r} is {old.spark_type().simpleString()} in some records "
                f"and {new.spark_type().simpleString()} in others. Read those files separately."
            )
        found[fold(new.name)] = _Feature(
            old.name, items.pop(), new.depth, old.single and new.single, old.text and new.text
        )


def _conform(array: pa.Array | None, kind: pa.DataType, name: str, rows: int) -> pa.Array:
    """Lists of values as the schema's type, or an error: nothing is cut off or rounded."""
    if array is None:
        return pa.nulls(rows, kind)
    if arrow.is_list(array.type):
        sizes, items = arrow.lengths(array), array.flatten()
        edges = arrow.offsets(sizes)
        if arrow.is_list(kind):
            mask = np.append(arrow.to_numpy(array.is_null()), False)
            inner = _conform(items, kind.value_type, name, len(items))
            return pa.ListArray.from_arrays(pa.array(edges, pa.int32(), mask=mask), inner, kind)
        if sizes.max(initial=0) > 1:
            raise DataError(f"The feature {name!r} has several values. Declare it as an array.")
        return _conform(items.take(pa.array(edges[:-1], mask=sizes == 0)), kind, name, rows)
    if array.null_count == len(array):
        return pa.nulls(rows, kind)
    with contextlib.suppress(pa.ArrowException):
        if arrow.is_bytes(kind) == arrow.is_bytes(array.type):
            return (array.cast(pa.int32()) if pa.types.is_date(kind) else array).cast(kind)
    raise DataError(f"The feature {name!r} holds {array.type}, which does not fit {kind}.")

"""Any process: petastorm's `make_tf_dataset`, on our reader or on petastorm's own."""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparktf import _context
from sparktf._platform import arrow, dataframes, storage
from sparktf.errors import DataError, SparkTFError
from sparktf.io._parquet._source import ParquetSource
from sparktf.io._reading._reader import CHUNK_BYTES, WINDOW_BYTES, BlockReader
from sparktf.io._reading._rows import Rows, nest, own_shard
from sparktf.io._reading._sharding import EqualBatches, is_mostly_zeros, whole_row_size
from sparktf.io._schema._names import find_columns

_UNDERSTOOD = {"cur_shard", "shard_count", "shard_seed", "seed", "schema_fields", "fill"}
_UNDERSTOOD |= {"shuffle_row_groups", "shuffle_rows", "shuffle_row_drop_partitions"}
# These tune petastorm's own machinery and change no row.
_TUNING = {"reader_pool_type", "results_queue_size", "hdfs_driver", "zmq_copy_buffers"}
_TUNING |= {"cache_type", "cache_location", "cache_size_limit", "cache_row_size_estimate"}
_TUNING |= {"cache_extra_settings", "convert_early_to_numpy"}
_PETASTORM_ONLY = {"transform_spec", "predicate", "rowgroup_selector", "filters"}
_PETASTORM_ONLY |= {"storage_options", "filesystem"}


@dataclass(frozen=True)
class ReadOptions:
    batch_size: int
    prefetch: int | None
    num_epochs: int | None
    workers_count: int
    queue_capacity: int | None
    reader: dict[str, Any]

    @property
    def shard(self) -> tuple[int, int]:
        index, count = self.reader.get("cur_shard"), self.reader.get("shard_count")
        if index is None and count is None:
            return 0, 1
        if index is None or count is None:
            raise ValueError("Pass both cur_shard and shard_count, or neither.")
        return own_shard((index, count))

    def columns(self, present: Sequence[str]) -> list[str]:
        """The columns that `schema_fields` picks: names, patterns or Unischema fields."""
        fields = self.reader.get("schema_fields")
        if fields is None:
            return list(present)
        chosen: set[str] = set()
        for field in [fields] if isinstance(fields, str) else fields:
            pattern = getattr(field, "name", field)
            found = (
                [pattern]
                if pattern in present
                else list(filter(re.compile(pattern).fullmatch, present))
            )
            find_columns(found or [pattern], present, ignore_case=False)
            chosen.update(found)
        return [name for name in present if name in chosen]


@contextlib.contextmanager
def through_arrow(table: Rows, options: ReadOptions) -> Iterator[Any]:
    given = {key: value for key, value in options.reader.items() if value is not None}
    for key in given.keys() & _PETASTORM_ONLY:
        raise ValueError(
            f'{key} needs the real petastorm: make_spark_converter(..., engine="petastorm"). '
            "Or filter the DataFrame in Spark, and transform the dataset with .map()."
        )
    for key in options.reader.keys() - _UNDERSTOOD - _TUNING - _PETASTORM_ONLY:
        raise TypeError(f"make_tf_dataset() got an unexpected keyword argument {key!r}.")
    source, (index, count), fill = table._source, options.shard, given.get("fill", {})
    names = options.columns(table.columns)
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
            raise DataError(
                f"Column {name!r} cannot be a field of a namedtuple. "
                "Rename it, or use converter.dataset(), which gives dicts."
            )
    leaves = table._leaves(names, fill)
    pieces = source.pieces(index, count, None)
    source.check(pieces)
    mix_rows, row = bool(options.queue_capacity or given.get("shuffle_rows")), None
    if mix_rows and not _context.placement.has_released_order:
        # A window that is sized for such vectors' stored entries could not hold them dense.
        is_wider = any(is_mostly_zeros(source, name) for name in names)
        row = None if is_wider else whole_row_size(source)
    reader = BlockReader(source, pieces, leaves, fill, row)
    rows, size = source.shares(count)[index], options.batch_size
    if options.num_epochs is None:
        if not rows:
            raise DataError(
                f"Shard {index} of {count} has none of the {source.rows} rows to repeat."
            )
        schedule = [EqualBatches(size, max(1, min(CHUNK_BYTES // reader.row_bytes, rows) // size))]
    else:
        steps, rest = divmod(rows * options.num_epochs, size)
        schedule = [EqualBatches(size, steps), EqualBatches(rest, int(rest > 0))]
    seed = given.get("seed", given.get("shard_seed"))
    seed = int(np.random.randint(2**31)) if seed is None else seed % 2**32
    order = (seed, index) if mix_rows or given.get("shuffle_row_groups", True) else None
    queue_bytes = (options.queue_capacity or 0) * (row.bytes if row else reader.row_bytes)
    window = max(WINDOW_BYTES, queue_bytes) if mix_rows else 0
    row_type = collections.namedtuple("inferred_schema_view", names)  # type: ignore[misc]

    import tensorflow as tf

    from sparktf.io._reading._tf_dataset import Epochs, ShardDataset, cut_batches

    def arrange(tensors: list[Any]) -> Any:
        columns = nest(leaves, tensors)
        return row_type(*(_nanoseconds(columns[n], source.schema.field(n)) for n in names))

    epochs = Epochs(reader, leaves, schedule, order, window, options.num_epochs is None)
    total = (
        tf.data.INFINITE_CARDINALITY
        if epochs.endless
        else sum(batches.steps for batches in schedule)
    )
    dataset = cut_batches(epochs, arrange)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(total))
    if options.prefetch:
        dataset = dataset.prefetch(options.prefetch)
    yield ShardDataset(dataset, count > 1, None, lambda: source.check(pieces), (index, count))


def _nanoseconds(tensor: Any, field: pa.Field) -> Any:
    """Petastorm gives dates and timestamps as int64 nanoseconds."""
    import tensorflow as tf

    if not pa.types.is_temporal(field.type):
        return tensor
    scale = 86_400 * 10**9 if pa.types.is_date(field.type) else 1000
    tensor = tf.cast(tensor, tf.int64)
    message = (
        f"Column {field.name} has a time outside the years 1678 to 2261, which nanoseconds "
        "cannot hold. Use converter.dataset(), which gives days and microseconds."
    )
    fits = tf.reduce_all(tf.abs(tensor) <= (2**63 - 1) // scale)
    with tf.control_dependencies([tf.debugging.Assert(fits, [message])]):
        return tensor * scale


def require_petastorm() -> None:
    if int(pa.__version__.split(".")[0]) > 14:
        reason = f"petastorm reads with pyarrow 14 or older, and this is pyarrow {pa.__version__}"
    elif importlib.util.find_spec("petastorm") is None:
        reason = "petastorm is not installed"
    else:
        return
    raise SparkTFError(
        f'engine="petastorm" cannot run: {reason}.\nUse the default engine, which has the same '
        "make_tf_dataset(); or install the extra sparktf[petastorm], which needs Spark 3.5."
    )


def with_petastorm_types(df: DataFrame, dtype: str | None) -> DataFrame:
    """Petastorm reads files as they are, so vectors and precision are settled beforehand."""
    from pyspark.ml.functions import vector_to_array

    floats = {"float32": "float", "float64": "double", None: None}[dtype]
    columns = []
    for name, kind in df.dtypes:
        column = dataframes.column(name)
        if kind == "vector":
            column = vector_to_array(column, dtype or "float64")
        elif floats and kind in ("float", "double", "array<float>", "array<double>"):
            column = column.cast(re.sub("float|double", floats, kind))
        columns.append(column.alias(name))
    return df.select(columns)


@contextlib.contextmanager
def through_petastorm(source: ParquetSource, options: ReadOptions) -> Iterator[Any]:
    require_petastorm()
    import petastorm
    import tensorflow as tf
    from petastorm.tf_utils import make_petastorm_dataset

    from sparktf.io._reading._tf_dataset import ShardDataset

    metadata = storage.join(source.url, "_common_metadata")
    has_unischema = storage.exists(metadata) and b"unischema" in storage.read_bytes(metadata)
    if not has_unischema:
        _refuse_what_petastorm_corrupts(source, options)
    make = petastorm.make_reader if has_unischema else petastorm.make_batch_reader
    counts = {"num_epochs": options.num_epochs, "workers_count": options.workers_count}
    with make(source.url, **counts, **options.reader) as reader:
        dataset = make_petastorm_dataset(reader)
        if not has_unischema:
            dataset = dataset.unbatch()
        if options.queue_capacity:
            dataset = dataset.shuffle(options.queue_capacity)
        dataset = dataset.batch(options.batch_size).prefetch(options.prefetch or tf.data.AUTOTUNE)
        yield ShardDataset(dataset, options.shard[1] > 1, None, shard=options.shard)


def _refuse_what_petastorm_corrupts(source: ParquetSource, options: ReadOptions) -> None:
    for name in options.columns(source.schema.names):
        kind = source.schema.field(name).type
        if pa.types.is_nested(kind.value_type if arrow.is_list(kind) else kind):
            problem = "is nested, and petastorm would drop it"
        elif any(seen.nulls for path, seen in source.profile.items() if path[0] == name):
            problem = "has nulls, which petastorm would turn into values"
        else:
            continue
        raise DataError(
            f"Column {name!r} {problem}. Leave it out with schema_fields, change it in Spark, "
            "or use converter.dataset()."
        )

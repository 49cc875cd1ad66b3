"""Driver: `make_spark_converter`. The converter that it gives is used in any process."""

from __future__ import annotations

import logging
import os
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pyspark.sql import DataFrame

from sparktf import _html
from sparktf._checks import whole_number
from sparktf._platform import dataframes, folders, manifests, paths, sessions, storage
from sparktf._platform.scans import NotAScan
from sparktf.errors import DataError
from sparktf.io import _petastorm
from sparktf.io._parquet._cache import CODECS, default_row_group_bytes, write_cache
from sparktf.io._parquet._in_place import Table
from sparktf.io._parquet._source import ParquetSource
from sparktf.io._parquet._survey import survey
from sparktf.io._reading._rows import Rows
from sparktf.io._schema._columns import Leaf, nulls_message, require_supported
from sparktf.io._schema._names import ignores_case

if TYPE_CHECKING:
    import tensorflow as tf

_COLUMNS_SHOWN = 30
_PICKLE_VERSION = 1


class SparkDatasetConverter(Rows):
    """A small, picklable handle on Parquet files. `make_spark_converter` makes it."""

    __module__ = "sparktf.io"  # as pickles name it
    PARENT_CACHE_DIR_URL_CONF = folders.PETASTORM_CACHE_DIR_SETTING
    _source: ParquetSource

    def __init__(
        self, source: ParquetSource, dtype: str | None, cache: str | None, engine: str
    ) -> None:
        super().__init__(source, dtype)
        self._cache = cache
        self._engine = engine
        self._deleted = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "version": _PICKLE_VERSION, "_source": self._source.to_values()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if version := vars(self).pop("version", None):  # releases up to 0.2.0 wrote none
            manifests.require_version(version, _PICKLE_VERSION, "A pickled converter")
            self._source = ParquetSource.from_values(*state["_source"])

    def __repr__(self) -> str:
        return f"<SparkDatasetConverter of {len(self)} rows at {self.cache_dir_url}>"

    def _repr_html_(self) -> str:
        source = self._source
        nulls = {path[0] for path, seen in source.profile.items() if seen.nulls}
        fields = list(source.schema)[:_COLUMNS_SHOWN]
        rows = [(f.name, f.type, "yes" if f.name in nulls else "no") for f in fields]
        more = len(source.schema) - len(fields)
        title = f"A converter of {len(self):,} rows at {self.cache_dir_url}"
        note = f"It has {more:,} more columns." if more else ""
        return _html.table(title, ["column", "type", "has nulls"], rows, note)

    @property
    def cache_dir_url(self) -> str:
        """The folder that holds the Parquet files."""
        return self._source.url

    @property
    def file_urls(self) -> list[str]:
        """The Parquet files."""
        return [storage.join(self._source.url, file.name) for file in self._source.files]

    @property
    def dataset_size(self) -> int:
        """The number of rows, under petastorm's name for it."""
        return len(self)

    def make_tf_dataset(
        self,
        batch_size: int | None = None,
        prefetch: int | None = None,
        num_epochs: int | None = None,
        workers_count: int | None = None,
        shuffling_queue_capacity: int | None = None,
        **petastorm_reader_kwargs: Any,
    ) -> AbstractContextManager[tf.data.Dataset]:
        """Petastorm's interface: a context manager for batches of namedtuples, endless by default.

        Here `batch_size` is the size on one shard, and nothing is sharded without `cur_shard`.
        """
        options = _petastorm.ReadOptions(
            whole_number("batch_size", batch_size or 32),
            prefetch,
            None if num_epochs is None else whole_number("num_epochs", num_epochs),
            whole_number("workers_count", 4 if workers_count is None else workers_count),
            shuffling_queue_capacity,
            petastorm_reader_kwargs,
        )
        self._require_present()
        if self._engine == "petastorm":
            return _petastorm.through_petastorm(self._source, options)
        return _petastorm.through_arrow(self, options)

    def _require_present(self) -> None:
        if self._deleted:
            raise DataError(f"The cache {self.cache_dir_url} was deleted. Make a new converter.")

    def _leaves(self, *args: Any, **kwargs: Any) -> list[Leaf]:
        self._require_present()
        return super()._leaves(*args, **kwargs)

    def delete(self) -> None:
        """Remove the cache. Files that were given by URL are never removed."""
        if self._cache is not None:
            folders.remove(self._cache)
            self._deleted = True


def make_spark_converter(
    df: DataFrame | storage.PathLike,
    parquet_row_group_size_bytes: int | None = None,
    compression_codec: str | None = None,
    dtype: str | None = "float32",
    *,
    cache_dir: storage.PathLike | None = None,
    engine: str = "arrow",
    copy: bool = True,
) -> SparkDatasetConverter:
    """Write a DataFrame to Parquet once, and return a handle that streams it into tf.data.

    Args:
        df: A DataFrame, or the path or URL of Parquet files, which are read in place.
        parquet_row_group_size_bytes: The size of the cache's row groups: by default 2 MiB, or
            16 KiB for each column if that is more.
        compression_codec: The cache's compression; snappy by default.
        dtype: The type of floats, doubles and decimals with a fraction. None keeps doubles.
        cache_dir: Where the cache goes: by default the Spark setting `spark.sparktf.cacheDir`, or
            `.sparktf` in your home folder on the cluster's default file system, or the temporary
            folder. On a cluster every worker must be able to read it.
        engine: "petastorm" makes `make_tf_dataset` read through the real petastorm.
        copy: False reads the DataFrame's own Parquet files, and writes nothing. It must be a scan
            of Parquet, Delta or Iceberg, with any choice of columns and partitions.
    """
    if dtype not in ("float32", "float64", None):
        raise ValueError(f'dtype must be "float32", "float64" or None, not {dtype!r}.')
    if engine not in ("arrow", "petastorm"):
        raise ValueError(f'engine must be "arrow" or "petastorm", not {engine!r}.')
    codec = (compression_codec or "snappy").lower()
    if codec not in CODECS:
        raise ValueError(f"compression_codec must be one of {CODECS}, not {codec!r}.")
    row_group_bytes = None
    if parquet_row_group_size_bytes is not None:
        row_group_bytes = whole_number("parquet_row_group_size_bytes", parquet_row_group_size_bytes)
    if engine == "petastorm":
        _petastorm.require_petastorm()
    if isinstance(df, (str, os.PathLike)):
        source = survey(paths.to_url(df), sessions.existing_session())
        _warn_of_nulls(source)
        return SparkDatasetConverter(source, dtype, None, engine)
    dataframes.require_batch("df", df)
    require_supported(df.schema, ignores_case(df))
    if not copy:
        if engine == "petastorm":
            raise ValueError('engine="petastorm" needs a copy in its own types. Leave out copy=.')
        try:
            table, files = Table.of(df)
            source = replace(table.source(files, df.sparkSession, reads_values=True), frame=df)
        except NotAScan as refusal:
            raise refusal.with_remedy() from None
        _warn_of_nulls(source)
        return SparkDatasetConverter(source, dtype, None, engine)
    if engine == "petastorm":
        df = _petastorm.with_petastorm_types(df, dtype)
    parent = folders.parent_folder(df.sparkSession, cache_dir)
    row_group_bytes = row_group_bytes or default_row_group_bytes(len(df.columns))
    cache, source = write_cache(df, parent, row_group_bytes, codec)
    _warn_of_nulls(source)
    return SparkDatasetConverter(source, dtype, cache, engine)


def _warn_of_nulls(source: ParquetSource) -> None:
    """Now, since `dataset()` may be called only once the workers have started."""
    first = {path[0]: path for path, seen in source.profile.items() if seen.nulls}
    if first and source.rows:
        message = nulls_message(list(first.values()))
        logging.getLogger("sparktf").warning("For dataset(): %s", message)

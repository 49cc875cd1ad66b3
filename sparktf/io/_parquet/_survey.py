"""Driver, or executors for a large table: one look at Parquet files, on behalf of workers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from sparktf._platform import arrow, jobs, sessions, shipping, storage
from sparktf.errors import DataError
from sparktf.io._parquet import _partitions, _source
from sparktf.io._parquet._source import File, ParquetSource
from sparktf.io._schema import (
    FLOAT32_LIMIT,
    Profile,
    ValueFacts,
    merge_facts,
    observe_values,
    require_columns,
)

_ON_DRIVER_BYTES = 256 << 20
_BYTES_PER_TASK = 256 << 20


@dataclass
class _Findings:
    files: list[File] = field(default_factory=list)
    profile: Profile = field(default_factory=dict)
    types: dict[str, pa.DataType] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)  # of the files that have the column

    def add(self, other: _Findings) -> _Findings:
        for name, kind in other.types.items():
            self.types[name] = _common_type(name, self.types.get(name, kind), kind, other.files[0])
            self.rows[name] = self.rows.get(name, 0) + other.rows[name]
        self.files += other.files
        merge_facts(self.profile, other.profile.items())
        return self


def _common_type(name: str, one: pa.DataType, other: pa.DataType, file: File) -> pa.DataType:
    if one == other:
        return one
    one, other = arrow.plain_type(one), arrow.plain_type(other)
    try:
        # An integer widened to a float could lose digits.
        floats = {bool(re.search("float|double", str(kind))) for kind in (one, other)}
        if len(floats) > 1 and "null" not in f"{one}{other}".replace("not null", ""):
            raise pa.ArrowTypeError
        schemas = [pa.schema([(name, kind)]) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise DataError(
            f"Column {name!r} is {other} in {file.name} and {one} in other files. "
            "Read them with Spark, cast the column, and pass the DataFrame."
        ) from None


def survey(url: str, spark: SparkSession | None) -> ParquetSource:
    listed = storage.list_data_files(url)
    files = [File(name, found.size, found.mtime_ns) for name, found in listed.items()]
    if not files:
        raise DataError(f"There are no Parquet files at {url}.")
    size = sum(file.size for file in files)
    if spark is None or sessions.on_one_host(spark) or size < _ON_DRIVER_BYTES:
        found = _survey_files(url, files)
    else:
        found = _survey_on_executors(spark, url, files, size)
    total = sum(sum(file.group_rows) for file in found.files)
    absent = [name for name, rows in found.rows.items() if rows < total]
    merge_facts(found.profile, (((name,), ValueFacts(nulls=True)) for name in absent))
    _add_partitions(found)
    return ParquetSource(url, pa.schema(found.types), found.profile, found.files)


def _survey_on_executors(spark: SparkSession, url: str, files: list[File], size: int) -> _Findings:
    tasks = min(len(files), 1 + size // _BYTES_PER_TASK, 2000)

    def work(task: int) -> _Findings:
        return _survey_files(
            url, files[len(files) * task // tasks : len(files) * (task + 1) // tasks]
        )

    shipping.prepare(spark)
    return functools.reduce(_Findings.add, jobs.run_tasks(spark, work, tasks))


def _survey_files(url: str, files: Sequence[File]) -> _Findings:
    with ThreadPoolExecutor(4 if storage.is_local(url) else 16) as pool:
        parts = pool.map(functools.partial(_survey_file, url), files)
        return functools.reduce(_Findings.add, parts, _Findings())


def _survey_file(root: str, file: File) -> _Findings:
    url = storage.join(root, file.name)
    try:
        opened = _source.open_file(url, pre_buffer=False, buffer_size=1 << 18)
        footer, schema = opened.metadata, opened.schema_arrow
        require_columns(schema.names, schema.names)
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        found = _Findings(
            [file._replace(group_rows=tuple(group.num_rows for group in groups))],
            types=dict(zip(schema.names, schema.types, strict=True)),
            rows=dict.fromkeys(schema.names, footer.num_rows),
        )
        leaves = [footer.schema.column(i) for i in range(footer.num_columns)]
        flat = {leaf.name: i for i, leaf in enumerate(leaves) if leaf.path == leaf.name}
        undecided = []
        for name, kind in found.types.items():
            seen = _from_statistics(groups, flat[name], kind) if name in flat else None
            if seen is None:
                undecided.append(name)
            else:
                found.profile[(name,)] = seen
        if undecided and footer.num_rows:
            values = sum(group.column(i).num_values for group in groups for i in range(len(leaves)))
            rows = max(1, min(1 << 16, (1 << 20) * footer.num_rows // values))
            for batch in opened.iter_batches(rows, columns=undecided, use_threads=False):
                for name in undecided:
                    merge_facts(found.profile, observe_values(batch.column(name), (name,)))
        return found
    except (OSError, pa.ArrowException) as error:
        raise _source.unreadable(url, error) from None


def _from_statistics(
    groups: Sequence[pq.RowGroupMetaData], index: int, kind: pa.DataType
) -> ValueFacts | None:
    """A flat column's facts from the footer, or None where the values must be read."""
    nulls, size, is_double = False, 0, pa.types.is_float64(kind)
    for group in groups:
        chunk = group.column(index)
        stats = chunk.statistics
        if stats is None or not stats.has_null_count:
            return None
        if is_double and not (stats.has_min_max and max(-stats.min, stats.max) < FLOAT32_LIMIT):
            return None
        nulls, size = nulls or stats.null_count > 0, size + chunk.total_uncompressed_size
    return ValueFacts(nulls, size=size if arrow.is_bytes(kind) else 0)


def _add_partitions(found: _Findings) -> None:
    """Turn `key=value` folders into columns."""
    columns = {}
    for key, values in _partitions.columns([file.name for file in found.files]).items():
        found.types[key] = values.type
        found.profile[(key,)] = ValueFacts(nulls=values.null_count > 0)
        columns[key] = values.to_pylist()
    found.files = [
        file._replace(partition=tuple((key, values[at]) for key, values in columns.items()))
        for at, file in enumerate(found.files)
    ]

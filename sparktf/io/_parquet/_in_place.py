"""Driver and executors: a DataFrame's own Parquet files as a source of rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from sparktf._platform import arrow, dataframes, hadoop, scans, storage
from sparktf._platform.scans import NotAScan, Scan, ScanFile
from sparktf.io._parquet._source import File, ParquetSource, reading
from sparktf.io._parquet._spark_types import arrow_type_in_spark, int96_columns
from sparktf.io._parquet._survey import ReadRules, survey_files
from sparktf.io._schema._names import folding
from sparktf.io._schema._profile import ValueFacts

_FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class Table:
    """A DataFrame's columns, and the proof that a file means the same to us as to Spark."""

    schema: pa.Schema
    scan: Scan  # without its files
    rules: ReadRules

    @classmethod
    def of(cls, df: DataFrame) -> tuple[Table, list[ScanFile]]:
        """With the files that it has now. It raises `NotAScan` for a plan that is not proved."""
        spark, scan = df.sparkSession, scans.scan_of(df)
        hadoop.refresh(spark)
        table = cls(
            dataframes.arrow_schema(df.schema), replace(scan, files=[]), ReadRules.of(spark)
        )
        return table, scan.files

    def source(
        self, files: Sequence[ScanFile], spark: SparkSession | None, reads_values: bool
    ) -> ParquetSource:
        """It raises `NotAScan` for a file that is not proved."""
        root, listed = _below_one_root(files)
        found = survey_files(root, listed, spark, self.rules, reads_values, self._stored_columns)
        fold = folding(self.rules.ignore_case)
        names = {fold(name): name for name in self.schema.names}
        profile = {(names[fold(path[0])], *path[1:]): seen for path, seen in found.profile.items()}
        for path, seen in profile.items():
            if seen.problem:
                raise NotAScan(f"its column {path[0]!r} has {seen.problem.partition('. ')[0]}")
        types = {names[fold(name)]: kind for name, kind in found.types.items()}
        for field in self.schema:
            if field.name not in types:  # a partition column, or one that no file has
                nulls = any(dict(file.partition).get(field.name) is None for file in listed)
                types[field.name], profile[(field.name,)] = field.type, ValueFacts(nulls)
        ordered = pa.schema([(name, types[name]) for name in self.schema.names])
        return ParquetSource(root, ordered, profile, found.files, self.rules.ignore_case)

    def _stored_columns(self, file: pq.ParquetFile, url: str) -> list[str]:
        """Those of a file's columns that the table has, once they mean the same in both."""
        fold, int96 = folding(self.rules.ignore_case), int96_columns(file)
        wanted = {fold(f.name): f for f in self.schema if f.name not in self.scan.partition_columns}
        chosen = [field for field in file.schema_arrow if fold(field.name) in wanted]
        for field in chosen:
            kind = wanted[fold(field.name)].type
            if _plain(arrow_type_in_spark(field.type, field.name in int96)) != _plain(kind):
                raise NotAScan(
                    f"its column {field.name!r} is {field.type} in {url}, and not {kind}"
                )
        for name in self.scan.must_be_stored - {field.name.lower() for field in chosen}:
            raise NotAScan(f"{url} lacks the partition column {name!r}")
        if self.scan.field_paths is not None:
            self._require_same_ids(dict(_ids(file.schema_arrow, ())), url)
        return [field.name for field in chosen]

    def _require_same_ids(self, stored: dict[tuple[str, ...], int | None], url: str) -> None:
        """A column that was renamed, or dropped and added again, has another id under its name."""
        paths = {number: path for path, number in stored.items()}
        for number, path in (self.scan.field_paths or {}).items():
            is_absent = path not in stored and number not in paths and None not in paths
            if stored.get(path) != number and not is_absent:
                raise NotAScan(f"its column {'.'.join(path)!r} was renamed or replaced since {url}")


def _ids(
    fields: Iterable[pa.Field], within: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], int | None]]:
    for field in fields:
        path, number = (*within, field.name), (field.metadata or {}).get(_FIELD_ID)
        yield path, None if number is None else int(number)
        kinds = [field.type]
        for kind in kinds:
            if pa.types.is_struct(kind):
                yield from _ids(kind, path)
            elif pa.types.is_map(kind):
                kinds += [kind.key_type, kind.item_type]
            elif arrow.is_list(kind):
                kinds.append(kind.value_type)


def _plain(kind: pa.DataType | None) -> object:
    """Without what does not change a value: names of items, nullability, and a zone's name."""
    if kind is None or not pa.types.is_nested(kind):
        return ("timestamp", bool(kind.tz)) if kind and pa.types.is_timestamp(kind) else kind
    if pa.types.is_struct(kind):
        return [(field.name, _plain(field.type)) for field in kind]
    return pa.types.is_map(kind), _plain(arrow.item_type(kind))


def _below_one_root(files: Sequence[ScanFile]) -> tuple[str, list[File]]:
    listed = sorted((file for file in files if file.size), key=lambda file: file.url)
    first, last = (listed[at].url.split("/")[:-1] if listed else ["file:///"] for at in (0, -1))
    shared = itertools.takewhile(lambda parts: parts[0] == parts[1], zip(first, last, strict=False))
    root = "/".join(part for part, _ in shared)
    if not storage.has_scheme(root):
        raise NotAScan("they are on several kinds of storage")

    def described(file: ScanFile) -> File:
        with reading(file.url):
            found = storage.info(file.url)
        if found.size != file.size:
            raise NotAScan(f"{file.url} was deleted or rewritten since Spark listed it")
        return File(file.url[len(root) + 1 :], file.size, found.mtime_ns, (), file.partition)

    with ThreadPoolExecutor(1 if storage.is_local(root) else 16) as pool:
        return root, list(pool.map(described, listed))

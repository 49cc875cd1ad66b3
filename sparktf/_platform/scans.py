"""Driver: the Parquet files that hold exactly a DataFrame's rows, as Spark's plan names them.

Only these plans are taken: one scan of Parquet, Delta or Iceberg, with filters that whole files
pass or fail, and with a choice of columns under their own names.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparktf._platform import dataframes, jobs, sessions, storage
from sparktf._platform.backends import backend_of
from sparktf.errors import DataError

# Options of a read that only choose its files, which the plan has done, or that bear on no value.
_HARMLESS_OPTIONS = (
    *("path", "paths", "basepath", "pathglobfilter", "recursivefilelookup", "mergeschema"),
    *("modifiedbefore", "modifiedafter", "versionasof", "timestampasof", "compression"),
    *("serialization.format", "ignoremissingfiles"),
)
_REASONS = {
    "Join": "it has a join",
    "Aggregate": "it has an aggregation",
    "InMemoryTableScan": "it is cached, and so may differ from its files",
}


class NotAScan(DataError):
    """Its text is the reason."""

    def with_remedy(self) -> DataError:
        return DataError(
            f"copy=False cannot read this DataFrame from its own files, because {self}.\nLeave out "
            "copy=False to have Spark write a copy. In place, you can choose columns, and filter "
            "on partition columns."
        )


class ScanFile(NamedTuple):
    url: str
    size: int
    partition: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Scan:
    files: list[ScanFile]
    partition_columns: list[str] = field(default_factory=list)  # which the files need not hold
    #: Where a table knows its fields by numbers: each one's path of names.
    field_paths: Mapping[int, tuple[str, ...]] | None = None
    #: Columns that are not null where a file lacks them.
    must_be_stored: frozenset[str] = frozenset()
    has_log: bool = True  # as Delta and Iceberg do, which can come to mark rows as deleted


def scan_of(df: DataFrame) -> Scan:
    """It raises `NotAScan` for any other plan."""
    if not backend_of(df.sparkSession).has_own_jvm:
        raise NotAScan("Spark Connect does not show which files a plan reads")
    if df.isStreaming:
        raise NotAScan("it is a stream")
    try:
        return _of_plan(df, df._jdf.queryExecution().sparkPlan())
    except Py4JError as error:  # a vendor's classes, or a filter that needs a subquery's result
        raise NotAScan(f"Spark cannot name them ({jobs.brief(error)[:200]})") from None


def _kind(value: Any) -> str:
    return str(value.getClass().getSimpleName())


def _items(sequence: Any) -> Iterator[Any]:
    """Of a Scala sequence."""
    items = sequence.iterator()
    while items.hasNext():
        yield items.next()


def _of_plan(df: DataFrame, plan: Any) -> Scan:
    if _kind(plan) == "ProjectExec" and _kind(child := plan.child()) in _SCANS:
        # Its text shows any alias. Asking each of thousands of columns would take seconds.
        if " AS " in plan.projectList().mkString():
            for column in _items(plan.projectList()):
                if _kind(column) != "AttributeReference":
                    raise NotAScan(f"its column {column.name()!r} is renamed or computed")
        plan = child
    if (kind := _kind(plan)) in _SCANS:
        return _SCANS[kind](df, plan)
    while kind == "ProjectExec":
        kind = _kind(plan := plan.child())
    if kind in _SCANS:
        raise NotAScan("some of its columns are computed, or are metadata")
    if kind == "FilterExec":
        if "is_row_deleted" in (condition := str(plan.condition().sql())):
            raise NotAScan("its Delta table has deletion vectors, so files may hold deleted rows")
        raise NotAScan(f"it filters rows by {condition[:200]}")
    known = (reason for part, reason in _REASONS.items() if part in kind)
    raise NotAScan(next(known, f"its plan has the step {kind.removesuffix('Exec')}"))


def _of_file_scan(df: DataFrame, scan: Any) -> Scan:
    relation = scan.relation()
    form = relation.fileFormat()
    if _kind(form) not in ("ParquetFileFormat", "DeltaParquetFileFormat"):
        raise NotAScan(f"they are {form.toString()}, and not Parquet")
    if _kind(form) == "DeltaParquetFileFormat" and form.columnMappingMode().name() != "none":
        raise NotAScan("its Delta table has column mapping, so columns may be renamed")
    for name in _items(relation.options().keys()):
        if name.lower() not in _HARMLESS_OPTIONS:
            raise NotAScan(f"it is read with the option {name!r}")
    stored, partitioned = (
        T.StructType.fromJson(json.loads(schema.json()))
        for schema in (scan.requiredSchema(), relation.partitionSchema())
    )
    known = {name.lower() for name in (*stored.names, *partitioned.names)}
    for name in (name for name in df.columns if name.lower() not in known):
        raise NotAScan(f"its column {name!r} is not stored in them")
    by_ids = sessions.flag(df.sparkSession, "spark.sql.parquet.fieldId.read.enabled")
    if by_ids and "parquet.field.id" in stored.json():
        raise NotAScan("it finds columns by their ids, so they may be renamed")
    if "EXISTS_DEFAULT" in stored.json():
        raise NotAScan("a column has a default value, which older files lack")
    fold = str.lower if sessions.ignores_case(df.sparkSession) else str
    spelled = {fold(name): name for name in df.columns}
    wanted = {at: spelled[n] for at, n in enumerate(map(fold, partitioned.names)) if n in spelled}
    types, schema, files = (
        dataframes.arrow_schema(partitioned).types,
        relation.partitionSchema(),
        [],
    )
    for folder in _items(
        relation.location().listFiles(scan.partitionFilters(), scan.dataFilters())
    ):
        row = folder.values().toSeq(schema)
        values = tuple(
            (name, _value(name, row.apply(at), types[at])) for at, name in wanted.items()
        )
        for file in _items(folder.files()):
            files.append(
                ScanFile(storage.absolute(file.getPath().toString()), file.getLen(), values)
            )
    return Scan(files, list(wanted.values()), has_log=_kind(form) != "ParquetFileFormat")


def _value(name: str, value: Any, kind: pa.DataType) -> Any:
    """That of a partition column, from the form in which Spark holds it."""
    if value is None or pa.types.is_temporal(kind):  # a number, which Arrow takes as it is
        return value
    if pa.types.is_string(kind) or pa.types.is_decimal(kind):
        return pa.scalar(value.toString()).cast(kind).as_py()
    if isinstance(value, (int, float)):
        return pa.scalar(value, kind).as_py()
    raise NotAScan(f"its partition column {name!r} has the type {kind}")


def _of_iceberg(df: DataFrame, scan: Any) -> Scan:
    if not scan.scan().getClass().getName().endswith(".iceberg.spark.source.SparkBatchQueryScan"):
        raise NotAScan(f"it is read through {_kind(scan.scan())}")
    if not scan.runtimeFilters().isEmpty():
        raise NotAScan("it has a filter that is known only as it runs")
    files, parts = {}, set()
    fields: list[Any] = []
    specs: dict[int, Any] = {}
    for partition in _items(scan.inputPartitions()):
        if not fields:
            parser = df.sparkSession._jvm.org.apache.iceberg.SchemaParser  # type: ignore[union-attr]
            fields = json.loads(parser.toJson(_projection(partition)))["fields"]
        for task in partition.taskGroup().tasks().toArray():
            file = task.file()
            if not task.deletes().isEmpty():
                raise NotAScan("its Iceberg table has delete files, so files hold deleted rows")
            if (form := file.format().name()) != "PARQUET":
                raise NotAScan(f"some are {form}, and not Parquet")
            url = storage.absolute(file.path())
            if (url, task.start()) in parts:  # a large file has several tasks
                raise NotAScan(f"its table lists {url} twice")
            parts.add((url, task.start()))
            files[url] = ScanFile(url, file.fileSizeInBytes())
            specs.setdefault(file.specId(), task)
    chosen = set(map(str.lower, df.columns))  # a filter's columns are there too
    fields = [one for one in fields if one["name"].lower() in chosen]
    if "initial-default" in json.dumps(fields):
        raise NotAScan("a column has a default value, which older files lack")
    paths = dict(_field_paths(fields, ()))
    if any(number > 2**30 for number in paths):
        raise NotAScan("it has a column of metadata, which is not stored in them")
    sources = {f.sourceId() for task in specs.values() for f in task.spec().fields().toArray()}
    stored = frozenset(paths[number][0].lower() for number in sources if number in paths)
    return Scan(list(files.values()), field_paths=paths, must_be_stored=stored)


def _projection(partition: Any) -> Any:
    """Iceberg has renamed this method."""
    names = {method.getName() for method in partition.getClass().getMethods()}
    return partition.projection() if "projection" in names else partition.expectedSchema()


def _field_paths(
    fields: list[Any], within: tuple[str, ...]
) -> Iterator[tuple[int, tuple[str, ...]]]:
    for one in fields:
        path, kinds = (*within, one["name"]), [one["type"]]
        yield one["id"], path
        for kind in kinds:
            if isinstance(kind, dict):
                yield from _field_paths(kind.get("fields", []), path)
                kinds += [kind[part] for part in ("element", "key", "value") if part in kind]


_SCANS = {"FileSourceScanExec": _of_file_scan, "BatchScanExec": _of_iceberg}

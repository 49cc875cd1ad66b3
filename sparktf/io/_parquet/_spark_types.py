"""Driver or executor: the one type that Spark gives to a column of Parquet files."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparktf._platform import arrow, dataframes, storage
from sparktf.errors import DataError
from sparktf.io._parquet._source import ParquetSource, open_file, reading

SPARKS_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
}


def spark_schema(source: ParquetSource) -> T.StructType:
    """It leaves out a column for which Spark has no type. Like Spark, it asks the first file."""
    url = storage.join(source.url, source.files[0].name)
    with reading(url):
        opened = open_file(url)
    noted = json.loads((opened.metadata.metadata or {}).get(SPARKS_SCHEMA, b'{"fields": []}'))
    written = {field["name"]: field for field in noted["fields"]}
    stored = dict(zip(opened.schema_arrow.names, opened.schema_arrow.types, strict=True))
    int96 = int96_columns(opened)
    fields = []
    for name, kind in zip(source.schema.names, source.schema.types, strict=True):
        # Each version of PySpark has its own errors for a type that it does not know.
        with contextlib.suppress(TypeError, ValueError, ImportError, pa.ArrowException):
            if name in written and stored.get(name) == kind:
                field = T.StructField.fromJson(_nullable(written[name]))
            else:
                field = T.StructField(name, _spark_type(kind, name in int96))
            pa.nulls(0, kind).cast(dataframes.arrow_schema(T.StructType([field])).types[0])
            fields.append(field)
    return T.StructType(fields)


def int96_columns(file: pq.ParquetFile) -> set[str]:
    leaves = enumerate(file.reader.column_paths)
    return {path[0] for at, path in leaves if file.schema.column(at).physical_type == "INT96"}


@functools.lru_cache(maxsize=1024)
def arrow_type_in_spark(kind: pa.DataType, is_int96: bool) -> pa.DataType | None:
    """That in which Spark would give a stored column, unless it has no such type."""
    with contextlib.suppress(TypeError, ValueError, pa.ArrowException):
        field = T.StructField("column", _spark_type(kind, is_int96))
        return dataframes.arrow_schema(T.StructType([field])).types[0]
    return None


def _nullable(described: Any) -> Any:
    """Spark trusts no file to be free of nulls."""
    if isinstance(described, list):
        return list(map(_nullable, described))
    if not isinstance(described, dict) or described.get("type") == "udt":
        return described
    flags = ("nullable", "containsNull", "valueContainsNull")
    return {
        key: value if key == "metadata" else key in flags or _nullable(value)
        for key, value in described.items()
    }


def _spark_type(kind: pa.DataType, is_int96: bool) -> T.DataType:
    kind = arrow.plain_type(kind)
    if arrow.is_list(kind):
        return T.ArrayType(_spark_type(kind.value_type, is_int96))
    if pa.types.is_map(kind):
        return T.MapType(
            _spark_type(kind.key_type, is_int96), _spark_type(kind.item_type, is_int96)
        )
    if pa.types.is_struct(kind):
        return T.StructType([T.StructField(f.name, _spark_type(f.type, is_int96)) for f in kind])
    if pa.types.is_timestamp(kind):
        return T.TimestampType() if kind.tz or is_int96 else T.TimestampNTZType()
    if arrow.is_bytes(kind):
        return T.StringType() if "string" in str(kind) else T.BinaryType()
    return from_arrow_type(_WIDER.get(kind, kind))


def common_type(
    name: str, one: pa.DataType, other: pa.DataType, file: str, ignore_case: bool
) -> pa.DataType:
    if one == other:
        return one
    one, other = arrow.plain_type(one), arrow.plain_type(other)
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other):
        # INT96 names no zone. A zone does not change the number that is stored, or the tensor.
        one, other = (pa.timestamp(kind.unit, "UTC") for kind in (one, other))
    try:
        if _merges_safely(one, other, ignore_case):
            schemas = [pa.schema([(name, kind)]) for kind in (one, other)]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        pass
    raise DataError(
        f"Column {name!r} is {other} in {file} and {one} in other files. "
        "Read them with Spark, cast the column, and pass the DataFrame."
    )


def _merges_safely(one: pa.DataType, other: pa.DataType, ignore_case: bool) -> bool:
    """Arrow would also widen integers to floats or decimals, and tensors of those round ids."""
    one, other = arrow.plain_type(one), arrow.plain_type(other)
    if pa.types.is_null(one) or pa.types.is_null(other):
        return True
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        fold = str.lower if ignore_case else str
        fields = {fold(field.name): field for field in one}
        return all(
            (same := fields.get(fold(field.name), field)).name == field.name
            and _merges_safely(same.type, field.type, ignore_case)
            for field in other
        )
    if arrow.is_sequence(one) and arrow.is_sequence(other):
        return _merges_safely(arrow.item_type(one), arrow.item_type(other), ignore_case)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return all(is_kind(one) == is_kind(other) for is_kind in kinds)

"""Driver: the types that Spark gives to the columns of Parquet files."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import pyarrow as pa
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparktf._platform import arrow, dataframes, storage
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
    leaves = enumerate(opened.reader.column_paths)
    int96 = {path[0] for at, path in leaves if opened.schema.column(at).physical_type == "INT96"}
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

"""Driver: operations on DataFrames that differ between Spark's versions and Connect."""

from __future__ import annotations

import contextlib
import inspect
import re
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import DataType, IntegralType, StructType

from sparktf._platform.backends import backend_of, is_connects
from sparktf.errors import DataError


def is_dataframe(value: object) -> bool:
    # Spark 3.5's Connect DataFrame does not derive from the classic one.
    return isinstance(value, DataFrame) or (
        is_connects(value) and type(value).__name__ == "DataFrame"
    )


def require_dataframe(name: str, value: object) -> None:
    if not is_dataframe(value):
        raise TypeError(f"{name} must be a Spark DataFrame, not {type(value).__name__}.")


def require_batch(name: str, value: Any) -> None:
    """For work that needs all rows, which a stream never has."""
    require_dataframe(name, value)
    if value.isStreaming:
        raise DataError(
            f"{name} is a stream, and this needs all of its rows at once. Make the call on each "
            "batch, in writeStream.foreachBatch."
        )


def column(name: str) -> Column:
    """The column with exactly this name, dots and backticks included."""
    return F.col("`" + name.replace("`", "``") + "`")


def are_comparable(left: DataType, right: DataType) -> bool:
    """Whether a join matches such values without a cast that could merge different ones."""
    return left == right or (isinstance(left, IntegralType) and isinstance(right, IntegralType))


def by_position(df: DataFrame) -> DataFrame:
    """`df` with plain names: Spark's mapInArrow trips over dots and backticks."""
    return df.toDF(*(f"c{at}" for at in range(len(df.columns))))


def arrow_udf() -> Any:
    """Spark's scalar Arrow UDF decorator, or None before Spark 4.1."""
    return getattr(F, "arrow_udf", None)


def as_rows(df: DataFrame, read: str) -> DataFrame:
    """`df` in the form from which a UDF reads it fastest. `read` is one of the UDF's columns.

    Straight after a file scan, Spark 4.3 hands a UDF columns. It then copies their values, one by
    one, to rows and back, which takes up to half the time. Any filter in between prevents that.
    """
    key = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
    if df.isStreaming:
        return df
    with contextlib.suppress(Exception):  # older versions have no such setting
        if df.sparkSession.conf.get(key) == "true":
            # Only on a bare scan: Spark would compute a derived column once more for the filter.
            plan = backend_of(df.sparkSession).plan_of(df) or ""
            if re.match(r"[^\n]*ColumnarToRow\n\+- FileScan", plan):
                return df.where(F.pmod(F.hash(column(read).isNull()), F.lit(2)) >= 0)
    return df


def by_row(value: Column) -> Column:
    """`value` as an expression that Spark cannot simplify, for a UDF that has no `as_rows`.

    That spares the argument, though not the other columns, Spark 4.3's slower columnar input.
    """
    return F.element_at(F.array(value), 1)


def literal_path(url: str) -> str:
    """`url` for Spark's readers, which take it for a pattern."""
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", url)


def local_checkpoint(df: DataFrame) -> DataFrame:
    """`df` computed now, and kept on the executors."""
    try:
        return df.localCheckpoint()
    except NotImplementedError:  # Spark 3.5's Connect
        return df.persist()


def arrow_schema(schema: StructType) -> pa.Schema:
    takes_zone = "timezone" in inspect.signature(to_arrow_schema).parameters
    options: dict[str, Any] = {"timezone": "UTC"} if takes_zone else {}
    return to_arrow_schema(schema, **options)


def to_table(df: DataFrame) -> pa.Table:
    if hasattr(type(df), "toArrow"):
        return df.toArrow()
    batches = backend_of(df.sparkSession).collect_batches(df)
    return pa.Table.from_batches(batches, None if batches else arrow_schema(df.schema))


def from_table(spark: SparkSession, table: pa.Table) -> DataFrame:
    rows = table if hasattr(DataFrame, "toArrow") else table.to_pandas()
    return spark.createDataFrame(rows, from_arrow_schema(table.schema))

"""Driver: `windows`, which gives each row the values that came before it."""

from __future__ import annotations

import uuid
from collections.abc import Sequence

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from sparktf._checks import whole_number
from sparktf._platform import dataframes, keys
from sparktf.errors import DataError
from sparktf.io._schema._names import columns_of, has_column
from sparktf.io._schema._profile import LINEAGE_KEY


def windows(
    df: DataFrame,
    columns: str | Sequence[str],
    by: str | Sequence[str] | None,
    order_by: str | Sequence[str],
    length: int,
    min_length: int = 1,
) -> DataFrame:
    """Return `df` with an array `NAME_window` for each column: its values in earlier rows.

    Args:
        columns: A name or a list of names. Their arrays line up, and keep their nulls.
        by: The key's column or columns, such as a user. None takes all rows for one series.
        order_by: The column or columns that order a key's rows, such as a time. Rows that are
            equal in them never see each other. A null there is an error.
        length: The most rows in a window. It holds the latest ones, oldest first.
        min_length: Rows with a shorter window are left out.
    """
    dataframes.require_batch("df", df)
    length, min_length = whole_number("length", length), whole_number("min_length", min_length, 0)
    if min_length > length:
        raise ValueError(f"min_length={min_length} is above length={length}, so no row would stay.")
    given = keys.names("columns", columns)
    spelled, times = columns_of(df, given), columns_of(df, keys.names("order_by", order_by))
    key = [] if by is None else columns_of(df, keys.names("by", by))
    keys.require_exact(df.schema, key)
    for name in times:
        if not _is_orderable(df, name):
            raise DataError(f"Column {name!r} holds a map, which has no order. Order by a time.")
    for name in (f"{name}_window" for name in given):
        if has_column(df, name):
            raise DataError(f"There is a column {name!r} already. Rename or drop it.")

    # Equal times are put in the order of their values, so that a rerun gives the same windows.
    order = dict.fromkeys([*times, *(name for name in spelled if _is_orderable(df, name))])
    series = Window.partitionBy(*map(dataframes.column, key)).orderBy(
        *map(dataframes.column, order)
    )
    time = F.struct(*(dataframes.column(name).alias(f"t{at}") for at, name in enumerate(times)))
    # In a struct, since collect_list would drop a null.
    values = F.struct(*(dataframes.column(name).alias(f"v{at}") for at, name in enumerate(spelled)))
    before = F.collect_list(values).over(series.rowsBetween(-length, -1))
    found = F.when(~time.eqNullSafe(F.lag(time).over(series)), before)
    for name in times:
        problem = f"Column {name!r} has a null, which has no place in the order. Drop those rows."
        found = F.when(dataframes.column(name).isNull(), F.raise_error(problem)).otherwise(found)
    # The first row of each time has its window, and hands it on to the others.
    held = f"sparktf_{uuid.uuid4().hex}"
    so_far = series.rowsBetween(Window.unboundedPreceding, Window.currentRow)
    rows = df.withColumn(held, found).withColumn(held, F.last(held, ignorenulls=True).over(so_far))
    added = []
    for at, (name, own) in enumerate(zip(given, spelled, strict=True)):
        marks = {k: v for k, v in df.schema[own].metadata.items() if k == LINEAGE_KEY}
        added.append(F.col(f"{held}.v{at}").alias(f"{name}_window", metadata=marks))
    return rows.where(F.size(held) >= min_length).select("*", *added).drop(held)


def _is_orderable(df: DataFrame, name: str) -> bool:
    return "map<" not in df.schema[name].dataType.simpleString()

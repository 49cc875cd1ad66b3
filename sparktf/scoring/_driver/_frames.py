"""Driver: what a DataFrame or files show about the inputs of a model that scores it."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparktf._platform import arrow, dataframes, jobs, shipping
from sparktf.io._schema._columns import require_supported
from sparktf.io._schema._names import ignores_case
from sparktf.scoring._driver._files import FileRows

_SAMPLE_ROWS = 32


def schema_of(df: DataFrame | FileRows, names: Sequence[str]) -> pa.Schema:
    selected = T.StructType([df.schema[name] for name in names])
    require_supported(selected, ignores_case(df))
    return dataframes.arrow_schema(selected)


def sample_of(df: DataFrame | FileRows, names: Sequence[str]) -> list[pa.Array]:
    if isinstance(df, FileRows):
        return df.sample(names, _SAMPLE_ROWS)
    if df.isStreaming:
        return []
    shipping.prepare(df.sparkSession)
    # One partition is read lazily, and only as far as the limit.
    rows = (
        dataframes.by_position(df.select(*map(dataframes.column, names)))
        .coalesce(1)
        .limit(_SAMPLE_ROWS)
    )
    found = [batch for batches in jobs.collect(rows, list) for batch in batches]
    return list(map(arrow.plain, pa.Table.from_batches(found).columns)) if found else []

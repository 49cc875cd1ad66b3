"""Driver: what a DataFrame shows about the inputs of a model that scores it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparktf._platform import arrow, dataframes, jobs, shipping
from sparktf.io._schema import require_supported
from sparktf.scoring._serving import Selection, Servable

_SAMPLE_ROWS = 32


def servable_for(df: DataFrame, model: Any, inputs: Selection, **loading: Any) -> Servable:
    from sparktf.scoring._driver import _export, _undeclared

    schema, sample = functools.partial(schema_of, df), functools.partial(sample_of, df)
    from_columns = functools.partial(_undeclared.specs, schema, sample, df.columns, inputs)
    return _export.to_servable(model, from_columns=from_columns, **loading)


def schema_of(df: DataFrame, names: Sequence[str]) -> pa.Schema:
    selected = T.StructType([df.schema[name] for name in names])
    require_supported(selected)
    return dataframes.arrow_schema(selected)


def sample_of(df: DataFrame, names: Sequence[str]) -> list[pa.Array]:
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

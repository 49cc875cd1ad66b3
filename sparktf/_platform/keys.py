"""Driver and executor: the columns that a DataFrame is grouped by, and each group's rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from sparktf._platform import arrow
from sparktf.errors import DataError

Key = tuple[Any, ...]
_EXACT = (
    *(T.IntegralType, T.DecimalType, T.BooleanType, T.StringType, T.BinaryType),
    *(T.DateType, T.TimestampType, T.TimestampNTZType),
)


def names(argument: str, key: str | Sequence[str]) -> list[str]:
    found = list(key) if isinstance(key, (list, tuple)) else [key]
    if not found or not all(isinstance(name, str) for name in found):
        raise TypeError(f"{argument} must be a column's name or a list of names, not {key!r}.")
    return list(dict.fromkeys(map(str, found)))


def require_exact(schema: T.StructType, columns: Sequence[str]) -> None:
    for name in columns:
        if not isinstance(kind := schema[name].dataType, _EXACT):
            raise DataError(
                f"Column {name!r} has the type {kind.simpleString()}, so it cannot be a key. "
                "Cast it to an integer or a string."
            )


def describe(columns: Sequence[str], key: Key) -> str:
    return ", ".join(f"{name} = {value!r:.100}" for name, value in zip(columns, key, strict=True))


def groups(
    batches: Iterable[pa.RecordBatch], positions: Sequence[int]
) -> Iterator[tuple[Key, Iterator[pa.RecordBatch]]]:
    """Of batches that are sorted by these columns. Null is a key like any other."""
    runs = (run for batch in batches if len(batch) for run in _runs(batch, positions))
    for key, same in itertools.groupby(runs, lambda run: run[0]):
        yield key, (rows for _, rows in same)


def _runs(batch: pa.RecordBatch, positions: Sequence[int]) -> Iterator[tuple[Key, pa.RecordBatch]]:
    columns, changes = [batch.column(at) for at in positions], np.zeros(len(batch) - 1, bool)
    for column in columns:
        changes |= arrow.to_numpy(pc.not_equal(column[1:], column[:-1]).fill_null(False))
        changes |= np.diff(arrow.to_numpy(column.is_null()))
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(changes) + 1), len(batch)]):
        yield tuple(column[start].as_py() for column in columns), batch.slice(start, stop - start)

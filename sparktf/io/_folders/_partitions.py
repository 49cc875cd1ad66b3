"""Driver: the columns that Hive's `key=value` folders stand for."""

from __future__ import annotations

import datetime
import functools
import math
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

from sparktf.errors import DataError


def columns(names: Sequence[str], ignore_case: bool = True) -> dict[str, pa.Array]:
    """Each key's value as text, for each file, by their paths below the table's folder."""
    spellings: dict[str, str] = {}

    @functools.cache
    def parse(folder: str) -> tuple[str, str | None]:
        key, value = _parse(folder)
        return spellings.setdefault(key.lower() if ignore_case else key, key), value

    found = [dict(parse(part) for part in name.split("/")[:-1] if "=" in part) for name in names]
    return {
        key: pa.array([values.get(key) for values in found], pa.string())
        for key in spellings.values()
    }


def _parse(folder: str) -> tuple[str, str | None]:
    key = unquote(folder.partition("=")[0])
    # Left to infer the type, Arrow would read "007" as 7.
    hive = ds.HivePartitioning(pa.schema([(key, pa.string())]))
    try:
        return key, ds.get_partition_keys(hive.parse(f"/{folder}/")).get(key)
    except pa.ArrowInvalid:
        raise DataError(
            f"The partition folder {folder!r} has a % escape that is not UTF-8. "
            "Read the table with Spark and pass the DataFrame."
        ) from None


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)  # to Spark, "nan" and "inf" are text
    return value


def typed(column: pa.Array) -> pa.Array:
    """Folder names as integers, doubles or dates where that loses nothing ("007" stays text)."""
    texts = column.to_pylist()
    attempts: list[tuple[Any, pa.DataType]] = [
        (int, pa.int32()),
        (int, pa.int64()),
        (_finite, pa.float64()),
        (datetime.date.fromisoformat, pa.date32()),
    ]
    for parse, kind in attempts:
        try:
            values = [None if text is None else parse(text) for text in texts]
            # Months and hours are padded to two digits, and are numbers all the same.
            if all(
                t is None or t in (str(v), f"{v!s:0>2}") for t, v in zip(texts, values, strict=True)
            ):
                return pa.array(values, kind)
        except (ValueError, OverflowError):
            continue
    return column

"""Driver: the columns that Hive's `key=value` folders stand for."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

from sparktf.errors import DataError


def columns(names: Sequence[str]) -> dict[str, pa.Array]:
    """Each key's value for each of these files, by their paths below the table's folder."""
    parse = functools.cache(_parse)
    found = [dict(parse(part) for part in name.split("/")[:-1] if "=" in part) for name in names]
    keys = dict.fromkeys(key for values in found for key in values)
    return {key: _typed([values.get(key) for values in found]) for key in keys}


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


def _typed(texts: list[str | None]) -> pa.Array:
    """Folder names as integers, doubles or dates where that loses nothing ("007" stays text)."""
    attempts: list[tuple[Any, pa.DataType]] = [
        (int, pa.int32()),
        (int, pa.int64()),
        (float, pa.float64()),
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
    return pa.array(texts, pa.string())

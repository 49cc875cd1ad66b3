"""Driver and executor: `predict_udf`, and the way around what pandas does to nulls and ids."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf
from pyspark.sql.pandas.types import from_arrow_type

from sparktf._platform import arrow, dataframes, quiet, sessions
from sparktf.errors import DataError
from sparktf.io._schema._columns import is_row
from sparktf.io._schema._features import Features, Pad, Selection, features_of, is_numeric
from sparktf.io._schema._names import folding
from sparktf.scoring._executor._bad_rows import Batch
from sparktf.scoring._executor._predictor import Predictor
from sparktf.scoring._serving._feeding import (
    Feed,
    column_type,
    for_arguments,
    in_order,
    with_fields_of,
)
from sparktf.scoring._serving._servable import ModelInput, Servable

# A name that is alone, last in a path such as `table.column`, or an alias.
_NAME = re.compile(r"(?:.* AS |(?:(?:`(?:[^`]|``)*`|\w+)\.)*)(?:`((?:[^`]|``)*)`|([^`.()]+))", re.S)
_EXACT, _ZONE = "sparktf_exact", "sparktf_zone"
_VECTOR = {  # how an ML vector may arrive
    "type": pa.int8(),
    "size": pa.int32(),
    "indices": pa.list_(pa.int32()),
    "values": pa.list_(pa.float64()),
}


def name_of(column: Any) -> str | None:
    """Of a column's name or a `Column`, which shows it in its repr alone."""
    text = column if isinstance(column, str) else repr(column)[len("Column<'") : -len("'>")]
    found = _NAME.fullmatch(text)
    return found and (found[2] or found[1].replace("``", "`"))


@dataclass(frozen=True)
class _Arguments:
    """What the UDF takes: the columns that the Features name, or else the model's inputs."""

    takes: Servable  # its inputs are those
    feeds: Sequence[Feed]
    fill: Any
    ignore_case: bool

    def feeds_for(self, count: int) -> list[Feed]:
        return for_arguments(self.feeds, self.takes.names, count)

    def fills(self, names: Sequence[str | None]) -> list[Any]:
        """Each argument's fill: that of its column's name, or else that of its place."""
        if not isinstance(self.fill, Mapping):
            return [self.fill] * len(names)
        fold, own = folding(self.ignore_case), self.takes.names
        known = {fold(name) for name in (*names, *own) if name}
        if unknown := [name for name in self.fill if fold(name) not in known]:
            raise DataError(
                f"fill= names {unknown[0]!r}, which is none of the UDF's columns, and none of the "
                f"model's inputs {own}."
            )
        folded = {fold(name): value for name, value in self.fill.items()}
        if len(names) < len(own):  # one struct of them all
            return [folded.get(fold(names[0] or ""), self.fill or None)]
        places = own if len(names) == len(own) else own * len(names)
        return [
            folded.get(fold(name or ""), folded.get(fold(place)))
            for name, place in zip(names, places, strict=True)
        ]


def predict_udf(
    model: Any,
    *,
    inputs: Features | Selection = None,
    batch_size: int | None = None,
    signature: str | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
    fill: Mapping[str, Any] | float | None = None,
    on_error: str = "raise",
    pad: Mapping[str, Pad | int | Sequence[int] | None] | None = None,
    ragged: str | Sequence[str] | None = None,
    like: DataFrame | None = None,
) -> Any:
    """Return a pandas UDF that applies `model`. Named outputs come as a struct.

    Call it with one column for each of the model's inputs, or with one struct of them, or with
    scalar columns that together make one vector input. Keywords, and columns that are named after
    the inputs, are matched by name. Others, and all of SQL's unnamed arguments, go in the order of
    the UDF's `inputs`, and are refused if the model takes a dict. The arguments are those of
    `score`; `fill` may also name the model's inputs.

    With `inputs`, or for a fitted stage, the UDF takes those columns in place of the model's
    inputs. `like` is a DataFrame that has them, from which `preprocess` gets their types.
    """
    quiet.import_tensorflow()
    from sparktf.scoring._driver._preparing import feeds_without_table, prepare

    features, spark = features_of(inputs, fill=fill, pad=pad, ragged=ragged), sessions.session()
    loading = {"signature": signature, "custom_objects": custom_objects, "safe_mode": safe_mode}
    binding, ignore_case = (
        prepare(like, model, features, True, **loading),
        sessions.ignores_case(spark),
    )
    servable, predictor = binding.model, Predictor(spark, binding, batch_size, on_error)
    taken, feeds = feeds_without_table(binding, features.columns, ignore_case)
    takes = replace(
        predictor.model,
        inputs=tuple(ModelInput((name,), "", None) for name in taken),
        is_ordered=binding.first.is_ordered or binding.features.columns is not None,
    )
    arguments = _Arguments(takes, feeds, binding.features.fill, ignore_case)
    kind: Any = from_arrow_type(servable.result_type)

    def udf_for(names: Sequence[str | None] | None) -> Any:
        # Spark would read type hints as the UDF's kind.
        def predict(*given, **keywords):  # type: ignore[no-untyped-def]
            columns, unnamed = list(given), [None] * (len(given) + len(keywords))
            if names is None:  # in SQL
                columns = in_order(takes, given, [None] * len(given), keywords, ignore_case)
            return _predict(predictor, arguments, columns, names or unnamed)

        return pandas_udf(predict, kind)  # type: ignore[call-overload]

    @functools.wraps(udf_for(None))
    def call(*positional: Any, **keywords: Any) -> Column:
        columns = in_order(takes, positional, [*map(name_of, positional)], keywords, ignore_case)
        names = list(map(name_of, columns))
        udf, fills = udf_for(names), arguments.fills(names)
        given = [F.col(column) if isinstance(column, str) else column for column in columns]
        feeds = arguments.feeds_for(len(given))
        exact = {at for feed in feeds if _takes_integers(feed) for at in feed.columns}
        arrays = {f.columns[0] for f in feeds if f.input.dims and len(f.columns) == 1}
        are_names = all(isinstance(column, str) and column.isidentifier() for column in columns)
        if arrays and are_names and not exact:
            given = [dataframes.by_row(c) if at in arrays else c for at, c in enumerate(given)]
            # Under the cast, this is only the name that Spark would have given the column.
            result = udf(*given).alias(f"predict({', '.join(columns)})").cast(kind)
        else:
            result = udf(
                *(_exact(c, fills[at]) if at in exact else c for at, c in enumerate(given))
            )
        if servable.is_named:  # pandas has no null struct, only a struct of nulls
            present = [result[name].isNotNull() for name, _ in servable.outputs]
            result = F.when(functools.reduce(lambda a, b: a | b, present), result)
        return result

    vars(call)["inputs"] = taken
    return call


def _takes_integers(feed: Feed) -> bool:
    return "int" in feed.input.dtype and not feed.fields


def _exact(column: Column, fill: Any) -> Column:
    """pandas makes floats of integers that stand beside a null, but not of those in arrays."""
    is_whole = ~column.cast("string").contains("null") if fill is None else column.isNotNull()
    whole = F.when(is_whole, F.array(column))
    zone = F.when(F.typeof(column).rlike("timestamp(?!_ntz)"), F.current_timezone())
    return F.struct(whole.alias(_EXACT), zone.alias(_ZONE))


def _predict(
    predictor: Predictor,
    arguments: _Arguments,
    columns: Sequence[Any],
    given_names: Sequence[str | None],
) -> Any:
    feeds, ignore_case = arguments.feeds_for(len(columns)), arguments.ignore_case
    maps = {at for feed in feeds if feed.fields in (("keys",), ("values",)) for at in feed.columns}
    arrays = [_to_arrow(column, at in maps) for at, column in enumerate(columns)]
    feeds = [with_fields_of(feed, [a.type for a in arrays], ignore_case) for feed in feeds]
    for feed in feeds:
        if "int" in feed.input.dtype:
            for at in feed.columns:
                _require_unrounded(arrays[at], feed.fields)
    fills = arguments.fills(given_names)
    if not isinstance(arguments.fill, Mapping):  # one number, for the numeric columns
        texts = {at for feed in feeds if feed.input.dtype == "string" for at in feed.columns}
        for at, array in enumerate(arrays):
            if at in texts or not ("null" in str(array.type) or is_numeric(array.type)):
                fills[at] = None
    for feed in feeds:
        for at in () if feed.fields else feed.columns:
            arrays[at] = _with_lost_type(arrays[at], feed, fills[at])
    names = [
        name if name and given_names.count(name) == 1 else f"argument {at}"
        for at, name in enumerate(given_names, 1)
    ]
    predictor = predictor.filling(dict(zip(names, fills, strict=True)))
    result = predictor(feeds, Batch(names, arrays), strict=False)
    if not predictor.model.is_named:
        return _to_pandas(result)
    parts = zip(result.type, result.flatten(), strict=True)
    return pd.DataFrame({field.name: _to_pandas(part) for field, part in parts})


def _with_lost_type(array: pa.Array, feed: Feed, fill: Any) -> pa.Array:
    """pandas has no type for a batch that holds only nulls and empty arrays."""
    depth, kind = 0, array.type
    while arrow.is_list(kind):
        depth, kind = depth + 1, kind.value_type
    if not pa.types.is_null(kind):
        return array
    dims = [] if len(feed.columns) > 1 else list(feed.input.dims or ())
    levels = max(depth, len(dims) if dims != [1] or feed.pad or is_row(fill) else 0)
    return pa.array(array.to_pylist(), column_type(feed.input.dtype, levels, fill))


def _to_arrow(column: Any, is_map: bool = False) -> pa.Array:
    if isinstance(column, pd.DataFrame):
        if list(column.columns) == [_EXACT, _ZONE]:
            return _from_exact(column)
        if list(column.columns) == list(_VECTOR):
            parts = [pa.array(column[n], kind, from_pandas=True) for n, kind in _VECTOR.items()]
            return pa.StructArray.from_arrays(parts, list(_VECTOR), mask=parts[0].is_null())
        parts = [_to_arrow(column[name]) for name in column.columns]
        return pa.StructArray.from_arrays(parts, list(column.columns))
    first = next((value for value in column if value is not None), None)
    if isinstance(first, np.ndarray) and first.dtype.kind == "f" and not column.hasnans:
        rows = column.to_numpy()
        values = np.concatenate(rows)  # several times faster than Arrow's conversion
        if not _has_nan(values):
            edges = arrow.offsets(np.fromiter(map(len, rows), np.int64, len(rows)))
            return pa.LargeListArray.from_arrays(edges, values)
    elif hasattr(first, "toArray"):
        column = column.map(lambda vector: vector.toArray(), na_action="ignore")
    elif is_map and isinstance(first, dict):
        column = column.map(lambda m: {"keys": [*m], "values": [*m.values()]}, na_action="ignore")
    array = arrow.plain(pa.array(column, from_pandas=True))
    if "timestamp" in str(array.type):
        raise DataError(_TIMESTAMPS)
    return array


_TIMESTAMPS = "pandas has dropped this timestamp's zone. Pass unix_micros(column), or use score()."


def _from_exact(frame: Any) -> pa.Array:
    wrapped = arrow.plain(pa.array(frame[_EXACT], from_pandas=True))
    if wrapped.null_count == len(wrapped):
        return pa.nulls(len(wrapped))
    values, zone = wrapped.flatten(), frame[_ZONE].iloc[0]
    if isinstance(zone, str):
        try:
            values = pa.array(values.to_pandas().dt.tz_localize(zone))
        except Exception:  # an array of them, or an hour that occurs twice
            raise DataError(_TIMESTAMPS) from None
    missing = arrow.to_numpy(wrapped.is_null())
    return values.take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _require_unrounded(array: pa.Array, fields: Sequence[str]) -> None:
    rest = list(fields)
    while pa.types.is_nested(array.type):
        if arrow.is_sequence(array.type):
            array = arrow.as_list(array).flatten()
        elif rest and array.type.get_field_index(rest[0]) >= 0:
            array = array.field(rest.pop(0))
        else:
            return
    if pa.types.is_floating(array.type) and (np.abs(arrow.to_numpy(array)) >= 2.0**53).any():
        raise DataError(
            "pandas has rounded ids above 2^53, because their column has a null. In SQL and in "
            "structs, pass coalesce(id, 0). Or use sparktf.score(), which is exact."
        )


def _to_pandas(array: pa.Array) -> Any:
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return pd.Series(pd.arrays.ArrowExtensionArray(array))
    rows = array.to_pandas()
    # Spark converts Python's floats faster than NumPy's, but takes their NaN for a null. Lists
    # would lose the gain, by making the garbage collector go over TensorFlow's objects more often.
    is_floats = pa.types.is_list(array.type) and pa.types.is_floating(array.type.value_type)
    if is_floats and not _has_nan(arrow.to_numpy(array.flatten())):
        return rows.map(lambda row: tuple(row.tolist()), na_action="ignore")
    return rows


def _has_nan(values: Any) -> bool:
    return bool(np.isnan(values.min(initial=0)))

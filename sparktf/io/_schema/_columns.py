"""Any process: the one mapping from column types to tensors, for training and for scoring.

A column becomes one `Leaf` for each tensor in it: one for a number or an array, more for a struct.
"""

from __future__ import annotations

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import types as T

from sparktf._platform import arrow
from sparktf.errors import DataError
from sparktf.io._schema._features import Pad, lengths_of
from sparktf.io._schema._names import folding
from sparktf.io._schema._profile import (
    ITEM,
    STORED,
    TOO_FINE,
    FieldPath,
    Profile,
    ValueFacts,
    merge_facts,
    observe_values,
)

STRING = "string"
_SPARK_SCALARS = (
    T.BooleanType,
    T.NumericType,
    T.StringType,
    T.CharType,
    T.VarcharType,
    T.BinaryType,
    T.DateType,
    T.TimestampType,
    T.TimestampNTZType,
)


@dataclass(frozen=True)
class Leaf:
    """One tensor. `dims` follow the batch dimension; None is a ragged one."""

    path: FieldPath
    keys: tuple[str, ...]  # its place in the nested dicts, from the column's name down
    dtype: str
    dims: tuple[int | None, ...] = ()
    #: It has a length for each of `dims`, and a value of this type.
    pad: Pad | None = dataclasses.field(default=None, repr=False)
    #: The lengths of an array that stands in for a null, where they are not `dims`.
    null_dims: tuple[int | None, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def ragged_rank(self) -> int:
        return max((i + 1 for i, dim in enumerate(self.dims) if dim is None), default=0)


@dataclass(frozen=True)
class Flat:
    """A leaf's values, and the lengths at each level of nesting, outermost first."""

    values: NDArray[Any] | pa.Array  # Arrow for strings
    lengths: tuple[NDArray[np.int64], ...] = ()


def require_supported(schema: T.StructType, ignore_case: bool, within: str = "") -> None:
    """Refuse a Spark schema with a type that has no tensor, or a name used twice."""
    if not schema.fields:
        raise DataError(f"{within.rstrip('.') or 'The DataFrame'} has no columns.")
    fold = folding(ignore_case)
    for name, uses in Counter(fold(field.name) for field in schema).items():
        if uses > 1:
            same = [within + field.name for field in schema if fold(field.name) == name]
            raise DataError(f"The columns {same} have the same name. Rename or drop one.")
    for field in schema:
        _require_supported(field.dataType, ignore_case, within + field.name)


def _require_supported(kind: T.DataType, ignore_case: bool, name: str) -> None:
    if isinstance(kind, T.StructType):
        require_supported(kind, ignore_case, name + ".")
    elif isinstance(kind, T.ArrayType):
        _require_supported(kind.elementType, ignore_case, name)
    elif isinstance(kind, T.MapType):
        _require_supported(kind.keyType, ignore_case, name)
        _require_supported(kind.valueType, ignore_case, name)
    elif not isinstance(kind, _SPARK_SCALARS) and type(kind).__name__ != "VectorUDT":
        raise _no_tensor(name, kind.simpleString())


def _no_tensor(name: str, kind: object) -> DataError:
    return DataError(
        f"Column {name!r} has the type {kind}, which has no tensor. "
        "Cast it to a number or a string, or leave it out."
    )


def _tensor_dtype(kind: pa.DataType, floats: str | None, name: str) -> str:
    types = pa.types
    if types.is_decimal(kind) and kind.scale == 0:  # as warehouses export ids
        return "int64"
    if types.is_floating(kind) or types.is_decimal(kind):
        return floats or ("float32" if kind.bit_width <= 32 else "float64")
    if types.is_boolean(kind) or types.is_integer(kind):
        return str(kind)
    if arrow.is_bytes(kind):
        return STRING
    if types.is_date(kind):
        return "int32"
    if types.is_timestamp(kind):
        return "int64"
    raise _no_tensor(name, kind)


def plan_leaves(
    name: str, kind: pa.DataType, profile: Profile, floats: str | None, fill: Any = None
) -> list[Leaf]:
    """The tensors of a column. Raises now whatever the profile shows that reading would raise."""
    return plan_columns({name: kind}, profile, floats, {name: fill})[name]


def plan_columns(
    types: Mapping[str, pa.DataType], profile: Profile, floats: str | None, fill: Mapping[str, Any]
) -> dict[str, list[Leaf]]:
    """The tensors of each column. One error names all columns with nulls that lack a fill."""
    profile = dict(profile)
    nulls: dict[str, FieldPath] = {}

    def walk(kind: pa.DataType, leaf: Leaf, fill: Any) -> Iterator[Leaf]:
        name = leaf.path[0]
        kind, seen = arrow.plain_type(kind), profile.get(leaf.path, ValueFacts())
        if seen.problem:
            raise DataError(f"Column {name!r} has {seen.problem}")
        if seen.nulls and fill is None:
            nulls.setdefault(name, leaf.path)
        elif arrow.is_sequence(kind):
            if seen.nulls and is_row(fill):
                seen = seen.merge(ValueFacts(False, len(fill), len(fill)))
            fixed = seen.shortest == seen.longest and not pa.types.is_map(kind)
            dims = (*leaf.dims, seen.longest if fixed else None)
            inner = replace(leaf, path=(*leaf.path, ITEM), dims=dims)
            if is_row(fill):  # it stands for a whole array, and says nothing of null items
                row = _fill_row(fill, pa.large_list(arrow.item_type(kind)), name)
                merge_facts(profile, observe_values(row.flatten(), inner.path))
                fill = None
            yield from walk(arrow.item_type(kind), inner, fill)
        elif pa.types.is_struct(kind):
            for field in kind:
                inner = replace(leaf, path=(*leaf.path, field.name), keys=(*leaf.keys, field.name))
                yield from walk(field.type, inner, _field_fill(fill, field.name))
        else:
            dtype = _tensor_dtype(kind, floats, name)
            if (dtype == "float32" and seen.beyond_float32) or seen.beyond_int64:
                raise _overflows(name, dtype)
            if seen.nulls:
                _fill_value(fill, kind, dtype, name)
            yield replace(leaf, dtype=dtype)

    leaves = {
        name: list(walk(kind, Leaf((name,), (name,), ""), fill.get(name)))
        for name, kind in types.items()
    }
    if nulls:
        raise _has_nulls(*nulls.values())
    return leaves


def sparse_leaves(dense: Leaf) -> list[Leaf]:
    """For a column of ML vectors: the places of the entries that they store, and their values."""
    return [
        Leaf((*dense.path[:-1], STORED, ITEM, part), (*dense.keys, part), dtype, (None,))
        for part, dtype in (("indices", "int64"), ("values", dense.dtype))
    ]


def with_padding(leaf: Leaf, pad: Pad, known: Sequence[int | None]) -> Leaf:
    """`known` has a length for each level, which counts where `pad` gives none."""
    name, given = leaf.path[0], lengths_of(pad)
    if not leaf.dims:
        if len(leaf.keys) > 1:  # a struct's scalar, beside its arrays
            return leaf
        raise DataError(f"Column {name!r} is not an array, so it cannot be padded.")
    lengths: Any = (*given, *known[len(given) :])
    if len(given) > len(leaf.dims):
        raise DataError(f"Column {name!r} has fewer levels of arrays than pad={given} has lengths.")
    if len(lengths) != len(leaf.dims) or None in lengths:
        raise DataError(
            f"It is not known to what length column {name!r} was padded in training. Give its Pad "
            "a length, and one for each level if its arrays are nested."
        )
    value = "" if leaf.dtype == STRING and pad.value == 0 else pad.value
    try:
        _fill_value(value, pa.null(), leaf.dtype, name)
    except DataError:
        raise DataError(
            f"Column {name!r} holds {leaf.dtype}, so {value!r} cannot pad it. Pass another value."
        ) from None
    return replace(leaf, pad=replace(pad, value=value, length=lengths))


def require_room(leaf: Leaf, longest: Sequence[int]) -> None:
    """`longest` has the greatest length at each level of a padded leaf."""
    assert leaf.pad is not None
    lengths = lengths_of(leaf.pad)
    if not leaf.pad.truncate and any(n < m for n, m in zip(lengths, longest, strict=True)):
        raise DataError(
            f"Column {leaf.path[0]!r} has arrays as long as {list(longest)}, which padding to "
            f"{list(lengths)} cannot hold. Pad to more, or cut them with Pad(truncate=True)."
        )


def require_fill(name: str, kind: pa.DataType, fill: Any) -> None:
    """Raise now if `fill` could not stand in for a null of this column."""
    if fill is not None and not isinstance(fill, Mapping):
        for leaf in plan_leaves(name, kind, {}, None):
            flatten_leaf(pa.nulls(1, kind), replace(leaf, dims=(1,) * len(leaf.dims)), fill)


def flatten_leaf(array: pa.Array, leaf: Leaf, fill: Any = None) -> Flat:
    """Pick one leaf's values out of its column, with nulls filled or refused."""
    name, null_dims = leaf.path[0], leaf.null_dims or leaf.dims
    lengths: list[NDArray[np.int64]] = []
    array = arrow.plain(array)
    for depth, step in enumerate(leaf.path[1:], start=1):
        if array.null_count and fill is None:
            raise _has_nulls(leaf.path[:depth])
        if step == STORED:
            if array.null_count and np.any(fill):
                raise DataError(f"Column {name!r} is sparse, so only 0 can fill its nulls.")
            array, fill = arrow.stored_entries(array), None
        elif arrow.is_sequence(array.type):
            array = arrow.as_list(array)
            if array.null_count:
                row = fill if is_row(fill) else [None] * (null_dims[len(lengths)] or 0)
                choice = np.where(arrow.to_numpy(array.is_null()), len(array), range(len(array)))
                array = pa.concat_arrays([array, _fill_row(row, array.type, name)]).take(choice)
            lengths.append(arrow.lengths(array))
            array, fill = array.flatten(), None if is_row(fill) else fill
        else:
            array = array.flatten()[array.type.get_field_index(step)]
            fill = _field_fill(fill, step)
        array = arrow.plain(array)
    if not array.null_count:
        return Flat(_convert(array, leaf.dtype, name), tuple(lengths))
    if fill is None:
        raise _has_nulls(leaf.path)
    value = _fill_value(fill, array.type, leaf.dtype, name)
    if leaf.dtype == STRING:
        return Flat(array.cast(pa.large_binary()).fill_null(value[0]), tuple(lengths))
    values = np.full(len(array), value[0], leaf.dtype)
    values[arrow.to_numpy(array.is_valid())] = _convert(array.drop_null(), leaf.dtype, name)
    return Flat(values, tuple(lengths))


def _convert(array: pa.Array, dtype: str, name: str) -> Any:
    kind = array.type
    if dtype == STRING:
        return array.cast(pa.large_binary())
    if pa.types.is_decimal(kind):
        # Arrow's direct cast can miss the nearest double; its parser does not.
        exact = kind.scale == 0 and not dtype.startswith("float")
        try:
            array = array.cast(pa.string()).cast(pa.int64() if exact else pa.float64())
        except pa.ArrowInvalid:
            raise _overflows(name, dtype) from None
    elif pa.types.is_date(kind):
        array = array.cast(pa.date32()).view(pa.int32())
    elif pa.types.is_timestamp(kind):
        try:
            array = array.cast(pa.timestamp("us", kind.tz)).view(pa.int64())
        except pa.ArrowInvalid:
            raise DataError(f"Column {name!r} has {TOO_FINE}") from None
    values = arrow.to_numpy(array)
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
    if result.dtype.kind == "f":
        lost = np.isfinite(values[np.isinf(result)]).any()
    else:
        lost = (result != values).any()
    if lost:
        raise _overflows(name, dtype)
    return result


def is_row(fill: Any) -> bool:
    return isinstance(fill, (list, tuple, np.ndarray))


def _field_fill(fill: Any, field: str) -> Any:
    return fill.get(field) if isinstance(fill, Mapping) else fill


def _fill_row(row: Any, kind: pa.DataType, name: str) -> pa.Array:
    try:
        row = row.tolist() if isinstance(row, np.ndarray) else list(row)
        result = pa.array([row], kind)
        if pa.types.is_integer(kind.value_type) and result[0].as_py() != row:
            raise ValueError(row)
        return result
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        raise _bad_fill(row, kind, name) from None


def _fill_value(fill: Any, kind: pa.DataType, dtype: str, name: str) -> Any:
    """`fill` as an array of one value of the tensor's type."""
    try:
        given = pa.array([fill])
        if pa.types.is_nested(given.type) or arrow.is_bytes(given.type) != (dtype == STRING):
            raise TypeError(fill)
        if pa.types.is_temporal(given.type) and given.type.id != kind.id:
            raise TypeError(fill)
        return _convert(given, dtype, name)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        raise _bad_fill(fill, kind, name) from None


def _bad_fill(fill: Any, kind: pa.DataType, name: str) -> DataError:
    return DataError(f"fill={{{name!r}: {fill!r}}} does not fit values of the type {kind}.")


def _has_nulls(*paths: FieldPath) -> DataError:
    return DataError(nulls_message(paths))


def nulls_message(paths: Sequence[FieldPath]) -> str:
    places = [
        path[0] + "".join(step if step == ITEM else f".{step}" for step in path[1:])
        for path in paths
        if len(path) > 1
    ]
    names = [repr(path[0]) for path in paths]
    subject = (
        f"Column {names[0]} has" if len(names) == 1 else f"The columns {', '.join(names)} have"
    )
    fill = ", ".join([f"{name}: value" for name in names[:3]] + (["..."] if len(names) > 3 else []))
    text = (
        f"{subject} nulls{' at ' + ', '.join(places) if places else ''}, and a tensor cannot. "
        f"Pass fill={{{fill}}}, or drop those rows in Spark."
    )
    return textwrap.fill(text, 360, break_long_words=False)  # a worker's longer lines are cut


def _overflows(name: str, dtype: str) -> DataError:
    remedy = {
        "float32": 'Use dtype="float64", or scale it.',
        "int64": "Cast it to a string if it is an id, or to a double if it is an amount.",
    }.get(dtype, "Use a wider type.")
    return DataError(f"Column {name!r} has a value that {dtype} cannot hold. {remedy}")

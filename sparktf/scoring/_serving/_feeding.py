"""Any process: which columns feed which of a model's inputs, and their values as arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.errors import DataError
from sparktf.io._schema import (
    STRING,
    Leaf,
    flatten_leaf,
    plan_leaves,
    require_columns,
    sparse_leaves,
)
from sparktf.scoring._serving._servable import ModelInput, Servable

Selection = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None


@dataclass(frozen=True)
class Feed:
    """The columns of one input, by position. Several stand side by side."""

    input: ModelInput
    columns: tuple[int, ...]
    fields: tuple[str, ...]  # where the values are within a struct or a map


def feeds_by_position(model: Servable, count: int) -> list[Feed]:
    names = model.names
    if count == len(names):
        return [Feed(i, (names.index(i.name),), i.keys[1:]) for i in model.inputs]
    if count == 1:
        return [Feed(given, (0,), given.keys) for given in model.inputs]
    if len(model.inputs) == 1 and count:
        _require_width(model.inputs[0], count)
        return [Feed(model.inputs[0], tuple(range(count)), ())]
    raise DataError(f"The model takes {_listed(model)}, and was given {count} columns.")


def feeds_by_name(
    model: Servable, inputs: Selection, present: list[str]
) -> tuple[list[str], list[Feed]]:
    """The columns to read, and the feeds from them."""
    names = model.names
    if inputs is None and len(names) == len(present) == 1:
        inputs = present
    if inputs is None:
        if missing := [name for name in names if name not in present]:
            raise DataError(
                f"The model takes {_listed(model)}, and no column is named {missing[0]!r}. The "
                f"columns are {present[:30]}.\nPass inputs=, a column or {{model input: column}}."
            )
        inputs = names
    if not isinstance(inputs, Mapping):
        columns = column_names(inputs)
        require_columns(columns, present)
        if sorted(columns) == sorted(names):
            columns = names
        elif set(columns) & set(names) and len(columns) == len(names):
            moved = [c for c, n in zip(columns, names, strict=True) if c in names and c != n]
            if moved:
                raise DataError(
                    f"The model takes {_listed(model)}, so by position {moved[0]!r} would feed "
                    "an input of another name. Pass inputs={model input: column}."
                )
        return columns, feeds_by_position(model, len(columns))
    if sorted(inputs) != sorted(names):
        raise DataError(f"The model takes {_listed(model)}, and inputs= names {list(inputs)}.")
    columns = list(dict.fromkeys(column_names(inputs)))
    require_columns(columns, present)
    feeds = []
    for given in model.inputs:
        positions = tuple(map(columns.index, column_names(inputs[given.name])))
        if len(positions) != 1:
            _require_width(given, len(positions))
        feeds.append(Feed(given, positions, given.keys[1:]))
    return columns, feeds


def column_names(inputs: Selection) -> list[str]:
    if isinstance(inputs, Mapping):
        return [name for part in inputs.values() for name in column_names(part)]
    if not isinstance(inputs, (str, list, tuple)):
        raise TypeError(f"inputs must be a column's name, a list or a dict, not {inputs!r}.")
    return [inputs] if isinstance(inputs, str) else list(inputs)


def _listed(model: Servable) -> str:
    return ", ".join(map(str, model.inputs[:20]))


def _require_width(given: ModelInput, count: int) -> None:
    if given.dims is not None and (given.ragged_rank or given.dims not in ((count,), (None,))):
        raise DataError(f"The model expects {given}, and found {count} columns of one value each.")


def leaf_of(feed: Feed, name: str, kind: pa.DataType, strict: bool = True) -> Leaf:
    """How to read one column. Without `strict` floats may feed integers, as pandas makes them."""
    given = feed.input
    leaves = plan_leaves(name, kind, {}, None)
    leaf = next((leaf for leaf in leaves if leaf.keys[1:] == feed.fields), None)
    if leaf is None or not _fits(leaf, feed, strict and "decimal" not in str(kind)):
        raise DataError(
            f"The model expects {given}, and found column {name!r} of the type {kind}. "
            "Cast the column, or pass other inputs."
        )
    dims = leaf.dims
    if given.dims is not None and len(given.dims) == len(dims):
        dims = given.dims
    elif given.dims is not None and len(dims) == 1 and None not in given.dims:
        dims = (math.prod(size or 0 for size in given.dims),)  # such as an image in one array
    return replace(leaf, dtype="float32" if given.dtype == "bfloat16" else given.dtype, dims=dims)


def _fits(leaf: Leaf, feed: Feed, strict: bool) -> bool:
    given, depth = feed.input, len(leaf.dims)
    if (leaf.dtype == STRING) != (given.dtype == STRING):
        return False
    if strict and "float" in leaf.dtype and "float" not in given.dtype:
        return False
    if len(feed.columns) > 1:
        return depth == 0
    if given.dims is None or depth == len(given.dims):
        return True
    if given.ragged_rank or depth > len(given.dims) + 1:
        return False
    wide = [size for size in given.dims if size != 1]
    return len(wide) == depth or (depth == 1 and None not in wide)


def variable_shapes(feed: Feed, array: pa.Array, leaf: Leaf, fill: Any) -> list[NDArray[np.int64]]:
    """Each row's lengths, where a dense input leaves them open and so rows may differ."""
    if feed.input.ragged_rank or None not in leaf.dims:
        return []
    found, first = [], np.arange(len(array))
    for sizes in flatten_leaf(array, leaf, fill).lengths:
        found.append(np.append(sizes, 0)[first])
        first = arrow.offsets(sizes)[first]
    return found


def input_components(
    feed: Feed, arrays: Sequence[pa.Array], leaves: Sequence[Leaf], fills: Sequence[Any]
) -> list[NDArray[Any]]:
    """The row splits of each ragged dimension of the input, and then its values.

    A sparse one has its rows' splits, its entries' places within their rows, and their values.
    """
    given, leaf = feed.input, leaves[0]
    if _is_sparse(feed, arrays[0].type):
        return _entries(given, arrays[0], leaf, fills[0])
    flats = list(map(flatten_leaf, arrays, leaves, fills))
    values = [arrow.to_numpy(f.values) if leaf.dtype == STRING else f.values for f in flats]
    if given.guessed and "float" in given.dtype:
        for array, one, fill in zip(arrays, leaves, fills, strict=True):
            _require_exact(given, array, one, fill)
    if len(values) > 1:
        return [np.stack(values).T]
    lengths = flats[0].lengths
    shape = [int(lengths[given.ragged_rank - 1].sum()) if given.ragged_rank else len(arrays[0])]
    for at, (sizes, size) in enumerate(zip(lengths, leaf.dims, strict=True)):
        if at >= given.ragged_rank:
            size = int(sizes[0]) if size is None and len(sizes) else size or 0
            shape.append(size)
        if size is not None and (sizes != size).any():
            raise DataError(
                f"The model expects {given}, and found an array of {sizes[sizes != size][0]} in "
                f"column {leaf.path[0]!r} where it needs {size}. Pad or slice it in Spark."
            )
    if given.dims is not None and len(given.dims) != len(lengths):
        open_sizes = iter(shape[1:]) if None in given.dims else None
        shape[1:] = [next(open_sizes) if open_sizes and n != 1 else n or 0 for n in given.dims]
    return [*map(arrow.offsets, lengths[: given.ragged_rank]), values[0].reshape(shape)]


def _is_sparse(feed: Feed, kind: pa.DataType) -> bool:
    """Whether ML vectors feed a sparse input, and so need never be dense."""
    dims = feed.input.dims or ()
    is_row = len(dims) == 1 and dims[0] is not None
    return feed.input.sparse and is_row and arrow.is_vector(arrow.plain_type(kind))


def _entries(given: ModelInput, array: pa.Array, leaf: Leaf, fill: Any) -> list[NDArray[Any]]:
    sizes = arrow.lengths(array.drop_null())
    if (sizes != leaf.dims[0]).any():
        raise DataError(
            f"The model expects {given}, and found a vector of {sizes[sizes != leaf.dims[0]][0]} "
            f"in column {leaf.path[0]!r}. Give it the same numFeatures as in training."
        )
    places, values = (flatten_leaf(array, one, fill) for one in sparse_leaves(leaf))
    return [arrow.offsets(places.lengths[0]), places.values, values.values]


def _require_exact(given: ModelInput, array: pa.Array, leaf: Leaf, fill: Any) -> None:
    if "int" in str(array.type):
        wide = flatten_leaf(array, replace(leaf, dtype="float64"), fill).values
        if np.abs(wide).max(initial=0) > 2**24:
            raise DataError(
                f"The model does not say that {given.name!r} takes integers, and float32 would "
                "round these. Use sparktf.score(), which takes the types from the DataFrame."
            )

"""Any process: which columns feed which of a model's inputs, and their values as arrays."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.errors import DataError
from sparktf.io._schema._columns import (
    STRING,
    Leaf,
    flatten_leaf,
    plan_leaves,
    require_room,
    sparse_leaves,
    with_padding,
)
from sparktf.io._schema._features import Pad, Selection, column_names, lengths_of
from sparktf.io._schema._names import find_columns, folding
from sparktf.scoring._serving._servable import ModelInput, Servable

_Argument = TypeVar("_Argument")


@dataclass(frozen=True)
class Feed:
    """The columns of one input, by position. Several stand side by side."""

    input: ModelInput
    columns: tuple[int, ...]
    fields: tuple[str, ...]  # where the values are within a struct or a map
    pad: Pad | None = None
    trained_dims: tuple[int | None, ...] | None = None  # which an array that fills a null gets


def feeds_by_position(model: Servable, count: int) -> list[Feed]:
    names = model.names
    feeds = [Feed(given, (names.index(given.name),), given.keys[1:]) for given in model.inputs]
    return for_arguments(feeds, names, count)


def for_arguments(feeds: Sequence[Feed], names: Sequence[str], count: int) -> list[Feed]:
    """The feeds from `names`, for so many columns: those, one struct of them, or a vector's."""
    if count == len(names):
        return list(feeds)
    if count == 1 and all(len(feed.columns) == 1 for feed in feeds):
        return [replace(f, columns=(0,), fields=(names[f.columns[0]], *f.fields)) for f in feeds]
    if len(feeds) == len(names) == 1 and count:
        _require_width(feeds[0].input, count)
        return [Feed(feeds[0].input, tuple(range(count)), ())]
    takes = ", ".join(str(feed.input) for feed in feeds[:20])
    raise DataError(f"The model takes {takes}, and was given {count} columns.")


def in_order(
    model: Servable,
    given: Sequence[_Argument],
    names: Sequence[str | None],
    keywords: Mapping[str, _Argument],
    ignore_case: bool,
) -> list[_Argument]:
    """The arguments in the order of the model's inputs. `names` are those of the `given` ones.

    A position counts only where the names cannot tell, and the model's inputs have an order.
    """
    fold = _folding(model, ignore_case)
    spelled = {fold(name): name for name in model.names}
    if unknown := [name for name in keywords if fold(name) not in spelled]:
        raise DataError(f"The model has no input {unknown[0]!r}. Its inputs are {model.names}.")
    by_name = {spelled[fold(name)]: argument for name, argument in keywords.items()}
    rest = [name for name in model.names if name not in by_name]
    if len(given) != len(rest):
        if keywords:
            count = len(given) + len(keywords)
            raise DataError(f"The model takes {model.names}, and was given {count} columns.")
        return list(given)
    found = [spelled.get(fold(name or "")) for name in names]
    unmatched = [name for name in rest if name not in found]
    if not unmatched or (len(unmatched) == 1 and not model.is_ordered):
        places = {name: found.index(name) for name in rest if name in found}
        left = set(range(len(given))) - set(places.values())
        places |= dict(zip(unmatched, left, strict=True))
        given = [given[places[name]] for name in rest]
    elif not model.is_ordered:
        raise DataError(
            f"The model takes a dict of {rest}, which has no order, and no column is named "
            f"{unmatched[0]!r}.\nName each column's input: pass score inputs={{input: column}}, "
            "and a UDF keywords or a struct. In SQL, write named_struct('input', column, ...), "
            "or on Spark 4 input => column."
        )
    else:
        for name, own, other in zip(names, found, rest, strict=True):
            # One column may feed two inputs.
            if own in rest and own != other and found[rest.index(own)] != own:
                raise DataError(
                    f"The model takes {rest}, so by position {name!r} would feed an input of "
                    "another name. Pass score inputs={input: column}, or a UDF keywords."
                )
    by_name |= dict(zip(rest, given, strict=True))
    return [by_name[name] for name in model.names]


def _folding(model: Servable, ignore_case: bool) -> Callable[[str], str]:
    """Inputs whose names differ only in case must be named exactly."""
    return folding(ignore_case and len({name.lower() for name in model.names}) == len(model.names))


def feeds_by_name(
    model: Servable, inputs: Selection, present: list[str], ignore_case: bool
) -> tuple[list[str], list[Feed]]:
    """The columns to read, and the feeds from them."""
    names, fold = model.names, _folding(model, ignore_case)
    if inputs is None and len(names) == len(present) == 1:
        inputs = present
    if inputs is None:
        if missing := [name for name in names if fold(name) not in map(fold, present)]:
            raise DataError(
                f"The model takes {_listed(model)}, and no column is named {missing[0]!r}. The "
                f"columns are {present[:30]}.\nPass inputs=, a column or {{model input: column}}."
            )
        inputs = names
    columns = find_columns(column_names(inputs), present, ignore_case)
    if not isinstance(inputs, Mapping):
        columns = in_order(model, columns, columns, {}, ignore_case)
        return columns, feeds_by_position(model, len(columns))
    if sorted(map(fold, inputs)) != sorted(map(fold, names)):
        raise DataError(f"The model takes {_listed(model)}, and inputs= names {list(inputs)}.")
    spelled = dict(zip(column_names(inputs), columns, strict=True))
    columns, parts = list(dict.fromkeys(columns)), {fold(key): inputs[key] for key in inputs}
    feeds = []
    for given in model.inputs:
        own = column_names(parts[fold(given.name)])
        if len(own) != 1:
            _require_width(given, len(own))
        feeds.append(Feed(given, tuple(columns.index(spelled[n]) for n in own), given.keys[1:]))
    return columns, feeds


def with_fields_of(feed: Feed, kinds: Sequence[pa.DataType], ignore_case: bool) -> Feed:
    """`feed` with its fields spelt as in its column. `kinds` are those of all columns."""
    kind, fold = kinds[feed.columns[0]], folding(ignore_case)
    fields: list[str] = []
    for name in feed.fields:
        while arrow.is_sequence(kind := arrow.plain_type(kind)):
            kind = arrow.item_type(kind)
        same = [f for f in kind if fold(f.name) == fold(name)] if pa.types.is_struct(kind) else []
        if len(same) != 1:
            return feed
        kind, fields = same[0].type, [*fields, same[0].name]
    return replace(feed, fields=tuple(fields))


def _listed(model: Servable) -> str:
    return ", ".join(map(str, model.inputs[:20]))


def _require_width(given: ModelInput, count: int) -> None:
    if given.dims is not None and (given.ragged_rank or given.dims not in ((count,), (None,))):
        raise DataError(f"The model expects {given}, and found {count} columns of one value each.")


def column_type(dtype: str, levels: int, fill: Any) -> pa.DataType:
    """That of a column which is known only by its tensor, and by what fills its nulls."""
    kind = pa.type_for_alias("float32" if dtype == "bfloat16" else dtype)
    values = [value for value in np.ravel(np.array(fill, object)) if value is not None]
    if values and isinstance(values[0], datetime.date):
        kind = pa.scalar(values[0]).type
    for _ in range(levels):
        kind = pa.list_(kind)
    return kind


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
    leaf = replace(leaf, dtype="float32" if given.dtype == "bfloat16" else given.dtype)
    dims = leaf.dims
    if given.dims is not None and len(given.dims) == len(dims):
        dims = given.dims
    elif given.dims is not None and len(dims) == 1 and None not in given.dims:
        dims = (math.prod(size or 0 for size in given.dims),)  # such as an image in one array
    if feed.pad is not None and (leaf := with_padding(leaf, feed.pad, dims)).pad is not None:
        lengths = lengths_of(leaf.pad)
        if any(size not in (None, n) for size, n in zip(dims, lengths, strict=True)):
            raise DataError(
                f"The model expects {given}, and column {name!r} is padded to {list(lengths)}. "
                "Pad it as in training."
            )
        return leaf
    if feed.trained_dims is None or len(feed.trained_dims) != len(dims):
        return replace(leaf, dims=dims)
    null_dims = tuple(own or other for own, other in zip(dims, feed.trained_dims, strict=True))
    return replace(leaf, dims=dims, null_dims=null_dims)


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
    if feed.input.ragged_rank or leaf.pad or None not in leaf.dims:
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

    A padded one is ragged until it is a tensor. A sparse one has its rows' splits, its entries'
    places within their rows, and their values.
    """
    given, leaf = feed.input, leaves[0]
    if _is_sparse(feed, arrays[0].type) and not leaf.pad:
        return _entries(given, arrays[0], leaf, fills[0])
    flats = list(map(flatten_leaf, arrays, leaves, fills))
    values = [arrow.to_numpy(f.values) if leaf.dtype == STRING else f.values for f in flats]
    if given.guessed and "float" in given.dtype:
        for array, one, fill in zip(arrays, leaves, fills, strict=True):
            _require_exact(given, array, one, fill)
    if len(values) > 1:
        return [np.stack(values).T]
    lengths = flats[0].lengths
    if leaf.pad is not None:
        require_room(leaf, [int(sizes.max(initial=0)) for sizes in lengths])
        return [*map(arrow.offsets, lengths), values[0]]
    shape = [int(lengths[given.ragged_rank - 1].sum()) if given.ragged_rank else len(arrays[0])]
    for at, (sizes, size) in enumerate(zip(lengths, leaf.dims, strict=True)):
        if at >= given.ragged_rank:
            size = int(sizes[0]) if size is None and len(sizes) else size or 0
            shape.append(size)
        if size is not None and (sizes != size).any():
            raise DataError(
                f"The model expects {given}, and found an array of {sizes[sizes != size][0]} in "
                f"column {leaf.path[0]!r} where it needs {size}. Pass pad=, or slice it in Spark."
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
    if re.search(r"int|decimal\d+\(\d+, 0\)", str(array.type)):
        wide = flatten_leaf(array, replace(leaf, dtype="float64"), fill).values
        if np.abs(wide).max(initial=0) > 2**24:
            raise DataError(
                f"The model does not say that {given.name!r} takes integers, and float32 would "
                "round these. Use sparktf.score(), which takes the types from the DataFrame."
            )

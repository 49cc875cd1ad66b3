"""Driver: the inputs of a subclassed model, as the converter would give them for these columns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import tensorflow as tf

from sparktf._platform import arrow
from sparktf.errors import DataError
from sparktf.io._reading._rows import nest
from sparktf.io._schema._columns import Leaf, plan_leaves, with_padding
from sparktf.io._schema._features import Selection, column_names, lengths_of
from sparktf.io._schema._names import columns_of
from sparktf.io._schema._profile import Profile, merge_facts, observe_values
from sparktf.scoring._serving._binding import Shaping

_MOST_MIXTURES = 30  # of dense and ragged columns


def specs(
    schema: Callable[[list[str]], pa.Schema],
    sample: Callable[[list[str]], list[pa.Array]],
    df: Any,
    shaping: Shaping,
    inputs: Selection,
    built_on: Any,
    ragged_first: bool = False,
) -> Iterator[Any]:
    """Input specs to try. Types come from the columns, and shapes from the model if it has any.

    Otherwise an array's length is left open: as a dense tensor, for which rows are grouped by
    length, or as a ragged one. The lengths of the first rows come last, for code that needs a fixed
    shape, and rows of other lengths are then an error.
    """
    present = df.columns
    if inputs is None:
        if not isinstance(built_on, Mapping) and len(present) != 1:
            raise DataError("This subclassed model does not name its inputs. Pass inputs=.")
        inputs = list(built_on) if isinstance(built_on, Mapping) else present[0]
    names = list(dict.fromkeys(column_names(inputs)))
    spelled = columns_of(df, names)
    types = dict(zip(names, schema(spelled).types, strict=True))
    arrays = [n for n in names if any(leaf.dims for leaf in plan_leaves(n, types[n], {}, None))]

    own = dict(zip(names, spelled, strict=True))
    said_ragged, said_sparse = map(column_names, (shaping.features.ragged, shaping.features.sparse))

    def of(key: str, columns: Any, known: Any) -> Any:
        name, *others = column_names(columns)
        if own[name] in said_ragged:  # whatever lengths the model was built on
            known = None
        leaves = plan_leaves(
            name, types[name], {} if own[name] in said_ragged else lengths, "float32"
        )
        if others:
            return tf.TensorSpec([None, 1 + len(others)], getattr(known, "dtype", leaves[0].dtype))
        if (sparse or own[name] in said_sparse) and arrow.is_vector(types[name]):
            return tf.SparseTensorSpec(spec_of(leaves[0], known, False).shape, leaves[0].dtype)
        found = []
        for leaf in leaves:
            if (pad := shaping.pad_of(own[name], key, leaf.keys[1:])) is not None:
                shape = spec_of(leaf, at(known, leaf.keys[1:]), False).shape
                leaf = with_padding(leaf, pad, shape[1 : 1 + len(leaf.dims)].as_list())
            is_ragged = name in as_ragged or own[name] in said_ragged
            found.append(spec_of(leaf, at(known, leaf.keys[1:]), is_ragged))
        return nest(leaves, found)[name]

    def attempts() -> Iterator[tuple[Collection[str], Profile, bool]]:
        """The ragged columns, the known lengths, and whether ML vectors are sparse."""
        some = (c for n in range(1, len(arrays)) for c in itertools.combinations(arrays, n))
        order = [arrays, []] if ragged_first or built_on is not None else [[], arrays]
        for ragged in [*order[: 2 if arrays else 1], *itertools.islice(some, _MOST_MIXTURES)]:
            yield ragged, {}, False
        seen: Profile = {}
        if arrays and built_on is None:
            for name, array in zip(names, sample(spelled), strict=False):
                facts = observe_values(array, (name,))
                merge_facts(seen, ((path, one._replace(nulls=False)) for path, one in facts))
        if any(map(arrow.is_vector, types.values())):
            yield arrays, seen, True
        if seen:
            yield arrays, seen, False

    for as_ragged, lengths, sparse in attempts():  # noqa: B007
        if isinstance(inputs, Mapping):
            yield {key: of(key, part, at(built_on, (key,))) for key, part in inputs.items()}
        elif isinstance(built_on, (list, tuple)):
            yield [of(name, name, known) for name, known in zip(names, built_on, strict=False)]
        elif isinstance(inputs, str) or not (built_on is None or isinstance(built_on, Mapping)):
            yield of(names[0], inputs, built_on)
        else:
            yield {name: of(name, name, at(built_on, (name,))) for name in names}


def at(structure: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        structure = structure.get(key) if isinstance(structure, Mapping) else None
    return structure


def spec_of(leaf: Leaf, known: Any, ragged: bool) -> Any:
    """`known` is the shape or the spec on which the model was built, if it has one."""
    if isinstance(known, tf.TypeSpec):
        known = known.shape
    dims = tuple(known[1:]) if isinstance(known, tf.TensorShape) else leaf.dims
    if leaf.pad is not None and not isinstance(known, tf.TensorShape):
        dims = lengths_of(leaf.pad)
    rank = max((depth for depth, size in enumerate(dims, 1) if size is None), default=0)
    if rank and ragged and leaf.pad is None:
        return tf.RaggedTensorSpec([None, *dims], leaf.dtype, rank)
    return tf.TensorSpec([None, *dims], leaf.dtype)

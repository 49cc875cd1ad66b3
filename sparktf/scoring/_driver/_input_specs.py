"""Driver: the specs to try for a subclassed model or a `preprocess`, which declare no inputs.

They follow from a table's columns. Without one, as for an export, they are those of training, or
else assumed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import tensorflow as tf

from sparktf._platform import arrow
from sparktf._training.step._graph import Traced
from sparktf._training.step._ids import floats_used_as_ids
from sparktf.errors import DataError
from sparktf.io._reading._rows import nest
from sparktf.io._schema._columns import Leaf, plan_leaves, with_padding
from sparktf.io._schema._features import Selection, column_names, lengths_of
from sparktf.io._schema._names import columns_of
from sparktf.io._schema._profile import Profile, merge_facts, observe_values
from sparktf.scoring._serving._binding import Shaping
from sparktf.scoring._serving._endpoint import Endpoint
from sparktf.scoring._serving._servable import ModelInput, Servable

_MOST_MIXTURES = 30  # of dense and ragged columns
_MOST_TRIES = 48


def specs_of_table(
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


def _arranged(inputs: Selection, specs: Mapping[str, Any]) -> Any:
    if isinstance(inputs, str):
        return specs[inputs]
    return {key: specs[column] for key, column in _by_key(inputs).items()}


def _by_key(inputs: Any) -> dict[str, Any]:
    return dict(inputs) if isinstance(inputs, Mapping) else {n: n for n in column_names(inputs)}


def known_specs(shaping: Shaping, inputs: Selection) -> list[Any]:
    """Specs to try, if training or an earlier use of the features has read all these columns."""
    by_key = _by_key(inputs)
    if not by_key or not all(isinstance(column, str) for column in by_key.values()):
        return []
    for specs in (shaping.trained_on, shaping.last_read):
        read = {column: shaping.specs_of(specs, column, key) for key, column in by_key.items()}
        if all(read.values()):
            break
    else:
        return []

    def of(column: str, is_ragged: bool) -> Any:
        leaves, found = [], []
        for one in read[column]:
            leaf = Leaf((column,), (column, *one.keys[1:]), one.dtype, one.dims)
            if (pad := shaping.pad_of(column, column, one.keys[1:])) is not None:
                leaf = with_padding(leaf, pad, one.dims)
            spec = spec_of(leaf, None, is_ragged)
            leaves.append(leaf)
            found.append(
                tf.SparseTensorSpec([None, *one.dims], one.dtype) if one.is_sparse else spec
            )
        return nest(leaves, found)[column]

    return [_arranged(inputs, {c: of(c, is_ragged) for c in read}) for is_ragged in (True, False)]


def assumed_specs(shaping: Shaping, inputs: Selection, takes: Sequence[ModelInput]) -> list[Any]:
    """Specs to try. First each column is like the model's input of its name, then ever fewer."""
    names = list(dict.fromkeys(column_names(inputs)))
    alike = {given.name: given for given in takes if len(given.keys) == 1}
    if len(names) == len(takes) == 1:
        alike = {names[0]: takes[0]}
    options = [_options(shaping, name, alike.get(name)) for name in names]

    def choices() -> Iterator[list[Any]]:
        for count in range(len(names) + 1):
            for places in itertools.combinations(range(len(names)), count):
                yield from map(
                    list,
                    itertools.product(
                        *(own[1:] if at in places else own[:1] for at, own in enumerate(options))
                    ),
                )

    chosen = itertools.islice(choices(), _MOST_TRIES)
    return [_arranged(inputs, dict(zip(names, specs, strict=True))) for specs in chosen]


def _options(shaping: Shaping, name: str, alike: ModelInput | None) -> list[Any]:
    features, pad = shaping.features, shaping.pad_of(name, name, ())
    fill = features.fill.get(name) if isinstance(features.fill, dict) else None
    dtypes = [*([alike.dtype] if alike else []), "float32", "int64", "string"]
    if any(isinstance(v, (str, bytes)) for v in tf.nest.flatten([fill, pad and pad.value])):
        dtypes = ["string"]
    shapes: list[tuple[int | None, ...]] = [(), (None,)]
    if alike is not None and alike.dims is not None and alike.dims != (1,):
        shapes.insert(0, alike.dims)
    if pad is not None or name in column_names(features.ragged):
        shapes = [(None,) * max(len(dims), 1) for dims in shapes[:1]]
    found = []
    for dims, dtype in itertools.product(shapes, dtypes):
        leaf = Leaf((name,), (name,), dtype, dims)
        if pad is not None:
            try:
                leaf = with_padding(leaf, pad, alike.dims if alike and alike.dims else dims)
            except DataError:
                if dtype == dtypes[0] and not pad.value:
                    raise
                continue
        if name in column_names(features.sparse):
            found.append(tf.SparseTensorSpec([None, *(dims or [None])], dtype))
        else:
            found += [spec_of(leaf, None, is_ragged) for is_ragged in (True, False)]
    return list({repr(spec): spec for spec in found}.values())


def with_integer_ids(servable: Servable) -> Any | None:
    """The specs of a function whose types were assumed, unless those are right as they are.

    A float that it turns into an integer or a text was an id, which float32 would round.
    """
    endpoint = Endpoint(servable.archive, servable.endpoint)
    places = floats_used_as_ids(Traced(endpoint.function))
    if not places:
        return None
    specs, at = [], 0
    for spec in endpoint.specs:
        count = len(tf.nest.flatten(spec, expand_composites=True))
        if places & set(range(at, at + count)):
            is_ragged = isinstance(spec, tf.RaggedTensorSpec)
            ragged = [spec.ragged_rank] if is_ragged else []
            spec = type(spec)(spec.shape, tf.int64, *ragged)
        specs.append(spec)
        at += count
    return tf.nest.pack_sequence_as(endpoint.arguments, specs)

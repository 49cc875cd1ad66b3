"""Driver: the types of the columns where there is no table to look at, as for an export."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from sparktf._training.step._graph import Traced
from sparktf._training.step._ids import floats_used_as_ids
from sparktf.errors import DataError
from sparktf.io._reading._rows import nest
from sparktf.io._schema._columns import Leaf, with_padding
from sparktf.io._schema._features import Selection, column_names
from sparktf.scoring._driver._undeclared import spec_of
from sparktf.scoring._serving._binding import Shaping
from sparktf.scoring._serving._endpoint import Endpoint
from sparktf.scoring._serving._servable import ModelInput, Servable

_MOST_TRIES = 48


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

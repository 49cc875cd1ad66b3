"""Driver: the inputs of a subclassed model, as the converter would give them for these columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import tensorflow as tf

from sparktf._platform import arrow
from sparktf.errors import DataError
from sparktf.io._reading import nest
from sparktf.io._schema import (
    Leaf,
    Profile,
    merge_facts,
    observe_values,
    plan_leaves,
    require_columns,
)
from sparktf.scoring._serving import Selection, column_names


def specs(
    schema: Callable[[list[str]], pa.Schema],
    sample: Callable[[list[str]], list[pa.Array]],
    present: list[str],
    inputs: Selection,
    built_on: Any,
) -> Iterator[Any]:
    """Input specs to try. Types come from the columns, and shapes from the model if it has any."""
    if inputs is None:
        if not isinstance(built_on, Mapping) and len(present) != 1:
            raise DataError("This subclassed model does not name its inputs. Pass inputs=.")
        inputs = list(built_on) if isinstance(built_on, Mapping) else present[0]
    names = list(dict.fromkeys(column_names(inputs)))
    require_columns(names, present)
    types = dict(zip(names, schema(names).types, strict=True))
    lengths: Profile = {}
    if built_on is None:
        for name, array in zip(names, sample(names), strict=False):
            seen = observe_values(array, (name,))
            merge_facts(lengths, ((path, s._replace(nulls=False)) for path, s in seen))

    def of(columns: Any, known: Any, ragged: bool) -> Any:
        name, *others = column_names(columns)
        leaves = plan_leaves(name, types[name], lengths, "float32")
        if others:
            return tf.TensorSpec([None, 1 + len(others)], getattr(known, "dtype", leaves[0].dtype))
        if sparse and arrow.is_vector(types[name]):
            return tf.SparseTensorSpec(_spec(leaves[0], known, False).shape, leaves[0].dtype)
        return nest(leaves, [_spec(leaf, _at(known, leaf.keys[1:]), ragged) for leaf in leaves])[
            name
        ]

    has_vectors = any(map(arrow.is_vector, types.values()))
    for ragged, sparse in [(True, False), (False, False), *[(True, True)] * has_vectors]:  # noqa: B007
        if isinstance(inputs, Mapping):
            yield {key: of(part, _at(built_on, (key,)), ragged) for key, part in inputs.items()}
        elif isinstance(built_on, (list, tuple)):
            yield [of(name, known, ragged) for name, known in zip(names, built_on, strict=False)]
        elif isinstance(inputs, str) or not (built_on is None or isinstance(built_on, Mapping)):
            yield of(inputs, built_on, ragged)
        else:
            yield {name: of(name, _at(built_on, (name,)), ragged) for name in names}


def _at(structure: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        structure = structure.get(key) if isinstance(structure, Mapping) else None
    return structure


def _spec(leaf: Leaf, known: Any, ragged: bool) -> Any:
    if isinstance(known, tf.TypeSpec):
        known = known.shape
    dims = tuple(known[1:]) if isinstance(known, tf.TensorShape) else leaf.dims
    rank = max((at for at, size in enumerate(dims, 1) if size is None), default=0)
    if rank and ragged:
        return tf.RaggedTensorSpec([None, *dims], leaf.dtype, rank)
    return tf.TensorSpec([None, *dims], leaf.dtype)

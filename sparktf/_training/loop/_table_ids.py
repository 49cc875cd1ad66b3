"""Child process: what the model, the dataset and the vocabularies say of each table's ids."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import tensorflow as tf

from sparktf import _context
from sparktf._checkpoints import (
    Encoded,
    Ids,
    Numbering,
    TableIds,
    describe_weights,
    numeric_variables,
)
from sparktf._compat import KerasFlavour, Model
from sparktf._training.step import Lookup, TableUse, arguments_returned, component_specs, lookups_of
from sparktf._training.strategy import beyond_table
from sparktf.errors import DataError
from sparktf.io._reading import converter_datasets, pipeline_stages
from sparktf.io._schema import Leaf, ValueFacts

_SPARE_ROWS = 2  # that users add to a vocabulary's length, for padding or from habit
_KEEPS_ROWS = ("Prefetch", "Options", "Repeat", "Shuffle", "Cache", "AssertCardinality")


def require_ids_in_range(
    keras: KerasFlavour, model: Model, uses: Sequence[TableUse], dataset: tf.data.Dataset
) -> None:
    """Where a column reaches a table unchanged. Any other id is checked when a step meets it."""
    uses = [use for use in uses if use.argument is not None]
    columns = _columns(dataset) if uses else {}
    for use in (use for use in uses if use.argument in columns):
        (leaf, facts), rows = columns[use.argument or 0], use.table.shape[0]
        if facts.highest is not None and facts.highest >= rows:
            weights = describe_weights(keras, model, {})
            pairs = zip(numeric_variables(keras.weights(model)), weights, strict=True)
            name = next((w["layer"] for v, w in pairs if v is use.table), use.table.name)
            rest = beyond_table(name, rows)
            raise DataError(f"Column {leaf.path[0]!r} holds the id {facts.highest}, which {rest}")


def _columns(dataset: tf.data.Dataset) -> dict[int, tuple[Leaf, ValueFacts]]:
    """For the components of a batch that are a converter's column, row for row."""
    kind = type(dataset).__name__.strip("_").removesuffix("Dataset")
    specs = tf.nest.flatten(dataset.element_spec)
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs) or len(
        component_specs(dataset.element_spec)
    ) != len(specs):
        return {}
    if kind == "Shard" and getattr(dataset, "leaves", None):
        profile = dataset.epochs.shares[0].reader.arguments[0].profile
        return {
            at: (leaf, profile.get(leaf.path, ValueFacts()))
            for at, leaf in enumerate(dataset.leaves)
        }
    if kind in _KEEPS_ROWS:
        return _columns(dataset._inputs()[0])
    if kind not in ("Map", "ParallelMap") or not (given := _columns(dataset._inputs()[0])):
        return {}
    returned = arguments_returned(dataset._functions()[0].function)
    return {at: given[source] for at, source in enumerate(returned) if source in given}


def ids_of_tables(
    keras: KerasFlavour, model: Model, uses: Sequence[TableUse], dataset: tf.data.Dataset
) -> dict[int, TableIds]:
    by_table: dict[int, list[TableUse]] = collections.defaultdict(list)
    for use in uses:
        by_table[id(use.table)].append(use)
    for layer in keras.layers(model) if model.run_eagerly else ():  # there is no trace to look at
        if isinstance(layer, keras.api.layers.Embedding):
            table = keras.weights(layer)[0]
            by_table[id(table)] = [TableUse(table, [], True, None)]
    exported: dict[int, Ids | None] = {}

    def ids(lookups: Sequence[Lookup]) -> list[Ids]:
        for lookup in lookups:
            if id(lookup.handle) not in exported:
                exported[id(lookup.handle)] = _exported(lookup)
        return [found for lookup in lookups if (found := exported[id(lookup.handle)])]

    found, others = {}, None
    for key, own in by_table.items():
        inner = ids([lookup for use in own for lookup in use.lookups])
        is_direct, is_inner = all(use.is_direct for use in own), all(use.lookups for use in own)
        if is_direct and is_inner and len({one.fingerprint for one in inner}) == 1:
            found[key] = TableIds(inner[0])
            continue
        if others is None and not is_inner:
            others = [*ids(list(_other_lookups(keras, model, dataset))), *_vocabularies(dataset)]
        sizes = [uses[0].table.shape[0] for uses in by_table.values()]
        outer = [] if is_inner else _likely(others or [], own[0].table.shape[0], sizes)
        found[key] = TableIds(None, [*inner, *outer], not is_direct)
    return found


def _exported(lookup: Lookup) -> Ids | None:
    """None unless it gives the numbers of rows."""
    if not lookup.values.is_integer:
        return None
    keys, values = tf.raw_ops.LookupTableExportV2(
        table_handle=lookup.handle, Tkeys=lookup.keys, Tvalues=lookup.values
    )
    if keys.shape.rank != 1 or values.shape.rank != 1 or tf.reduce_any(values < 0):
        return None
    kind = pa.large_binary() if lookup.keys == tf.string else None
    return Ids(pa.array(values.numpy()), pa.array(keys.numpy(), kind))


def _other_lookups(keras: KerasFlavour, model: Model, dataset: tf.data.Dataset) -> Iterator[Lookup]:
    for stage in pipeline_stages(dataset, into_origins=False):
        for wrapped in stage._functions():
            yield from lookups_of(wrapped.function)
    for layer in keras.layers(model) if model.run_eagerly else ():
        table: Any = getattr(layer, "lookup_table", None)
        if hasattr(table, "resource_handle"):
            yield Lookup(table.resource_handle, table.key_dtype, table.value_dtype)


def _vocabularies(dataset: tf.data.Dataset) -> Iterator[Numbering]:
    for read in _context.vocabularies:
        table = read()
        yield Ids(table["index"], table["value"])
    for origin in (origin for origin in converter_datasets(dataset) if origin.epochs):
        source, _, leaves, _ = origin.epochs.shares[0].reader.arguments
        for name in dict.fromkeys(leaf.path[0] for leaf in leaves):
            if lineage := source.profile.get((name,), ValueFacts()).lineage:
                yield Encoded(lineage)


def _likely(numberings: Sequence[Numbering], rows: int, sizes: Sequence[int]) -> list[Numbering]:
    """Those as long as the table. A table with room to grow may have any that fits no other."""

    def fits(numbering: Numbering, size: int) -> bool:
        return 0 <= size - numbering.size <= _SPARE_ROWS

    return [one for one in numberings if fits(one, rows)] or [
        one for one in numberings if one.size <= rows and not any(fits(one, n) for n in sizes)
    ]

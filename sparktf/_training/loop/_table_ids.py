"""Child process: which ids index each weight, followed from the data through pipeline and step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from sparktf import _context
from sparktf._checkpoints._model_spec import ModelSpec
from sparktf._checkpoints._numberings import UNKNOWN, Encoded, Ids, ModelIds, Numbering, WeightIds
from sparktf._checkpoints._variables import HashTable, handles_of, numeric_variables
from sparktf._compat._flavour import KerasFlavour, Model
from sparktf._training.loop._pipelines import KEEPS_ELEMENTS, MAPS, kind_of, leaf_specs
from sparktf._training.step._graph import Traced
from sparktf._training.step._ids import (
    IdFacts,
    IdFlow,
    arguments_returned,
    ids_of,
    joined,
    table_uses,
)
from sparktf._training.step._layout import component_specs
from sparktf._training.workers._shards import beyond_table
from sparktf.errors import DataError
from sparktf.io._reading._pipeline import converter_datasets, pipeline_stages
from sparktf.io._schema._columns import Leaf
from sparktf.io._schema._feature_specs import indirect, note_on
from sparktf.io._schema._profile import ValueFacts

_KEEPS_ROWS = ("Prefetch", "Options", "Repeat", "Shuffle", "Cache", "AssertCardinality")
_KEEPS_LEAVES = (
    *KEEPS_ELEMENTS,
    *("Batch", "ParallelBatch", "PaddedBatch", "Unbatch", "Rebatch", "Shard", "Concatenate"),
)


def require_ids_in_range(
    keras: KerasFlavour, model: Model, traced: Traced | None, dataset: tf.data.Dataset
) -> None:
    """Where a column reaches a table unchanged. Any other id is checked when a step meets it."""
    uses = [use for use in (table_uses(traced) if traced else ()) if use.argument is not None]
    columns = _columns(dataset) if uses else {}
    for at, weight in enumerate(numeric_variables(keras.weights(model)) if columns else ()):
        for use in uses:
            if use.argument in columns and any(use.table is h for h in handles_of(weight)):
                (leaf, facts), rows = columns[use.argument or 0], weight.shape[0]
                if facts.highest is not None and facts.highest >= rows:
                    name = ModelSpec.of(keras, model).weights[at].facts["layer"]
                    raise DataError(
                        f"Column {leaf.path[0]!r} holds the id {facts.highest}, which "
                        + beyond_table(name, rows)
                    )


def require_unknown_padding(traced: Traced | None, dataset: tf.data.Dataset) -> None:
    """Refuse a padding value that a lookup, in the pipeline or the step, knows as an id."""
    if traced and any(leaf.pad for origin in converter_datasets(dataset) for leaf in origin.leaves):
        IdFlow(traced, _argument_facts(traced, dataset))


def note_features(model: Model, dataset: tf.data.Dataset) -> None:
    """Note on the model how its features were read, so that scoring can read them alike."""
    found = [o.feature_specs for o in converter_datasets(dataset) if o.feature_specs is not None]
    if len(found) > 1:
        note_on(model, indirect(found))
    elif found:
        kinds = set(map(kind_of, pipeline_stages(dataset, into_origins=False)))
        is_unchanged = kinds <= {"Converter", *KEEPS_ELEMENTS}
        direct = [] if is_unchanged else [leaf.keys for leaf, _ in _columns(dataset).values()]
        tensors = [
            replace(one, is_direct=is_unchanged or one.keys in direct) for one in found[0].tensors
        ]
        note_on(model, replace(found[0], tensors=tuple(tensors)))


def _columns(dataset: tf.data.Dataset) -> dict[int, tuple[Leaf, ValueFacts]]:
    """For the components of a batch that are a converter's column, row for row."""
    kind = kind_of(dataset)
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return {}
    if kind == "Converter" and dataset.leaves:
        return {at: (leaf, _facts(dataset, leaf.path)) for at, leaf in enumerate(dataset.leaves)}
    if kind in _KEEPS_ROWS:
        return _columns(dataset._inputs()[0])
    if kind not in MAPS or not (given := _columns(dataset._inputs()[0])):
        return {}
    returned = arguments_returned(Traced(dataset._functions()[0].function))
    return {at: given[source] for at, source in enumerate(returned) if source in given}


def _facts(origin: Any, path: tuple[str, ...]) -> ValueFacts:
    return origin.epochs.shares[0].reader.arguments[0].profile.get(path, ValueFacts())


def _unknown(spec: tf.TypeSpec) -> IdFacts:
    is_id = getattr(spec, "dtype", None) in (tf.int32, tf.int64)
    return IdFacts(frozenset([UNKNOWN] if is_id else []))


def _leaf_facts(dataset: tf.data.Dataset) -> list[IdFacts]:
    """For each tensor of the dataset's elements."""
    kind, specs = kind_of(dataset), leaf_specs(dataset)
    if kind == "Converter":
        found = list(map(_unknown, specs))
        for at, leaf in enumerate(dataset.leaves):
            if lineage := _facts(dataset, leaf.path[:1]).lineage:
                found[at] = IdFacts(frozenset([Encoded(lineage)]))
            if leaf.pad is not None:
                found[at] = found[at]._replace(padding=frozenset([(leaf.path[0], leaf.pad.value)]))
        return found
    inputs = [_leaf_facts(source) for source in dataset._inputs()]
    functions = [Traced(wrapped.function) for wrapped in dataset._functions()]
    if kind in MAPS:
        return IdFlow(functions[0], inputs[0]).outputs
    if kind in _KEEPS_LEAVES:
        return list(map(joined, zip(*inputs, strict=True)))
    if kind == "Zip":
        return [facts for source in inputs for facts in source]
    # Any other stage may put whatever it is given, or looks up, into any tensor.
    anything = joined([IdFacts(), *(facts for source in inputs for facts in source)])
    anything = anything._replace(padding=frozenset())  # which is refused only where it is certain
    for traced in functions:
        anything = joined([anything, *IdFlow(traced, [anything] * len(traced.given)).outputs])
    return [joined([anything, _unknown(spec)]) for spec in specs]


def _argument_facts(traced: Traced, dataset: tf.data.Dataset) -> list[IdFacts]:
    """A step takes a ragged or a sparse tensor in parts, of which one has its values."""
    found: list[IdFacts] = []
    for spec, facts in zip(leaf_specs(dataset), _leaf_facts(dataset), strict=True):
        parts = [IdFacts()] * len(component_specs(spec))
        if isinstance(spec, tf.SparseTensorSpec):  # its indices may be ids too
            parts[1:3] = [IdFacts(facts.places), IdFacts(facts.values)]
        else:
            parts[-1] = facts
        found += parts
    if [op.dtypes[0] for op in traced.given] != [
        s.dtype for s in component_specs(leaf_specs(dataset))
    ]:
        return [joined(found)._replace(padding=frozenset())] * len(traced.given)
    return found


def ids_of_model(
    keras: KerasFlavour, model: Model, traced: Traced | None, dataset: tf.data.Dataset
) -> ModelIds:
    """A model that runs eagerly has no trace, so any of its vocabularies may index any weight."""
    vocabularies: list[Numbering] = [
        Ids(table["index"], table["value"]) for table in (read() for read in _context.vocabularies)
    ]
    layers = keras.layers(model)
    embeddings = [x for x in layers if isinstance(x, keras.api.layers.Embedding)]
    tables = {id(weight) for layer in embeddings for weight in keras.weights(layer)[:1]}
    outside = joined(_leaf_facts(dataset))
    indexed, uses = {}, []
    if traced is None:
        held: list[Any] = [getattr(layer, "lookup_table", None) for layer in layers]
        held = [table for table in held if hasattr(table, "resource_handle")]
        lookups = [ids_of(HashTable(t.resource_handle, t.key_dtype, t.value_dtype)) for t in held]
        vocabularies += [*filter(None, lookups), *(outside.values | outside.places) - {UNKNOWN}]
    else:
        indexed, uses = IdFlow(traced, _argument_facts(traced, dataset)).indexed, table_uses(traced)
    before_step = {one.fingerprint for one in outside.values | outside.places}
    weights = {}
    for weight in numeric_variables(keras.weights(model)):
        handles = set(map(id, handles_of(weight)))
        own = [use for use in uses if id(use.table) in handles]
        found = {one for handle in handles for one in indexed.get(handle, ())}
        is_table, longest = bool(own) or id(weight) in tables, max([0, *filter(None, weight.shape)])
        # An axis that is shorter than a vocabulary has no place for each of its ids.
        known = _distinct(one for one in found - {UNKNOWN} if is_table or one.size <= longest)
        is_unknown = UNKNOWN in found or (is_table and not known) or traced is None
        possible = [one for one in vocabularies if is_unknown and one.size <= longest]
        is_direct = all(use.is_direct for use in own)
        lookup = known[0] if own and is_direct and len(known) == 1 and not is_unknown else None
        is_models = isinstance(lookup, Ids) and lookup.fingerprint not in before_step
        weights[id(weight)] = WeightIds(
            known, possible, is_table, not is_direct, lookup if is_models else None
        )
    every = [*vocabularies, *(one for found in indexed.values() for one in found - {UNKNOWN})]
    return ModelIds(weights, _distinct(every))


def note_numberings(
    keras: KerasFlavour, model: Model, ids: Callable[[], ModelIds], dataset: tf.data.Dataset
) -> None:
    """Note on each Embedding how its ids were numbered outside the model, for `embeddings`."""
    layers = [
        x for x in keras.layers(model) if isinstance(x, keras.api.layers.Embedding) and x.built
    ]
    if layers and joined(_leaf_facts(dataset)).values - {UNKNOWN}:
        for layer in layers:
            known = ids().of(keras.weights(layer)[0]).known
            vars(layer)["sparktf_numberings"] = " ".join(one.fingerprint for one in known)


def _distinct(numberings: Iterable[Numbering]) -> Sequence[Any]:
    return list({one.fingerprint: one for one in numberings}.values())

"""Driver: any model and its `Features` as a `Binding`, for every way to score or export it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import tensorflow as tf
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparktf._platform import arrow, devices
from sparktf._training.step._graph import Traced
from sparktf._training.step._ids import IdFacts, IdFlow, joined
from sparktf.errors import DataError
from sparktf.io._schema._columns import STRING, require_supported
from sparktf.io._schema._feature_specs import FeatureSpecs, TensorSpec, noted_on
from sparktf.io._schema._features import Features, Selection, column_names, respelled
from sparktf.io._schema._names import columns_of, find_columns, ignores_case
from sparktf.scoring._driver import _input_specs, _preprocess, _tracing
from sparktf.scoring._driver._files import FileRows
from sparktf.scoring._driver._frames import sample_of, schema_of
from sparktf.scoring._serving._binding import Binding, Shaping
from sparktf.scoring._serving._endpoint import Endpoint
from sparktf.scoring._serving._feeding import Feed
from sparktf.scoring._serving._servable import Servable

Table = DataFrame | FileRows


def prepare(
    df: Table | None, model: Any, features: Features, may_read: bool = True, /, **loading: Any
) -> Binding:
    """Without `df`, the columns' types are those of training, or else assumed."""
    given = features
    if df is not None:
        features = respelled(features, functools.partial(columns_of, df))
    if (stored := _of_stage(model)) is not None:
        if features == Features(fill=features.fill):
            fill = stored.features.fill if features.fill is None else features.fill
            features = replace(stored.features, fill=fill)
            find = list if df is None else functools.partial(columns_of, df)
            return stored.with_features(respelled(features, find))
        model = stored.model
    model = _tracing.opened(model, **loading)
    trained_on = model.trained_on if isinstance(model, Servable) else noted_on(model)
    fn, plain = features.preprocess, replace(features, preprocess=None)
    shaping = Shaping(plain, fn is not None, trained_on, given._last_read)
    if fn is None:
        return Binding(_tracing.to_servable(model, _model_specs(df, shaping)), None, shaping)
    if df is None:
        inputs = shaping.columns
        servable, first, used = _preprocessed_without_table(fn, model, shaping, inputs)
    else:
        inputs, choices = _choices(df, shaping, may_read)
        servable, first, used = _preprocess.with_preprocessing(fn, choices, model)
        inputs = inputs if features.columns or not isinstance(used, Mapping) else None
    if isinstance(inputs, str):  # `first` takes the column itself, or the fields of it
        own = [
            (inputs, *one.keys) if isinstance(used, Mapping) else (inputs,) for one in first.inputs
        ]
        named = [replace(one, keys=keys) for one, keys in zip(first.inputs, own, strict=True)]
        first = replace(first, inputs=tuple(named))
    else:
        inputs = {n: inputs[n] if isinstance(inputs, Mapping) else n for n in used}
    if df is not None and shaping.last_read is None:
        tensors = [TensorSpec(i.keys, i.dtype, i.dims or (), None, i.sparse) for i in first.inputs]
        vars(given)["_last_read"] = FeatureSpecs(given.columns, tuple(tensors))
    return Binding(servable, first, shaping).with_features(replace(plain, columns=inputs))


def _of_stage(model: Any) -> Binding | None:
    stages = model.stages if type(model).__name__ == "PipelineModel" else [model]
    if len(stages) != 1:
        raise TypeError(
            f"This pipeline has the stages {[type(one).__name__ for one in stages]}, and Spark's "
            "own run only in its transform(). Move their work into the model or its Features, or "
            "pass the KerasModel alone."
        )
    if type(stages[0]).__name__ == "KerasEstimator":
        raise TypeError("This estimator is not fitted. Pass the KerasModel that its fit returns.")
    return stages[0]._bound() if hasattr(type(stages[0]), "_bound") else None


def _model_specs(df: Table | None, shaping: Shaping) -> _tracing.Specs | None:
    """For a model that declares no inputs: from the shapes it was built on, the specs to try."""
    inputs, trained_on = shaping.features.columns, shaping.trained_on
    if df is not None:
        schema, sample = functools.partial(schema_of, df), functools.partial(sample_of, df)
        return functools.partial(_input_specs.specs_of_table, schema, sample, df, shaping, inputs)
    if trained_on is not None and not all(one.is_direct for one in trained_on.tensors):
        return None
    known = _input_specs.known_specs(shaping, shaping.columns)
    return (lambda built_on: known) if known else None


def _choices(df: Table, shaping: Shaping, may_read: bool) -> tuple[Selection, list[list[Any]]]:
    """The last choice of columns that `preprocess` may take, and the specs to try for each."""

    def sample(names: Sequence[str]) -> list[pa.Array]:
        has_lengths = any(map(pa.types.is_nested, map(arrow.plain_type, schema(names).types)))
        return sample_of(df, names) if may_read and has_lengths else []

    schema, choices = functools.partial(schema_of, df), [shaping.features.columns]
    if choices[0] is None:
        usable = _with_tensors(df)
        choices = [usable, *usable] if len(usable) == 1 else [usable]
    specs = (
        _input_specs.specs_of_table(schema, sample, df, shaping, one, None, True) for one in choices
    )
    return choices[-1], list(map(list, specs))


def _with_tensors(df: Table) -> list[str]:
    found, ignore_case = [], ignores_case(df)
    for field in df.schema:
        with contextlib.suppress(DataError):
            require_supported(T.StructType([field]), ignore_case)
            found.append(field.name)
    return found


def _preprocessed_without_table(
    fn: Any, model: Any, shaping: Shaping, inputs: Selection
) -> tuple[Servable, Servable, Any]:
    if inputs is None:
        raise ValueError("With preprocess, the Features must name their columns here.")
    if known := _input_specs.known_specs(shaping, inputs):
        return _preprocess.with_preprocessing(fn, [[specs] for specs in known], model)
    assumed = _input_specs.assumed_specs(shaping, inputs, _tracing.declared_inputs(model))
    try:
        servable, first, used = _preprocess.with_preprocessing(fn, [[s] for s in assumed], model)
        if (specs := _input_specs.with_integer_ids(first)) is not None:
            servable, first, used = _preprocess.with_preprocessing(fn, [[specs]], model)
    except DataError as error:
        raise DataError(
            f"{error}\nThe types of the columns had to be assumed. Pass like=, a DataFrame that "
            "has them."
        ) from error
    logging.getLogger("sparktf").warning(
        "The columns are taken to be %s. If they are not, pass like=, a DataFrame that has them.",
        ", ".join(map(str, first.inputs)),
    )
    guessed = tuple(replace(one, guessed=True) for one in first.inputs)
    return servable, replace(first, inputs=guessed), used


def feeds_without_table(
    binding: Binding, given: Selection, ignore_case: bool
) -> tuple[list[str], list[Feed]]:
    """The columns that the Features name, or else the model's inputs, and the feeds from them."""
    features, first = binding.features, binding.first
    names = list(dict.fromkeys(column_names(given or features.columns))) or first.names

    def find(wanted: list[str]) -> list[str]:
        return find_columns(wanted, names, ignore_case)

    # The UDF matches a fill to the names of the columns that it is called with.
    features = replace(respelled(replace(features, fill=None), find), fill=features.fill)
    read, feeds = binding.with_features(features).feeds(names, ignore_case)
    require_unknown_padding(binding, read, feeds)
    places = [names.index(name) for name in read]
    return names, [replace(f, columns=tuple(places[at] for at in f.columns)) for f in feeds]


@devices.sparing_gpu_memory()
def require_unknown_padding(binding: Binding, names: Sequence[str], feeds: Sequence[Feed]) -> None:
    """Refuse a padding value that a lookup, in `preprocess` or the model, knows as an id."""
    if not any(feed.pad for feed in feeds):
        return
    facts = []
    for feed in feeds:
        value = feed.pad and (feed.pad.value or ("" if feed.input.dtype == STRING else 0))
        padding = [(names[feed.columns[0]], value)] if feed.pad else []
        facts.append(IdFacts(padding=frozenset(padding)))
    for servable in filter(None, (binding.preprocess, binding.model)):
        endpoint = Endpoint(servable.archive, servable.endpoint)
        pairs = zip(facts, endpoint.specs, strict=True)
        given = [one for one, spec in pairs for _ in tf.nest.flatten(spec, expand_composites=True)]
        outputs = iter(IdFlow(Traced(endpoint.function), given).outputs)
        facts = [
            joined([next(outputs) for _ in tf.nest.flatten(output, expand_composites=True)])
            for output in tf.nest.flatten(endpoint.function.structured_outputs)
        ]

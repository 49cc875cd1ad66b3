"""Driver: a fitted stage's model and features as bytes that hold no Python (docs/formats.md)."""

from __future__ import annotations

from dataclasses import asdict, replace

import pyarrow as pa
from pyspark.sql import DataFrame

from sparktf._platform import arrow
from sparktf.io._schema._features import Features, Pad, column_names
from sparktf.io._schema._names import columns_of
from sparktf.scoring._serving._binding import Binding, Shaping
from sparktf.scoring._serving._servable import Servable, member_of, with_members

_FEATURES, _PREPROCESS = "sparktf-features.arrow", "sparktf-preprocess.zip"


def of_own_columns(binding: Binding, df: DataFrame) -> Binding:
    """Without what its features say of other columns, such as the label, which scoring may lack."""
    features = binding.features
    own, fill = columns_of(df, column_names(features.columns)), features.fill
    return binding.with_features(
        Features(
            features.columns,
            {name: fill[name] for name in fill if name in own} if isinstance(fill, dict) else fill,
            {name: pad for name, pad in features.pad.items() if name in own},
            [name for name in column_names(features.ragged) if name in own],
        )
    )


def to_bytes(binding: Binding) -> bytes:
    features, first = binding.features, binding.preprocess
    row = {
        "columns": features.columns,
        "fill": features.fill,
        "pad": {name: asdict(pad) for name, pad in features.pad.items()},
        "ragged": features.ragged,
        "preprocess": first
        and {"keys": [one.keys for one in first.inputs], "batch": first.fixed_batch},
    }
    members = {_FEATURES: arrow.serialize(pa.Table.from_pylist([row])).to_pybytes()}
    if first is not None:
        members[_PREPROCESS] = first.archive
    archive = binding.model.archive
    return archive if member_of(archive, _FEATURES) else with_members(archive, members)


def from_bytes(data: bytes) -> Binding:
    """Versions 1 and 2 have the SavedModel alone."""
    from sparktf.scoring._serving._endpoint import (
        OWN_ENDPOINT,
        Endpoint,
        describe_archive,
        describe_inputs,
    )

    model, features, first = describe_archive(data, OWN_ENDPOINT), Features(), None
    if (stored := member_of(data, _FEATURES)) is not None:
        (row,) = arrow.deserialize(stored).to_pylist()
        pad = {name: Pad(**values) for name, values in row["pad"].items()}
        features = Features(row["columns"], row["fill"], pad, row["ragged"])
        if (archive := member_of(data, _PREPROCESS)) is not None:
            found = describe_inputs(Endpoint(archive, OWN_ENDPOINT).arguments)
            pairs = zip(found, row["preprocess"]["keys"], strict=True)
            inputs = tuple(replace(one, keys=tuple(keys)) for one, keys in pairs)
            first = Servable(archive, OWN_ENDPOINT, inputs, (), row["preprocess"]["batch"])
    return Binding(model, first, Shaping(features, first is not None, model.trained_on))

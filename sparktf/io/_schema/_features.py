"""Any process: `Features` and `Pad`, which say how columns become a model's inputs."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktf._checks import whole_number
from sparktf._platform import arrow, manifests

#: A name or a list of names. In scoring, also `{model input: column or columns}`.
Selection = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
_PICKLE_VERSION = 1


@dataclass(frozen=True)
class Pad:
    """How the arrays of a column are brought to one length.

    Args:
        length: A number, or one for each level of nested arrays. None is the longest in the
            training data.
        value: What is added. For strings, 0 stands for the empty one. For ids that a lookup
            layer reads, pass `vocabulary.unknown`.
        side: "right" or "left".
        truncate: Drop entries of a longer array on that same side, so that "left" keeps the
            latest. Otherwise a longer array is an error.
    """

    length: int | Sequence[int] | None = None
    value: float | str = 0
    side: str = "right"
    truncate: bool = False

    __module__ = "sparktf.io"  # as pickles name it

    def __post_init__(self) -> None:
        if isinstance(self.length, Sequence) and not isinstance(self.length, str):
            vars(self)["length"] = tuple(whole_number("pad", n, 0) for n in self.length)
        elif self.length is not None:
            vars(self)["length"] = whole_number("pad", self.length)
        if isinstance(self.value, np.generic):
            vars(self)["value"] = self.value.item()
        if not isinstance(self.value, (int, float, str)):
            raise TypeError(f"Pad's value must be a number or a string, not {self.value!r}.")
        if self.side not in ("left", "right"):
            raise ValueError(f'side must be "left" or "right", not {self.side!r}.')
        if not isinstance(self.truncate, bool):
            raise TypeError(f"truncate must be True or False, not {self.truncate!r}.")
        if self.truncate and self.length is None:
            raise ValueError("truncate=True needs a length.")


def lengths_of(pad: Pad) -> tuple[int, ...]:
    """Those that are given, outermost first."""
    return (pad.length,) if isinstance(pad.length, int) else tuple(pad.length or ())


@dataclass(frozen=True)
class Features:
    """How columns become a model's inputs, said once for training, scoring and export.

    Args:
        columns: A name gives a tensor, and a list gives a dict. By default they are all columns
            but the label in training, and those that the model names in scoring.
        fill: What stands in for nulls, by column. Or one number, for all numeric ones.
        pad: A `Pad` or a length, by column, for arrays that the model takes dense.
        ragged: Array columns to give as ragged tensors even where all lengths agree.
        sparse: Columns of ML vectors to give as `tf.SparseTensor`.
        preprocess: A TensorFlow function from a batch of these tensors to the model's inputs.
    """

    columns: Selection = None
    fill: Any = None
    pad: Any = None
    ragged: str | Sequence[str] | None = None
    sparse: str | Sequence[str] | None = None
    preprocess: Callable[..., Any] | None = None

    __module__ = "sparktf.io"  # as pickles name it
    _last_read = None  # the FeatureSpecs of its last use, from which `export` takes types

    def __post_init__(self) -> None:
        column_names(self.columns)
        fill, pad = self.fill, {} if self.pad is None else self.pad
        if not (fill is None or isinstance(fill, (Mapping, numbers.Real))):
            raise TypeError(f"fill must be a number or {{column: value}}, not {fill!r}.")
        if not isinstance(pad, Mapping):
            raise TypeError(f"pad must be {{column: a length or a Pad}}, not {pad!r}.")
        if self.preprocess is not None and not callable(self.preprocess):
            raise TypeError(f"preprocess must be a function, not {type(self.preprocess).__name__}.")
        vars(self).update(
            fill=dict(fill) if isinstance(fill, Mapping) else fill,
            pad={name: one if isinstance(one, Pad) else Pad(one) for name, one in pad.items()},
            ragged=column_names(self.ragged),
            sparse=column_names(self.sparse),
        )
        for name in set(column_names(self.sparse)) & {*pad, *column_names(self.ragged)}:
            raise ValueError(f"Column {name!r} cannot be both sparse and ragged or padded.")

    def __getstate__(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        pad = {name: asdict(one) for name, one in self.pad.items()}
        return {**values, "pad": pad, "version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        manifests.require_version(state.pop("version"), _PICKLE_VERSION, "Pickled Features")
        pad = {name: Pad(**one) for name, one in state.pop("pad").items()}
        Features.__init__(self, **state, pad=pad)


def column_names(selection: Selection) -> list[str]:
    if isinstance(selection, Mapping):
        return [name for part in selection.values() for name in column_names(part)]
    if selection is None or isinstance(selection, str):
        return [] if selection is None else [selection]
    if not hasattr(selection, "__len__") or not all(isinstance(n, str) for n in selection):
        raise TypeError(f"Columns are given as a name or a list of names, not {selection!r}.")
    return list(selection)


def features_of(given: Features | Selection, **keywords: Any) -> Features:
    """From `Features` or its short form. Keywords may add to the former, and not contradict it."""
    if not isinstance(given, Features):
        return Features(given, **keywords)
    more, changes = Features(**keywords), {}
    for key in keywords:
        own, other = getattr(given, key), getattr(more, key)
        if other in (None, {}, []):
            continue
        if own in (None, {}, []):
            changes[key] = other
        elif isinstance(own, list):
            changes[key] = own + other
        elif isinstance(own, dict) and isinstance(other, dict) and own.keys().isdisjoint(other):
            changes[key] = own | other
        else:
            raise ValueError(f"Both the Features and {key}= say this. Keep it in the Features.")
    return replace(given, **changes) if changes else given


def respelled(features: Features, find: Callable[[list[str]], list[str]]) -> Features:
    """With the columns of its options as a table spells them. `find` refuses an unknown one."""

    def by_column(given: Any) -> Any:
        is_dict = isinstance(given, dict)
        return dict(zip(find(list(given)), given.values(), strict=True)) if is_dict else given

    return replace(
        features,
        fill=by_column(features.fill),
        pad=by_column(features.pad),
        ragged=find(column_names(features.ragged)),
        sparse=find(column_names(features.sparse)),
    )


def fills_of(fill: Any, types: Mapping[str, pa.DataType]) -> dict[str, Any]:
    """By column. One number stands for those of these columns that hold nothing but numbers."""
    if fill is None or isinstance(fill, Mapping):
        return dict(fill or {})
    return {name: fill for name, kind in types.items() if is_numeric(kind)}


def is_numeric(kind: pa.DataType) -> bool:
    kind = arrow.plain_type(kind)
    if arrow.is_sequence(kind):
        return is_numeric(arrow.item_type(kind))
    if pa.types.is_struct(kind):
        return all(is_numeric(field.type) for field in kind)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)

"""Any process: a model together with its `Features`, and the feeds that follow from both."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from sparktf.errors import DataError
from sparktf.io._schema._feature_specs import FeatureSpecs, TensorSpec
from sparktf.io._schema._features import Features, Pad, Selection, column_names, lengths_of
from sparktf.scoring._serving._feeding import Feed, feeds_by_name
from sparktf.scoring._serving._servable import Servable


@dataclass(frozen=True)
class Shaping:
    """Decides each column's padding, from what the user says and what training noted.

    A column is also known by its `key`, which is the name of the input that it feeds.
    """

    features: Features  # without their function, which need not pickle
    is_preprocessed: bool
    trained_on: FeatureSpecs | None
    last_read: FeatureSpecs | None = None  # by these features, on the driver

    def __post_init__(self) -> None:
        if self.trained_on and self.trained_on.is_preprocessed and not self.is_preprocessed:
            raise DataError(
                "The model was trained on Features that have preprocess=. Pass those as inputs=. "
                "If the columns are prepared already, pass preprocess=lambda x: x."
            )

    @property
    def columns(self) -> Selection:
        """Those of the features, or else those of training."""
        return self.features.columns or (self.trained_on.columns if self.trained_on else None)

    def specs_of(self, specs: FeatureSpecs | None, column: str, key: str) -> list[TensorSpec]:
        if specs is None:
            return []
        is_sole = isinstance(specs.columns, str) and len(column_names(self.features.columns)) < 2
        sole = list(specs.tensors) if is_sole else []
        return specs.of_column(key) or specs.of_column(column) or sole

    def _spec(
        self, specs: FeatureSpecs | None, column: str, key: str, fields: tuple[str, ...]
    ) -> TensorSpec | None:
        found = self.specs_of(specs, column, key)
        return next((one for one in found if one.keys[1:] == fields), None)

    def pad_of(self, column: str, key: str, fields: tuple[str, ...]) -> Pad | None:
        given, spec = (
            self.features.pad.get(column),
            self._spec(self.trained_on, column, key, fields),
        )
        if spec is None or spec.pad is None or not (spec.is_direct or self.is_preprocessed):
            return given
        if given is None:
            return None if column in column_names(self.features.ragged) else spec.pad
        value, was = given.value or 0, spec.pad.value or 0
        if given.side != spec.pad.side or (value != was and repr(value) != repr(was)):
            raise DataError(
                f"Column {column!r} was padded with {spec.pad.value!r} on the {spec.pad.side} in "
                f"training, and here with {given.value!r} on the {given.side}. Pad it alike."
            )
        lengths = lengths_of(given)
        return replace(given, length=(*lengths, *lengths_of(spec.pad)[len(lengths) :]))

    def shaped(self, feed: Feed, column: str) -> Feed:
        if len(feed.columns) > 1:
            return feed
        place = column, feed.input.name, feed.fields
        pad, trained = self.pad_of(*place), self._spec(self.trained_on, *place)
        if pad is None:
            self._require_no_padding(feed, column, trained)
        elif trained and trained.pad and lengths_of(trained.pad)[:1] != lengths_of(pad)[:1]:
            logging.getLogger("sparktf").warning(
                "Column %r is padded to %s, and was padded to %s in training.",
                *(column, pad.length, trained.pad.length),
            )
        read = trained or self._spec(self.last_read, *place)
        return replace(feed, pad=pad, trained_dims=read.dims if read else None)

    def _require_no_padding(self, feed: Feed, column: str, trained: TensorSpec | None) -> None:
        """For an input that takes rows of any length, and may have had padded ones."""
        tensors = self.trained_on.tensors if self.trained_on else ()
        padded = [one for one in ([trained] if trained else tensors) if one.pad]
        is_open = feed.input.dims is None or None in feed.input.dims
        is_said = self.is_preprocessed or column in column_names(self.features.ragged)
        if padded and is_open and not is_said and (trained or not feed.input.ragged_rank):
            raise DataError(
                f"The model was trained on the column {padded[0].keys[0]!r} with {padded[0].pad}, "
                f"and column {column!r} is not padded.\nPass the Features of training as inputs=, "
                f"or pad=. To score it as it is, pass ragged={column!r}."
            )


@dataclass(frozen=True)
class Binding:
    """`shaping.features.columns` feed `preprocess` if there is one, and else `model`."""

    model: Servable
    preprocess: Servable | None
    shaping: Shaping

    @property
    def first(self) -> Servable:
        return self.preprocess or self.model

    @property
    def features(self) -> Features:
        return self.shaping.features

    def with_features(self, features: Features) -> Binding:
        return replace(self, shaping=replace(self.shaping, features=features))

    def feeds(self, present: list[str], ignore_case: bool) -> tuple[list[str], list[Feed]]:
        """The columns to read, and the feeds from them."""
        names, feeds = feeds_by_name(self.first, self.features.columns, present, ignore_case)
        return names, [self.shaping.shaped(feed, names[feed.columns[0]]) for feed in feeds]

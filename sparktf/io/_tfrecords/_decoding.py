"""Executor: serialized tf.train.Example or SequenceExample as Arrow columns, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.errors import DataError

_KINDS = (
    ("bytes_list", "BytesList", tf.string),
    ("float_list", "FloatList", tf.float32),
    ("int64_list", "Int64List", tf.int64),
)


def decode(records: Any) -> dict[str, pa.Array]:
    """A list column for each feature, and a list of lists for each feature list; null if absent.

    An Example has the same bytes as a SequenceExample with a context alone.
    """
    columns = {}
    for name, rows, features in _entries(records, "context", "Features", "feature"):
        columns[name] = _spread(_values(features, name), rows, len(records))
    for name, rows, lists in _entries(records, "feature_lists", "FeatureLists", "feature_list"):
        if name in columns:
            raise DataError(f"{name!r} is both a context feature and a feature list.")
        steps, features = _repeated(lists, "FeatureList", "feature")
        nested = pa.LargeListArray.from_arrays(arrow.offsets(steps), _values(features, name))
        columns[name] = _spread(nested, rows, len(records))
    return columns


def _repeated(
    messages: Any, message: str, field: str, dtype: Any = tf.string
) -> tuple[NDArray[np.int32], Any]:
    sizes, (padded,) = tf.io.decode_proto(messages, f"tensorflow.{message}", [field], [dtype])
    used = tf.sequence_mask(sizes[:, 0], padded.shape[1])
    return sizes[:, 0].numpy(), tf.boolean_mask(padded, used)


def _single(messages: Any, message: str, field: str) -> Any:
    """A field that occurs at most once; empty where it is absent."""
    _, (padded,) = tf.io.decode_proto(messages, f"tensorflow.{message}", [field], [tf.string])
    return tf.strings.reduce_join(padded, axis=1)


def _entries(
    records: Any, part: str, message: str, field: str
) -> Iterator[tuple[str, NDArray[Any], Any]]:
    """For each key of a protobuf map: the rows that have it, and their values."""
    sizes, entries = _repeated(_single(records, "SequenceExample", part), message, field)
    if not len(entries):
        return
    entry = f"{message}.{field.title().replace('_', '')}Entry"
    names, which = tf.unique(_single(entries, entry, "key"))
    values, rows = _single(entries, entry, "value"), np.repeat(np.arange(len(sizes)), sizes)
    order = np.argsort(which.numpy(), kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(which.numpy()))[:-1])
    for name, chosen in zip(names.numpy(), groups, strict=True):
        yield name.decode(), rows[chosen], tf.gather(values, chosen)


def _values(features: Any, name: str) -> pa.Array:
    found = []
    for field, message, dtype in _KINDS if len(features) else ():
        present, lists = _repeated(features, "Feature", field)
        if present.any():
            sizes = np.zeros(len(present), np.int64)
            sizes[present > 0], values = _repeated(lists, message, "value", dtype)
            items = pa.array(values.numpy(), pa.binary() if dtype == tf.string else None)
            found.append(pa.LargeListArray.from_arrays(arrow.offsets(sizes), items))
    found = [array for array in found if len(array.values)] or found[:1]
    if len(found) > 1:
        raise mixed(name, *(array.type.value_type for array in found[:2]))
    return found[0] if found else pa.array([[]] * len(features), pa.large_list(pa.null()))


def mixed(name: str, one: object, other: object) -> DataError:
    return DataError(
        f"The feature {name!r} is {one} in some records and {other} in others. "
        "Read those files separately."
    )


def _spread(array: pa.Array, rows: NDArray[Any], count: int) -> pa.Array:
    places = np.full(count, -1)
    places[rows] = np.arange(len(rows))
    return array.take(pa.array(places, mask=places < 0))

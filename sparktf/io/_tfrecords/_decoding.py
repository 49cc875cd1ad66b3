"""Executor: serialized tf.train.Example or SequenceExample as Arrow columns, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.errors import DataError

_VARINT_LIMITS = [1 << 7, 1 << 14, 1 << 21, 1 << 28]
_KINDS = (
    ("bytes_list", "BytesList", tf.string),
    ("float_list", "FloatList", tf.float32),
    ("int64_list", "Int64List", tf.int64),
)


class OtherMessage(Exception):
    """Protobuf passes over the fields that it does not know, so we count the bytes that it used."""


def decode(records: Any) -> dict[str, pa.Array]:
    """A list column for each feature, and a list of lists for each feature list; null if absent.

    An Example has the same bytes as a SequenceExample with a context alone.
    """
    columns = {}
    parts = _fields(records, "SequenceExample", "context", "feature_lists")
    for name, rows, features in _entries(_single(parts[0]), "Features", "feature"):
        columns[name] = _spread(_values(features, name), rows, len(records))
    for name, rows, lists in _entries(_single(parts[1]), "FeatureLists", "feature_list"):
        if name in columns:
            raise DataError(f"{name!r} is both a context feature and a feature list.")
        steps, features = _each(*_fields(lists, "FeatureList", "feature"))
        nested = pa.LargeListArray.from_arrays(arrow.offsets(steps), _values(features, name))
        columns[name] = _spread(nested, rows, len(records))
    return columns


class _Field(NamedTuple):
    counts: NDArray[np.int32]  # how often each message has it
    padded: Any  # its values, with a row for each message


def _fields(messages: Any, message: str, *names: str) -> list[_Field]:
    """All fields of a message, which are strings or messages. Any other field is an error."""
    sizes, values = tf.io.decode_proto(
        messages, f"tensorflow.{message}", names, [tf.string] * len(names)
    )
    fields = list(map(_Field, sizes.numpy().T, values))
    left = tf.strings.length(messages).numpy()
    for counts, padded in fields:  # each value has a byte of tag, and its length as a varint
        lengths = tf.strings.length(padded).numpy()
        left = left - 2 * counts - (lengths + np.digitize(lengths, _VARINT_LIMITS)).sum(axis=1)
    if left.any():
        raise OtherMessage(message)
    return fields


def _each(field: _Field) -> tuple[NDArray[np.int32], Any]:
    """The counts, and all values in one row."""
    used = tf.sequence_mask(field.counts, field.padded.shape[1])
    return field.counts, tf.boolean_mask(field.padded, used)


def _single(field: _Field) -> Any:
    """Of a field that occurs at most once: its value in each message, or an empty one."""
    return tf.strings.reduce_join(field.padded, axis=1)


def _entries(maps: Any, message: str, field: str) -> Iterator[tuple[str, NDArray[Any], Any]]:
    """For each key of a protobuf map: the rows that have it, and their values."""
    sizes, entries = _each(*_fields(maps, message, field))
    if not len(entries):
        return
    entry = f"{message}.{field.title().replace('_', '')}Entry"
    keys, held = _fields(entries, entry, "key", "value")
    if (keys.counts != 1).any() or (held.counts != 1).any():
        raise OtherMessage(entry)
    names, which = tf.unique(_single(keys))
    values, rows = _single(held), np.repeat(np.arange(len(sizes)), sizes)
    order = np.argsort(which.numpy(), kind="stable")
    by_name = np.split(order, np.cumsum(np.bincount(which.numpy()))[:-1])
    for name, chosen in zip(names.numpy(), by_name, strict=True):
        yield name.decode(), rows[chosen], tf.gather(values, chosen)


def _values(features: Any, name: str) -> pa.Array:
    found = []
    fields = _fields(features, "Feature", *(kind[0] for kind in _KINDS)) if len(features) else []
    for field, (_, message, dtype) in zip(fields, _KINDS, strict=False):
        if field.counts.any():
            counts, (padded,) = tf.io.decode_proto(
                _single(field), f"tensorflow.{message}", ["value"], [dtype]
            )
            sizes, values = _each(_Field(counts.numpy()[:, 0], padded))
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

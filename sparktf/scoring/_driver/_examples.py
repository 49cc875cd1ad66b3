"""Driver: the ops with which an export reads serialized `tf.train.Example`s.

TensorFlow's `parse_example` cannot tell a missing list from an empty one, nor take integers for
floats, so these decode the messages themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from sparktf._platform import arrow
from sparktf.errors import DataError
from sparktf.io._schema._columns import STRING, Leaf, flatten_leaf

_LISTS = {
    "bytes_list": ("BytesList", tf.string),
    "float_list": ("FloatList", tf.float32),
    "int64_list": ("Int64List", tf.int64),
}


def _decoded(messages: tf.Tensor, message: str, names: Sequence[str], dtype: tf.DType) -> Any:
    """The op refuses to decode no message, so it is given one more."""
    counts, values = tf.io.decode_proto(
        tf.concat([messages, [""]], 0), f"tensorflow.{message}", names, [dtype] * len(names)
    )
    return counts[:-1], [tf.ensure_shape(own[:-1], [None, None]) for own in values]


def _fields(messages: tf.Tensor, message: str, *names: str) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """How often each message has each field, and each field's first value or an empty one."""
    counts, values = _decoded(messages, message, names, tf.string)
    return counts, [tf.strings.reduce_join(own, axis=-1) for own in values]


def _repeated(messages: tf.Tensor, message: str, name: str, dtype: tf.DType) -> tf.RaggedTensor:
    counts, (values,) = _decoded(messages, message, [name], dtype)
    return tf.RaggedTensor.from_tensor(values, tf.cast(counts[:, 0], tf.int64))


def require(condition: tf.Tensor, message: str) -> None:
    tf.debugging.Assert(tf.reduce_all(condition), [message])


class _Map:
    """The features, or the feature lists, of a batch of records."""

    def __init__(self, messages: tf.Tensor, message: str, field: str, entry: str) -> None:
        entries = _repeated(messages, message, field, tf.string)
        _, (self._keys, self._values) = _fields(
            entries.values, f"{message}.{entry}", "key", "value"
        )
        self._rows, self._count = entries.value_rowids(), entries.nrows()

    def get(self, key: str) -> tuple[tf.Tensor, tf.Tensor]:
        """Whether each record has the key, and its value or an empty one."""
        places = tf.where(self._keys == key)[:, 0]
        last = tf.math.unsorted_segment_max(places, tf.gather(self._rows, places), self._count)
        return last >= 0, tf.gather(tf.concat([[""], self._values], 0), tf.maximum(last, -1) + 1)


class Examples:
    """An array of arrays is a feature list, as `write_tfrecords` writes it."""

    def __init__(self, serialized: tf.Tensor) -> None:
        _, (features, lists) = _fields(serialized, "SequenceExample", "context", "feature_lists")
        self._features = _Map(features, "Features", "feature", "FeatureEntry")
        self._lists = _Map(lists, "FeatureLists", "feature_list", "FeatureListEntry")

    def read(self, name: str, leaf: Leaf, kind: pa.DataType, fill: Any, is_guessed: bool) -> Any:
        """A leaf with its nulls filled: dense if its dims are fixed, and else ragged throughout."""
        rows, present = _values(self._features.get(name)[1], name, leaf.dtype, is_guessed)
        is_fixed = None not in leaf.dims
        if not leaf.dims:
            present &= rows.row_lengths() > 0
        elif len(leaf.dims) > 1:
            has_steps, lists = self._lists.get(name)
            steps = _repeated(lists, "FeatureList", "feature", tf.string)
            steps = steps.with_values(_values(steps.values, name, leaf.dtype, is_guessed)[0])
            if is_fixed:
                rows, present = tf.concat([rows, steps.merge_dims(1, 2)], 1), present | has_steps
            else:
                require(~present, f"{name} is an array of arrays. Send it as a feature list.")
                rows, present = steps, has_steps
        if (stand_in := _stand_in(leaf, kind, fill, rows.ragged_rank)) is None:
            require(
                present, f"The feature {name} is missing, and the Features have no fill for it."
            )
        else:
            count = rows.nrows()
            choice = tf.where(present, tf.range(count), count)
            rows = tf.gather(tf.concat([rows, stand_in], 0), choice)
        if is_fixed:
            size = int(np.prod([n or 0 for n in leaf.dims]))
            require(rows.row_lengths() == size, f"The feature {name} must have {size} values.")
            return tf.reshape(rows.values, [rows.nrows(), *leaf.dims])
        if len(leaf.dims) > 2:
            require(False, f"{name} has more levels of arrays than an Example can hold.")
            for _ in leaf.dims[2:]:
                rows = rows.with_flat_values(tf.RaggedTensor.from_tensor(rows.flat_values[:, None]))
        return rows


def _values(
    features: tf.Tensor, name: str, dtype: str, is_guessed: bool
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """The values of `Feature` messages as this type, and which of them have a list at all."""
    counts, lists = _fields(features, "Feature", *_LISTS)
    texts, floats, integers = (
        _repeated(own, message, "value", kind)
        for own, (message, kind) in zip(lists, _LISTS.values(), strict=True)
    )
    if dtype == STRING:
        rows, others = texts, [floats, integers]
    else:
        rows, others = tf.cast(integers, dtype), [texts]
        if "float" not in dtype or is_guessed:
            is_exact = tf.cast(rows.values, tf.int64) == integers.values
            require(is_exact, f"The feature {name} has a value that {dtype} cannot hold.")
        if "float" in dtype:
            rows = tf.concat([rows, tf.cast(floats, dtype)], 1)
        else:
            others.append(floats)
    for other in others:
        require(tf.size(other.values) == 0, f"The feature {name} must hold {dtype}.")
    return rows, tf.reduce_any(counts > 0, axis=1)


def _stand_in(leaf: Leaf, kind: pa.DataType, fill: Any, levels: int) -> tf.RaggedTensor | None:
    """The one row that scoring makes of a null. One number for all columns may not fit this one."""
    try:
        flat = flatten_leaf(pa.nulls(1, kind), leaf, fill)
    except DataError:
        return None
    values = arrow.to_numpy(flat.values) if leaf.dtype == STRING else flat.values
    lengths = flat.lengths[:2] if levels > 1 else [[len(values)]]
    return tf.RaggedTensor.from_nested_row_lengths(
        tf.constant(values, leaf.dtype), [np.asarray(own, np.int64) for own in lengths]
    )

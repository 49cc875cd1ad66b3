"""Any process: TensorFlow's stateful objects as plain values, with no strategy and no side file."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf._train_state import shards_of

_LARGEST_DATASET = 5_000_000


def variable_of(weight: Any) -> Any:
    """TensorFlow's variable, which Keras 3 wraps."""
    return weight if isinstance(weight, tf.Variable) else getattr(weight, "value", None)


def value_of(weight: Any) -> Any:
    """A sharded table is given as its shards, which come back from a pickle as one array."""
    return shards_of(variable_of(weight)) or np.asarray(weight.numpy())


def reduce(value: Any) -> tuple[Any, ...] | None:
    name = type(value).__name__
    if isinstance(value, tf.Variable) or name == "ShardedVariable":
        label = value.name.partition(":")[0].rpartition("/")[2]
        return _variable, (value_of(value), value.dtype.name, value.trainable, label)
    if isinstance(value, tf.lookup.StaticHashTable):
        keys, values = value.export()
        return _table, (keys, values, value._default_value)
    if isinstance(value, tf.distribute.Strategy):
        return tf.distribute.get_strategy, ()
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return _function, (value.python_function, value.input_signature)
    if isinstance(value, tf.data.Dataset):
        return _reduce_dataset(value)
    if name in ("ListWrapper", "_TupleWrapper", "_DictWrapper"):
        plain = dict if isinstance(value, Mapping) else list if name == "ListWrapper" else tuple
        return plain, (plain(value),)
    return None


def _variable(value: Any, dtype: str, trainable: bool, name: str) -> Any:
    return tf.Variable(value, dtype=dtype, trainable=trainable, name=name)


def _table(keys: Any, values: Any, default: Any) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _function(function: Any, signature: Any) -> Any:
    return tf.function(function, input_signature=signature)


def _reduce_dataset(dataset: Any) -> tuple[Any, ...]:
    """By its elements, as they are now. A retrieval model's metric holds its candidates so."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise TypeError("it holds a tf.data.Dataset that repeats for ever")
    elements = list(dataset.take(_LARGEST_DATASET + 1))
    if len(elements) > _LARGEST_DATASET:
        raise TypeError(f"it holds a tf.data.Dataset of more than {_LARGEST_DATASET} elements")
    return _dataset, (elements, dataset.element_spec)


def _dataset(elements: list[Any], spec: Any) -> Any:
    return tf.data.Dataset.from_generator(functools.partial(iter, elements), output_signature=spec)

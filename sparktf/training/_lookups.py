"""Child process: a step reads the rows of a table that it needs, and not the whole table.

Once a variable has had a sparse update, TensorFlow copies it on every whole read. A mirrored
variable knows no other kind of read, and Keras 3 asks for no other. From a parameter server that
copy also crosses the network.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import values
from tensorflow.python.ops import embedding_ops

from sparktf.training import _replica
from sparktf.training._patching import wrap


def install() -> None:
    for method in ("sparse_read", "gather_nd"):
        _read_locally(method)

    @wrap(embedding_ops, "_embedding_lookup_and_transform", "params")
    def lookup(stock: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        local = [*map(_local, params)] if isinstance(params, list) else _local(params)
        return stock(local, *args, **kwargs)


def _local(table: Any) -> Any:
    """Within a step, this replica's copy."""
    is_mirrored = isinstance(table, values.DistributedVariable) and not _replica.is_total(table)
    return table._get_on_device_or_primary() if is_mirrored and _replica.current() else table


def _read_locally(method: str) -> None:
    @wrap(values.DistributedVariable, method)
    def read(stock: Any, table: Any, /, *args: Any, **kwargs: Any) -> Any:
        local = _local(table)
        if local is table:
            return stock(table, *args, **kwargs)
        return getattr(local, method)(*args, **kwargs)


def install_keras(ops: Any, variable_type: type) -> None:
    """`ops` is a module with Keras 3's `take`."""

    @wrap(ops, "take", "x indices axis")
    def take(stock: Any, x: Any, indices: Any, axis: Any = None) -> Any:
        table = x.value if _replica.current() and isinstance(x, variable_type) else None  # type: ignore[attr-defined]
        is_plain = isinstance(indices, (tf.Tensor, tf.RaggedTensor))
        if axis != 0 or not is_plain or not isinstance(table, tf.Variable):
            return stock(x, indices, axis)

        def rows(ids: Any) -> Any:
            return tf.gather(table, tf.where(ids < 0, ids + table.shape[0], ids))

        return tf.ragged.map_flat_values(rows, indices)

"""Child process: a step reads the rows of a table that it needs, and not the whole table.

Once a variable has had a sparse update, TensorFlow copies it on every whole read. A mirrored
variable knows no other kind of read, and Keras 3 asks for no other. From a parameter server that
copy also crosses the network.
"""

from __future__ import annotations

from types import ModuleType

import tensorflow as tf
from tensorflow.python.distribute.values import DistributedVariable

from sparktf._compat import AnyTensor, Patch, Stock, replace
from sparktf._training.strategy._replica import current_replica, is_total
from sparktf._training.strategy._shards import shards_of


def install() -> None:
    @replace(Patch.READ_ROWS)
    def read(stock: Stock, table: tf.Variable, /, *args: object, **kwargs: object) -> tf.Tensor:
        local = _local(table)
        if local is table:
            return stock(table, *args, **kwargs)
        return getattr(local, stock.__name__)(*args, **kwargs)

    @replace(Patch.EMBEDDING_LOOKUP)
    def look_up(
        stock: Stock, params: tf.Variable | list[tf.Variable], *args: object, **kwargs: object
    ) -> tf.Tensor:
        local = [*map(_local, params)] if isinstance(params, list) else _local(params)
        return stock(local, *args, **kwargs)


def _local(table: tf.Variable) -> tf.Variable:
    """Within a step, this replica's copy. Any of a sharded table's knows how to fetch rows."""
    is_mirrored = isinstance(table, DistributedVariable) and not is_total(table)
    is_local = is_mirrored and (current_replica() or shards_of(table))
    return table._get_on_device_or_primary() if is_local else table


def install_keras3(keras: ModuleType) -> None:
    @replace(Patch.TAKE)
    def take(
        stock: Stock, x: tf.Variable, indices: AnyTensor, axis: int | None = None
    ) -> AnyTensor:
        is_plain = axis == 0 and isinstance(indices, (tf.Tensor, tf.RaggedTensor))
        table = x.value if is_plain and isinstance(x, keras.Variable) else None
        if not isinstance(table, tf.Variable) or not (current_replica() or shards_of(table)):
            return stock(x, indices, axis)

        def rows(ids: tf.Tensor) -> tf.Tensor:
            return tf.gather(table, tf.where(ids < 0, ids + table.shape[0], ids))

        return tf.ragged.map_flat_values(rows, indices)

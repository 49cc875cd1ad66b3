"""Child process: while a replica is current, the code that it runs sees no other replica."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended

from sparktf._compat import Patch, Stock, Tensors, replace
from sparktf._training.strategy._replica import WholeBatchReplica, current_replica, is_total

Operation: TypeAlias = "tf.distribute.ReduceOp | str"


def install() -> None:
    replace(Patch.REPLICA_COUNT)(lambda stock, self: 1 if current_replica() else stock(self))
    replace(Patch.USE_MERGE_CALL)(lambda stock, self: not current_replica() and stock(self))
    replace(Patch.SYNC_ON_READ)(lambda stock: not current_replica() and stock())

    @replace(Patch.GENERATOR_KEY)
    def key_of(stock: Stock, generator: tf.random.Generator, key: tf.Tensor) -> tf.Tensor:
        return key if type(current_replica()) is WholeBatchReplica else stock(generator, key)

    @replace(Patch.ALL_REDUCE)
    def all_reduce(
        stock: Stock,
        context: tf.distribute.ReplicaContext,
        reduce_op: Operation,
        value: Tensors,
        options: object = None,
    ) -> Tensors:
        replica = current_replica()
        if replica is None:
            return stock(context, reduce_op, value, options)
        return replica.all_reduce(_name(reduce_op), value)

    @replace(Patch.REDUCE)
    def reduce_to(
        stock: Stock,
        extended: tf.distribute.StrategyExtended,
        reduce_op: Operation,
        value: Tensors,
        destinations: object,
        options: object = None,
    ) -> Tensors:
        replica = current_replica()
        if replica is None or not isinstance(extended, MirroredExtended):
            return stock(extended, reduce_op, value, destinations, options)
        return replica.all_reduce(_name(reduce_op), value)

    @replace(Patch.REDUCE_MANY)
    def batch_reduce_to(
        stock: Stock,
        extended: tf.distribute.StrategyExtended,
        reduce_op: Operation,
        value_destination_pairs: Sequence[tuple[Tensors, object]],
        options: object = None,
    ) -> list[Tensors]:
        replica = current_replica()
        if replica is None or not isinstance(extended, MirroredExtended):
            return stock(extended, reduce_op, value_destination_pairs, options)
        return [replica.all_reduce(_name(reduce_op), value) for value, _ in value_destination_pairs]

    @replace(Patch.WRITE_VARIABLE)
    def write(
        stock: Stock,
        variable: tf.Variable,
        update_fn: Callable[..., Any],
        value: tf.Tensor | tf.IndexedSlices,
        **options: object,
    ) -> tf.Variable:
        if current_replica() is None:
            return stock(variable, update_fn, value, **options)
        if not is_total(variable):
            vars(variable)["_sparktf_synced"] = True
        return update_fn(variable._get_on_device_or_primary(), value, **options)


def _name(operation: Operation) -> str:
    return str(getattr(operation, "value", operation)).upper()

"""Child process: applying the patches that make tf.distribute compute what one process would."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended

from sparktf._compat import (
    KerasFlavour,
    Patch,
    Stock,
    assign,
    is_outside,
    outside_strategy,
    replace,
)
from sparktf._training.strategy import _datasets, _devices, _lookups, _one_replica, _variables
from sparktf._training.strategy._replica import WholeBatchReplica, current_replica


def patch_tensorflow() -> None:
    for module in (_devices, _one_replica, _variables, _datasets, _lookups):
        module.install()
    replace(Patch.RESET_GRAPH)(lambda stock: None if tf.distribute.has_strategy() else stock())


def patch_keras(keras: KerasFlavour) -> None:
    name = keras.api.__name__
    replace(Patch.MODEL_STRATEGY, name)(
        lambda stock, model: tf.distribute.get_strategy() if is_outside() else stock(model)
    )
    if name == "tf_keras":
        _patch_tf_keras()
    else:
        replace(Patch.APPLY_GRADIENTS)(_apply_summed)
        _lookups.install_keras3(keras.api)
        _allow_xla(keras.api.Model.jit_compile)


def _allow_xla(stock: Any) -> None:
    def set_as_in_one_process(model: object, value: object) -> None:
        with outside_strategy():
            stock.fset(model, value)

    assign(Patch.JIT_COMPILE, stock.setter(set_as_in_one_process))


def _apply_summed(
    stock: Stock,
    optimizer: object,
    grads: Sequence[tf.Tensor | None],
    trainable_variables: Sequence[tf.Variable] | None = None,
) -> object:
    if current_replica() is None:  # in our step, they are those of all replicas already
        context = tf.distribute.get_replica_context()
        if context is None or not isinstance(context.strategy.extended, MirroredExtended):
            return stock(optimizer, grads, trainable_variables)
        summed = iter(context.all_reduce("SUM", [g for g in grads if g is not None]))
        grads = [None if g is None else next(summed) for g in grads]
    with WholeBatchReplica().active():
        return stock(optimizer, grads, trainable_variables)


def _patch_tf_keras() -> None:
    replace(Patch.FIXED_BATCH_SIZE)(lambda stock, strategy: False)

    @replace(Patch.SUM_GRADIENTS)
    def sum_gradients(stock: Stock, *args: object, **kwargs: object) -> object:
        with WholeBatchReplica().active() if current_replica() else contextlib.nullcontext():
            return stock(*args, **kwargs)

    @replace(Patch.STATEFUL_RNN)
    def create_rnn(stock: Stock, /, *args: object, **kwargs: object) -> None:
        with outside_strategy():
            stock(*args, **kwargs)

    @replace(Patch.LOSS_REDUCTION)
    def reduction(stock: Stock, loss: tf.keras.losses.Loss) -> str:
        is_mean = loss.reduction in ("auto", "sum_over_batch_size")
        return "sum_over_batch_size" if is_mean and current_replica() else stock(loss)

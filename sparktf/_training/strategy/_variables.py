"""Child process: creating, assigning and reading mirrored variables between steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended
from tensorflow.python.distribute.values import DistributedVariable

from sparktf._compat import Patch, Stock, assign, is_reading_locally, reading_locally, replace
from sparktf._training.strategy._comparing import require_same
from sparktf._training.strategy._devices import group_of, workers_of
from sparktf._training.strategy._replica import is_total
from sparktf.errors import SparkTFError

_BROADCASTABLE = (tf.bool, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)


def install() -> None:
    assign(Patch.TO_NUMBER, lambda self: int(self.numpy()), lambda self: float(self.numpy()))

    @replace(Patch.CREATE_VARIABLE)
    def create(stock: Stock, *args: object, **kwargs: object) -> tf.Variable:
        variable = stock(*args, **kwargs)
        for local in getattr(variable, "values", ()):
            local.handle.sparktf_mirrored = weakref.ref(variable)
        if isinstance(owner := kwargs.get("colocate_with"), tf.Variable):
            variable.sparktf_owner = weakref.ref(owner)  # an optimizer's state is for it
        if _is_shared_total(variable):
            _give_to_first_replica(variable, variable._primary.read_value())
        return variable

    @replace(Patch.FIRST_VALUE)
    def first_value(
        stock: Stock, extended: MirroredExtended, replica_id: int, *args: object, **kwargs: object
    ) -> object:
        given = kwargs["initial_value"]
        dtype = kwargs.get("dtype") or getattr(given, "dtype", None)
        if given is None:  # a sharded table
            return None
        if replica_id == 0 and dtype is not None and tf.as_dtype(dtype) not in _BROADCASTABLE:
            return given

        def compared() -> object:
            value = given() if callable(given) else given
            if tf.executing_eagerly():
                _require_same_variable(extended, kwargs.get("name"), value)
            return value

        return stock(extended, replica_id, *args, **{**kwargs, "initial_value": compared})

    @replace(Patch.ASSIGN_TOTAL)
    def assign_total(
        stock: Stock, variable: tf.Variable, value: object, *args: object, **kwargs: object
    ) -> tf.Variable:
        tensor = tf.convert_to_tensor(value, variable.dtype)  # tf-keras may pass an h5py dataset
        with reading_locally():  # assign reads the value back, which would take a collective
            if not _is_shared_total(variable):
                return stock(variable, tensor, *args, **kwargs)
            _give_to_first_replica(variable, tensor)
            return variable

    @replace(Patch.READ_TOTAL)
    def read(stock: Stock, variable: tf.Variable) -> tf.Variable | tf.Tensor:
        if is_reading_locally() or vars(variable).get("_sparktf_synced"):
            return variable._primary
        return stock(variable)


def _require_same_variable(extended: MirroredExtended, name: object, value: Any) -> None:
    """Rank 0's first value is about to be broadcast, which aborts all ranks if shapes differ."""
    shape = tuple(value.shape) if hasattr(value, "shape") else np.shape(value)
    facts = [(f"the shape of the new variable {name!r}", str(shape))]
    if name == "learning_rate" and not shape:
        facts.append(("the optimizer's learning_rate", f"{float(value):.6g}"))
    require_same(workers_of(extended), facts)


def mirrored_of(handle: tf.Tensor) -> tf.Variable | None:
    """The variable that has `handle` on one of its devices."""
    found = getattr(handle, "sparktf_mirrored", None)
    return found and found()


def _is_shared_total(variable: tf.Variable) -> bool:
    is_mirrored = isinstance(variable, DistributedVariable) and isinstance(
        variable.distribute_strategy.extended, MirroredExtended
    )
    return is_mirrored and is_total(variable) and tf.executing_eagerly()


def _give_to_first_replica(variable: tf.Variable, value: tf.Tensor) -> None:
    first = group_of(variable.distribute_strategy).first
    for index, local in enumerate(variable.values, first):
        local.assign(tf.zeros_like(value) if index else value)


def create_eagerly(create: Callable[..., Any], **options: object) -> tf.Variable:
    """A variable's first value is broadcast, which must happen now and not inside the step."""
    given = options.get("initial_value")
    if tf.is_symbolic_tensor(given):
        options["initial_value"] = tf.get_static_value(given)
        if options["initial_value"] is None:
            raise SparkTFError(
                "A variable's first value is computed inside the step. Create it in build(), "
                "or pass a function as its initial value."
            )
    with tf.init_scope():
        return create(**options)

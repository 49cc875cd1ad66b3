"""Child process: creating a large Embedding's table, and its optimizer's state, in shards."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended

from sparktf._checkpoints import chunk_ranges, write_rows
from sparktf._compat import Embedding, Patch, Stock, outside_strategy, replace
from sparktf._training.step import rows_of_result, warn_once
from sparktf._training.strategy import Shards, free_unused_tables, group_of, require_same, shards_of
from sparktf._training.tables._variable import TableVariable, is_showing_one_row, showing_one_row
from sparktf.errors import SparkTFError

_MOST_ENTRIES = 2**31 - 1  # in one replica's part, since a step counts in 32 bits
_BY_ROWS = "RandomUniform RandomNormal TruncatedNormal VarianceScaling Zeros Ones Constant"
_OPTIONS = ("trainable", "name", "constraint", "synchronization", "aggregation")
_thread = threading.local()


class _IsTable(BaseException):
    """From a table's initializer to the strategy. Keras 3 may call it long after `add_weight`."""

    def __init__(
        self, name: str, initializer: Any, shape: tuple[int, ...], dtype: tf.DType
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.first_value = functools.partial(initializer, shape, dtype=dtype.name)
        drawn_by = next(kind for kind in type(initializer).__mro__ if "__call__" in vars(kind))
        is_stock = drawn_by.__module__.startswith(("keras.", "tf_keras."))
        is_array = np.ndim(getattr(initializer, "value", 0)) > 0
        self.draws_by_rows = is_stock and drawn_by.__name__ in _BY_ROWS.split() and not is_array


def patch_variables() -> None:
    replace(Patch.CREATE_VARIABLE)(_create)


def patch_tables(flavour: str, above: int) -> None:
    @replace(Patch.LOAD_METRIC, flavour)
    def load(stock: Stock, metric: object, store: Any) -> None:
        if len(store.keys()):
            stock(metric, store)

    @replace(Patch.CREATE_TABLE, flavour)
    def add_weight(stock: Stock, layer: Embedding, *args: object, **options: Any) -> object:
        given, name = options.get("initializer"), layer.name
        if options.get("name") != "embeddings" or not callable(given):
            return stock(layer, *args, **options)

        def initializer(shape: tuple[int, ...], dtype: object = None, **more: object) -> tf.Tensor:
            kind = tf.as_dtype(dtype or "float32")
            is_large = kind.is_floating and math.prod(shape) * kind.size > above
            if is_large and getattr(_thread, "may_shard", False):
                raise _IsTable(name, given, tuple(map(int, shape)), kind)
            return given(shape, dtype=dtype, **more)

        return stock(layer, *args, **{**options, "initializer": initializer})

    if flavour == "tf_keras":
        replace(Patch.BUILD_OPTIMIZER)(_build_small)


def _build_small(stock: Stock, /, *args: object, **kwargs: object) -> object:
    with showing_one_row():
        return stock(*args, **kwargs)


def _create(stock: Stock, extended: MirroredExtended, create: Stock, **options: Any) -> tf.Variable:
    group = group_of(extended._container_strategy())
    if (table := shards_of(options.get("colocate_with"))) is not None:
        with tf.init_scope(), outside_strategy():
            shards = _slot(table, options["initial_value"])
        return (
            _mirrored(stock, extended, shards, options)
            if shards
            else stock(extended, create, **options)
        )
    _thread.may_shard = group.size > 1
    try:
        return stock(extended, create, **options)
    except _IsTable as raised:
        wanted = raised
    finally:
        _thread.may_shard = False
    with tf.init_scope(), outside_strategy():
        require_same(group.workers, [(f"the table of {wanted.name!r}", f"{wanted.shape}, sharded")])
        free_unused_tables(group.workers)
        shards = Shards(group, wanted.name, wanted.shape, wanted.dtype)
        if max(shards.shape[0], shards.counts[0] * math.prod(shards.shape[1:])) > _MOST_ENTRIES:
            raise SparkTFError(
                f"The table {wanted.name!r} has more than {_MOST_ENTRIES:,} rows, or a slot would "
                "hold that many of its numbers. Divide it into several, or train on more slots."
            )
        traced = _traced(wanted.first_value) if wanted.draws_by_rows else None
        if traced is None:
            warn_once(
                f"The initializer of {wanted.name!r} gives all rows at once, so each worker holds "
                "the whole table for a moment. Keras's random and constant ones do not."
            )
        _fill(shards, wanted.first_value() if traced is None else traced)
    return _mirrored(stock, extended, shards, options)


def _traced(first_value: Callable[[], Any]) -> Any:
    """None where running the trace would not give what a call does."""
    traced = tf.function(lambda: first_value(), autograph=False).get_concrete_function()
    is_pure = not any(op.op_def.is_stateful for op in traced.graph.get_operations())
    return traced if is_pure and not traced.captured_inputs else None


def _slot(table: Shards, given: Any) -> Shards | None:
    """An optimizer's variable for a sharded table, unless it has another shape."""
    if callable(given):
        given = _traced(given) or given()
    is_traced = isinstance(given, tf.types.experimental.ConcreteFunction)
    value = given.outputs[0] if is_traced else tf.convert_to_tensor(given)
    is_one_row = is_showing_one_row() and value.shape == (1, *table.shape[1:])
    if value.shape != table.shape and not is_one_row:
        return None
    shards = Shards(table.group, table.name, table.shape, value.dtype)
    _fill(shards, given if is_traced else value)
    return shards


def _fill(shards: Shards, source: Any) -> None:
    """From a traced function, a whole value, or one row that stands for all.

    It goes a little at a time, since TensorFlow may keep whatever memory it has once needed.
    """
    row = shards.shape[1:]
    for device, (first, end) in zip(shards.group.devices, shards.ranges, strict=True):
        ranges = list(chunk_ranges(shards.shape, shards.dtype.size, first, end))
        if isinstance(source, tf.types.experimental.ConcreteFunction):
            chunks = rows_of_result(source, ranges, device)
        elif len(source) == 1:
            chunks = (tf.broadcast_to(source, [stop - start, *row]) for start, stop in ranges)
        else:
            chunks = (source[start:stop] for start, stop in ranges)
        with tf.device(device):
            part = tf.Variable(tf.zeros([end - first, *row], shards.dtype), trainable=False)
            for (start, stop), rows in zip(ranges, chunks, strict=True):
                write_rows(part, np.arange(start, stop) - first, rows)
        shards.parts.append(part)


def _mirrored(
    stock: Stock, extended: MirroredExtended, shards: Shards, options: dict[str, Any]
) -> tf.Variable:
    def create(**given: object) -> TableVariable:
        return TableVariable(shards, **{name: given.get(name) for name in _OPTIONS})

    # The strategy reads a first value only through `create`, which has no use for one.
    with tf.init_scope():
        variable = stock(extended, create, **{**options, "initial_value": None})
    variable.sparktf_shards = shards
    weakref.finalize(variable, setattr, shards, "is_used", False)
    return variable

"""Child process: sharded tables, as Keras sees them and as they are created.

It has the table's shape and never a value. In a step, the rewriter turns each op on its handle into
one on the replica's rows. Elsewhere its methods ask the workers, and an op that reaches the handle
by another way fails, so nothing is computed from a part of the table.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable, variable_accessed

from sparktf._checkpoints._files import chunk_ranges
from sparktf._checkpoints._variables import write_rows
from sparktf._compat._checking import Stock, check_library, replace
from sparktf._compat._flavour import Embedding, plain_variables
from sparktf._compat._patches import Feature, Patch
from sparktf._train_state import note_state, shards_of
from sparktf._training.step._program import warn_once
from sparktf._training.step._rewriter import rows_of_result
from sparktf._training.workers._scope import is_in_step, scope
from sparktf._training.workers._shards import Shards, free_unused_tables
from sparktf._training.workers._workers import all_workers, require_same
from sparktf.errors import SparkTFError

_thread = threading.local()
_MOST_ENTRIES = 2**31 - 1  # in one replica's part, since a step counts in 32 bits
_BY_ROWS = "RandomUniform RandomNormal TruncatedNormal VarianceScaling Zeros Ones Constant"
_OPTIONS = ("trainable", "name", "constraint", "synchronization", "aggregation")


@contextlib.contextmanager
def showing_one_row() -> Iterator[None]:
    """Inside it, a sharded table claims to have one row, and a variable built like it is small."""
    before, _thread.one_row = is_showing_one_row(), True
    try:
        yield
    finally:
        _thread.one_row = before


def is_showing_one_row() -> bool:
    return getattr(_thread, "one_row", False)


class TableVariable(UninitializedVariable):
    def __init__(self, shards: Shards, **options: object) -> None:
        super().__init__(shape=shards.shape, dtype=shards.dtype, **options)
        self._shards = shards
        note_state(self, shards=shards)
        note_state(self.handle, shards=shards)

    @property
    def shape(self) -> tf.TensorShape:
        rows, *rest = self._shards.shape
        return tf.TensorShape([1 if is_showing_one_row() else rows, *rest])

    def numpy(self) -> np.ndarray:
        return self._shards.read()

    def __repr__(self) -> str:
        return f"<sharded table {self.name!r} of the shape {self._shards.shape}>"

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if is_in_step():
            return super()._read_variable_op()
        return self._fetched(self._shards.read, [], self._shards.shape)

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        if is_in_step():
            return super().sparse_read(indices, name)
        ids = tf.convert_to_tensor(indices)
        shape = ids.shape.concatenate(self._shards.shape[1:])
        return self._fetched(self._shards.look_up, [ids], shape)

    def gather_nd(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.read_value(), indices, name=name)

    def _fetched(
        self, fetch: Callable[..., Any], given: list[tf.Tensor], shape: object
    ) -> tf.Tensor:
        if tf.executing_eagerly():
            found = tf.constant(fetch(*map(np.asarray, given)))
        else:
            found = tf.ensure_shape(tf.numpy_function(fetch, given, self.dtype), shape)
        if self.trainable:
            variable_accessed(self)
            record.record_operation("ShardedTable", [found], [self.handle], self._refuse)
        return found

    def _refuse(self, *args: object, **kwargs: object) -> None:
        raise SparkTFError(
            f"{self._shards.name} is sharded, so only fit() and train_on_batch() can train "
            "it. Move your own loop's step into train_step, or leave out shard_tables_above."
        )

    def assign(self, value: object, *args: object, **kwargs: object) -> tf.Variable:
        if is_in_step():
            return super().assign(value, *args, **kwargs)
        if not tf.executing_eagerly():
            self._refuse()
        self._shards.write(np.asarray(value))
        return self

    def assign_add(self, delta: object, *args: object, **kwargs: object) -> tf.Variable:
        if is_in_step():
            return super().assign_add(delta, *args, **kwargs)
        return self.assign(self.read_value() + delta)

    def assign_sub(self, delta: object, *args: object, **kwargs: object) -> tf.Variable:
        if is_in_step():
            return super().assign_sub(delta, *args, **kwargs)
        return self.assign(self.read_value() - delta)


class _IsTable(BaseException):
    """From a table's initializer, which Keras 3 may call late, to `create_variable`."""

    def __init__(
        self, name: str, initializer: Any, shape: tuple[int, ...], dtype: tf.DType
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.first_value = functools.partial(initializer, shape, dtype=dtype.name)
        drawn_by = next(kind for kind in type(initializer).__mro__ if "__call__" in vars(kind))
        is_stock = drawn_by.__module__.startswith(("keras.", "tf_keras."))
        is_array = np.ndim(getattr(initializer, "value", 0)) > 0
        self.draws_by_rows = is_stock and drawn_by.__name__ in _BY_ROWS.split() and not is_array


def patch_tables(flavour: str, above: int) -> None:
    check_library("tensorflow", Feature.SHARDS)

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


def create_variable(create: Stock, **options: Any) -> tf.Variable:
    """For `tf.variable_creator_scope`."""
    workers = all_workers()
    if (table := shards_of(options.get("colocate_with"))) is not None:
        with tf.init_scope(), plain_variables():
            shards = _slot(table, options["initial_value"])
        return _variable(shards, options) if shards else create(**options)
    _thread.may_shard = workers.count > 1 and scope.is_active
    try:
        return create(**options)
    except _IsTable as raised:
        wanted = raised
    finally:
        _thread.may_shard = False
    with tf.init_scope(), plain_variables():
        require_same(workers, [(f"the table of {wanted.name!r}", f"{wanted.shape}, sharded")])
        free_unused_tables(workers)
        shards = Shards(workers, wanted.name, wanted.shape, wanted.dtype)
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
    return _variable(shards, options)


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
    shards = Shards(table.workers, table.name, table.shape, value.dtype)
    _fill(shards, given if is_traced else value)
    return shards


def _fill(shards: Shards, source: Any) -> None:
    """From a traced function, a whole value, or one row that stands for all.

    It goes a little at a time, since TensorFlow may keep whatever memory it has once needed.
    """
    row, first, end = shards.shape[1:], shards.start, shards.stop
    ranges = list(chunk_ranges(shards.shape, shards.dtype.size, first, end))
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        chunks = rows_of_result(source, ranges, shards.workers.device)
    elif len(source) == 1:
        chunks = (tf.broadcast_to(source, [stop - start, *row]) for start, stop in ranges)
    else:
        chunks = (source[start:stop] for start, stop in ranges)
    shards.part = tf.Variable(tf.zeros([end - first, *row], shards.dtype), trainable=False)
    for (start, stop), rows in zip(ranges, chunks, strict=True):
        write_rows(shards.part, np.arange(start, stop) - first, rows)


def _variable(shards: Shards, options: dict[str, Any]) -> tf.Variable:
    with tf.init_scope(), plain_variables():
        variable = TableVariable(shards, **{name: options.get(name) for name in _OPTIONS})
    weakref.finalize(variable, setattr, shards, "is_used", False)
    return variable

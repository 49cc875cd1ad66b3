"""Any process with TensorFlow: padding and `preprocess`, for datasets, scoring and exports."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from sparktf.errors import DataError
from sparktf.io._schema._columns import Leaf
from sparktf.io._schema._features import lengths_of

_MADE_UP_ROWS = 3


def padded(tensor: Any, leaf: Leaf) -> Any:
    """A dense tensor, if the leaf is padded. Its own dimensions are the last of `tensor`."""
    if leaf.pad is None:
        return tensor
    lengths, rank = lengths_of(leaf.pad), tensor.shape.rank
    shape = [*[None] * (rank - len(lengths)), *lengths]
    reversed_axes = list(range(rank - len(lengths), rank)) if leaf.pad.side == "left" else []
    is_ragged = isinstance(tensor, tf.RaggedTensor)
    dense = tensor.flat_values if is_ragged else tensor
    if dense.shape.rank > 1:  # only ragged dimensions can change their length
        inner = tf.RaggedTensor.from_tensor(dense, ragged_rank=dense.shape.rank - 1)
        tensor = tensor.with_flat_values(inner) if is_ragged else inner
    if reversed_axes:
        tensor = tf.reverse(tensor, reversed_axes)
    value: Any = leaf.pad.value
    value = value if isinstance(value, str) else np.array(value, tensor.dtype.as_numpy_dtype)
    dense = tensor.to_tensor(value, shape=shape)
    return tf.ensure_shape(tf.reverse(dense, reversed_axes) if reversed_axes else dense, shape)


def required_arguments(fn: Callable[..., Any]) -> int:
    """More than one means that it takes the label too."""
    if hasattr(fn, "trainable_weights"):  # a layer
        return 1
    parameters = inspect.signature(getattr(fn, "python_function", fn)).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional)


def converted(fn: Callable[..., Any]) -> Callable[..., Any]:
    """With Python's `if` and `for` turned into ops, as in `Dataset.map`."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(fn, autograph.control_status_ctx())


def last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{lines[-1].strip() if 'in user code' in lines[0] else repr(error)}"[:400]


def preprocessed(dataset: tf.data.Dataset, fn: Callable[..., Any]) -> tf.data.Dataset:
    """As in scoring, `fn` is given batches, or else each row if it cannot take those."""
    is_tuple, count = isinstance(dataset.element_spec, tuple), max(required_arguments(fn), 1)
    specs = dataset.element_spec if is_tuple else (dataset.element_spec,)
    if count > len(specs):
        raise DataError(f"preprocess takes {count} arguments. Pass a label, or let it take one.")

    def of_batch(*given: Any) -> tuple[Any, ...]:
        result = converted(fn)(*given)
        return result if type(result) is tuple else (result,)

    def of_rows(*given: Any) -> tuple[Any, ...]:
        first = tf.nest.map_structure(lambda tensor: tensor[0], given)
        one = tf.function(of_batch, autograph=False).get_concrete_function(*first)
        outputs = tf.nest.map_structure(tf.type_spec_from_value, one.structured_outputs)
        return tf.map_fn(lambda row: of_batch(*row), given, fn_output_signature=outputs)

    def mapped(form: Callable[..., tuple[Any, ...]]) -> tf.data.Dataset:
        def element(*given: Any) -> Any:
            made = form(*given[:count])
            made += given[len(made) :]
            return made if len(made) > 1 else made[0]

        return dataset.map(tf.autograph.experimental.do_not_convert(element))

    build_layers(getattr(fn, "python_function", fn), specs[:count])
    try:
        return mapped(of_batch)
    except Exception as error:
        try:
            return mapped(of_rows)
        except Exception:
            raise DataError(
                "preprocess can be called neither on a batch of these columns nor on one row: "
                f"{last_line(error)}"
            ) from error


def build_layers(call: Callable[..., Any], specs: Any) -> None:
    """A layer that is first called within a trace may keep that trace's tensors."""
    with contextlib.suppress(Exception):  # the trace says what is wrong
        call(*tf.nest.map_structure(made_up, specs))


def made_up(spec: Any) -> Any:
    shape = [_MADE_UP_ROWS, *(size or 4 for size in spec.shape[1:])]
    numbers = np.random.RandomState(0).randint(1, 4, shape) + np.indices(shape)[0]
    dense = tf.as_string(numbers) if spec.dtype == tf.string else tf.cast(numbers, spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_tensor(dense, ragged_rank=spec.ragged_rank)
    return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense

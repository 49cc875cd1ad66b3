"""Any process with TensorFlow: a batch of tensors as an Arrow array, one value a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sparktf.errors import DataError

# Spark has no unsigned or 16-bit float types, so these widen.
_WIDER = {"uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_WIDER |= {"float16": "float32", "bfloat16": "float32"}
_SAME = {"bool", "int8", "int16", "int32", "int64", "float32", "float64"}


def named_parts(value: Any) -> dict[str, Any] | None:
    """The named parts of a dict or tuple; None for a tensor."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if isinstance(value, (tuple, list)):
        return {f"_{at + 1}": part for at, part in enumerate(value)}
    return None


def scalar_type(dtype: str, name: str) -> pa.DataType:
    if dtype == "string":
        return pa.binary()
    if dtype not in _SAME and dtype not in _WIDER:
        raise DataError(f"{name!r} has the type {dtype}, which Spark lacks. Cast it with tf.cast.")
    return pa.from_numpy_dtype(np.dtype(_WIDER.get(dtype, dtype)))


def arrow_type(spec: Any, name: str) -> pa.DataType:
    parts = named_parts(spec)
    if parts is not None:
        return pa.struct([(key, arrow_type(part, f"{name}.{key}")) for key, part in parts.items()])
    if not spec.shape.rank:
        raise DataError(
            f"{name!r} has the shape {spec.shape}, so its rows are unknown. "
            "Give it a batch dimension and a known rank, with tf.ensure_shape."
        )
    kind = scalar_type(spec.dtype.name, name)
    for _ in range(spec.shape.rank - 1):
        kind = pa.list_(kind)
    return kind


def tensor_to_arrow(tensor: Any, name: str) -> pa.Array:
    import tensorflow as tf

    parts = named_parts(tensor)
    if parts is not None:
        arrays = [tensor_to_arrow(part, f"{name}.{key}") for key, part in parts.items()]
        return pa.StructArray.from_arrays(arrays, names=list(parts))
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
    if isinstance(tensor, tf.RaggedTensor):
        splits = pa.array(tensor.row_splits.numpy(), pa.int32())
        return pa.ListArray.from_arrays(splits, tensor_to_arrow(tensor.values, name))
    values, dtype = tensor.numpy(), tensor.dtype.name
    if dtype == "uint64" and values.size and values.max() >= 2**63:
        raise DataError(f"{name!r} has a value above the largest long. Cast it to a string.")
    flat = values.astype(_WIDER[dtype]).ravel() if dtype in _WIDER else values.ravel()
    array = pa.array(flat, scalar_type(dtype, name))
    for axis in range(values.ndim - 1, 0, -1):
        edges = np.arange(np.prod(values.shape[:axis]) + 1) * values.shape[axis]
        array = pa.ListArray.from_arrays(pa.array(edges, pa.int32()), array)
    return array

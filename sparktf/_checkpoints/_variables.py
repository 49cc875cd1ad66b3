"""Child process: a model's variables and hash tables as arrays."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sparktf._checkpoints import _files
from sparktf._checkpoints._files import Array, RowRun
from sparktf._compat._flavour import KerasFlavour, Model
from sparktf._train_state import shards_of


def numeric_variables(variables: Sequence[tf.Variable]) -> list[Any]:
    return [variable for variable in variables if variable.dtype != tf.string]


def handles_of(variable: tf.Variable) -> list[tf.Tensor]:
    """A variable that is partitioned over servers has one for each part."""
    return [part.handle for part in getattr(variable, "variables", None) or [variable]]


def besides(variables: Sequence[tf.Variable], known: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Each once."""
    seen = {id(handle) for variable in known for handle in handles_of(variable)}
    found = {id(handles_of(variable)[0]): variable for variable in numeric_variables(variables)}
    return [variable for handle, variable in found.items() if handle not in seen]


def read_variable(variable: tf.Variable) -> NDArray[Any]:
    value = np.asarray(variable.numpy())
    return value.astype(np.float32) if variable.dtype == tf.bfloat16 else value


def write_variable(variable: tf.Variable, value: NDArray[Any]) -> None:
    variable.assign(tf.cast(value, variable.dtype))


def stored_dtype(variable: tf.Variable) -> np.dtype[Any]:
    return np.dtype(np.float32 if variable.dtype == tf.bfloat16 else variable.dtype.as_numpy_dtype)


def _held(variable: tf.Variable) -> tuple[int, tf.Variable] | None:
    """The number of this worker's first row, and its rows. None for a variable on a server."""
    if (shards := shards_of(variable)) is not None:
        return shards.start, shards.part
    return None if "/job:ps/" in handles_of(variable)[0].device else (0, variable)


def _without_copy(variable: tf.Variable) -> tf.Tensor:
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)  # which a sparse update turns on
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def read_rows(variable: tf.Variable, start: int = 0, stop: int | None = None) -> Iterator[RowRun]:
    """A little at a time. Of a sharded variable, all that this worker holds."""
    held, dtype = _held(variable), stored_dtype(variable)
    first, value = (held[0], _without_copy(held[1])) if held else (0, read_variable(variable))
    for begin, end in _files.chunk_ranges(value.shape, dtype.itemsize, start, stop):
        yield first + begin, np.array(value[begin:end], dtype)


def write_rows(part: tf.Variable, places: NDArray[np.int64], rows: NDArray[Any]) -> None:
    if len(places):
        updates = tf.cast(rows, part.dtype)
        tf.raw_ops.ResourceScatterUpdate(resource=part.handle, indices=places, updates=updates)
        tf.raw_ops.DisableCopyOnRead(resource=part.handle)


def checksum(variable: tf.Variable) -> int:
    if (
        not variable.shape.rank
        or variable.shape.num_elements() * variable.dtype.size < _files.CHUNK_BYTES
    ):
        return zlib.crc32(read_variable(variable).tobytes())
    found = 0
    for _, rows in read_rows(variable):
        found = zlib.crc32(rows.data, found)
    return found


def digest_of_variable(variable: tf.Variable) -> int:
    """Much quicker than `checksum`, and never stored."""
    value = tf.raw_ops.Reshape(tensor=_without_copy(variable), shape=(1, -1))
    digest = tf.raw_ops.Fingerprint(data=value, method="farmhash64")
    return int.from_bytes(digest.numpy().tobytes(), "little")


def load(variable: tf.Variable, array: Array, moved: NDArray[np.int64] | None = None) -> None:
    """Each row goes to its own place, or to that in `moved`. A worker reads only what it holds."""
    held = _held(variable)
    is_small = not isinstance(array, _files.StoredArray) and not shards_of(variable)
    if not held or (is_small and moved is None and array.shape == variable.shape):
        write_variable(variable, _files.whole(array))
        return

    first, part = held

    def places(start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        rows = np.arange(start, stop) if moved is None else moved[start:stop]
        return rows - first, (first <= rows) & (rows < first + part.shape[0])

    for start, rows in _files.rows_of(array, lambda *ends: bool(places(*ends)[1].any())):
        local, is_own = places(start, start + len(rows))
        write_rows(part, local[is_own], rows[is_own])


def restore(variables: Sequence[tf.Variable], arrays: Mapping[str, Array], section: str) -> None:
    for at, variable in enumerate(numeric_variables(variables)):
        load(variable, arrays[f"{section}/{at}"])


def refresh(keras: KerasFlavour, model: Model) -> None:
    for layer in keras.layers(model):
        if isinstance(layer, keras.api.layers.Normalization):  # it keeps a copy of its weights
            layer.finalize_state()


class HashTable(NamedTuple):
    handle: tf.Tensor
    keys: tf.DType
    values: tf.DType

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.raw_ops.LookupTableExportV2(
            table_handle=self.handle, Tkeys=self.keys, Tvalues=self.values
        )

    def to_bytes(self) -> NDArray[np.uint8]:
        """Two serialized tensors in a third, since keys may be strings."""
        both = tf.stack([tf.io.serialize_tensor(tensor) for tensor in self.export()])
        return np.frombuffer(tf.io.serialize_tensor(both).numpy(), np.uint8)

    def load(self, data: NDArray[np.uint8]) -> None:
        keys, values = tf.io.parse_tensor(data.tobytes(), tf.string)
        tf.raw_ops.LookupTableImportV2(
            table_handle=self.handle,
            keys=tf.io.parse_tensor(keys, self.keys),
            values=tf.io.parse_tensor(values, self.values),
        )

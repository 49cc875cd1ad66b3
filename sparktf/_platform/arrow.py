"""Any process: a uniform view of Arrow's nested types, across pyarrow versions."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

types = pa.types


def is_vector(kind: pa.DataType) -> bool:
    """Whether this is how Spark stores an ML vector."""
    return types.is_struct(kind) and [f.name for f in kind] == ["type", "size", "indices", "values"]


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_sequence(kind: pa.DataType) -> bool:
    """Whether each value has a length and items: an array, an ML vector or a map."""
    return is_list(kind) or is_vector(kind) or types.is_map(kind)


def is_bytes(kind: pa.DataType) -> bool:
    return str(kind).removeprefix("large_").removesuffix("_view") in (
        "string",
        "binary",
    ) or bool(types.is_fixed_size_binary(kind) and not types.is_decimal(kind))


def plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if types.is_dictionary(kind) else kind


def plain(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def item_type(kind: pa.DataType) -> pa.DataType:
    if is_vector(kind):
        return pa.float64()
    if types.is_map(kind):
        return pa.struct([("keys", kind.key_type), ("values", kind.item_type)])
    return kind.value_type


def to_numpy(array: pa.Array) -> NDArray[Any]:
    return array.to_numpy(zero_copy_only=False)


def lengths(array: pa.Array) -> NDArray[np.int64]:
    """The length of each value of a sequence; 0 for a null."""
    if is_vector(array.type):
        kind, size, _, values = array.flatten()
        found = pc.if_else(pc.equal(kind, 0), size.cast(pa.int64()), pa.array(lengths(values)))
    elif types.is_map(array.type):
        found = pc.list_value_length(as_list(array))
    else:
        found = pc.list_value_length(array)
    return to_numpy(found.fill_null(0)).astype(np.int64)


def offsets(sizes: NDArray[Any]) -> NDArray[np.int64]:
    result = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=result[1:])
    return result


def as_list(array: pa.Array) -> pa.Array:
    """A sequence as a list: a map's items become structs, and a sparse vector gets its zeros."""
    if is_list(array.type):
        return array
    if is_vector(array.type):
        edges, items = pa.array(offsets(lengths(array))), pa.array(_densify(array))
    else:
        edges = pa.array(to_numpy(array.offsets).astype(np.int64))
        items = pa.StructArray.from_arrays(array.values.flatten(), names=["keys", "values"])
    result = pa.LargeListArray.from_arrays(edges, items)
    if array.null_count:
        result = result.take(pa.array(np.arange(len(array)), mask=to_numpy(array.is_null())))
    return result


def _densify(array: pa.Array) -> NDArray[np.float64]:
    kind, _, indices, values = array.flatten()
    numbers = to_numpy(values.flatten())
    sparse = to_numpy(pc.equal(kind, 0).fill_null(False))
    if not sparse.any():
        return numbers
    stored, edges = lengths(values), offsets(lengths(array))
    within = np.arange(len(numbers)) - np.repeat(offsets(stored)[:-1], stored)
    within[np.repeat(sparse, stored)] = to_numpy(indices.filter(pa.array(sparse)).flatten())
    dense = np.zeros(edges[-1])
    dense[np.repeat(edges[:-1], stored) + within] = numbers
    return dense


def stored_entries(vectors: pa.Array) -> pa.Array:
    """ML vectors as lists of "indices" and "values". A dense one loses its zeros."""
    kind, _, indices, values = vectors.flatten()
    numbers, stored = to_numpy(values.flatten()), lengths(values)
    is_sparse = to_numpy(pc.equal(kind, 0).fill_null(False))
    of_sparse = np.repeat(is_sparse, stored)
    places = np.arange(len(numbers)) - np.repeat(offsets(stored)[:-1], stored)
    places[of_sparse] = to_numpy(indices.filter(pa.array(is_sparse)).flatten())
    kept = of_sparse | (numbers != 0)
    entries = pa.StructArray.from_arrays([places[kept], numbers[kept]], ["indices", "values"])
    return pa.LargeListArray.from_arrays(offsets(kept)[offsets(stored)], entries)


def rows_with_nulls(array: pa.Array) -> NDArray[np.bool_]:
    """Which rows are null, or hold a null at any depth."""
    array = plain(array)
    found = to_numpy(array.is_null()) if array.null_count else np.zeros(len(array), bool)
    if is_vector(array.type):
        return found
    if is_sequence(array.type):
        items = as_list(array).flatten()
        if items.null_count or types.is_nested(items.type):
            found[np.repeat(np.arange(len(array)), lengths(array))[rows_with_nulls(items)]] = True
    elif types.is_struct(array.type):
        for field in array.flatten():
            found |= rows_with_nulls(field)
    return found


def is_utf8(array: pa.Array) -> bool:
    try:
        array.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def _written(batch: pa.RecordBatch | pa.Table, sink: pa.NativeFile) -> pa.NativeFile:
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    return sink


def serialize(batch: pa.RecordBatch | pa.Table) -> pa.Buffer:
    return _written(batch, pa.BufferOutputStream()).getvalue()


def serialized_size(batch: pa.RecordBatch | pa.Table) -> int:
    return int(_written(batch, pa.MockOutputStream()).size())


def deserialize(data: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()

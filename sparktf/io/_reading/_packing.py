"""Any process: leaves as Arrow columns that are cheap to store and shuffle, and on into tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparktf._platform import arrow
from sparktf.io._schema._columns import STRING, Flat, Leaf

_FEWEST_BUNDLED = 64
_ALONE_BYTES = 256  # a column this wide gains nothing from sharing a record


class Bundle(NamedTuple):
    """What is stored and shuffled as one column: one leaf, or many numbers side by side."""

    leaf: Leaf
    members: list[int]  # their places among all leaves


def bundles(leaves: Sequence[Leaf]) -> list[Bundle]:
    """A wider table has fewer rows in a block, so a cost for each column would grow twice over."""
    scalars = defaultdict(list)
    for at, leaf in enumerate(leaves):
        if not leaf.dims and leaf.dtype != STRING:
            scalars[leaf.dtype].append(at)
    joined = [
        Bundle(Leaf((), (), dtype, (len(members),)), members)
        for dtype, members in scalars.items()
        if len(members) >= _FEWEST_BUNDLED
    ]
    taken = {at for bundle in joined for at in bundle.members}
    return [Bundle(leaf, [at]) for at, leaf in enumerate(leaves) if at not in taken] + joined


def pack_bundle(flats: Sequence[Flat], bundle: Bundle) -> pa.Array:
    if len(flats) == 1:
        return pack(flats[0], bundle.leaf)
    return pack(Flat(np.stack([flat.values for flat in flats]).T.ravel()), bundle.leaf)


def _row_items(leaf: Leaf) -> int:
    """Numbers in a row, where a row is a fixed run of bytes; else 0."""
    return 0 if leaf.dtype == STRING else math.prod(dim or 0 for dim in leaf.dims)


def pack(flat: Flat, leaf: Leaf) -> pa.Array:
    """Rows of fixed size become fixed-size binary, so that shuffling copies each in one go."""
    items = _row_items(leaf)
    if items and leaf.dims:
        kind = pa.binary(items * flat.values.itemsize)
        data = pa.py_buffer(np.ascontiguousarray(flat.values).view(np.uint8))
        return pa.Array.from_buffers(kind, len(flat.values) // items, [None, data])
    array = flat.values if leaf.dtype == STRING else pa.array(flat.values)
    for sizes in reversed(flat.lengths):
        array = pa.LargeListArray.from_arrays(arrow.offsets(sizes), array)
    return array


def unpack_leaf(array: pa.Array, leaf: Leaf) -> Iterator[NDArray[Any]]:
    """The row splits of each ragged dimension, then the values, to match `component_specs`."""
    items = _row_items(leaf)
    if items and leaf.dims:
        start = array.offset * array.type.byte_width
        values = np.frombuffer(array.buffers()[1], leaf.dtype, len(array) * items, start)
        yield values.reshape(len(array), *(dim or 0 for dim in leaf.dims))
        return
    for _ in range(leaf.ragged_rank):
        splits = arrow.to_numpy(array.offsets)
        yield splits - splits[0]
        array = array.flatten()
    shape = (len(array), *(dim or 0 for dim in leaf.dims[leaf.ragged_rank :]))
    for _ in shape[1:]:
        array = array.flatten()
    yield arrow.to_numpy(array).reshape(shape)


def component_specs(leaf: Leaf) -> list[Any]:
    import tensorflow as tf

    values = tf.TensorSpec((None, *leaf.dims[leaf.ragged_rank :]), leaf.dtype)
    return [*[tf.TensorSpec([None], tf.int64)] * leaf.ragged_rank, values]


def to_tensor(components: Iterator[Any], leaf: Leaf) -> Any:
    """Take one leaf's components from the stream, and make its tensor."""
    import tensorflow as tf

    splits = [next(components) for _ in range(leaf.ragged_rank)]
    values = next(components)
    if not splits:
        return values
    return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)


class Block(NamedTuple):
    records: Sequence[NDArray[np.void]]
    others: pa.Table  # strings and ragged arrays


class Located(NamedTuple):
    """One kind of record, and where in it each row of a window is."""

    records: NDArray[np.void]
    places: NDArray[np.int64]

    def take(self, rows: NDArray[np.int64]) -> NDArray[np.void]:
        found = _allocated((len(rows),), self.records.dtype)
        # Under the mode "raise", NumPy would fill a buffer of its own and then copy that.
        return self.records.take(self.places[rows], out=found, mode="clip")


class RecordLayout:
    """Where each of a packed table's columns is kept."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaves = leaves
        fields = {
            at: np.dtype((leaf.dtype, leaf.dims))
            for at, leaf in enumerate(leaves)
            if _is_fixed(leaf)
        }
        narrow = [at for at, field in fields.items() if field.itemsize < _ALONE_BYTES]
        narrow.sort(key=lambda at: -fields[at].alignment)  # NumPy copies aligned values faster
        alone = [[at] for at, field in fields.items() if field.itemsize >= _ALONE_BYTES]
        self._members = [*alone, narrow] if narrow else alone  # of each kind of record
        self._types = [
            np.dtype([(str(at), fields[at]) for at in members], align=True)
            for members in self._members
        ]
        self._others = [at for at in range(len(leaves)) if at not in fields]
        #: Each kind of record as plain bytes, since NumPy would move fields one at a time.
        self.kinds = [np.dtype(f"V{kind.itemsize}") for kind in self._types]

    def to_block(self, packed: pa.Table) -> Block:
        records = []
        for members, kind in zip(self._members, self._types, strict=True):
            columns = [self._unpacked(packed.column(at), at)[0] for at in members]
            if len(members) == 1:
                data = np.ascontiguousarray(columns[0]).reshape(-1)
            else:
                data = _allocated((len(packed),), kind)
                for at, values in zip(members, columns, strict=True):
                    data[str(at)] = values
            records.append(data.view(np.uint8).view(f"V{kind.itemsize}"))
        return Block(records, packed.select(self._others))

    def to_table(self, block: Block) -> pa.Table:
        arrays = [
            pa.Array.from_buffers(
                pa.binary(r.itemsize), len(r), [None, pa.py_buffer(r.view(np.uint8))]
            )
            for r in block.records
        ]
        columns = [*arrays, *block.others.columns]
        return pa.Table.from_arrays(columns, names=[str(at) for at in range(len(columns))])

    def unpack(self, table: pa.Table) -> list[list[NDArray[Any]]]:
        """For each leaf, the row splits of its ragged dimensions and then its values."""
        columns = iter(table.columns)
        found = {at: [values] for at, values in self._fields(columns)}
        found |= {at: self._unpacked(c, at) for at, c in zip(self._others, columns, strict=True)}
        return [found[at] for at in range(len(self._leaves))]

    def _fields(self, columns: Iterator[pa.ChunkedArray]) -> Iterator[tuple[int, NDArray[Any]]]:
        for members, kind in zip(self._members, self._types, strict=True):
            array = arrow.plain(next(columns))
            data = array.buffers()[1] or b""
            records = np.frombuffer(data, kind, len(array), array.offset * kind.itemsize)
            for at in members:
                values = records[str(at)]
                if len(members) > 1:
                    values = _allocated(values.shape, values.dtype)
                    values[...] = records[str(at)]
                yield at, values

    def _unpacked(self, column: pa.ChunkedArray, at: int) -> list[NDArray[Any]]:
        return list(unpack_leaf(arrow.plain(column), self._leaves[at]))


def _is_fixed(leaf: Leaf) -> bool:
    return leaf.dtype != STRING and all(leaf.dims)


def _allocated(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Arrow's memory is aligned as TensorFlow needs it, and is reused without new page faults."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * dtype.itemsize))

"""Executor: from a batch of Arrow columns to the model's outputs. The driver creates it."""

from __future__ import annotations

import copy
import functools
import hashlib
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import SparkSession

from sparktf._checks import whole_number
from sparktf._platform import arrow, devices, jobs, shipping, storage
from sparktf.errors import DataError
from sparktf.io._schema._columns import Leaf
from sparktf.io._schema._from_tensors import tensor_to_arrow
from sparktf.scoring._executor._bad_rows import BadRows, Batch, ModelDataError, NullRows, Tally
from sparktf.scoring._serving._binding import Binding
from sparktf.scoring._serving._feeding import Feed, input_components, leaf_of, variable_shapes
from sparktf.scoring._serving._servable import Servable, has_guessed_types

MAX_MODELS = 4
MAX_BYTES = 2 << 30
_models: OrderedDict[tuple[str, str, str], tuple[Any, int]] = OrderedDict()
_BATCH_ROWS = 1024
_BATCH_BYTES = 16 << 20


def loaded_endpoint(digest: str, name: str, archive: Callable[[], bytes | memoryview]) -> Any:
    """The loaded model. The ones used least recently make room for it."""
    key = (digest, name, devices.of_task())
    if key not in _models:
        from sparktf.scoring._serving._endpoint import Endpoint

        data = archive()
        while _models and (
            len(_models) >= MAX_MODELS
            or sum(n for _, n in _models.values()) + len(data) > MAX_BYTES
        ):
            _models.popitem(last=False)
        _models[key] = Endpoint(data, name, storage.local_folder()), len(data)
    _models.move_to_end(key)
    return _models[key][0]


def load_group_model(data: bytes) -> Servable:
    """One of `fit_by_group`'s. A `Predictor` then finds it here."""
    guessed = has_guessed_types(data)
    device = devices.of_task()
    import tensorflow as tf

    from sparktf.scoring._serving._endpoint import OWN_ENDPOINT, describe_endpoint

    with tf.device(device):
        loaded = loaded_endpoint(hashlib.sha256(data).hexdigest(), OWN_ENDPOINT, lambda: data)
        found = describe_endpoint(loaded, data)
    return replace(found, inputs=tuple(replace(one, guessed=guessed) for one in found.inputs))


class Predictor:
    """Holds the model's bytes as they were when it was made, whatever becomes of the file.

    With `preprocess`, columns feed that function, and `model.inputs` are its inputs.
    """

    def __init__(
        self,
        spark: SparkSession,
        binding: Binding,
        batch_size: int | None,
        on_error: str,
    ) -> None:
        model, preprocess = binding.model, binding.preprocess
        self._bad_rows = BadRows(spark, on_error, model.result_type)
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._fill: dict[str, Any] = {}
        self.null_rows, self._takes = NullRows(spark), model.inputs
        self.model = replace(model, archive=b"", inputs=(preprocess or model).inputs)
        shipping.prepare(spark)
        self._digest, self._archive = _shared(spark, model)
        self._first: tuple[str, jobs.Shared] | None = None  # `preprocess`, after its digest
        self._most_rows = _BATCH_ROWS
        if preprocess is not None:
            self._first, self._most_rows = _shared(spark, preprocess), _rows_that_fit(model)
            self._batch_size = preprocess.fixed_batch or self._batch_size

    def with_model(self, model: Servable, where: str) -> Predictor:
        """On an executor, for one group's model."""
        if model.inputs != self._takes or model.outputs != self.model.outputs:
            raise DataError(
                f"The model for {where} has other inputs or outputs than another group's: "
                f"{_signature(model.inputs, model)}, and {_signature(self._takes, self.model)}.\n"
                "Give all models the same, or score each kind by itself."
            )
        other = copy.copy(self)
        other._digest, other._archive = _shared(None, model)
        return other

    def without_model(self, rows: int, key: Sequence[str]) -> pa.Array:
        unknown = Counter({" and ".join(map(repr, key)): rows})
        self.null_rows.count(Tally(rows, rows, unknown_keys=unknown))
        return pa.nulls(rows, self.model.result_type)

    def filling(self, fill: Mapping[str, Any]) -> Predictor:
        other = copy.copy(self)
        other._fill = dict(fill)
        return other

    def __call__(self, feeds: Sequence[Feed], batch: Batch, strict: bool) -> pa.Array:
        names, columns = batch.names, list(map(arrow.plain, batch.columns))
        tally = self.tally(feeds, names, columns)
        self.null_rows.count(tally)
        # pandas gives a column of nulls alone any type.
        lack_a_type = not strict and any(c.null_count or "null" in str(c.type) for c in columns)
        if lack_a_type and tally.nulls == tally.rows:
            return pa.nulls(len(columns[0]), self.model.result_type)
        leaves = [  # a column of the wrong type is no fault of one row
            [leaf_of(feed, names[at], columns[at].type, strict) for at in feed.columns]
            for feed in feeds
        ]
        predict = functools.partial(self._of_rows, feeds, names, leaves, bool(tally.nulls))
        return self._bad_rows.around(predict, replace(batch, columns=columns))

    def _of_rows(
        self,
        feeds: Sequence[Feed],
        names: Sequence[str],
        leaves: Sequence[Sequence[Leaf]],
        has_nulls: bool,
        columns: Sequence[pa.Array],
    ) -> pa.Array:
        rows = len(columns[0])
        skipped = self.with_nulls(feeds, names, columns) if has_nulls else np.zeros(rows, bool)
        if skipped.all():
            return pa.nulls(rows, self.model.result_type)
        kept = np.flatnonzero(~skipped)
        if skipped.any():
            columns = [column.take(kept) for column in columns]
        buckets = self._equal_shapes(feeds, leaves, columns)
        results: list[pa.Array] = []
        for bucket in buckets:
            part = columns if len(buckets) == 1 else [column.take(bucket) for column in columns]
            results += self._predict(feeds, leaves, part)
        result = pa.concat_arrays(results)
        if len(buckets) == 1 and not skipped.any():
            return result
        places = np.zeros(rows, np.int64)
        places[kept[np.concatenate(buckets)]] = np.arange(len(kept))
        return result.take(pa.array(places, mask=skipped))

    def with_nulls(
        self, feeds: Sequence[Feed], names: Sequence[str], columns: Sequence[pa.Array]
    ) -> NDArray[np.bool_]:
        found = self._nulls_by_column(feeds, names, columns).values()
        return functools.reduce(np.logical_or, found, np.zeros(len(columns[0]), bool))

    def _nulls_by_column(
        self, feeds: Sequence[Feed], names: Sequence[str], columns: Sequence[pa.Array]
    ) -> dict[str, NDArray[np.bool_]]:
        found: dict[str, NDArray[np.bool_]] = {}
        for feed in feeds:
            for at in feed.columns:
                column, name = _used(columns[at], feed.fields), names[at]
                may_have = column.null_count or pa.types.is_nested(arrow.plain_type(column.type))
                if may_have and self._fill.get(name) is None:
                    found[name] = arrow.rows_with_nulls(column) | found.get(name, False)
        return found

    def tally(
        self, feeds: Sequence[Feed], names: Sequence[str], columns: Sequence[pa.Array]
    ) -> Tally:
        found = self._nulls_by_column(feeds, names, columns)
        counts = +Counter({name: int(rows.sum()) for name, rows in found.items()})
        nulls = int(self.with_nulls(feeds, names, columns).sum()) if counts else 0
        return Tally(len(columns[0]), nulls, counts)

    def components(
        self, feed: Feed, leaves: Sequence[Leaf], columns: Sequence[pa.Array]
    ) -> list[NDArray[Any]]:
        fills = [self._fill.get(leaf.path[0]) for leaf in leaves]
        return input_components(feed, [columns[at] for at in feed.columns], leaves, fills)

    def _equal_shapes(
        self, feeds: Sequence[Feed], leaves: Sequence[Sequence[Leaf]], columns: Sequence[pa.Array]
    ) -> list[NDArray[np.int64]]:
        """Rows that can share a dense batch. Padding them instead would change the outputs."""
        sizes = []
        for feed, (leaf, *_) in zip(feeds, leaves, strict=True):
            fill = self._fill.get(leaf.path[0])
            sizes += variable_shapes(feed, columns[feed.columns[0]], leaf, fill)
        if not sizes:
            return [np.arange(len(columns[0]))]
        order = np.lexsort(sizes)
        changes = np.diff(np.stack(sizes)[:, order]).any(axis=0)
        return np.split(order, np.flatnonzero(changes) + 1)

    def _predict(
        self, feeds: Sequence[Feed], leaves: Sequence[Sequence[Leaf]], columns: Sequence[pa.Array]
    ) -> Iterator[pa.Array]:
        device = devices.of_task()
        import tensorflow as tf

        from sparktf.scoring._serving._endpoint import OWN_ENDPOINT

        rows, fixed = len(columns[0]), self.model.fixed_batch
        fitting = _BATCH_BYTES * rows // max(sum(column.nbytes for column in columns), 1)
        size = fixed or self._batch_size or min(max(fitting, 1), self._most_rows)
        if fixed and rows % fixed:
            padded = np.minimum(np.arange(rows + -rows % fixed), rows - 1)
            columns = [column.take(padded) for column in columns]
        parts = [self.components(*pair, columns) for pair in zip(feeds, leaves, strict=True)]
        with tf.device(device):
            endpoint = loaded_endpoint(self._digest, self.model.endpoint, self._archive.get)
            first = self._first and loaded_endpoint(
                self._first[0], OWN_ENDPOINT, self._first[1].get
            )
            for start in range(0, rows, size):
                stop = min(start + size, len(columns[0]))
                tensors = [
                    _tensor(part, leaf, spec, start, stop)
                    for part, (leaf, *_), spec in zip(
                        parts, leaves, (first or endpoint).specs, strict=True
                    )
                ]
                tensors = list(first(tensors).values()) if first else tensors
                count = stop - start
                if count == 1 and endpoint.has_open_rank and not fixed:
                    tensors, count = list(map(_twice, tensors)), 2
                yield self._to_arrow(endpoint(tensors), count).slice(0, min(stop, rows) - start)

    def _to_arrow(self, outputs: Mapping[str, Any], rows: int) -> pa.Array:
        arrays = []
        for name, kind in self.model.outputs:
            label, tensor = name or "the model's output", outputs[name]
            if not tensor.shape.rank or tensor.shape[0] != rows:
                raise ModelDataError(
                    f"For {rows} rows, {label} has the shape {tensor.shape}. Scoring needs one "
                    "output for each row."
                )
            array = tensor_to_arrow(tensor, label)
            if not pa.types.is_list(kind) and pa.types.is_list(array.type):
                array = array.flatten()
            try:
                arrays.append(array if array.type == kind else array.cast(kind))
            except pa.ArrowInvalid:
                raise DataError(
                    f"A string in {label} is not UTF-8. Return tf.io.encode_base64 of it."
                ) from None
        if not self.model.is_named:
            return arrays[0]
        return pa.StructArray.from_arrays(arrays, [name for name, _ in self.model.outputs])


def _shared(spark: SparkSession | None, model: Servable) -> tuple[str, jobs.Shared]:
    return hashlib.sha256(model.archive).hexdigest(), jobs.Shared(spark, model.archive)


def _rows_that_fit(model: Servable) -> int:
    """A decoded image is far larger than its column. An open size counts as 224."""
    shapes = [(224, 224, 3) if given.dims is None else given.dims for given in model.inputs]
    size = sum(4 * math.prod(n or 224 for n in shape) for shape in shapes)
    return min(max(_BATCH_BYTES // size, 1), _BATCH_ROWS)


def _signature(inputs: Sequence[object], model: Servable) -> str:
    return f"{', '.join(map(str, inputs))} to {model.result_type}"


def _used(column: pa.Array, fields: Sequence[str]) -> pa.Array:
    """The field of a struct that the model reads. Nulls in the others do not matter."""
    for field in fields:
        at = column.type.get_field_index(field) if pa.types.is_struct(column.type) else -1
        if at < 0:
            break
        column = column.flatten()[at]
    return column


def _twice(tensor: Any) -> Any:
    import tensorflow as tf

    is_sparse = isinstance(tensor, tf.SparseTensor)
    return tf.sparse.concat(0, [tensor] * 2) if is_sparse else tf.concat([tensor] * 2, 0)


def _tensor(
    components: Sequence[NDArray[Any]], leaf: Leaf, spec: Any, start: int, stop: int
) -> Any:
    import tensorflow as tf

    from sparktf.io._schema._tensors import padded
    from sparktf.scoring._serving._endpoint import conformed

    if isinstance(spec, tf.SparseTensorSpec) and len(components) > 1 and not leaf.pad:
        edges, places, values = components
        chosen = slice(edges[start], edges[stop])
        rows = np.repeat(np.arange(stop - start), np.diff(edges[start : stop + 1]))
        entries = tf.cast(values[chosen], spec.dtype)
        return tf.SparseTensor(
            np.stack([rows, places[chosen]], 1), entries, [stop - start, spec.shape[1]]
        )
    splits = []
    for edges in components[:-1]:
        splits.append(tf.constant(edges[start : stop + 1] - edges[start], tf.int64))
        start, stop = edges[start], edges[stop]
    values = tf.convert_to_tensor(np.ascontiguousarray(components[-1][start:stop]), leaf.dtype)
    if splits:
        values = tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
    return conformed(padded(values, leaf), spec)

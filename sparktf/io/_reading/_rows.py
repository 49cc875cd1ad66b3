"""Any process: `dataset()`, for converters and for DataFrames passed to a runner."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktf import _context
from sparktf._checks import whole_number
from sparktf._context import Role
from sparktf._platform import arrow
from sparktf.errors import DataError
from sparktf.io._reading import _sharding
from sparktf.io._reading._reader import WINDOW_BYTES, BlockReader
from sparktf.io._reading._sharding import (
    EqualBatches,
    Piece,
    Source,
    is_mostly_zeros,
    whole_row_size,
)
from sparktf.io._reading._spill import SpillSource
from sparktf.io._schema._columns import (
    Leaf,
    flatten_leaf,
    is_row,
    plan_columns,
    require_room,
    sparse_leaves,
    with_padding,
)
from sparktf.io._schema._feature_specs import FeatureSpecs, TensorSpec
from sparktf.io._schema._features import (
    Features,
    Pad,
    column_names,
    features_of,
    fills_of,
    respelled,
)
from sparktf.io._schema._names import find_columns
from sparktf.io._schema._profile import ITEM, ValueFacts

if TYPE_CHECKING:
    import tensorflow as tf

    from sparktf.io._reading._tf_dataset import Epochs

Selection = str | Sequence[str] | None


class Rows:
    """Rows that can be streamed into tf.data."""

    def __init__(self, source: Source, dtype: str | None) -> None:
        self._source = source
        self._dtype = dtype

    def __len__(self) -> int:
        """The number of rows, over all workers."""
        return self._source.rows

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._source.schema.names)

    def dataset(
        self,
        batch_size: int,
        *,
        features: Features | Selection = None,
        label: Selection = None,
        weight: Selection = None,
        shuffle: bool = False,
        seed: int = 0,
        fill: Mapping[str, Any] | float | None = None,
        drop_remainder: bool = False,
        shard: tuple[int, int] | None = None,
        ragged: Selection = None,
        pad: Mapping[str, Pad | int | Sequence[int] | None] | None = None,
        shuffle_bytes: int = WINDOW_BYTES,
        sparse: Selection = None,
    ) -> tf.data.Dataset:
        """Return one epoch of batches. Each new iteration is the next epoch.

        Args:
            batch_size: Rows in a step, over all workers.
            features: A name gives a tensor, a list a dict, and None a dict of the other columns.
                Or `Features`, whose short form is this with `fill`, `pad`, `ragged` and `sparse`.
            label: Makes each element `(x, y)`. A name or a list.
            weight: Makes each element `(x, y, w)`.
            shuffle: Mix the rows anew each epoch, as `seed` decides.
            fill: The value that stands in for nulls, by column, or one number for all numeric
                features. Any other null is an error.
            drop_remainder: Leave out a last batch that is short.
            shard: `(index, count)`. By default this worker's share, or all rows outside a run.
            ragged: Array columns to give as ragged tensors even where all lengths agree.
            pad: Array columns to give as dense tensors, each with a `Pad` or just its length.
            shuffle_bytes: The size of the window within which rows are shuffled.
            sparse: Columns of ML vectors to give as `tf.SparseTensor`.
        """
        batch_size = whole_number("batch_size", batch_size)
        shuffle_bytes = whole_number("shuffle_bytes", shuffle_bytes)
        seed = whole_number("seed", seed, minimum=0) % 2**32
        held, count = _own_shares(shard)
        described = features_of(features, fill=fill, pad=pad, ragged=ragged, sparse=sparse)
        parts = self._select(described.columns, label, weight)
        given = [name for part in parts for name in _names(part)]
        spelled = dict(zip(given, self._find(given), strict=True))
        names, options = list(dict.fromkeys(spelled.values())), respelled(described, self._find)
        inputs = {spelled[name]: name for name in _names(parts[0])}
        fill = fills_of(options.fill, {n: self._source.schema.field(n).type for n in inputs})
        pad, ragged, sparse = options.pad, _names(options.ragged), _names(options.sparse)
        leaves = [self._padded(leaf, pad, fill) for leaf in self._leaves(names, fill, ragged)]
        specs = _specs(parts[0], inputs, leaves, sparse, described.preprocess is not None)
        _remember(specs, features)
        whole_row, dense = None, []
        if shuffle and not _context.placement.has_released_order:
            whole_row = whole_row_size(self._source)
            dense = [name for name in names if name not in sparse]
            dense = self._dense_in_batches(dense, {*pad, *ragged}, fill)
        leaves, widths = self._sparse(leaves, [*sparse, *dense], fill)
        sizes = self._source.shares(count)
        schedules = [_sharding.plan_batches(sizes, at, batch_size, drop_remainder) for at in held]
        if not schedules[0]:
            raise DataError(
                f"drop_remainder=True leaves nothing of {len(self)} rows in batches of "
                f"{batch_size}. Use a smaller batch_size."
            )
        pieces = [self._source.pieces(at, count, seed if shuffle else None) for at in held]
        check = functools.partial(self._source.check, [piece for own in pieces for piece in own])
        check()

        import tensorflow as tf

        from sparktf.io._reading import _tf_dataset
        from sparktf.io._schema import _tensors

        def arrange(tensors: list[Any]) -> Any:
            return element_of(nest(leaves, list(map(_tensors.padded, tensors, leaves))))

        @tf.autograph.experimental.do_not_convert
        def with_sparse(*batch: Any) -> Any:
            tensors = dict(zip(order, tf.nest.flatten(batch), strict=True))
            columns = nest(leaves, [tensors[at] for at in range(len(leaves))])
            made = {
                name: _tf_dataset.to_sparse(**columns[name], width=n) for name, n in widths.items()
            }
            made |= {name: tf.sparse.to_dense(made[name]) for name in dense}
            return element_of(columns | made)

        def element_of(columns: Mapping[str, Any]) -> Any:
            element = tuple(
                columns[spelled[part]]
                if isinstance(part, str)
                else {name: columns[spelled[name]] for name in part}
                for part in parts
            )
            return element if len(element) > 1 else element[0]

        order = tf.nest.flatten(element_of(nest(leaves, range(len(leaves)))))

        def epochs_of(at: int, own: list[Piece], schedule: list[EqualBatches]) -> Epochs:
            reader = BlockReader(self._source, own, leaves, fill, whole_row)
            order = (seed, at) if shuffle else None
            return _tf_dataset.Epochs(reader, leaves, schedule, order, shuffle_bytes)

        def of_all_rows() -> Epochs:
            every = self._source.pieces(0, 1, seed if shuffle else None)
            schedule = _sharding.plan_batches([len(self)], 0, batch_size, drop_remainder)
            return epochs_of(0, every, schedule)

        shares = list(map(epochs_of, held, pieces, schedules))
        epochs = shares[0] if len(shares) == 1 else _tf_dataset.JoinedEpochs(shares)
        is_share = len(held) < count
        if is_share and shard is None and not isinstance(self._source, SpillSource):
            epochs.all_rows = _tf_dataset.AllRows(of_all_rows)
        steps = tf.data.experimental.assert_cardinality(sum(each.steps for each in schedules[0]))
        dataset = _tf_dataset.cut_batches(epochs, arrange)
        dataset = (dataset.map(with_sparse) if widths else dataset).apply(steps)
        dataset = _tf_dataset.ShardDataset(dataset, is_share, epochs, check, (held[0], count))
        dataset.share_sizes = sizes if is_share and shard is None else ()
        dataset.whole_batch = batch_size if shard is None else None
        places = nest(leaves, range(len(leaves)))
        places |= {name: places[name]["values"] for name in widths}
        dataset.leaves = [leaves[at] for at in tf.nest.flatten(element_of(places))]
        dataset.feature_specs = specs
        if described.preprocess is None:
            return dataset
        return _tensors.preprocessed(dataset, described.preprocess)

    def _find(self, selection: Selection) -> list[str]:
        return find_columns(_names(selection), self.columns, self._source.ignore_case)

    def _select(
        self, features: Any, label: Selection, weight: Selection
    ) -> list[str | Sequence[str]]:
        if weight is not None and label is None:
            raise ValueError("weight needs a label: the element is (features, label, weight).")
        if features is None:
            taken = {*self._find(label), *self._find(weight)}
            features = [name for name in self.columns if name not in taken]
        parts = [part for part in (features, label, weight) if part is not None]
        for part in parts:
            if not _names(part):
                raise DataError(f"No column is selected. The columns are {self.columns}.")
        return parts

    def _leaves(
        self, names: Sequence[str], fill: Mapping[str, Any], ragged: Sequence[str] = ()
    ) -> list[Leaf]:
        source = self._source
        if not source.rows:
            raise DataError(
                f"The data set is empty: the columns {list(names)} have no rows. "
                "Check the filters and joins that made the DataFrame."
            )
        leaves, kept_ragged = [], set(ragged)
        types = {name: source.schema.field(name).type for name in names}
        for name, found in plan_columns(types, source.profile, self._dtype, fill).items():
            if name in kept_ragged:
                if not any(leaf.dims for leaf in found):
                    raise DataError(f"Column {name!r} is not an array, so it cannot be ragged.")
                found = [replace(leaf, dims=(None,) * len(leaf.dims)) for leaf in found]
            leaves += found
        return leaves

    def _dense_in_batches(
        self, names: Sequence[str], reshaped: Collection[str], fill: Mapping[str, Any]
    ) -> list[str]:
        """The columns that are shuffled sparse, since a window could not hold them dense."""
        found = [name for name in names if is_mostly_zeros(self._source, name)]
        for name in found:
            if name in reshaped or np.any(fill.get(name, 0)):
                raise DataError(
                    f"Column {name!r} holds wide vectors of mostly zeros, which are shuffled "
                    "sparse. Leave it out of pad= and ragged=, and fill its nulls with 0."
                )
        return found

    def _sparse(
        self,
        leaves: Sequence[Leaf],
        names: Sequence[str],
        fill: Mapping[str, Any],
    ) -> tuple[list[Leaf], dict[str, int]]:
        """With two leaves for each sparse column, and each such column's width."""
        found, widths = [], {}
        for leaf in leaves:
            if (name := leaf.path[0]) not in names:
                found.append(leaf)
                continue
            if not arrow.is_vector(arrow.plain_type(self._source.schema.field(name).type)):
                raise DataError(f"Column {name!r} holds no ML vectors, so it cannot be sparse.")
            if leaf.dims[0] is None:
                raise DataError(
                    f"Column {name!r} has vectors of several sizes, so it cannot be sparse."
                )
            widths[name] = leaf.dims[0]
            found += sparse_leaves(leaf)
            flatten_leaf(
                pa.nulls(int(name in fill), self._source.schema.field(name).type),
                found[-1],
                fill.get(name),
            )
        return found, widths

    def _padded(self, leaf: Leaf, pad: Mapping[str, Pad], fill: Mapping[str, Any]) -> Leaf:
        if (name := leaf.path[0]) not in pad:
            return leaf
        levels = [leaf.path[:at] for at, step in enumerate(leaf.path) if at and step == ITEM]
        facts = [self._source.profile.get(path, ValueFacts()) for path in levels]
        longest = [seen.longest or 0 for seen in facts]
        if longest and is_row(fill.get(name)):
            longest[0] = max(longest[0], len(fill[name]))
        if any(seen.nulls for seen in facts):  # a null array is an empty one, whatever the others
            leaf = replace(leaf, dims=(None,) * len(leaf.dims))
        if (leaf := with_padding(leaf, pad[name], longest)).pad is not None:
            require_room(leaf, longest)
        return leaf


def _specs(
    columns: Selection,
    given: Mapping[str, str],
    leaves: Sequence[Leaf],
    sparse: Collection[str],
    is_preprocessed: bool,
) -> FeatureSpecs:
    """`given` has each feature's name as the user spelt it, by that of its column."""
    tensors = tuple(
        TensorSpec((given[name], *leaf.keys[1:]), leaf.dtype, leaf.dims, leaf.pad, name in sparse)
        for leaf in leaves
        if (name := leaf.path[0]) in given
    )
    names = columns if isinstance(columns, str) else _names(columns)
    return FeatureSpecs(names, tensors, is_preprocessed)


def _remember(specs: FeatureSpecs, features: object) -> None:
    if isinstance(features, Features):
        vars(features)["_last_read"] = specs
    if _context.current is not None:
        _context.feature_specs[specs.to_json()] = specs


def nest(leaves: Sequence[Leaf], tensors: Sequence[Any]) -> dict[str, Any]:
    """Tensors by column, with a dict for each struct and map."""
    columns: dict[str, Any] = {}
    for leaf, tensor in zip(leaves, tensors, strict=True):
        place = columns
        for key in leaf.keys[:-1]:
            place = place.setdefault(key, {})
        place[leaf.keys[-1]] = tensor
    return columns


def _names(selection: Selection) -> list[str]:
    if isinstance(selection, Mapping):
        raise TypeError(f"Columns are given as a name or a list of names, not {selection!r}.")
    return column_names(selection)


def _own_shares(shard: tuple[int, int] | None) -> tuple[range, int]:
    """The shares that this process reads, and how many there are."""
    index, workers = own_shard(shard)
    is_worker = _context.current is not None and _context.current.role == Role.WORKER
    count = (_context.placement.shares if shard is None and is_worker else None) or workers
    return _sharding.deal(count, workers, index), count


def own_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        worker = _context.current
        return (worker.rank, worker.world_size) if worker and worker.role == Role.WORKER else (0, 1)
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise TypeError(f"shard must be (index, count), not {shard!r}.")
    index, count = whole_number("shard index", shard[0], 0), whole_number("shard count", shard[1])
    if index >= count:
        raise ValueError(f"shard={shard}: the index must be below the count.")
    return index, count

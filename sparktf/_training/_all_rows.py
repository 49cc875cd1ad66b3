"""Child process: `adapt` and `predict` on a worker's share give the answer for all rows."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sparktf._compat import (
    AnyTensor,
    Layer,
    Model,
    Specs,
    Stock,
    Tensors,
    bound_arguments,
    is_distributed,
    outside_strategy,
)
from sparktf._platform import storage
from sparktf._training import _summaries
from sparktf._training.strategy import Workers, all_workers, any_size, group_of, rows_of, take_rows
from sparktf.io._reading import converter_datasets, is_share, require_no_row_counting

_BATCHES_A_ROUND = 64


def predict(stock: Stock, model: Model, /, *args: object, **kwargs: object) -> object:
    """Each rank predicts on its own, so one may do so without the others."""
    if not is_distributed(model):
        return stock(model, *args, **kwargs)
    call, strategy = bound_arguments(stock, model, *args, **kwargs), model.distribute_strategy
    x = call.arguments["x"]
    if not model.built:  # its variables belong in the strategy's scope
        sample = next(iter(x)) if isinstance(x, tf.data.Dataset) else take_rows(x, 0, 1)
        with strategy.scope():
            model(sample[0] if isinstance(x, tf.data.Dataset) and type(sample) is tuple else sample)
    if not is_share(x):
        with outside_strategy():
            return stock(*call.args, **call.kwargs)
    require_no_row_counting(x)
    workers = group_of(strategy).workers
    has_rows = any(
        origin.epochs is None
        or any(batches.size for share in origin.epochs.shares for batches in share.schedule)
        for origin in converter_datasets(x)
    )
    if has_rows and call.arguments["steps"] is None:  # with no batch at all, Keras would raise
        call.arguments["x"] = _without_empty_batches(x)
    with outside_strategy():
        if workers.index:
            call.arguments["verbose"] = 0
        mine = stock(*call.args, **call.kwargs)
    return _everyones_predictions(workers, mine)


def adapt(stock: Stock, layer: Layer, /, *args: object, **kwargs: object) -> object:
    call = bound_arguments(stock, layer, *args, **kwargs)
    data = call.arguments["data"]
    if not is_share(data):
        return stock(*call.args, **call.kwargs)
    if call.arguments.get("steps"):
        data, call.arguments["steps"] = data.take(call.arguments["steps"]), None
    with _adapting(data, {None: layer}) as call.arguments["data"]:
        return stock(*call.args, **call.kwargs)


def adapt_features(stock: Stock, space: Any, /, *args: object, **kwargs: object) -> object:
    """A FeatureSpace reads its data several times, and not always to the end."""
    call = bound_arguments(stock, space, *args, **kwargs)
    if not is_share(call.arguments["dataset"]):
        return stock(*call.args, **call.kwargs)
    layers = {name: one for name, one in space.preprocessors.items() if hasattr(one, "adapt")}
    with (
        tempfile.TemporaryDirectory(dir=storage.local_folder()) as folder,
        _adapting(call.arguments["dataset"], layers) as rows,
    ):
        call.arguments["dataset"] = rows = rows.cache(f"{folder}/rows")
        collections.deque(rows, maxlen=0)
        return stock(*call.args, **call.kwargs)


@contextlib.contextmanager
def _adapting(
    dataset: tf.data.Dataset, layers: Mapping[str | None, Layer]
) -> Iterator[tf.data.Dataset]:
    """One pass over the batches that these layers adapt on. Each is under its feature's name.

    They are this worker's own where the layers' summaries can be merged, and else all workers'.
    """
    require_no_row_counting(dataset)
    workers, spec = all_workers(), tf.nest.map_structure(any_size, dataset.element_spec)
    if any(part.shape.rank != 0 for part in tf.nest.flatten(spec)):
        dataset = _without_empty_batches(dataset)
    mine = iter(dataset)
    first = list(itertools.islice(mine, 1))
    batches = itertools.chain(first, mine)
    is_one_each = len({id(layer) for layer in layers.values()}) == len(layers)
    can_merge = is_one_each and all(map(_summaries.can_merge, layers.values()))
    if not all(workers.each(int(can_merge and bool(first)), "adapt")):  # Keras needs a batch
        everyones = functools.partial(_everyones_batches, workers, batches, spec)
        yield tf.data.Dataset.from_generator(everyones, output_signature=spec)
        return
    entries: collections.Counter[str | None] = collections.Counter()

    def counted() -> Iterator[Tensors]:
        for batch in batches:
            for name in layers:
                parts = tf.nest.flatten(
                    batch if name is None else batch[name], expand_composites=True
                )
                entries[name] += math.prod(parts[0].shape)
            yield batch

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(
                _summaries.merged(workers, layer, functools.partial(entries.__getitem__, name))
            )
        yield tf.data.Dataset.from_generator(counted, output_signature=spec)


def _without_empty_batches(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset.filter(tf.autograph.experimental.do_not_convert(lambda *b: rows_of(b) > 0))


def _exchange(workers: Workers, batches: list[Any], spec: Specs, site: str) -> list[list[Any]]:
    """Every worker's batches, by rank."""
    dtypes = [part.dtype for part in tf.nest.flatten(spec, expand_composites=True)]
    found = []
    for parts in workers.gather(tf.nest.flatten(batches, expand_composites=True), site):
        tensors = list(map(tf.io.parse_tensor, parts, itertools.cycle(dtypes)))
        starts = range(0, len(tensors), len(dtypes))
        found.append(
            [tf.nest.pack_sequence_as(spec, tensors[at : at + len(dtypes)], True) for at in starts]
        )
    return found


def _everyones_batches(workers: Workers, mine: Iterator[Tensors], spec: Specs) -> Iterator[Tensors]:
    """In the same order on each worker. All must read them to their end."""
    while any(
        found := _exchange(workers, list(itertools.islice(mine, _BATCHES_A_ROUND)), spec, "adapt")
    ):
        yield from itertools.chain.from_iterable(found)


def _everyones_predictions(workers: Workers, mine: Tensors) -> Tensors:
    """Shares are runs of rows, so joining them by rank restores the table's order."""
    tensors = tf.nest.map_structure(lambda a: a if tf.is_tensor(a) else tf.constant(a), mine)
    spec = tf.nest.map_structure(lambda t: any_size(tf.type_spec_from_value(t)), tensors)
    parts = [batches[0] for batches in _exchange(workers, [tensors], spec, "predict")]

    def join(*pieces: tf.Tensor) -> NDArray[Any] | AnyTensor:
        return np.concatenate(pieces) if isinstance(pieces[0], tf.Tensor) else tf.concat(pieces, 0)

    return tf.nest.map_structure(join, *parts)

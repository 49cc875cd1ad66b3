"""Child process: a converter's dataset in a training loop that the user wrote."""

from __future__ import annotations

import tensorflow as tf

from sparktf._compat import Patch, Stock, Tensors, is_outside, replace
from sparktf._training.strategy._batches import as_element, cut_batch
from sparktf.io._reading import is_share, require_no_row_counting


def install() -> None:
    @replace(Patch.DISTRIBUTE_DATASET)
    def distribute(
        stock: Stock,
        strategy: tf.distribute.Strategy,
        dataset: tf.data.Dataset,
        options: tf.distribute.InputOptions | None = None,
    ) -> tf.distribute.DistributedDataset:
        if is_outside() or not is_share(dataset):
            return stock(strategy, dataset, options)
        require_no_row_counting(dataset)
        count = len(strategy.extended.worker_devices)
        if count > 1:
            dataset = dataset.flat_map(
                lambda *batch: _one_by_one(*cut_batch(as_element(batch), 0, count, count))
            )
        return strategy.distribute_datasets_from_function(lambda _: dataset, options)


def _one_by_one(*parts: Tensors) -> tf.data.Dataset:
    result = tf.data.Dataset.from_tensors(parts[0])
    for part in parts[1:]:
        result = result.concatenate(tf.data.Dataset.from_tensors(part))
    return result

"""Child process: the candidates of a TensorFlow Recommenders index or metric."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from sparktf.errors import DataError
from sparktf.io import _pipeline
from sparktf.training._patching import find, wrap


def install(tfrs: Any) -> None:
    layers = find(tfrs, "layers.factorized_top_k")

    @wrap(find(layers, "TopK"), "index_from_dataset", "candidates")
    def index(stock: Any, layer: Any, candidates: Any) -> Any:
        return stock(layer, _whole(candidates))

    @wrap(find(layers, "Streaming"), "index_from_dataset", "candidates")
    def stream(stock: Any, layer: Any, candidates: Any) -> Any:
        return stock(layer, _numbered(_whole(candidates)))


def _whole(candidates: Any) -> Any:
    if _pipeline.is_share(candidates):
        raise DataError(
            "These candidates are one worker's share, and each worker must search them all.\n"
            "Pass shard=(0, 1) to the dataset() that they come from."
        )
    return candidates


def _numbered(candidates: Any) -> Any:
    """TFRS would count the rows in a variable, which all replicas share."""
    if not isinstance(getattr(candidates, "element_spec", None), tf.TensorSpec):
        return candidates

    def number(start: Any, batch: Any) -> Any:
        stop = start + tf.shape(batch)[0]
        return stop, (tf.range(start, stop), batch)

    return candidates.scan(tf.constant(0), tf.autograph.experimental.do_not_convert(number))

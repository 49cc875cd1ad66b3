"""Any process: what a tf.data pipeline was built from."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any


def stages(dataset: Any, into_origins: bool = True) -> Iterator[Any]:
    """A dataset and all that it derives from, nearest first."""
    yield dataset
    if into_origins or type(dataset).__name__ != "ShardDataset":
        for source in dataset._inputs():
            yield from stages(source, into_origins)


def origins(dataset: Any) -> list[Any]:
    """The converter datasets in a pipeline."""
    return [stage for stage in stages(dataset) if type(stage).__name__ == "ShardDataset"]


def is_converter_dataset(value: object) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.data.Dataset) and bool(origins(value))


def is_share(value: object) -> bool:
    """Whether this is a converter's dataset that holds only some of the rows."""
    return is_converter_dataset(value) and any(origin.is_share for origin in origins(value))

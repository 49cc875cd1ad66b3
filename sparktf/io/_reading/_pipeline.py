"""Any process: what a tf.data pipeline was built from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def pipeline_stages(dataset: Any, into_origins: bool = True) -> Iterator[Any]:
    """A dataset and all that it derives from, nearest first."""
    yield dataset
    if into_origins or type(dataset).__name__ != "ShardDataset":
        for source in dataset._inputs():
            yield from pipeline_stages(source, into_origins)


def converter_datasets(dataset: Any) -> list[Any]:
    """The converter datasets in a pipeline."""
    return [stage for stage in pipeline_stages(dataset) if type(stage).__name__ == "ShardDataset"]


def is_converter_dataset(value: object) -> bool:
    # By name, since TensorFlow may be absent, or half imported by another thread.
    is_dataset = any(kind.__name__ == "DatasetV2" for kind in type(value).__mro__)
    return is_dataset and bool(converter_datasets(value))


def is_share(value: object) -> bool:
    """Whether this is a converter's dataset that holds only some of the rows."""
    return is_converter_dataset(value) and any(
        origin.is_share for origin in converter_datasets(value)
    )

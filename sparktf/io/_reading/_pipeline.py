"""Any process: what a tf.data pipeline was built from."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from sparktf.errors import DataError

_COUNTS = re.compile("_(Take|Skip)Dataset")
_TAKES_APART = re.compile("_(Unbatch|Rebatch|FlatMap|(Parallel)?Interleave)Dataset")
_KEEPS_BATCHES = re.compile(
    "_?(Map|ParallelMap|Prefetch|Options|Repeat|Take|Skip|Cache|AssertCardinality|Zip|Concatenate)"
    "Dataset"
)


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


def require_no_row_counting(dataset: Any) -> None:
    """Once a share's batches are taken apart, each worker would count its own rows alone."""
    for stage in pipeline_stages(dataset, into_origins=False):
        if (call := _COUNTS.fullmatch(type(stage).__name__)) and is_share(stage):
            before = [type(s).__name__ for s in pipeline_stages(stage, into_origins=False)]
            # After repeat(), it only sets the number of steps.
            since_repeat = itertools.takewhile(lambda name: name != "_RepeatDataset", before)
            if int(stage._count) > 0 and any(map(_TAKES_APART.fullmatch, since_repeat)):
                raise DataError(
                    f"Each worker holds only its share of this dataset, so .{call[1].lower()}() "
                    "after .unbatch() would count the rows once on every worker.\n"
                    "Apply it to whole batches, choose the rows in Spark, or read all rows on "
                    "every worker with dataset(..., shard=(0, 1))."
                )


def whole_batches(dataset: Any) -> list[int] | None:
    """The batch sizes of a pipeline whose steps hold the same rows on any number of workers.

    That is one that starts from converters' own shares, and keeps each of their batches whole.
    """
    sizes = []
    for stage in pipeline_stages(dataset, into_origins=False):
        if getattr(stage, "whole_batch", None):
            sizes.append(stage.whole_batch)
        elif not _KEEPS_BATCHES.fullmatch(type(stage).__name__):
            return None
    return sizes

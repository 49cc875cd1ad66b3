"""Barrier task: receiving this task's rows of the DataFrames that were passed to `run`."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Iterable, Sequence
from typing import IO

import pyarrow as pa

from sparktf._platform import arrow
from sparktf.io._reading import SpillSource
from sparktf.io._schema import merge_facts, observe_values


def receive(
    batches: Iterable[pa.RecordBatch], sources: Sequence[SpillSource], spill: IO[bytes]
) -> None:
    """Write this task's blocks to `spill`, and note in `sources` where they are."""
    for batch in batches:
        if not sources:
            continue
        for frame, position, rows in zip(*batch.columns[1:], strict=True):
            source, data = sources[frame.as_py()], rows.as_buffer()
            table = arrow.deserialize(data)
            for name, column in zip(source.schema.names, table.columns, strict=True):
                merge_facts(source.profile, observe_values(column, (name,)))
            source.blocks.append((position.as_py(), len(table), len(data), spill.tell()))
            spill.write(data)
    spill.flush()
    for source in sources:
        source.blocks.sort()  # a shuffle delivers them in any order
        source.descriptor = spill.fileno()


def summary(sources: Iterable[SpillSource]) -> str:
    """This task's row counts and profiles, for the others."""
    mine = [(sum(block[1] for block in s.blocks), s.profile) for s in sources]
    return base64.b64encode(pickle.dumps(mine)).decode()


def agree(
    sources: Sequence[SpillSource], task: int, workers: Sequence[int], summaries: Sequence[str]
) -> None:
    """Take in every task's summary, so that all workers plan the same steps and shapes."""
    everyone = [pickle.loads(base64.b64decode(summaries[worker])) for worker in workers]
    for at, source in enumerate(sources):
        counts = [theirs[at][0] for theirs in everyone]
        source.rows, source.profile = sum(counts), {}
        source.index = workers.index(task) if task in workers else 0
        source.counts = counts if task in workers else [source.rows]
        for theirs in everyone:
            merge_facts(source.profile, theirs[at][1].items())

"""Driver, and the tasks before the barrier stage: sending each worker its rows of a DataFrame."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession

from sparktf._platform import arrow, dataframes, jobs
from sparktf.io._reading import BLOCK_BYTES, CHUNK_BYTES, even_shares

_SLICES = "route int, frame int, position bigint, rows binary"


def route(
    spark: SparkSession,
    frames: Sequence[DataFrame],
    tasks: int,
    workers: Sequence[int],
    copies: Sequence[Sequence[int]],
) -> DataFrame:
    """One partition for each task.

    The tasks in `workers` get even shares of every frame. Those in `copies[i]` get all of frame i.
    """
    if not frames:
        return spark.range(0, tasks, 1, tasks)
    keys = jobs.routing_keys(spark, tasks)
    routed = []
    for number, df in enumerate(frames):
        shares, whole = ([keys[task] for task in group] for group in (workers, copies[number]))
        split = functools.partial(_split_rows, number, shares, whole)
        routed.append(dataframes.by_position(df).mapInArrow(split, _SLICES))
    return functools.reduce(lambda a, b: a.union(b), routed).repartition(tasks, "route")


def _split_rows(
    frame: int, keys: Sequence[int], whole: Sequence[int], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    task = TaskContext.get()
    assert task is not None
    turn = partition = task.partitionId()
    positions = itertools.count(partition << 32)
    for batch in _gathered(batches, min(BLOCK_BYTES * len(keys), 16 * CHUNK_BYTES)):
        start = 0
        for offset, rows in enumerate(even_shares(len(batch), len(keys))):
            if rows:
                data = arrow.serialize(batch.slice(start, rows).combine_chunks()).to_pybytes()
                routes = [keys[(turn + offset) % len(keys)], *whole]
                yield pa.RecordBatch.from_pydict(
                    {
                        "route": pa.array(routes, pa.int32()),
                        "frame": pa.array([frame] * len(routes), pa.int32()),
                        "position": pa.array([next(positions)] * len(routes), pa.int64()),
                        "rows": pa.array([data] * len(routes), pa.binary()),
                    }
                )
            start += rows
        turn += len(batch)


def _gathered(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    """The rows again, in tables of about `size` bytes."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        step = max(1, len(batch) * size // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            if sum(part.nbytes for part in held) * 2 >= size:
                yield pa.Table.from_batches(held)
                held = []
    if held:
        yield pa.Table.from_batches(held)

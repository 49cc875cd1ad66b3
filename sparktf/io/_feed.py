"""Driver and barrier task: DataFrames sent through Spark to the workers, with no shared folder."""

from __future__ import annotations

import base64
import functools
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession

from sparktf import _spark
from sparktf.errors import DataError
from sparktf.io import _arrow, _columns, _profile, _sharding
from sparktf.io._profile import Profile
from sparktf.io._reader import BLOCK_BYTES, CHUNK_BYTES
from sparktf.io._sharding import Piece

_PARCELS = "route int, frame int, position bigint, rows binary"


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
    keys = _spark.routing_keys(spark, tasks)
    parcels = []
    for number, df in enumerate(frames):
        shares, whole = ([keys[task] for task in group] for group in (workers, copies[number]))
        deal = functools.partial(_deal, number, shares, whole)
        parcels.append(_spark.by_position(df).mapInArrow(deal, _PARCELS))
    return functools.reduce(lambda a, b: a.union(b), parcels).repartition(tasks, "route")


def _deal(
    frame: int, keys: Sequence[int], whole: Sequence[int], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    task = TaskContext.get()
    assert task is not None
    turn = partition = task.partitionId()
    positions = itertools.count(partition << 32)
    for batch in _gathered(batches, min(BLOCK_BYTES * len(keys), 16 * CHUNK_BYTES)):
        start = 0
        for offset, rows in enumerate(_sharding.even_shares(len(batch), len(keys))):
            if rows:
                data = _arrow.serialize(batch.slice(start, rows).combine_chunks()).to_pybytes()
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


@dataclass
class SpillSource:
    """One worker's rows of a DataFrame, in a nameless file on the executor's disk."""

    schema: pa.Schema
    profile: Profile = field(default_factory=dict)
    rows: int = 0
    index: int = 0
    descriptor: int = -1
    counts: list[int] = field(default_factory=list)
    parcels: list[tuple[int, int, int, int]] = field(default_factory=list)  # position, rows, place

    @classmethod
    def like(cls, df: DataFrame) -> SpillSource:
        _columns.require_supported(df.schema)
        return cls(_spark.arrow_schema(df.schema))

    def shares(self, workers: int) -> list[int]:
        self.pieces(self.index, workers, None)
        return self.counts

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        if (index, workers) != (self.index, len(self.counts)):
            raise DataError(
                f"A DataFrame passed to run() leaves only shard ({self.index}, {len(self.counts)}) "
                "on this worker. To read other rows, use make_spark_converter."
            )
        return [Piece(at, 0, parcel[1]) for at, parcel in enumerate(self.parcels)]

    def check(self, pieces: Sequence[Piece]) -> None:
        """A file without a name cannot go missing."""

    def read(self, piece: Piece, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        table = _arrow.deserialize(os.pread(self.descriptor, *self.parcels[piece.group][2:]))
        table = table.rename_columns(self.schema.names).select(list(columns))
        yield table.slice(piece.start, piece.stop - piece.start)


def receive(
    batches: Iterable[pa.RecordBatch], sources: Sequence[SpillSource], spill: IO[bytes]
) -> None:
    """Write this task's parcels to `spill`, and note in `sources` where they are."""
    for batch in batches:
        if not sources:
            continue
        for frame, position, rows in zip(*batch.columns[1:], strict=True):
            source, data = sources[frame.as_py()], rows.as_buffer()
            table = _arrow.deserialize(data)
            for name, column in zip(source.schema.names, table.columns, strict=True):
                _profile.merge(source.profile, _profile.observe(column, (name,)))
            source.parcels.append((position.as_py(), len(table), len(data), spill.tell()))
            spill.write(data)
    spill.flush()
    for source in sources:
        source.parcels.sort()  # a shuffle delivers them in any order
        source.descriptor = spill.fileno()


def summary(sources: Iterable[SpillSource]) -> str:
    """This task's row counts and profiles, for the others."""
    mine = [(sum(parcel[1] for parcel in s.parcels), s.profile) for s in sources]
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
            _profile.merge(source.profile, theirs[at][1].items())

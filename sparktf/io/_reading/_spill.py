"""Barrier task and child process: one worker's rows of a DataFrame, on the executor's disk."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame

from sparktf._platform import arrow, dataframes
from sparktf.errors import DataError
from sparktf.io._reading._sharding import Piece
from sparktf.io._schema._columns import require_supported
from sparktf.io._schema._names import ignores_case
from sparktf.io._schema._profile import Profile, lineages, merge_facts, observe_values


class SpillBlock(NamedTuple):
    share: int
    position: int  # in the DataFrame
    rows: int
    size: int
    offset: int


@dataclass
class SpillSource:
    """One worker's rows of a DataFrame, in a nameless file on the executor's disk."""

    schema: pa.Schema
    profile: Profile = field(default_factory=dict)
    rows: int = 0
    held: range = range(1)  # the shares that are here
    descriptor: int = -1
    counts: list[int] = field(default_factory=list)  # of every share
    blocks: list[SpillBlock] = field(default_factory=list)
    ignore_case: bool = True

    @classmethod
    def like(cls, df: DataFrame) -> SpillSource:
        dataframes.require_batch("The DataFrame", df)
        require_supported(df.schema, ignore_case := ignores_case(df))
        profile = dict(lineages(df.schema.jsonValue()))
        return cls(dataframes.arrow_schema(df.schema), profile, ignore_case=ignore_case)

    def append(self, spill: IO[bytes], share: int, position: int, data: pa.Buffer) -> None:
        """Write a serialized table to the end of `spill`, which has no buffer."""
        table = arrow.deserialize(data)
        for name, column in zip(self.schema.names, table.columns, strict=True):
            merge_facts(self.profile, observe_values(column, (name,)))
        self.blocks.append(SpillBlock(share, position, len(table), len(data), spill.tell()))
        self.descriptor = spill.fileno()
        if spill.write(data) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def shares(self, workers: int) -> list[int]:
        self.pieces(self.held[0], workers, None)
        return self.counts

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        if index not in self.held or workers != len(self.counts):
            shards = ", ".join(f"({share}, {len(self.counts)})" for share in self.held)
            raise DataError(
                f"A DataFrame passed to run() leaves only shard {shards} on this worker. "
                "To read other rows, use make_spark_converter."
            )
        return [Piece(at, 0, b.rows) for at, b in enumerate(self.blocks) if b.share == index]

    def check(self, pieces: Sequence[Piece]) -> None:
        """A file without a name cannot go missing."""

    def read(self, piece: Piece, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        block = self.blocks[piece.row_group]
        table = arrow.deserialize(os.pread(self.descriptor, block.size, block.offset))
        table = table.rename_columns(self.schema.names).select(list(columns))
        yield table.slice(piece.start, piece.stop - piece.start)

"""Barrier task and child process: one worker's rows of a DataFrame, on the executor's disk."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from pyspark.sql import DataFrame

from sparktf._platform import arrow, dataframes
from sparktf.errors import DataError
from sparktf.io._reading._sharding import Piece
from sparktf.io._schema import Profile, require_supported


@dataclass
class SpillSource:
    """One worker's rows of a DataFrame, in a nameless file on the executor's disk."""

    schema: pa.Schema
    profile: Profile = field(default_factory=dict)
    rows: int = 0
    index: int = 0
    descriptor: int = -1
    counts: list[int] = field(default_factory=list)
    blocks: list[tuple[int, int, int, int]] = field(default_factory=list)  # position, rows, place

    @classmethod
    def like(cls, df: DataFrame) -> SpillSource:
        require_supported(df.schema)
        return cls(dataframes.arrow_schema(df.schema))

    def shares(self, workers: int) -> list[int]:
        self.pieces(self.index, workers, None)
        return self.counts

    def pieces(self, index: int, workers: int, seed: int | None) -> list[Piece]:
        if (index, workers) != (self.index, len(self.counts)):
            raise DataError(
                f"A DataFrame passed to run() leaves only shard ({self.index}, {len(self.counts)}) "
                "on this worker. To read other rows, use make_spark_converter."
            )
        return [Piece(at, 0, block[1]) for at, block in enumerate(self.blocks)]

    def check(self, pieces: Sequence[Piece]) -> None:
        """A file without a name cannot go missing."""

    def read(self, piece: Piece, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        table = arrow.deserialize(os.pread(self.descriptor, *self.blocks[piece.group][2:]))
        table = table.rename_columns(self.schema.names).select(list(columns))
        yield table.slice(piece.start, piece.stop - piece.start)

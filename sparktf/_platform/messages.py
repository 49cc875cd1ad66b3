"""Any process: large messages through a Spark shuffle, as rows of a bounded size.

Spark 3.5 hands `mapInArrow` a fixed number of rows at a time, however large they are, and fails
where they hold 2 GiB. So a message travels in parts, of which a full batch holds 64 MiB.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import SparkSession

from sparktf._platform import sessions

BATCH_ROWS_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
_BATCH_BYTES = 64 << 20
_PART_COLUMNS = ("message", "size", "start", "part")


def schema(*labels: str) -> str:
    """Of the parts of messages that carry these labels, which are integers."""
    numbers = [*(f"{label} int" for label in labels), *(f"{n} bigint" for n in _PART_COLUMNS[:3])]
    return ", ".join([*numbers, "part binary"])


def part_bytes(spark: SparkSession) -> int:
    rows = int(sessions.setting(spark, BATCH_ROWS_SETTING) or 0)
    return max(_BATCH_BYTES // (rows if rows > 0 else 10_000), 1024)


class Sender:
    """Numbers one task's messages, so that their order can be restored."""

    def __init__(self, part_bytes: int) -> None:
        task = TaskContext.get()
        self.partition = task.partitionId() if task else 0
        self._part_bytes = part_bytes
        self._numbers = itertools.count(self.partition << 32)

    def parts(self, labels: Mapping[str, int], data: pa.Buffer) -> pa.RecordBatch:
        starts = np.arange(0, max(len(data), 1), self._part_bytes)
        count, edges = len(starts), pa.py_buffer(np.append(starts, len(data)).astype(np.int32))
        columns = [
            *(np.full(count, label, np.int32) for label in labels.values()),
            *(np.full(count, fact, np.int64) for fact in (next(self._numbers), len(data))),
            starts,
            pa.Array.from_buffers(pa.binary(), count, [None, edges, data]),
        ]
        return pa.RecordBatch.from_arrays(columns, [*labels, *_PART_COLUMNS])


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[dict[str, Any], pa.Buffer]]:
    """Each message once it is whole, with its labels and its number under "message"."""
    begun: dict[tuple[int, ...], tuple[bytearray, int]] = {}
    for batch in batches:
        facts = zip(*(column.to_pylist() for column in batch.columns[:-1]), strict=True)
        for (*labels, size, start), value in zip(facts, batch.column("part"), strict=True):
            part, key = value.as_py(), tuple(labels)
            data, missing = begun.pop(key, None) or (bytearray(size), size)
            data[start : start + len(part)] = part
            if missing > len(part):
                begun[key] = data, missing - len(part)
            else:
                yield dict(zip(batch.schema.names, labels, strict=False)), pa.py_buffer(data)
    if begun:
        raise OSError(f"Spark delivered only a part of {len(begun)} blocks of rows.")

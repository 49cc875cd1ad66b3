"""Executor: handing each group's rows to a child process, and collecting its model."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO

import pyarrow as pa
from pyspark import TaskContext

from sparktf._platform import arrow, keys
from sparktf.io._reading._spill import SpillSource
from sparktf.runner._driver._launch import in_this_process
from sparktf.runner._driver._pool import Launcher, Pool, Stopped, WorkFailed
from sparktf.runner._protocol._job import Job
from sparktf.runner._protocol._messages import Failure, WorkItem
from sparktf.runner._task._rows import new_spill

_METRICS = pa.map_(pa.string(), pa.float64())


def fit_groups(
    job: Job, empty: SpillSource, positions: Sequence[int], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """`positions` are those of the key's columns."""
    names = [empty.schema.names[at] for at in positions]
    with new_spill() as spill, _pool(job, spill) as pool:
        for number, (key, parts) in enumerate(keys.groups(batches, positions)):
            spill.truncate(spill.seek(0))
            source = replace(empty, profile=dict(empty.profile), blocks=[])
            for position, part in enumerate(parts):
                source.append(spill, 0, position, arrow.serialize(part))
            source.rows = sum(block.rows for block in source.blocks)
            source.counts = [source.rows]
            keywords = pickle.dumps({"source": source, "key": key if len(key) > 1 else key[0]})
            found = _fit(pool, WorkItem(number, keys.describe(names, key), keywords))
            columns = [*(part.column(at).slice(0, 1) for at in positions), *found]
            yield pa.RecordBatch.from_arrays(columns, [str(at) for at in range(len(columns))])


def _pool(job: Job, spill: IO[bytes]) -> Pool:
    task = TaskContext.get()
    assert task is not None
    gpus = getattr(task.resources().get(job.topology.gpu_resource), "addresses", [])[:1]
    topology = replace(job.topology, gpus=(len(gpus),), share_gpu=True)
    job = replace(job, topology=topology, task_cpus=max(int(task.cpus()), 1))
    launcher = Launcher(lambda _, services: in_this_process(job, gpus, None, services, spill))
    return Pool(job, launcher, at_once=1, items=sys.maxsize)


def _fit(pool: Pool, item: WorkItem) -> list[pa.Array]:
    """The group's model, metrics and error."""
    model = metrics = error = None
    try:
        pool.run(item, result := io.BytesIO())
        model, metrics = pickle.loads(result.getvalue())
    except WorkFailed as failed:
        error = f"The group with {item.label} {_in_brief(failed.failure)}"
    except Stopped as stopped:
        error = f"The group with {item.label} got no worker. {stopped.args[0]}"
    pairs = None if metrics is None else list(metrics.items())
    return [
        pa.array([model], pa.binary()),
        pa.array([pairs], _METRICS),
        pa.array([error], pa.string()),
    ]


def _in_brief(failure: Failure) -> str:
    head, _, cause = failure.message.partition("\n")
    head = head.removesuffix(" Its last stack:").rstrip(":.")
    place = "".join(f" at {file}:{line}" for file, line, *_ in failure.frames[-1:])
    return f"{head}{place}: {cause[:2000]}" if cause else f"{head}{place}."

"""Driver and executors: `embeddings`, an Embedding's table as a DataFrame."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparktf._checkpoints import _files
from sparktf._checkpoints._numberings import UNKNOWN, Encoded, Ids
from sparktf._platform import hadoop, jobs, paths, sessions, shipping
from sparktf.errors import DataError, SparkTFError
from sparktf.recommend._vocabulary import Vocabulary

_TASK_BYTES = 64 << 20
_BATCH_ROWS = 8192


@dataclass(frozen=True)
class _Table:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: On an executor, gives runs of rows that cover those from a start to a stop.
    read: Callable[[int, int], Iterable[tuple[int, NDArray[Any]]]]
    numberings: Sequence[str] = ()  # fingerprints of the vocabularies that it was trained with


def embeddings(
    checkpoint_dir_or_model: Any, layer: Any, vocabulary: Vocabulary | None = None
) -> DataFrame:
    """Return an Embedding's table with the columns "id" and "embedding", as `top_k` takes it.

    Args:
        checkpoint_dir_or_model: A Keras model, or a run's `checkpoint_dir`. Executors read the
            last checkpoint themselves, whenever the DataFrame is computed.
        layer: The Embedding's name. With a model, it may be the layer itself.
        vocabulary: Turns each row's number into its id, and leaves out the row of unknown ids.
    """
    if vocabulary is not None and not isinstance(vocabulary, Vocabulary):
        raise TypeError(f"vocabulary must be a Vocabulary, not {type(vocabulary).__name__}.")
    spark, source = sessions.session(1), checkpoint_dir_or_model
    if isinstance(source, (str, os.PathLike)):
        table = _of_checkpoint(paths.to_url(source, spark), getattr(layer, "name", layer))
    else:
        table = _of_model(spark, source, layer, vocabulary is not None)
    if vocabulary is not None:
        _require_fitting(spark, vocabulary, table)
    shipping.prepare(spark)
    tasks = math.ceil(math.prod(table.shape) * table.dtype.itemsize / _TASK_BYTES)
    work = functools.partial(_batches, table, tasks, hadoop.refresh(spark))
    number = "double" if table.dtype == np.float64 else "float"
    rows = spark.range(0, tasks, 1, tasks).mapInArrow(work, f"id long, embedding array<{number}>")
    if vocabulary is None:
        return rows
    known = rows.where(F.col("id").between(1, len(vocabulary) - 1))
    return vocabulary.decode(known, "id", "id")


def _chosen(name: object, names: Sequence[str]) -> int:
    if names.count(name) != 1:
        problem = "Several tables are" if name in names else "No Embedding is"
        raise DataError(
            f"{problem} called {name!r}. The tables are {list(names)}. Name one when you build the "
            'model, as in Embedding(..., name="films").'
        )
    return names.index(name)


def _of_checkpoint(url: str, name: object) -> _Table:
    entry = _files.newest(url, "embeddings")
    facts, arrays = _files.read(url, entry)
    if "weights" not in facts:
        raise DataError(
            f"{url}/{entry.name} has format 1, which names no layers. Pass the model instead."
        )
    tables = [(at, weight) for at, weight in enumerate(facts["weights"]) if "table" in weight]
    at, weight = tables[_chosen(name, [weight["layer"] for _, weight in tables])]
    array = arrays[f"weights/{at}"]
    read = functools.partial(_stored_rows, array)
    return _Table(array.shape, array.dtype, read, weight["table"]["numberings"])


def _stored_rows(array: _files.Array, start: int, stop: int) -> Iterator[tuple[int, NDArray[Any]]]:
    try:
        yield from _files.rows_of(array, lambda first, last: first < stop and start < last)
    except _files.Unreadable as error:
        raise _files.cannot_use(error) from None


def _of_model(spark: SparkSession, model: Any, layer: Any, has_vocabulary: bool) -> _Table:
    if not hasattr(model, "_flatten_layers"):
        raise TypeError(f"Pass a Keras model or a checkpoint_dir, not {type(model).__name__}.")
    if not hasattr(layer, "embeddings_initializer"):
        tables = [one for one in model._flatten_layers() if hasattr(one, "embeddings_initializer")]
        layer = tables[_chosen(layer, [table.name for table in tables])]
    if not layer.built:
        raise DataError(f"{layer.name!r} has no weights yet. Fit the model, or call it once.")
    values = layer.embeddings.numpy()
    if "float" not in values.dtype.name:
        raise DataError(f"{layer.name!r} is quantized. Use sparktf.score() on its ids.")
    values = values.astype(np.float64 if values.dtype == np.float64 else np.float32, copy=False)
    shared = jobs.Shared(spark, values.tobytes())
    return _Table(
        values.shape,
        values.dtype,
        functools.partial(_shared_rows, shared, values.dtype, values.shape),
        _numberings(model, layer) if has_vocabulary else (),
    )


def _numberings(model: Any, layer: Any) -> list[str]:
    """Those that the model gives the table's ids, or else those that a runner saw in training."""
    import tensorflow as tf

    from sparktf._training.step._graph import Traced
    from sparktf._training.step._ids import IdFacts, IdFlow, table_uses
    from sparktf.scoring._driver._tracing import traced_prediction

    noted = vars(layer).get("sparktf_numberings", "").split()
    if not any(
        hasattr(one, "lookup_table") or hasattr(one, "num_bins") for one in model._flatten_layers()
    ):
        return noted
    try:
        traced = Traced(traced_prediction(model))
    except SparkTFError as error:
        raise DataError(
            f"It is not known which of the model's lookups numbers the rows of {layer.name!r}.\n"
            "Pass the tower that holds this table, or the run's checkpoint_dir."
        ) from error
    weight = layer.weights[0]
    handle = (weight if isinstance(weight, tf.Variable) else weight.value).handle
    found = IdFlow(traced, [IdFacts()] * len(traced.given)).indexed.get(id(handle), set())
    found -= {UNKNOWN}
    is_direct = all(use.is_direct for use in table_uses(traced) if use.table is handle)
    if found and not (is_direct and len({one.fingerprint for one in found}) == 1):
        raise DataError(
            f"The model computes the rows of {layer.name!r} from the ids, so no vocabulary numbers "
            "them. Use sparktf.score() on the ids."
        )
    return [one.fingerprint for one in found] or noted


def _shared_rows(
    shared: jobs.Shared, dtype: np.dtype[Any], shape: tuple[int, ...], start: int, stop: int
) -> list[tuple[int, NDArray[Any]]]:
    return [(0, np.frombuffer(shared.get(), dtype).reshape(shape))]


def _require_fitting(spark: SparkSession, vocabulary: Vocabulary, table: _Table) -> None:
    remedy = "Pass the vocabulary that the table was trained with."
    if len(vocabulary) > table.shape[0]:
        raise DataError(
            f"The vocabulary has {len(vocabulary):,} entries, and the table {table.shape[0]:,} "
            f"rows. {remedy}"
        )
    if table.numberings:
        if Encoded(vocabulary._lineage(spark)).fingerprint in table.numberings:
            return
        ids = vocabulary._table()
        if Ids(ids["index"], ids["value"]).fingerprint not in table.numberings:
            raise DataError(
                f"This vocabulary numbers the ids otherwise than the table does. {remedy}\n"
                "If the model's lookup has options such as mask_token, use score() on the ids."
            )


def _batches(
    table: _Table, tasks: int, settings: hadoop.Settings, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    hadoop.adopt(settings)
    (count, width), dtype = table.shape, np.promote_types(table.dtype, np.float32)
    for task in (task for batch in batches for task in batch.column(0).to_pylist()):
        start, stop = count * task // tasks, count * (task + 1) // tasks
        for first, rows in table.read(start, stop):
            end = min(stop, first + len(rows))
            for at in range(max(start, first), end, _BATCH_ROWS):
                part = rows[at - first : min(at + _BATCH_ROWS, end) - first]
                edges = np.arange(len(part) + 1, dtype=np.int32) * width
                vectors = pa.ListArray.from_arrays(edges, part.astype(dtype).ravel())
                yield pa.record_batch([np.arange(at, at + len(part)), vectors], ["id", "embedding"])

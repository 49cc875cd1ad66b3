"""Driver: `fit_by_group`, which trains a model for each group."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktf._context import Role
from sparktf._groups._child import fit_one
from sparktf._groups._task import fit_groups
from sparktf._options import STALL_TIMEOUT, Options
from sparktf._platform import dataframes, folders, jobs, keys, quiet
from sparktf._platform.backends import backend_of
from sparktf.errors import DataError, TrainingError
from sparktf.io._reading._spill import SpillSource
from sparktf.io._schema._names import columns_of, folding, ignores_case
from sparktf.runner._driver._preparation import Payload, Plan, Preparation, check_call
from sparktf.runner._protocol._job import Topology, Work

_ADDED = {
    "model": T.BinaryType(),
    "metrics": T.MapType(T.StringType(), T.DoubleType()),
    "error": T.StringType(),
}
_GROUPS_A_TASK = 250  # each task starts TensorFlow, and a lost one trains all its groups again
# Parquet's writer looks at its sizes only every 100 rows, and its readers hold a row group whole.
_SMALL_ROW_GROUPS = {"parquet.block.size": 8 << 20, "parquet.page.size.row.check.min": 1}


def fit_by_group(
    df: DataFrame,
    key: str | Sequence[str],
    fn: Callable[[Any], Any],
    *,
    stall_timeout: float = STALL_TIMEOUT,
) -> DataFrame:
    """Train one model for each value of `key`, now, and return a DataFrame of the models.

    It has the key's columns, `model` for `score(df, models, by=key)`, the last epoch's `metrics`
    as a map, and `error`. A group that fails has only the last, and the others go on.

    Args:
        key: A column's name, or a list of names.
        fn: `fn(rows)` returns a Keras model. `rows` has `dataset()` and `len()` as a converter
            does, and the group's `key`.
        stall_timeout: As for a runner. A group fails once it has been idle three times as long.
    """
    options = Options(stall_timeout=stall_timeout).checked()
    dataframes.require_batch("df", df)
    check_call("fit_by_group", fn, None)
    names, spark = keys.names("key", key), df.sparkSession
    names = list(dict.fromkeys(columns_of(df, names)))
    keys.require_exact(df.schema, names)
    if taken := [name for name in names if folding(ignores_case(df))(name) in _ADDED]:
        raise DataError(f"The result has a column {taken[0]!r} of its own. Rename that key.")
    source, payload = SpillSource.like(df), Payload({"train": (fit_one, {"fn": fn})})
    positions = [df.columns.index(name) for name in names]
    rows, columns = dataframes.by_position(df), [f"c{at}" for at in positions]
    count = int(rows.select(*columns).distinct().count())
    if not count:
        raise DataError("The DataFrame is empty. Check the filters and joins that made it.")
    tasks = min(count, max(backend_of(spark).parallelism(), math.ceil(count / _GROUPS_A_TASK)))
    rows = rows.withColumn("place", F.monotonically_increasing_id())
    rows = keys.with_starts(rows.repartitionByRange(tasks, *columns), columns, F.col("place"))
    fields = [T.StructField(c, df.schema[n].dataType) for c, n in zip(columns, names, strict=True)]
    schema = T.StructType([*fields, *(T.StructField(*item) for item in _ADDED.items())])
    with contextlib.ExitStack() as cleanup:
        plan = Plan(Topology((Role.WORKER,), (0,)), "fit_by_group", spark)
        job = Preparation(plan, options, cleanup).job(payload, {}, has_evaluator=False)
        work = functools.partial(
            fit_groups, replace(job, work=Work(is_plain=True)), source, positions
        )
        models = _kept(rows.drop("place").mapInArrow(work, schema))
    _tell_of_failures(models, count)
    return models.toDF(*names, *_ADDED)


def _kept(models: DataFrame) -> DataFrame:
    """In files, since Spark would train them anew for each use, and a cache can be lost."""
    spark = models.sparkSession
    with folders.new_folder(spark, folders.parent_folder(spark, None)) as url:
        try:
            models.write.options(**_SMALL_ROW_GROUPS).parquet(f"{url}/models")
        except Exception as error:
            jobs.explain_setup(error)
            raise
        return spark.read.parquet(dataframes.literal_path(f"{url}/models"))


def _tell_of_failures(models: DataFrame, count: int) -> None:
    failed, first = models.agg(F.count("error"), F.min("error")).collect()[0]
    if failed >= count:
        raise TrainingError(f"All {count:,} groups failed. {first}")
    if failed:
        quiet.show_own_log()
        logging.getLogger("sparktf").warning(
            "%s of %s groups failed, and have an error in place of a model. %s",
            *(f"{failed:,}", f"{count:,}", first),
        )

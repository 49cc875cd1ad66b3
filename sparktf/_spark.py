"""Driver: sessions, and how Spark's versions differ, and classic Spark from Connect."""

from __future__ import annotations

import contextlib
import inspect
import os
import pickle
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext, SparkStageInfo
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import ArrayType, StructType

from sparktf.errors import ClusterError, SparkTFError

Result = TypeVar("Result")
_settings_lock = threading.RLock()


def require_java() -> str:
    """The path of the Java that Spark would start."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    if java is None:
        where = f"JAVA_HOME is {home}, which has no bin/java" if home else "none is on PATH"
        raise ClusterError(
            f"Spark needs Java, and {where}.\nInstall Java 17 (apt install "
            "openjdk-17-jre-headless, or brew install openjdk@17), or point JAVA_HOME at it."
        )
    return java


def existing_session() -> SparkSession | None:
    connect: Any = getattr(sys.modules.get("pyspark.sql.connect.session"), "SparkSession", None)
    for kind in filter(None, (connect, SparkSession)):
        with contextlib.suppress(Exception):  # each version has its own error for "none"
            return kind.active()
    return None


def session(slots: int = 1) -> SparkSession:
    """The running session; else the configured one; else a local one with room for `slots`."""
    spark = existing_session()
    if spark is not None:
        return spark
    builder = SparkSession.builder
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if not (submitted or "SPARK_REMOTE" in os.environ or SparkContext._active_spark_context):
        require_java()
        SparkContext._ensure_initialized()
        asked = "--master" in os.environ.get("PYSPARK_SUBMIT_ARGS", "")
        if not asked and SparkConf().get("spark.master", "local[*]") == "local[*]":
            builder = builder.master(f"local[{max(slots, os.cpu_count() or 1)}]")
    return builder.getOrCreate()


def is_connect(spark: object) -> bool:
    return type(spark).__module__.startswith("pyspark.sql.connect")


def is_dataframe(value: object) -> bool:
    # Spark 3.5's Connect DataFrame does not derive from the classic one.
    return isinstance(value, DataFrame) or (
        is_connect(value) and type(value).__name__ == "DataFrame"
    )


def require_dataframe(name: str, value: object) -> None:
    if not is_dataframe(value):
        raise TypeError(f"{name} must be a Spark DataFrame, not {type(value).__name__}.")


def setting(spark: SparkSession, key: str) -> str | None:
    value = None
    with contextlib.suppress(Exception):  # Connect raises for some unset keys
        value = spark.conf.get(key, None)
    if value is None and not is_connect(spark):
        value = spark.sparkContext.getConf().get(key)
    return value


def flag(spark: SparkSession, key: str) -> bool:
    value = (setting(spark, key) or "false").strip().lower()
    if value not in ("true", "false"):
        raise ClusterError(f"{key} is {value!r}. Set it to true or false.")
    return value == "true"


def on_one_host(spark: SparkSession) -> bool:
    """Whether the executors are known to share this process's disk."""
    return not is_connect(spark) and str(spark.sparkContext.master).startswith("local")


def use_own_python(spark: SparkSession) -> None:
    """Spark's default is the python3 on PATH, which misses a virtualenv that is not activated."""
    if on_one_host(spark) and "PYSPARK_PYTHON" not in os.environ:
        spark.sparkContext.pythonExec = sys.executable


@contextlib.contextmanager
def tagged(spark: SparkSession, tag: str) -> Iterator[None]:
    """Mark this thread's jobs, for `cancel`."""
    if is_connect(spark):
        add, remove = spark.addTag, spark.removeTag
    else:
        add, remove = spark.sparkContext.addJobTag, spark.sparkContext.removeJobTag
    add(tag)
    try:
        yield
    finally:
        with contextlib.suppress(Exception):  # the session has stopped
            remove(tag)


def has_running_tasks(spark: SparkSession, tag: str) -> bool:
    """Classic Spark only."""
    context = spark.sparkContext
    tracker = context.statusTracker()
    ids = context._jsc.sc().statusTracker().getJobIdsForTag(tag)
    jobs = [job for job in map(tracker.getJobInfo, ids) if job]
    stages = [tracker.getStageInfo(stage) for job in jobs for stage in job.stageIds]
    return any(
        stage.numActiveTasks or _scheduled_tasks(context, stage) for stage in stages if stage
    )


def _scheduled_tasks(context: SparkContext, stage: SparkStageInfo) -> int:
    """The tracker can miss a task until its executor's next heartbeat, 10 s later."""
    try:
        scheduler = context._jsc.sc().taskScheduler()
        tasks = scheduler.taskSetManagerForAttempt(stage.stageId, stage.currentAttemptId)
        return tasks.get().runningTasks() if tasks.isDefined() else 0
    except Py4JError:  # this is not public, so a vendor's Spark may lack it
        return 0


@contextlib.contextmanager
def local_property(spark: SparkSession, key: str, value: str) -> Iterator[None]:
    """Set a property of this thread's jobs. Spark Connect has none."""
    if is_connect(spark):
        yield
        return
    context = spark.sparkContext
    before: Any = context.getLocalProperty(key)
    context.setLocalProperty(key, value)
    try:
        yield
    finally:
        context.setLocalProperty(key, before)


def cancel(spark: SparkSession, tag: str) -> None:
    if is_connect(spark):
        spark.interruptTag(tag)
    else:
        spark.sparkContext.cancelJobsWithTag(tag)


@contextlib.contextmanager
def settings(spark: SparkSession, values: Mapping[str, str]) -> Iterator[None]:
    """Change session settings that Spark offers no per-query option for."""
    with _settings_lock if values else contextlib.nullcontext():
        before = {key: spark.conf.get(key, None) for key in values}
        try:
            for key, value in values.items():
                spark.conf.set(key, value)
            yield
        finally:
            for key, old in before.items():
                if old is None:
                    spark.conf.unset(key)
                else:
                    spark.conf.set(key, old)


def column(name: str) -> Column:
    """The column with exactly this name, dots and backticks included."""
    return F.col("`" + name.replace("`", "``") + "`")


def by_position(df: DataFrame) -> DataFrame:
    """`df` with plain names: Spark's mapInArrow trips over dots and backticks."""
    return df.toDF(*(f"c{at}" for at in range(len(df.columns))))


def arrow_udf() -> Any:
    """Spark's scalar Arrow UDF decorator, or None before Spark 4.1."""
    return getattr(F, "arrow_udf", None)


def as_rows(df: DataFrame) -> DataFrame:
    """`df` in the form from which a UDF reads arrays fastest.

    Straight after a file scan, Spark 4.3 hands a UDF columns. It then copies each array's values,
    one by one, to rows and back, which takes half the time. Any filter in between prevents that.
    """
    arrays = [field.name for field in df.schema if isinstance(field.dataType, ArrayType)]
    key = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
    if not arrays or df.isStreaming or is_connect(df):
        return df
    with contextlib.suppress(Exception):  # older versions have no such setting
        if df.sparkSession.conf.get(key) == "true":
            # Only on a bare scan: Spark would compute a derived column once more for the filter.
            plan = df._jdf.queryExecution().executedPlan().toString()
            if re.match(r"[^\n]*ColumnarToRow\n\+- FileScan", plan):
                return df.where(F.coalesce(F.size(column(arrays[0])), F.lit(-1)) >= -1)
    return df


def by_row(value: Column) -> Column:
    """`value` as an expression that Spark cannot simplify, for a UDF that has no `as_rows`.

    That spares the argument, though not the other columns, Spark 4.3's slower columnar input.
    """
    return F.element_at(F.array(value), 1)


def literal_path(url: str) -> str:
    """`url` for Spark's readers, which take it for a pattern."""
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", url)


def parallelism(spark: SparkSession) -> int:
    """About how many tasks run at once."""
    if not is_connect(spark):
        return int(spark.sparkContext.defaultParallelism)
    return spark.range(1 << 16).select(F.spark_partition_id()).distinct().count()


def local_checkpoint(df: DataFrame) -> DataFrame:
    """`df` computed now, and kept on the executors."""
    try:
        return df.localCheckpoint()
    except NotImplementedError:  # Spark 3.5's Connect
        return df.persist()


def arrow_schema(schema: StructType) -> pa.Schema:
    takes_zone = "timezone" in inspect.signature(to_arrow_schema).parameters
    options: dict[str, Any] = {"timezone": "UTC"} if takes_zone else {}
    return to_arrow_schema(schema, **options)


def to_table(df: DataFrame) -> pa.Table:
    if hasattr(type(df), "toArrow"):
        return df.toArrow()
    if is_connect(df):
        return df._to_table()[0]  # type: ignore[operator]
    return pa.Table.from_batches(df._collect_as_arrow(), arrow_schema(df.schema))  # type: ignore[operator]


def from_table(spark: SparkSession, table: pa.Table) -> DataFrame:
    rows = table if hasattr(DataFrame, "toArrow") else table.to_pandas()
    return spark.createDataFrame(rows, from_arrow_schema(table.schema))


class Shared:
    """Bytes for the executors: a broadcast where there is one, else part of the task."""

    def __init__(self, spark: SparkSession | None, data: bytes) -> None:
        inline = spark is None or is_connect(spark) or len(data) < 1 << 19
        self._held: Any = data if inline or spark is None else spark.sparkContext.broadcast(data)

    def get(self) -> bytes:
        return self._held if isinstance(self._held, bytes) else self._held.value

    def release(self) -> None:
        if not isinstance(self._held, bytes):
            with contextlib.suppress(Exception):  # the session has stopped, and took it along
                self._held.destroy()


def routing_keys(spark: SparkSession, tasks: int) -> list[int]:
    """For each partition, a number that Spark's hash partitioning sends there."""
    key = F.col("id").cast("int")
    place = F.pmod(F.hash(key), F.lit(tasks)).alias("place")
    found = spark.range(0, 64 * tasks, 1, 1).select(place, key).coalesce(1)
    keys = {row[0]: row[1] for row in found.groupBy("place").min("id").collect()}
    return [keys[place] for place in range(tasks)]


def run_tasks(spark: SparkSession, work: Callable[[int], Result], tasks: int) -> list[Result]:
    """`work(0)` to `work(tasks - 1)` on the executors. Our own errors come back as they are."""
    return collect(spark.range(0, tasks, 1, tasks), lambda rows: work(next(rows)[0][0].as_py()))


def collect(df: DataFrame, work: Callable[[Iterator[pa.RecordBatch]], Result]) -> list[Result]:
    """The result of `work` on each partition. Our own errors come back as they are."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        result: object
        try:
            result = work(iter(batches))
        except SparkTFError as error:
            result = error
        for _ in batches:  # Spark reuses a Python worker only once its input is used up
            pass
        yield pa.RecordBatch.from_pydict({"result": [pickle.dumps(result)]})

    results = [pickle.loads(row.result) for row in df.mapInArrow(run, "result binary").collect()]
    for result in results:
        if isinstance(result, SparkTFError):
            raise result
    return results


def brief(error: BaseException) -> str:
    """The line of a Spark error that says what happened, without Java's stack."""
    lines = [line.strip() for line in str(error).splitlines()]
    lines = [line for line in lines if line and not line.startswith(("at ", "An error occurred"))]
    if "Traceback (most recent call last):" in str(error):
        raised = [line for line in lines[1:] if line.split(":")[0].endswith(("Error", "Exception"))]
        lines = raised or lines
    return lines[0].lstrip(": ")[:600] if lines else type(error).__name__

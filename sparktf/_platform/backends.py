"""Driver: all that is done in one way on classic Spark, and in another through Spark Connect."""

from __future__ import annotations

import abc
import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyspark
from py4j.protocol import Py4JError
from pyspark import Accumulator, AccumulatorParam, SparkStageInfo
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

_DESCRIPTION = "spark.job.description"
_IS_SPARK_3 = pyspark.__version__.startswith("3.")

#: Hadoop's settings by name, and the user to whom Spark's files belong.
HadoopValues = tuple[Mapping[str, str], str]


def backend_of(spark: SparkSession) -> Backend:
    return Connect(spark) if is_connects(spark) else Classic(spark)


def is_connects(value: object) -> bool:
    """Whether a session or a DataFrame is one of Spark Connect's."""
    return type(value).__module__.startswith("pyspark.sql.connect")


class Backend(abc.ABC):
    """A method that is not abstract gives the answer for a Spark that cannot tell, or do it."""

    #: Whether the JVM is this program's own, so that Python's calls block inside Py4J.
    has_own_jvm = False
    #: The most bytes that travel inside a task, and that travel without a file.
    largest_in_task: int
    largest_without_file: int

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    @property
    @abc.abstractmethod
    def owner(self) -> object:
        """What an added file lasts as long as."""

    @property
    def is_on_this_host(self) -> bool:
        return False

    def startup_setting(self, key: str) -> str | None:
        return None

    def driver_gpus(self, resource: str) -> list[str] | None:
        return None

    def server_host(self) -> str | None:
        """Where Spark's driver is, if it is not part of this program."""
        return None

    @abc.abstractmethod
    def hadoop_values(self, pattern: str, names: Sequence[str]) -> HadoopValues:
        """Those that match `pattern`, or where Spark lists none, those with these names."""

    def has_file_system(self, scheme: str) -> bool:
        return True

    @abc.abstractmethod
    def parallelism(self) -> int:
        """About how many tasks run at once."""

    def slots(self) -> int | None:
        """How many tasks can run at once."""
        return None

    def idle_slots(self) -> int | None:
        return None

    @contextlib.contextmanager
    def tagged(self, tag: str) -> Iterator[None]:
        """Mark this thread's jobs, for `cancel`."""
        self._add_tag(tag)
        try:
            yield
        finally:
            with contextlib.suppress(Exception):  # the session has stopped
                self._remove_tag(tag)

    @abc.abstractmethod
    def _add_tag(self, tag: str) -> None: ...

    @abc.abstractmethod
    def _remove_tag(self, tag: str) -> None: ...

    @abc.abstractmethod
    def cancel(self, tag: str) -> None: ...

    @abc.abstractmethod
    def watching(self, tag: str) -> contextlib.AbstractContextManager[Callable[[], bool | None]]:
        """Gives a function that says whether a job with this tag runs a task now."""

    def local_property(self, key: str, value: str) -> contextlib.AbstractContextManager[None]:
        """A property of this thread's jobs."""
        return contextlib.nullcontext()

    def described(self, text: str) -> contextlib.AbstractContextManager[None]:
        """Name this thread's jobs in Spark's UI, unless the user has."""
        return contextlib.nullcontext()

    def show_in_ui(self, text: str) -> None:
        return None

    def stage_bar_eraser(self) -> Callable[[], None] | None:
        return None

    def inheriting(self, target: Any) -> Any:
        """Gives a thread's jobs their own copy of this thread's group, pool and tags."""
        return target if _IS_SPARK_3 else pyspark.inheritable_thread_target(self._spark)(target)

    def use_own_python(self) -> None:
        return None

    @abc.abstractmethod
    def add_modules(self, archive: str) -> None: ...

    @abc.abstractmethod
    def add_file(self, path: Path) -> None:
        """It removes the file if it has no more need of it."""

    def broadcast(self, data: bytes) -> Any:
        raise NotImplementedError

    def accumulator(self, zero: Any, adding: AccumulatorParam[Any]) -> Accumulator[Any] | None:
        return None

    def plan_of(self, df: DataFrame) -> str | None:
        return None

    def with_settings(self, df: DataFrame, settings: Mapping[str, str]) -> DataFrame | None:
        """`df` in a copy of its session, so that other threads keep their settings."""
        return None

    @abc.abstractmethod
    def collect_batches(self, df: Any) -> list[pa.RecordBatch]:
        """For Spark 3.5, which has no `toArrow`."""


class Classic(Backend):
    has_own_jvm = True
    largest_in_task = 1 << 19
    largest_without_file = 256 << 20  # a broadcast must fit into the heap of each JVM

    def __init__(self, spark: SparkSession) -> None:
        super().__init__(spark)
        self._context = spark.sparkContext

    @property
    def owner(self) -> object:
        return self._context

    @property
    def is_on_this_host(self) -> bool:
        return str(self._context.master).startswith("local")

    def startup_setting(self, key: str) -> str | None:
        return self._context._conf.get(key)  # getConf() copies every setting, one call each

    def driver_gpus(self, resource: str) -> list[str] | None:
        found = self._context.resources.get(resource)
        return list(found.addresses) if found else None

    def _hadoop_conf(self) -> Any:
        return self._spark._jsparkSession.sessionState().newHadoopConf()

    def hadoop_values(self, pattern: str, names: Sequence[str]) -> HadoopValues:
        found = self._hadoop_conf().getValByRegex(f"^({pattern})$")
        # py4j ends a loop over a map with an exception, which takes PySpark 10 ms to convert.
        values = {name: found.get(name) for name in found.keySet().toArray()}
        return values, self._context.sparkUser()

    def has_file_system(self, scheme: str) -> bool:
        jvm: Any = self._spark._jvm
        try:
            jvm.org.apache.hadoop.fs.FileSystem.getFileSystemClass(scheme, self._hadoop_conf())
        except Py4JError:
            return False
        return True

    def parallelism(self) -> int:
        return int(self._context.defaultParallelism)

    def slots(self) -> int:
        scala = self._context._jsc.sc()
        profile = scala.resourceProfileManager().defaultResourceProfile()
        return int(scala.maxNumConcurrentTasks(profile))

    def idle_slots(self) -> int:
        tracker = self._context.statusTracker()
        stages = filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))
        return self.slots() - sum(map(self._running_tasks, stages))

    def _add_tag(self, tag: str) -> None:
        self._context.addJobTag(tag)

    def _remove_tag(self, tag: str) -> None:
        self._context.removeJobTag(tag)

    def cancel(self, tag: str) -> None:
        self._context.cancelJobsWithTag(tag)

    @contextlib.contextmanager
    def watching(self, tag: str) -> Iterator[Callable[[], bool | None]]:
        def is_running() -> bool:
            tracker = self._context.statusTracker()
            ids = self._context._jsc.sc().statusTracker().getJobIdsForTag(tag)
            jobs = filter(None, map(tracker.getJobInfo, ids))
            stages = filter(None, (tracker.getStageInfo(n) for job in jobs for n in job.stageIds))
            return any(map(self._running_tasks, stages))

        yield is_running

    def _running_tasks(self, stage: SparkStageInfo) -> int:
        """The tracker can miss a task until its executor's next heartbeat, 10 s later."""
        try:
            scheduler = self._context._jsc.sc().taskScheduler()
            tasks = scheduler.taskSetManagerForAttempt(stage.stageId, stage.currentAttemptId)
            return max(stage.numActiveTasks, tasks.get().runningTasks() if tasks.isDefined() else 0)
        except Py4JError:  # this is not public, so a vendor's Spark may lack it
            return stage.numActiveTasks

    @contextlib.contextmanager
    def local_property(self, key: str, value: str) -> Iterator[None]:
        before: Any = self._context.getLocalProperty(key)
        self._context.setLocalProperty(key, value)
        try:
            yield
        finally:
            self._context.setLocalProperty(key, before)

    def described(self, text: str) -> contextlib.AbstractContextManager[None]:
        users = self._context.getLocalProperty(_DESCRIPTION)
        return self.local_property(_DESCRIPTION, users or text)

    def show_in_ui(self, text: str) -> None:
        """A running job's description cannot change, so this shows as a job with no tasks."""
        self._context.setJobDescription(text)
        self._context._jsc.emptyRDD().count()

    def stage_bar_eraser(self) -> Callable[[], None] | None:
        bar = self._context._jsc.sc().progressBar()
        return bar.get().finishAll if bar.isDefined() else None

    def inheriting(self, target: Any) -> Any:
        if _IS_SPARK_3:
            return pyspark.inheritable_thread_target(target)
        return super().inheriting(target)

    def use_own_python(self) -> None:
        """Spark's default is the python3 on PATH, which misses a virtualenv that is not active."""
        if self.is_on_this_host and "PYSPARK_PYTHON" not in os.environ:
            self._context.pythonExec = sys.executable

    def add_modules(self, archive: str) -> None:
        self._context.addPyFile(archive)

    def add_file(self, path: Path) -> None:
        self._context.addFile(path.as_uri())  # the driver serves it from there

    def broadcast(self, data: bytes) -> Any:
        return self._context.broadcast(data)

    def accumulator(self, zero: Any, adding: AccumulatorParam[Any]) -> Accumulator[Any]:
        return self._context.accumulator(zero, adding)

    def plan_of(self, df: DataFrame) -> str:
        return str(df._jdf.queryExecution().executedPlan().toString())

    def with_settings(self, df: DataFrame, settings: Mapping[str, str]) -> DataFrame | None:
        jvm: Any = self._spark._jvm
        package = jvm.org.apache.spark.sql
        try:
            copy = self._spark._jsparkSession.cloneSession()
            for name, value in settings.items():
                copy.conf().set(name, value)
            datasets = package.Dataset if self._spark.version < "4" else package.classic.Dataset
            plan = df._jdf.queryExecution().analyzed()
            return DataFrame(datasets.ofRows(copy, plan), self._spark)
        except Py4JError:  # a vendor has changed these classes
            return None

    def collect_batches(self, df: Any) -> list[pa.RecordBatch]:
        return df._collect_as_arrow()


class Connect(Backend):
    largest_in_task = largest_without_file = 8 << 20  # a message takes 128 MiB, for several models
    _hadoop: weakref.WeakKeyDictionary[object, HadoopValues] = weakref.WeakKeyDictionary()

    @property
    def owner(self) -> object:
        return self._spark

    def server_host(self) -> str:
        return self._spark.client.host

    def hadoop_values(self, pattern: str, names: Sequence[str]) -> HadoopValues:
        """SQL's SET falls back to Hadoop's settings, one name at a time. It hides the keys."""
        if self._spark not in self._hadoop:
            values, user = {}, ""
            with contextlib.suppress(Exception):  # a managed server may forbid SET
                for name in names:
                    values[name] = self._spark.sql(f"SET {name}").collect()[0].value
                user = self._spark.sql("SELECT current_user()").collect()[0][0]
            defined = {name: value for name, value in values.items() if value != "<undefined>"}
            self._hadoop[self._spark] = defined, user
        return self._hadoop[self._spark]

    def parallelism(self) -> int:
        return self._spark.range(1 << 16).select(F.spark_partition_id()).distinct().count()

    def _add_tag(self, tag: str) -> None:
        self._spark.addTag(tag)

    def _remove_tag(self, tag: str) -> None:
        self._spark.removeTag(tag)

    def cancel(self, tag: str) -> None:
        self._spark.interruptTag(tag)

    @contextlib.contextmanager
    def watching(self, tag: str) -> Iterator[Callable[[], bool | None]]:
        """Spark 3.5 does not say, and neither does a later one before its first report."""
        is_running: bool | None = None

        def note(inflight_tasks: int = 0, **others: Any) -> None:
            nonlocal is_running
            is_running = inflight_tasks > 0

        with contextlib.ExitStack() as undo:
            if not _IS_SPARK_3:
                handler: Any = note
                self._spark.registerProgressHandler(handler)
                undo.callback(self._spark.removeProgressHandler, handler)
            yield lambda: is_running

    def add_modules(self, archive: str) -> None:
        self._spark.addArtifacts(archive, pyfile=True)

    def add_file(self, path: Path) -> None:
        self._spark.addArtifacts(str(path), file=True)
        path.unlink()

    def collect_batches(self, df: Any) -> list[pa.RecordBatch]:
        client: Any = self._spark.client
        return client.to_table(df._plan.to_proto(client))[0].to_batches()

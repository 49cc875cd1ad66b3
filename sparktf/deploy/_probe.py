"""Driver and executors: what `doctor` asks. It travels by value, and needs no package there."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import Any

from pyspark import cloudpickle
from pyspark.sql import SparkSession

from sparktf._platform import addresses
from sparktf._platform.backends import backend_of

OPTIONAL = ("tf-keras", "hdfs-native")


def versions() -> dict[str, str]:
    import importlib.metadata
    import platform

    import pyspark

    def version(*names: str) -> str:
        for name in names:
            try:
                return importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                continue
        return ""

    others = (
        "keras",
        "tf-keras",
        "pyarrow",
        "pandas",
        "numpy",
        "cloudpickle",
        "psutil",
        "hdfs-native",
    )
    return {
        "python": platform.python_version(),
        "pyspark": pyspark.__version__,
        "tensorflow": version("tensorflow", "tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"),
        **{name: version(name) for name in others},
    }


def too_old_for_spark() -> str:
    """Spark's complaint, if any. Only its extras name its lowest versions, so pip may not know."""
    from pyspark.sql.pandas import utils

    try:
        utils.require_minimum_pyarrow_version()
        utils.require_minimum_pandas_version()
    except ImportError as error:
        return " ".join(str(error).split())
    return ""


def _facts(in_barrier: bool) -> str:
    import os
    import socket
    import subprocess

    from pyspark import BarrierTaskContext, TaskContext

    task: Any = BarrierTaskContext.get() if in_barrier else TaskContext.get()
    try:
        cards = subprocess.check_output(["nvidia-smi", "-L"], timeout=10).count(b"GPU ")
    except (OSError, subprocess.SubprocessError):
        cards = 0
    gpus = task.resources().get("gpu")
    facts: dict[str, Any] = {
        "name": f"{socket.gethostname()}/{os.getppid()}",
        "versions": versions(),
        "too_old": too_old_for_spark(),
        "gpus": list(gpus.addresses) if gpus else [],
        "cards": cards,
    }
    if cards and gpus:  # in a process of its own, so that this one holds no card
        count = "import sys, tensorflow as tf; sys.exit(not tf.config.list_physical_devices('GPU'))"
        tried = subprocess.run([sys.executable, "-c", count], capture_output=True)
        facts["tensorflow_finds_gpus"] = tried.returncode == 0
    if in_barrier:
        facts["name"] = task.getTaskInfos()[task.partitionId()].address
        host = facts["name"].rpartition(":")[0]
        try:
            host = addresses.announced(host, os.environ)
        except OSError as error:
            facts["address_problem"] = str(error)
        host = addresses.bare(host)
        with addresses.listen_everywhere(4096) as listener:
            places = dict(
                map(json.loads, task.allGather(json.dumps([host, listener.getsockname()[1]])))
            )
            facts["unreachable"] = []
            for place in places.items():
                try:
                    socket.create_connection(place, 5).close()
                except OSError as error:
                    facts["unreachable"].append("{}:{} ({})".format(*place, error))
                    break
            task.barrier()
    return json.dumps(facts)


def ask(spark: SparkSession, tasks: int, in_barrier: bool) -> list[dict[str, Any]]:
    """The facts of each of `tasks` tasks. A barrier stage puts one in every slot."""

    def through_arrow(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        list(batches)
        yield pa.RecordBatch.from_pydict({"facts": [_facts(in_barrier)]})

    # This stays registered, since another thread may be asking too.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    cloudpickle.register_pickle_by_value(addresses)
    backend = backend_of(spark)
    backend.use_own_python()
    if not backend.has_own_jvm:
        rows = spark.range(0, tasks, 1, tasks)
        stage = rows.mapInArrow(through_arrow, "facts string", barrier=in_barrier)
        found = [row.facts for row in stage.collect()]
    else:
        items: Any = spark.sparkContext.parallelize(range(tasks), tasks)
        items = items.barrier() if in_barrier else items
        found = items.mapPartitions(lambda rows: [_facts(in_barrier) for _ in rows]).collect()
    return [json.loads(text) for text in found]

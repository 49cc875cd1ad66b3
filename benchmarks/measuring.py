"""What the benchmarks share: a session, timing in turns, and memory."""

import contextlib
import json
import os
import statistics
import sys
import threading
import time
from pathlib import Path

import psutil
from pyspark.sql import SparkSession

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["PYSPARK_PYTHON"] = sys.executable
HEADLINES = Path(__file__).with_name("headlines.json")


def session(master="local[2]", settings=()):
    builder = SparkSession.builder.master(master)
    quiet = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    sized = {"spark.driver.memory": "6g", "spark.sql.shuffle.partitions": "8"}
    for key, value in {**quiet, **sized, "spark.log.level": "ERROR", **dict(settings)}.items():
        builder = builder.config(key, value)
    return builder.getOrCreate()


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(contenders, rounds=3):
    """The median time of each. Taking turns spreads the machine's drift over all."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(seconds(work))
    return {name: statistics.median(found) for name, found in times.items()}


def drain(df):
    df.write.format("noop").mode("overwrite").save()


def report(text):
    print(f"RESULT {text}", flush=True)


def record(work, ratio):
    """Keep a headline ratio, for `python -m benchmarks.plot`."""
    kept = json.loads(HEADLINES.read_text()) if HEADLINES.exists() else {}
    HEADLINES.write_text(json.dumps({**kept, work: round(ratio, 2)}, indent=2) + "\n")


@contextlib.contextmanager
def stage(name):
    """Report the time, and the peak resident memory of this process, the JVM and the rest."""
    me, peaks, ended = (
        psutil.Process(),
        dict.fromkeys(["driver", "JVM", "workers"], 0),
        threading.Event(),
    )

    def watch():
        while not ended.wait(0.25):
            now = dict.fromkeys(peaks, 0)
            for process in [me, *me.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    kind = (
                        "driver"
                        if process == me
                        else "JVM"
                        if process.name() == "java"
                        else "workers"
                    )
                    # A JVM that is starting a command shows twice for a moment.
                    size = process.memory_info().rss
                    now[kind] = max(now[kind], size) if kind == "JVM" else now[kind] + size
            peaks.update({kind: max(peaks[kind], size) for kind, size in now.items()})

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        yield
    finally:
        ended.set()
    memory = ", ".join(f"{kind} {size >> 20} MB" for kind, size in peaks.items())
    report(f"{name}: {time.perf_counter() - start:.1f} s; peak {memory}")

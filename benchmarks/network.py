"""Overlap, compression and XLA, on two hosts whose link is throttled. It needs root.

python -m benchmarks.network [MEGABITS_A_SECOND]
"""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from pyspark.sql import SparkSession

import sparktf

WIDTH, LAYERS, BATCH, STEPS = 1024, 8, 1024, 4


def measure(variants):
    """For each variant, the seconds and the bytes of a step. They take turns."""
    import keras

    from sparktf._training.step import _exchanges

    x = np.random.RandomState(0).randn(BATCH * STEPS, WIDTH).astype("float32")
    fits, found = {}, {name: [] for name in variants}
    for name in variants:
        layers = [keras.layers.Dense(WIDTH, "relu") for _ in range(LAYERS)]
        model = keras.Sequential([keras.Input([WIDTH]), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile="XLA" in name)
        smallest = 1 << 30 if name == "no overlap" else _exchanges._SMALL_BUCKET_BYTES
        largest = max(smallest, _exchanges.BUCKET_BYTES)
        fits[name] = functools.partial(timed_fit, model, x)
        with mock.patch.multiple(_exchanges, _SMALL_BUCKET_BYTES=smallest, BUCKET_BYTES=largest):
            fits[name]()
    for _ in range(3):
        for name, fit in fits.items():
            found[name].append(fit())
    return {name: np.median(turns, axis=0) for name, turns in found.items()}


def timed_fit(model, x):
    import keras

    def mark(*_):
        marks.append((time.perf_counter(), psutil.net_io_counters(True)["lan"].bytes_sent))

    marks, marking = [], keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
    model.fit(x, x[:, :1], batch_size=BATCH, verbose=0, callbacks=[marking])
    return np.subtract(marks[1], marks[0]) / STEPS


def on_the_driver():
    SparkSession.builder.getOrCreate()
    runner = functools.partial(sparktf.MirroredStrategyRunner, num_slots=2)
    found = runner().run(measure, variants=["no overlap", "overlap", "overlap and XLA"])
    found |= runner(compression="bfloat16").run(measure, variants=["overlap and bfloat16"])
    for name, (took, sent) in found.items():
        ratio = found["no overlap"][0] / took
        print(f"RESULT {name}: {took * 1000:.0f} ms and {sent / 1e6:.1f} MB a step, {ratio:.2f}x")


def main(root, megabits):
    from tests.deploy import hosts

    with hosts.cluster(root) as cluster:
        for host in ("one", "two"):
            limit = f"tbf rate {megabits}mbit burst 256k latency 100ms"
            command = f"tc -n {cluster.names[host]} qdisc add dev lan root {limit}"
            subprocess.run(command.split(), check=True)
        cluster.submit(__file__, "driver", settings={"spark.pyspark.python": sys.executable})
        print(*(line for line in cluster.log().splitlines() if "RESULT" in line), sep="\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["driver"]:
        on_the_driver()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1000)

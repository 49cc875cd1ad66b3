"""Large Embedding tables: the time of a step, a worker's memory, and a model of over 2 GB.

    python -m benchmarks.tables [steps] [memory] [score]

`steps` compares 10 million rows with 100,000 in the same process. `memory` needs Linux.
"""

import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from pyspark.sql import SparkSession

import sparktf
from benchmarks.measuring import report, session, stage

WIDTH, BATCH, STEPS = 32, 4096, 60


def build(rows, optimizer):
    table = keras.layers.Embedding(rows, WIDTH, name="table")
    model = keras.Sequential(
        [
            keras.Input([], dtype="int64", name="id"),
            table,
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(1),
        ]
    )
    model.compile(optimizer, "mse")
    return model


def batches(rows):
    ids = np.random.RandomState(0).randint(rows, size=BATCH * STEPS)
    return (
        tf.data.Dataset.from_tensor_slices((ids, np.sin(ids).astype("float32")))
        .batch(BATCH)
        .cache()
    )


class Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.milliseconds = (time.perf_counter() - self.began) * 1000 / STEPS


def step_times(name):
    """The two sizes take turns. The first turn traces the step, and is left out."""
    kind = getattr(keras.optimizers, name, None) or sparktf.optimizers.LazyAdam
    pairs = [(build(rows, kind()), batches(rows)) for rows in (100_000, 10_000_000)]
    times, clock = ([], []), Clock()
    for _ in range(10):
        for (model, data), own in zip(pairs, times, strict=True):
            model.fit(data, verbose=0, shuffle=False, callbacks=[clock])
            own.append(clock.milliseconds)
    return [statistics.median(own[1:]) for own in times]


def steps():
    def show(label, small, large):
        report(f"{label}: {small:.1f} ms and {large:.1f} ms, {large / small:.2f}x")

    for label, above in (("2 workers", None), ("2 workers, sharded", 1 << 20)):
        runner = sparktf.MirroredStrategyRunner(num_slots=2, shard_tables_above=above)
        for name in ("Adagrad", "SGD", "LazyAdam"):
            show(f"{label}, {name}", *runner.run(step_times, name=name))
    show("one plain process, LazyAdam", *step_times("LazyAdam"))


def status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def limited(rows, folder):
    """Trains with room for less than the table alone, and notes this worker's peaks."""
    build(1000, "adagrad").fit(batches(1000), verbose=0, shuffle=False)  # starts all threads
    limit = status("VmData") + int(0.95 * rows * WIDTH * 4)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    before, peaks, ended = status("VmRSS"), [], []

    def note(*_, **logs):
        peaks.append(status("VmHWM") - before)
        ended.append(time.perf_counter())
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew

    note()
    hooks = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)
    model = build(rows, "adagrad")
    model.fit(batches(rows), epochs=2, verbose=0, shuffle=False, callbacks=[hooks])
    note()
    # Creating, the first epoch, its checkpoint, an epoch while that is sent, and the last two.
    np.save(f"{folder}/{sparktf.context().rank}.npy", [peaks[1:], np.diff(ended)])


def memory(rows=16_000_000):
    total = 2 * rows * WIDTH * 4
    with tempfile.TemporaryDirectory() as folder:
        # TensorFlow's allocator would reserve all that the limit leaves, and no thread could start.
        env = {"TF_MKL_ALLOC_MAX_BYTES": str(int(0.75 * rows * WIDTH * 4))}
        options = {"num_slots": 4, "checkpoint_dir": f"{folder}/run", "env": env}
        sparktf.MirroredStrategyRunner(**options, shard_tables_above=64 << 20).run(
            limited, rows=rows, folder=folder
        )
        peaks, seconds = np.max([np.load(f"{folder}/{rank}.npy") for rank in range(4)], axis=0)
        training, extra = peaks[:2].max(), peaks[2:].max() - peaks[1]
        report(f"table and state: {total >> 20} MiB; a worker's peak: {training / total:.3f}x")
        report(f"checkpoints add {extra / (total / 4):.3f}x a worker's part")
        report(
            "an epoch: {:.1f} s; the pause for its checkpoint: {:.1f} s; the next: {:.1f} s".format(
                *seconds[1:4]
            )
        )
        try:
            sparktf.MirroredStrategyRunner(num_slots=4).run(limited, rows=rows, folder=folder)
        except sparktf.TrainingError as error:
            report(f"without shards: {str(error).splitlines()[-1][:80]}")


def score(rows=18_000_000):
    def train():
        model = build(rows, "sgd")
        model.fit(batches(rows), verbose=0, shuffle=False)
        return model

    spark = SparkSession.getActiveSession()
    with tempfile.TemporaryDirectory() as folder:
        with stage(f"train and return a table of {rows * WIDTH * 4 >> 20} MiB"):
            model = sparktf.MirroredStrategyRunner(
                num_slots=2, shard_tables_above=0, checkpoint_dir=folder
            ).run(train)
        with stage("score"):
            ids, found = np.array(sparktf.score(spark.range(0, rows, 1000, 1), model).collect()).T
        report(
            f"largest difference {np.abs(found - np.ravel(model(ids.astype('int64')))).max():.1e}"
        )
        with stage("embeddings from the checkpoint"):
            ids, found = zip(
                *sparktf.embeddings(folder, "table").where("id % 1000 = 0").collect(), strict=True
            )
        report(f"equal to the model's: {np.array_equal(found, model.layers[0](np.array(ids)))}")


if __name__ == "__main__":
    session("local[4]", {"spark.driver.memory": "1g"})
    for part in sys.argv[1:] or ["steps", "memory", "score"]:
        {"steps": steps, "memory": memory, "score": score}[part]()

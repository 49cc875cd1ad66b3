"""BEEVA's MNIST trial: 3 workers, each taking 5,000 steps of 100 rows, synchronously and not.

python -m benchmarks.beeva FOLDER [whole] [target]
"""

import statistics
import sys
import tempfile
import time

import keras
import numpy as np
import pandas as pd

import sparktf
from benchmarks.measuring import report, session
from examples.mnist import read_idx

SEEDS = (0, 1, 2)
WORKERS, STEPS, ROWS = 3, 5000, 100
TARGET, LOOKS = 0.97, 100  # a test accuracy, and how often in a whole run it is looked for


class UntilTarget(keras.callbacks.Callback):
    """It stops at the target. The time that it takes to look is not counted."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.spent = x, y, 0.0

    def on_epoch_end(self, epoch, logs):
        start = time.perf_counter()
        self.model.stop_training = accuracy(self.model.get_weights(), self.x, self.y) >= TARGET
        self.spent += time.perf_counter() - start


def accuracy(weights, x, y):
    hidden = np.maximum(x @ weights[0] + weights[1], 0)
    return ((hidden @ weights[2] + weights[3]).argmax(axis=1) == y).mean()


def train(table, batch_size, steps, rate, test, stops_early):
    found = []
    for seed in SEEDS:
        keras.utils.set_random_seed(seed)
        model = keras.Sequential(
            [keras.Input([784]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
        )
        schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
        optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.1)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        data = table.dataset(batch_size, features="pixels", label="digit", shuffle=True, seed=seed)
        until, epochs = UntilTarget(*test), LOOKS if stops_early else 1
        options = {"epochs": epochs, "verbose": 0, "callbacks": [until]}
        start = time.perf_counter()
        model.fit(data.repeat(), steps_per_epoch=steps // epochs, **options)
        took, updates = time.perf_counter() - start - until.spent, int(optimizer.iterations)
        found.append((took, updates, accuracy(model.get_weights(), *test)))
    return found


def main(scratch, folder, *parts):
    session("local[6]")
    pixels, digits = read_idx(folder, "train")
    rows = pd.DataFrame({"pixels": list(pixels), "digit": digits})
    rows.to_parquet(f"{scratch}/rows", row_group_size=2000)
    table, test = sparktf.make_spark_converter(f"{scratch}/rows"), read_idx(folder, "t10k")
    mirrored = sparktf.MirroredStrategyRunner(num_slots=WORKERS)
    servers = sparktf.ParameterServerRunner(num_workers=WORKERS, num_ps=2)
    for part in parts or ("whole", "target"):
        took, common = {}, {"table": table, "test": test, "stops_early": part == "target"}
        # Asynchronously each worker's batch is an update of its own, so the rate is a third.
        for name, runner, batch_size, steps, rate in [
            ("synchronous", mirrored, WORKERS * ROWS, STEPS, 0.005),
            ("asynchronous", servers, ROWS, WORKERS * STEPS, 0.005 / WORKERS),
        ]:
            found = runner.run(train, batch_size=batch_size, steps=steps, rate=rate, **common)
            took[name] = statistics.median(seconds for seconds, _, _ in found)
            reached = ", ".join(f"{score:.4f} after {updates}" for _, updates, score in found)
            report(f"{part}, {name}: accuracy {reached} updates; median fit {took[name]:.1f} s")
        report(f"{part}: asynchronous takes {took['asynchronous'] / took['synchronous']:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, *sys.argv[1:])

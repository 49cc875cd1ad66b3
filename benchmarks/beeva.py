"""BEEVA's MNIST trial: 3 workers, each taking 5,000 steps of 100 rows, synchronously and not.

python -m benchmarks.beeva FOLDER [synchronous | asynchronous]
"""

import statistics
import sys
import tempfile
import time

import keras
import pandas as pd

import sparktf
from benchmarks.measuring import report, session
from examples.mnist import read_idx

SEEDS = (0, 1, 2)
WORKERS, STEPS, ROWS = 3, 5000, 100


def train(table, batch_size, steps, rate):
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
        start = time.perf_counter()
        model.fit(data.repeat(), steps_per_epoch=steps, verbose=0)
        found.append((time.perf_counter() - start, model))
    return found


def main(scratch, folder, only=None):
    session("local[6]")
    pixels, digits = read_idx(folder, "train")
    rows = pd.DataFrame({"pixels": list(pixels), "digit": digits})
    rows.to_parquet(f"{scratch}/rows", row_group_size=2000)
    table, took = sparktf.make_spark_converter(f"{scratch}/rows"), {}
    x, y = read_idx(folder, "t10k")
    mirrored = sparktf.MirroredStrategyRunner(num_slots=WORKERS)
    servers = sparktf.ParameterServerRunner(num_workers=WORKERS, num_ps=2)
    # Asynchronously each worker's batch is an update of its own, so the rate is a third.
    for name, runner, batch_size, steps, rate in [
        ("synchronous", mirrored, WORKERS * ROWS, STEPS, 0.005),
        ("asynchronous", servers, ROWS, WORKERS * STEPS, 0.005 / WORKERS),
    ]:
        if only not in (None, name):
            continue
        found = runner.run(train, table=table, batch_size=batch_size, steps=steps, rate=rate)
        accuracies = [f"{(model(x).numpy().argmax(axis=1) == y).mean():.4f}" for _, model in found]
        took[name] = statistics.median(seconds for seconds, _ in found)
        report(f"{name}: accuracy {', '.join(accuracies)}; median fit {took[name]:.1f} s")
    if only is None:
        report(f"asynchronous takes {took['asynchronous'] / took['synchronous']:.2f}x the time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, *sys.argv[1:])

"""A worker's processor time on two workers, and its time to the first step, against one process.

    python -m benchmarks.splitting [MODEL ...]

The plain process and the workers take turns, since the machine's speed drifts by the second.
"""

import contextlib
import gc
import multiprocessing
import sys
import time

import numpy as np

import sparktf
from benchmarks.measuring import report, session
from benchmarks.training import ALIKE

TURNS, STEPS, TRACES = 9, 2, 5


def measure(flavour, names, turn):
    """For each model: each turn's processor seconds a step, and the seconds of each first step."""
    import tensorflow as tf

    from benchmarks.split_models import MODELS

    k, found = __import__(flavour), {}

    def compiled(name, rows=None):
        model, batch, how = MODELS[name](k)
        model.compile(k.optimizers.SGD(1e-4), **how)
        batch = tf.nest.map_structure(lambda part: part[:rows], batch)
        return model, tf.data.Dataset.from_tensors(batch).repeat()

    def first_step(name):
        model, data = compiled(name, 8)
        gc.collect()
        gc.freeze()  # a pass over TensorFlow's own objects would add a second to some turn
        with turn():
            start = time.perf_counter()
            model.fit(data, steps_per_epoch=1, verbose=0)
            return time.perf_counter() - start

    def steps(name):
        (model, data), marks, held = compiled(name), [], contextlib.ExitStack()

        def begin(*_):
            held.enter_context(turn())
            marks.append(time.process_time())

        def end(*_):
            marks[-1] = (time.process_time() - marks[-1]) / STEPS
            held.close()

        timer = k.callbacks.LambdaCallback(on_epoch_begin=begin, on_epoch_end=end)
        model.fit(data, epochs=TURNS + 1, steps_per_epoch=STEPS, verbose=0, callbacks=[timer])
        return marks[1:]

    for name in names or MODELS:
        found[name] = steps(name), [first_step(name) for _ in range(TRACES)]
    return found


def plain_process(flavour, names, pipe):
    @contextlib.contextmanager
    def turn():
        pipe.send("ready")
        pipe.recv()
        yield
        pipe.send("done")
        pipe.recv()

    pipe.send(measure(flavour, names, turn))


def worker(flavour, names):
    """Rank 0 starts the plain process, and lets it go first in each turn."""
    import tensorflow as tf

    strategy, is_chief = tf.distribute.get_strategy(), sparktf.context().is_chief
    if is_chief:
        spawning = multiprocessing.get_context("spawn")
        pipe, other_end = spawning.Pipe()
        spawning.Process(target=plain_process, args=(flavour, names, other_end)).start()

    def meet():
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None)

    @contextlib.contextmanager
    def turn():
        meet()
        if is_chief:
            pipe.recv()
            pipe.send("go")
            pipe.recv()
        meet()
        yield
        if is_chief:
            pipe.send("done")

    found = measure(flavour, names, turn)
    return (found, pipe.recv()) if is_chief else None


def main(names):
    session(settings={f"spark.executorEnv.{name}": value for name, value in ALIKE.items()})
    runner = sparktf.MirroredStrategyRunner(num_slots=2)
    for flavour in ("keras", "tf_keras"):
        ours, plain = runner.run(worker, flavour=flavour, names=names)
        for name, (steps, firsts) in plain.items():
            step, first = (
                np.median(np.divide(*p)) for p in zip(ours[name], plain[name], strict=True)
            )
            report(
                f"{flavour} {name}: a step {step:.2f}x of {1000 * np.median(steps):.0f} ms, "
                f"the first {first:.2f}x of {np.median(firsts):.2f} s"
            )


if __name__ == "__main__":
    from benchmarks import splitting  # so that the plain process can import its function

    splitting.main(sys.argv[1:])

"""Twenty random kills, after which the weights must equal those of an undisturbed run.

python -m benchmarks.soak [SEED]
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time

import sparktf
from benchmarks.measuring import report, session
from tests.runner import resumable

KILLS, EPOCHS = 20, 40


def main(folder, seed):
    session()
    rows, chance = resumable.table(f"{folder}/rows"), random.Random(seed)
    # For each attempt: the rank, the step, a further delay, and whether its task dies too.
    plan = [
        (
            chance.randrange(2),
            15 * at + chance.randint(1, 15),
            chance.random() / 50,
            chance.random() < 0.3,
        )
        for at in range(KILLS)
    ]

    def on_step(worker, step):
        if worker.attempt < KILLS:
            rank, when, delay, whole_task = plan[worker.attempt]
            if worker.rank == rank and step >= when:
                victim = resumable.task_pid() if whole_task else os.getpid()
                threading.Timer(delay, os.kill, (victim, signal.SIGKILL)).start()
                time.sleep(0.01)

    def disturbed():
        return resumable.train(rows, on_step, EPOCHS), sparktf.context().attempt

    want = sparktf.MirroredStrategyRunner(num_slots=2).run(
        resumable.train, rows=rows, epochs=EPOCHS
    )
    runner = sparktf.MirroredStrategyRunner(
        num_slots=2, max_restarts=KILLS, checkpoint_dir=f"{folder}/saved", checkpoint_every=3
    )
    start = time.monotonic()
    found, restarts = runner.run(disturbed)
    resumable.assert_same(found, want)
    worst = max(abs(a - b).max() for a, b in zip(found["weights"], want["weights"], strict=True))
    report(
        f"seed {seed}: {restarts} restarts in {time.monotonic() - start:.0f} s; "
        f"weights differ by at most {worst}"
    )
    assert restarts == KILLS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, int(sys.argv[1]) if sys.argv[1:] else 0)

"""`min_slots`, where another job holds some of the slots."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparktf
from sparktf._platform.backends import backend_of
from sparktf.runner._driver import _elastic
from tests import sessions
from tests.runner import resumable

Runner = sparktf.MirroredStrategyRunner


def test_min_slots_is_checked_and_counts_gpus(spark, monkeypatch):
    for wrong in ({"min_slots": 3}, {"min_slots": 0}, {"min_slots": 1, "local_mode": True}):
        with pytest.raises(ValueError, match="min_slots"):
            Runner(num_slots=2, **wrong)
    with pytest.raises(sparktf.ClusterError, match="(?s)room for 4.*pass min_slots=4"):
        Runner(num_slots=8, min_slots=5).run(print)
    monkeypatch.setattr("sparktf.runner._driver._cluster.gpus_per_task", lambda *_: 4)
    plan = Runner(num_slots=9, min_slots=4, evaluator=print)._plan()
    smallest = plan.topology.shrunk_to(plan.fewest_tasks)
    assert (smallest.roles, smallest.gpus) == (("worker", "worker", "evaluator"), (3, 3, 1))
    shares = [list(smallest.shares_of(rank)) for rank in range(7)]
    assert shares == [[0, 1], [2, 3], [4, 5], [6], [7], [8], []]


def test_the_count_is_taken_once_no_more_slots_come(monkeypatch):
    monkeypatch.setattr(_elastic, "_LEAST_PATIENCE", 0.7)

    def counts(*values):
        rest = iter(values)
        return lambda: next(rest, values[-1])

    assert _elastic.settled_count(counts(0, 2, 2, 3, 9), 2, 4, 7) == 4
    assert _elastic.settled_count(counts(0, 2, 3), 2, 4, 7) == 3
    with pytest.raises(sparktf.ClusterError, match="all 2 tasks at once within 0.3 s, but only 1"):
        _elastic.settled_count(counts(1), 2, 4, 0.3)


@pytest.mark.slow
def test_a_slot_that_is_taken_counts_at_once_and_after_the_count_too(tmp_path, monkeypatch):
    def hold(_):
        (tmp_path / "held").touch()
        while not (tmp_path / "free").exists():
            time.sleep(0.1)

    spark = sessions.session("local[3]")
    spark.sparkContext.parallelize([0], 1).count()  # Spark's tracker misses a task that starts soon
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(spark.sparkContext.parallelize([0], 1).foreach, hold)
            while not (tmp_path / "held").exists():
                time.sleep(0.1)
            assert backend_of(spark).idle_slots() == 2
            monkeypatch.setattr(_elastic, "free_slots", lambda spark, fewest, most, job: most)
            runner = Runner(num_slots=3, min_slots=1, startup_timeout=8)
            assert runner.run(lambda: sparktf.context().world_size) == 2
        finally:
            (tmp_path / "free").touch()


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_a_run_that_grows_and_shrinks_ends_as_an_undisturbed_one(tmp_path, capfd, monkeypatch):
    """It has 2 workers, then 3, then 1. Each change falls in the middle of an epoch."""
    monkeypatch.setattr(_elastic, "_LEAST_PATIENCE", 1)
    spark = sessions.session("local[3]")
    rows = resumable.table(tmp_path / "rows")
    df = spark.read.parquet(str(tmp_path / "rows"))

    def hold(attempt):
        (tmp_path / f"held {attempt}").touch()
        while not (tmp_path / f"free {attempt}").exists():
            time.sleep(0.1)

    def on_step(worker, step):
        if (worker.attempt, step) == (0, 15) and worker.is_chief:
            (tmp_path / "free 0").touch()
            resumable.die()
        if (worker.attempt, step) == (1, 27) and worker.is_chief:
            take_slots.touch()
            time.sleep(2)  # until that job is queued
            resumable.die()

    def train(frame):
        worker = sparktf.context()
        (tmp_path / f"attempt {worker.attempt} had {worker.world_size}").touch()
        return resumable.train(rows, on_step), resumable.train(frame)

    def take_two():
        while not (take_slots.exists() or (tmp_path / "free 2").exists()):
            time.sleep(0.1)
        spark.sparkContext.parallelize([2, 2], 2).foreach(hold)

    take_slots = tmp_path / "take"
    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 4, "max_restarts": 2}
    runner = Runner(num_slots=3, min_slots=1, startup_timeout=45, **options)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(spark.sparkContext.parallelize([0], 1).foreach, hold)
            pool.submit(take_two)
            while not (tmp_path / "held 0").exists():
                time.sleep(0.1)
            found = runner.run(train, frame=df)
        finally:
            for attempt in (0, 2):
                (tmp_path / f"free {attempt}").touch()
    sizes = sorted(path.name for path in tmp_path.glob("attempt *"))
    assert sizes == ["attempt 0 had 2", "attempt 1 had 3", "attempt 2 had 1"]
    said = "".join(capfd.readouterr())
    assert "after 1 epochs and 12 steps" in said and "after 2 epochs and 24 steps" in said
    both = Runner(num_slots=3).run(lambda frame: [*map(resumable.train, (rows, frame))], frame=df)
    for one, other in zip(found, both, strict=True):
        resumable.assert_same(one, other, 1e-5)

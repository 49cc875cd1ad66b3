"""Runs on a standalone cluster that starts with no executor, and asks for half of what it needs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from pyspark import BarrierTaskContext

import sparktf
from tests import sessions
from tests.deploy import main_job
from tests.runner import resumable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
Runner = sparktf.MirroredStrategyRunner
SETTINGS = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.executorAllocationRatio": "0.3",
    "spark.executor.cores": "1",
    "spark.speculation": "true",
    "spark.speculation.task.duration.threshold": "1s",
    "spark.speculation.quantile": "0.1",
}


@pytest.fixture
def spark():
    return sessions.session("local-cluster[3,1,1024]", SETTINGS)


def test_the_main_job_and_the_barrier_context(spark):
    def train(train):
        task = BarrierTaskContext.get()
        task.barrier()
        ranks = task.allGather(str(task.partitionId()))
        return main_job.fit(train), ranks, len(task.getTaskInfos())

    df = main_job.rows(spark)
    model, ranks, tasks = Runner(num_slots=2, startup_timeout=120).run(train, train=df)
    assert (ranks, tasks) == (["0", "1"], 2)
    main_job.check(df, model)


def test_a_killed_executor_restarts_the_run_and_an_exception_does_not(spark, tmp_path, caplog):
    def on_step(worker, step):
        if (worker.attempt, worker.rank, step) == (0, 1, 15):
            next(p for p in psutil.Process().parents() if p.name() == "java").kill()
            time.sleep(60)

    def train():
        want = resumable.train(rows)
        resumable.assert_same(resumable.train(rows, on_step), want)
        if sparktf.context().rank == 1:
            raise KeyError(f"equal in attempt {sparktf.context().attempt}")

    rows = resumable.table(tmp_path / "rows")
    runner = Runner(
        num_slots=2, max_restarts=3, checkpoint_dir=tmp_path / "run", checkpoint_every=4
    )
    with pytest.raises(sparktf.TrainingError, match=r"(?s)^Rank 1 .*equal in attempt 1"):
        runner.run(train)
    (restart,) = [r.getMessage() for r in caplog.records if "restarting" in r.getMessage()]
    assert "Rank 1 " in restart and "was lost" in restart


def test_slots_that_never_come_are_given_up(spark, tmp_path):
    def hold(_):
        while not os.path.exists(tmp_path / "go"):
            (tmp_path / "held").touch()
            time.sleep(0.2)

    with pytest.raises(sparktf.ClusterError, match="has room for 3"):
        Runner(num_slots=4).run(print)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(spark.sparkContext.parallelize([0], 1).foreach, hold)
        try:
            while not ((tmp_path / "held").exists() or other.done()):
                time.sleep(0.2)
            with pytest.raises(sparktf.ClusterError, match="Another job holds the slots"):
                Runner(num_slots=3, startup_timeout=10).run(print)
        finally:
            (tmp_path / "go").touch()
    report = sparktf.doctor(spark, num_slots=2)
    assert report.ok and "meet at the driver" in str(report), str(report)


def test_many_models(spark):
    main_job.check_many_models(main_job.rows(spark))

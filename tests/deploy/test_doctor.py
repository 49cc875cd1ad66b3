import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparktf
from sparktf.deploy import _doctor, _probe
from tests.sessions import session


def test_a_missing_or_different_package_fails_with_a_remedy():
    driver = _probe.versions()
    assert _doctor.compare_versions("executor", dict(driver), driver).status == "ok"
    for change, status, fact in [
        ({"tensorflow": ""}, "FAILED", "tensorflow is missing"),
        ({"python": "3.7.1"}, "FAILED", "python is 3.7.1"),
        ({"tf-keras": ""}, "warning", "tf-keras is missing"),
    ]:
        check = _doctor.compare_versions("executor", {**driver, **change}, driver)
        assert check.status == status and fact in check.found and "sparktf pack" in check.remedy


def test_sparks_own_lowest_versions(monkeypatch):
    driver = _probe.versions()
    assert _probe.too_old_for_spark() == ""
    monkeypatch.setattr("pyarrow.__version__", "1.0.0")
    check = _doctor.compare_versions("executor", driver, driver, _probe.too_old_for_spark())
    assert check.status == "FAILED" and "1.0.0" in check.found


def test_gpus_that_spark_and_the_host_disagree_on():
    facts = {"name": "host", "gpus": ["0"], "cards": 0}
    assert _doctor.check_gpus([facts], 1).status == "FAILED"
    assert _doctor.check_gpus([{**facts, "cards": 1}], 0).status == "warning"
    assert _doctor.check_gpus([{**facts, "cards": 1}] * 2, 0.5).found == "1, at 0.5 a task"
    blind = _doctor.check_gpus([{**facts, "cards": 1, "tensorflow_finds_gpus": False}], 1)
    assert blind.status == "FAILED" and "tensorflow[and-cuda]" in blind.remedy


@pytest.mark.slow
def test_a_timeout_tells_stuck_tasks_from_held_slots(tmp_path):
    # Spark's status tracker misses a task's start now and then. With this setting, always.
    spark = session("local[1]", {"spark.ui.liveUpdate.period": "1h"})
    started, go = tmp_path / "started", tmp_path / "go"

    def hold(_):
        started.touch()
        while not go.exists():
            time.sleep(0.1)

    def job():
        spark.sparkContext.parallelize([0], 1).foreach(hold)

    with ThreadPoolExecutor() as pool:
        try:
            with pytest.raises(sparktf.ClusterError, match="Tasks started.*\nOpen all TCP ports"):
                _doctor._within(spark, 5, job)
            started.unlink(missing_ok=True)
            other = pool.submit(job)
            while not (started.exists() or other.done()):
                time.sleep(0.1)
            with pytest.raises(sparktf.ClusterError, match="other jobs may hold the slots"):
                _doctor._within(spark, 1, job)
        finally:
            go.touch()
    other.result()
    assert spark.sparkContext.getLocalProperty("spark.job.interruptOnCancel") is None

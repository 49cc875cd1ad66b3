from sparktf.deploy import _doctor, _probe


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


def test_gpus_that_spark_and_the_host_disagree_on():
    facts = {"name": "host", "gpus": ["0"], "cards": 0}
    assert _doctor.check_gpus([facts], 1).status == "FAILED"
    assert _doctor.check_gpus([{**facts, "cards": 1}], 0).status == "warning"
    assert _doctor.check_gpus([{**facts, "cards": 1}] * 2, 0.5).found == "1, at 0.5 a task"

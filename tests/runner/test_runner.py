import contextlib
import functools
import json
import operator
import os
import sys
import time
from collections import Counter
from unittest import mock

import numpy as np
import psutil
import pytest
from pyspark import BarrierTaskContext, TaskContext
from pyspark.sql import SparkSession

import sparktf
from sparktf._platform import sessions
from sparktf.runner._driver import _cluster
from sparktf.runner._task._environment import host_cores
from tests.sessions import configured, session

Runner = sparktf.MirroredStrategyRunner
SECRET = "correct horse battery"


def test_a_distributor_program_with_dataframes_and_a_model_of_its_own(
    spark, tmp_path, monkeypatch, capfd
):
    (tmp_path / "own_module.py").write_text("FACTOR = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    import own_module

    sys.path.remove(str(tmp_path))
    runner = Runner(num_slots=2, use_gpu=False, env={"TOKEN": SECRET})
    shared, calls = runner.sc.broadcast({"offset": 10}), runner.sc.accumulator(0)

    def train(train, valid, epochs):
        import keras
        import tensorflow as tf

        class Times(keras.layers.Layer):
            def call(self, x):
                return x * own_module.FACTOR

        task = BarrierTaskContext.get()
        calls.add(1)
        print("token", os.environ["TOKEN"])
        passes = train.dataset(16, features="id", shuffle=True)
        mine = [[batch.numpy().tolist() for batch in passes] for _ in range(2)]
        model = keras.Sequential([keras.Input([1]), Times(), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        options = {"features": "x", "label": "x"}
        model.fit(
            train.dataset(16, **options),
            validation_data=valid.dataset(16, **options),
            epochs=epochs,
        )
        return {
            "both": (model, model.predict(np.ones((1, 1)), verbose=0)),
            "read": [json.loads(text) for text in task.allGather(json.dumps(mine))],
            "facts": (task.partitionId() + shared.value["offset"], len(train), len(valid)),
            "when": next(iter(train.dataset(2, features="when"))).numpy().tolist(),
            "threads": int(os.environ["TF_NUM_INTRAOP_THREADS"]),
            "replicas": tf.distribute.get_strategy().num_replicas_in_sync,
            "context": sparktf.context(),
        }

    df = spark.range(0, 101, 1, 3).selectExpr("id", "array(id / 100) x", "timestamp_micros(7) when")
    found = runner.run(train, train=df, valid=df.limit(1), epochs=2)
    model, predicted = found["both"]
    np.testing.assert_allclose(model(np.ones((1, 1))), predicted, atol=1e-6)
    assert type(model.weights[0].value).__name__ == "ResourceVariable"
    assert (found["facts"], found["replicas"], calls.value, runner.get_num_tasks()) == (
        (10, 101, 1),
        2,
        2,
        2,
    )
    assert found["context"] == sparktf.WorkerContext(0, 2, "worker", True, 0) and found["when"] == [
        7
    ]
    assert found["threads"] == max(1, host_cores() // 2)
    epochs = [
        [a + b for a, b in zip(*parts, strict=True)] for parts in zip(*found["read"], strict=True)
    ]
    for steps in epochs:
        assert sorted(functools.reduce(operator.iadd, steps, [])) == list(range(101)) and list(
            map(len, steps)
        ) == [16] * 6 + [5]
    assert epochs[0] != epochs[1]
    said = "".join(capfd.readouterr())
    assert "[rank 1] token ***" in said and SECRET not in said
    assert said.count("Epoch 2/2") == said.count("[rank 0] Epoch 2/2") == 1
    assert not [
        line
        for line in said.splitlines()
        if "[rank" in line and ("oneDNN" in line or "cuda" in line)
    ]
    jobs = spark.sparkContext._jsc.sc().statusStore().jobsList(None)
    assert any("sparktf: epoch" in str(jobs.apply(at).description()) for at in range(jobs.size()))


def test_one_ranks_exception_ends_all_and_is_not_retried(spark, caplog):
    def inner():
        raise KeyError("no such thing")

    def train():
        import tensorflow as tf

        if sparktf.context().rank == 1:
            inner()
        tf.distribute.get_strategy().reduce("SUM", tf.Variable(1.0), None)
        time.sleep(600)

    with pytest.raises(sparktf.TrainingError) as raised:
        Runner(num_slots=2, max_restarts=3).run(train)
    error, lines = raised.value, str(raised.value).splitlines()
    assert error.rank == 1 and lines[0] == f"Rank 1 on {error.host} failed:" and len(lines) <= 25
    assert (
        "in inner" in lines[-3] and "raise KeyError" in lines[-2] and "no such thing" in lines[-1]
    )
    assert "restarting" not in caplog.text


def test_a_crash_in_native_code_shows_its_cause_and_the_users_line(spark):
    def crash():
        import tensorflow as tf

        with tf.compat.v1.Session(graph=tf.Graph()) as session:  # a function would prune the op
            session.run(tf.raw_ops.Abort(error_msg="no room for a thread"))

    with pytest.raises(sparktf.TrainingError, match="killed by SIGABRT") as raised:
        Runner(num_slots=1).run(crash)
    said = str(raised.value)
    assert "no room for a thread" in said and " in crash" in said and "-packages" not in said, said


def test_what_is_certain_to_fail_fails_before_launch(spark):
    df, jobs = spark.range(1), spark.sparkContext.statusTracker().getJobIdsForGroup
    before = jobs()
    for call, kind, message in [
        (
            lambda: Runner(num_slots=8).run(print),
            sparktf.ClusterError,
            r"(?s)local\[4\] has room for 4.*num_slots=4",
        ),
        (
            lambda: Runner(num_slots=1, use_gpu=True),
            sparktf.ClusterError,
            "spark.task.resource.gpu.amount",
        ),
        (lambda: Runner(num_slots=1).run(lambda: df), sparktf.ClusterError, "make_spark_converter"),
        (lambda: Runner(num_slots=1).run(lambda: 1, x=1), TypeError, "cannot call train_fn"),
        (lambda: Runner(num_slots=0), ValueError, "at least 1"),
        (lambda: Runner(num_slots=1, env={"A": 1}), TypeError, "strings"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert jobs() == before


def test_too_few_slots_under_dynamic_allocation():
    spark = session("local[1]", {"spark.dynamicAllocation.enabled": "true"})
    with pytest.raises(sparktf.ClusterError, match="has room for 1"):
        Runner(num_slots=2).run(print)
    assert not sparktf.doctor(spark, num_slots=2)


@pytest.mark.slow
def test_where_spark_encrypts_so_do_workers_and_what_cannot_is_refused():
    settings = {"spark.authenticate": "true", "spark.network.crypto.enabled": "true"}
    session("local[3]", settings)

    def links():
        import tensorflow as tf

        from sparktf._training.workers._workers import all_workers

        with pytest.raises(sparktf.ClusterError, match="ignoreSsl"):
            tf.distribute.Server(json.loads(os.environ["TF_CONFIG"])["cluster"], "worker", 0)
        return [link._socket.version() for link in all_workers().communicator._links.values()]

    assert Runner(num_slots=2).map(links, [{}], slots_per_trial=2) == [["TLSv1.3"]]
    with pytest.raises(sparktf.ClusterError, match="(?s)crypto.enabled is true.*ignoreSsl"):
        sparktf.ParameterServerRunner(num_workers=1).run(print)


def test_settings_have_names_that_spark_submit_keeps(spark, tmp_path):
    def cache(**names):
        with configured(spark, {name: str(tmp_path / to) for to, name in names.items()}):
            return sparktf.make_spark_converter(spark.range(1)).cache_dir_url

    petastorms = sparktf.SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF
    assert cache(old=petastorms).startswith(f"file://{tmp_path}/old/")
    both = cache(old=petastorms, new="spark.sparktf.cacheDir")
    assert both.startswith(f"file://{tmp_path}/new/")

    def check(*names):
        with mock.patch.object(sessions, "flag", lambda _, name: name in names):
            return _cluster.new_key(spark).certificate is not None, _cluster.needs_encryption(spark)

    assert check() == (False, False)
    for name in ("spark.network.crypto.enabled", "spark.ssl.enabled"):
        assert check(name) == (True, True)
        for ignore in ("spark.sparktf.ignoreSsl", "tensorflow.spark.distributor.ignoreSsl"):
            assert check(name, ignore) == (True, False)


def with_gpus(amount, folder, an_executor="2"):
    """Spark schedules addresses, and never looks for the devices. Both executors name the same."""
    script = folder / "discover.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0", "1"]}'\n""")
    script.chmod(0o755)
    settings = {f"spark.{who}.resource.gpu.amount": "2" for who in ("worker", "driver")}
    settings["spark.executor.resource.gpu.amount"] = an_executor
    settings |= {
        f"spark.{who}.resource.gpu.discoveryScript": str(script) for who in ("worker", "driver")
    }
    settings["spark.executorEnv.CUDA_VISIBLE_DEVICES"] = "GPU-a,GPU-b"
    if amount is not None:
        settings["spark.task.resource.gpu.amount"] = amount
    session("local-cluster[2,2,1024]", settings)


@pytest.mark.slow
def test_of_the_roles_only_workers_see_a_gpu(tmp_path):
    with_gpus("1", tmp_path)
    # The system shows a fork with the variables of its fork server.
    driver, anew = os.getpid(), {"SPARKTF_SPARE_SECONDS": "0"}

    def look():
        cluster, seen = json.loads(os.environ["TF_CONFIG"])["cluster"], set()
        for process in psutil.Process(driver).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                config = json.loads(env.get("TF_CONFIG", "{}"))
                if config.get("cluster") == cluster:
                    seen.add((config["task"]["type"], env["CUDA_VISIBLE_DEVICES"][:4]))
        return seen

    seen = sparktf.ParameterServerRunner(num_workers=2, num_ps=1, env=anew).run(look)
    assert seen == {("chief", ""), ("ps", ""), ("worker", "GPU-")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("amount", "an_executor", "want"),
    [
        ("2", "2", [(1, "true"), (0, "true")]),  # the first worker of each task has GPU-a
        ("0.5", "1", [(0, "true")] * 3),
        ("0.5", "2", [(0, "true"), (0, "true"), (0, None)]),  # a whole card of its executor each
    ],
)
def test_gpus_on_a_local_cluster(amount, an_executor, want, tmp_path):
    with_gpus(amount, tmp_path, an_executor)
    slots = 3

    def train():
        mine = [os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")]
        assert sparktf.context().world_size == slots
        task = BarrierTaskContext.get()
        addresses = task.resources()["gpu"].addresses
        assert set(mine[0].split(",")) <= {("GPU-a", "GPU-b")[int(at)] for at in addresses}
        return list(map(json.loads, task.allGather(json.dumps(mine))))

    runner = Runner(num_slots=slots, use_custom_strategy=True)
    assert runner.get_num_tasks() == len(want)
    found = runner.run(train)
    assert Counter((devices.count(","), growth) for devices, growth in found) == Counter(want)
    assert [devices.count(",") for devices, _ in found] == [commas for commas, _ in want]
    if amount == "2":
        local = Runner(num_slots=2, local_mode=True, use_custom_strategy=True)
        found = local.run(
            lambda: (os.environ["CUDA_VISIBLE_DEVICES"], sparktf.context().world_size)
        )
        assert found == ("0,1", 2)


@pytest.mark.slow
def test_only_the_training_stage_holds_gpus(tmp_path):
    with_gpus(None, tmp_path)
    spark = SparkSession.getActiveSession()
    held = spark.sparkContext.range(1).map(lambda _: list(TaskContext.get().resources()))
    assert held.collect() == [[]]

    def train():
        names = "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "TF_NUM_INTEROP_THREADS"
        return BarrierTaskContext.get().allGather(" ".join(map(os.environ.get, names)))

    found = Runner(num_slots=3, env={"SPARKTF_ADDRESS": "127.0.0.0/8"}).run(train)
    assert set(found) == {"GPU-a =lo 2", "GPU-b =lo 2"}


@pytest.mark.slow
def test_threads_and_memory_follow_sparks_settings(caplog):
    session("local[2]", {"spark.task.cpus": "1", "spark.executor.pyspark.memory": "4g"})

    def too_much():
        assert os.environ["TF_NUM_INTRAOP_THREADS"] == "1"
        return np.ones(5 << 30, np.uint8)

    with pytest.raises(sparktf.TrainingError, match="(?s)MemoryError.*4096 MiB.*memoryOverhead"):
        Runner(num_slots=1).run(too_much)
    assert "spark.executor.pyspark.memory is 4g" in caplog.text

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest

from tests import sessions
from tests.deploy import hosts, on_hosts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
NAMES = [scenario.__name__ for scenario in on_hosts.SCENARIOS]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    sessions.stop()
    root = tmp_path_factory.mktemp("cluster")
    with hosts.cluster(root) as started:
        yield started
    shutil.rmtree(root)


def play(cluster, names, settings):
    cluster.submit(on_hosts.__file__, cluster.root, *names, settings=settings, timeout=800)
    return json.loads((cluster.root / "ended.json").read_text())


@pytest.fixture(scope="module")
def ended(cluster):
    return play(cluster, NAMES, on_hosts.PORTS)


@pytest.mark.parametrize("name", NAMES)
def test_across_hosts_under_spark_submit(ended, name):
    if ended[name] != "well":
        pytest.fail(ended[name][-4000:], pytrace=False)


def test_nothing_is_left_on_the_hosts(cluster, ended):
    assert "[rank 1] trained with 2" in cluster.log()
    assert not list(cluster.root.rglob("sparktf-task-*")) + list(cluster.root.glob("shared/*"))


def test_executors_without_tensorflow_run_a_packed_environment(cluster):
    command = [sys.executable, "-m", "sparktf", "pack", "-o", cluster.root / "environment.tar.gz"]
    printed = subprocess.check_output(command, text=True, cwd=ROOT)
    settings = dict(re.findall(r"--conf '?([\w.]+)=([^'\s]+)", printed))
    ended = play(cluster, ["a_packed_environment"], {**settings, "spark.cores.max": 1})
    assert ended == {"a_packed_environment": "well"}, ended["a_packed_environment"]
    again = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert again.returncode == 1 and "exists" in again.stderr


@pytest.mark.skipif(pyspark.__version__ < "4", reason="pyspark 3.5 ships no Connect server")
def test_through_spark_connect():
    program = """
import sparktf
from pyspark.sql import SparkSession
from tests.deploy import main_job
spark = SparkSession.builder.remote("local[2]").config("spark.ui.enabled", "false").getOrCreate()
df = main_job.rows(spark)
converter = sparktf.make_spark_converter(df)
def both(train):
    assert len(train) == 101
    return main_job.fit(converter), main_job.fit(train)
for model in sparktf.MirroredStrategyRunner(num_slots=2).run(both, train=df):
    main_job.check(df, model)
assert df.select(sparktf.predict_udf(model)("x")).first()[0] > 0
main_job.check_recommending(df)
assert sparktf.doctor(spark)
try:
    sparktf.MirroredStrategyRunner(num_slots=3, startup_timeout=5).run(print)
except sparktf.ClusterError as error:
    print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT, timeout=400
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "[rank 1] trained with 2" in done.stdout and "3 tasks at once" in done.stdout

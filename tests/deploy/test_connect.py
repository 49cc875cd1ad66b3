"""Through a Spark Connect server that the client starts for itself."""

import fcntl
import os
import tempfile
from pathlib import Path

import pyspark
import pytest

from tests import sessions
from tests.hadoop import jars
from tests.programs import ROOT, run
from tests.stacks import on_both

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), on_both]

PROGRAM = """
import keras, numpy as np, sparktf
from pyspark.sql import SparkSession
from tests.deploy import main_job
builder = SparkSession.builder.remote("local[2]").config("spark.ui.enabled", "false")
spark = builder.config("spark.driver.memory", "3g").getOrCreate()
df = main_job.rows(spark)
converter = sparktf.make_spark_converter(df)
table = np.arange(40 << 20, dtype=np.float32).reshape(-1, 4)  # 160 MiB: more than a message takes
def both(train):
    assert len(train) == 101 and table[3, 1] == 13
    return main_job.fit(converter), main_job.fit(train)
runner = sparktf.MirroredStrategyRunner(num_slots=3, min_slots=1, startup_timeout=100)
for model in runner.run(both, train=df):
    main_job.check(df, model)
for files in (converter, converter.cache_dir_url):
    main_job.check(files, model, keep="id")
assert df.select(sparktf.predict_udf(model)("x")).first()[0] > 0
large = keras.Sequential([keras.Input([], dtype="int64"), keras.layers.Embedding(*table.shape)])
large.set_weights([table])
for row in sparktf.score(df.where("id < 3"), large, inputs="id").collect():
    assert row.prediction == table[row.id].tolist()
main_job.check_recommending(df)
main_job.check_many_models(df)
sparktf.score(df.selectExpr("if(id < 50, null, x) x"), model, inputs="x")
assert sparktf.doctor(spark)
try:
    sparktf.MirroredStrategyRunner(num_slots=3, startup_timeout=5).run(print)
except sparktf.ClusterError as error:
    print(error)
"""


def test_through_spark_connect():
    sessions.stop()
    env = dict(os.environ)
    if pyspark.__version__ < "4":  # its package holds no server
        server = jars.artifact("org.apache.spark:spark-connect_2.12:3.5.7")
        env["PYSPARK_SUBMIT_ARGS"] = f"--driver-class-path {server} pyspark-shell"
    # Such a server has a fixed port, and CI tests both stacks at once.
    with open(Path(tempfile.gettempdir(), f"sparktf-connect-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        printed = run("-c", PROGRAM, cwd=ROOT, env=env)
    assert "[rank 1] trained with 2" in printed and "3 tasks at once" in printed
    assert "32 of the 32 rows that come first get a null output" in printed

"""On YARN under Kerberos, where containers have tokens and no ticket, and a name node fails."""

import os
import re
import shutil
import sys

import pytest

from tests import sessions
from tests.hadoop import servers
from tests.hadoop.test_yarn import submit
from tests.programs import ROOT
from tests.stacks import on_emr7

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), on_emr7]
AFTER_THE_README = """
import os, pathlib, time
right = "round(prediction) = label"
assert spark.read.parquet("scored").where(right).count() > 9000
by_address = sparktf.make_spark_converter(df, cache_dir=os.environ["FIRST"] + "/data")


def across_a_failover(root=os.environ["ROOT"]):
    assert "KRB5CCNAME" not in os.environ
    rows = [sum(map(len, by_address.dataset(5000, features="x")))]
    pathlib.Path(root, "fail over").touch()
    while not pathlib.Path(root, "killed").exists():
        time.sleep(0.1)
    fit()
    return [*rows, sum(map(len, train.dataset(5000, features="x")))]


runner = sparktf.MirroredStrategyRunner(num_slots=1, checkpoint_dir="/data/run")
print("Rows:", runner.run(across_a_failover))
sparktf._platform.folders._written.pop(by_address._cache)  # its name node is gone
"""


def test_the_readmes_program_a_name_nodes_own_address_and_a_failover(tmp_path):
    if not (shutil.which("mvn") and shutil.which("krb5kdc")):
        pytest.skip("It needs Maven (mvn) and MIT's KDC (krb5kdc) on PATH.")
    sessions.stop()
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "readme.py").write_text(code + AFTER_THE_README)
    (root := tmp_path / "cluster").mkdir()
    with servers.secure_cluster(root) as cluster:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        command = "spark-submit --conf spark.kerberos.access.hadoopFileSystems=$FIRST readme.py"
        variables = {"PATH": path, "FIRST": cluster.hdfs, "ROOT": str(root)}
        assert "Rows: [10000, 10000]" in submit(cluster, tmp_path, command, variables)

"""Delta Lake and Iceberg, in a JVM that has their jars. Iceberg has none for the latest Spark."""

import json
import os
import shutil
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
from pyspark.sql import SparkSession

from tests import seeds
from tests.hadoop import jars
from tests.lake import tables
from tests.programs import ROOT, run
from tests.stacks import STACK, on_both

pytestmark = [pytest.mark.slow, on_both, pytest.mark.timeout(900)]
JARS = {
    "emr7": [
        "io.delta:delta-spark_2.12:3.3.3",
        "io.delta:delta-storage:3.3.3",
        "org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.12.0",
    ],
    "latest": [
        f"io.delta:delta-{name}:4.5.0"
        for name in ("spark_4.3_2.13", "storage", "kernel-api", "kernel-defaults")
    ],
}
SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog",
    "spark.sql.catalog.ice.type": "hadoop",
    "spark.databricks.delta.snapshotPartitions": 1,
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": 1,
    "spark.sql.shuffle.partitions": 1,
    "spark.sql.codegen.wholeStage": "false",  # compiling takes longer than these tables
    "spark.ui.enabled": "false",
    "spark.log.level": "ERROR",
}
# A seed's parity picks whether a column is renamed, or dropped and added again.
CASES = {"delta": ("delta", partial(tables.play, seed=seeds.FIRST))}
CASES["delta vacuum"] = "delta", tables.vacuumed
for form in ("delta", "iceberg") if STACK == "emr7" else ("delta",):
    CASES[f"{form} splits"] = form, tables.check_splits
    CASES[f"{form} deleted later"] = form, tables.deleted_later
for n in range(2) if STACK == "emr7" else ():
    CASES[f"iceberg {n}"] = "iceberg", partial(tables.play, seed=seeds.FIRST + n)


def main(folder):
    builder = SparkSession.builder.master("local[1]").config(map=SETTINGS)
    builder.config("spark.sql.warehouse.dir", f"{folder}/delta")
    builder.config("spark.sql.catalog.ice.warehouse", f"{folder}/iceberg")
    path = os.pathsep.join(str(jars.artifact(name)) for name in JARS[STACK])
    spark, ended = builder.config("spark.driver.extraClassPath", path).getOrCreate(), {}
    for at, (case, (form, check)) in enumerate(CASES.items()):
        name = f"ice.db.t{at}" if form == "iceberg" else f"t{at}"
        try:
            check(spark, form, name)
            ended[case] = "well"
        except BaseException:
            ended[case] = traceback.format_exc()
    Path(folder, "ended.json").write_text(json.dumps(ended))


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    if not shutil.which("mvn"):
        pytest.skip("The jars need Maven (mvn) on PATH.")
    run("-m", __name__, folder := tmp_path_factory.mktemp("lake"), cwd=ROOT, timeout=880)
    return json.loads((folder / "ended.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_in_place_or_refused(ended, case):
    if ended[case] != "well":
        pytest.fail(ended[case][:4000], pytrace=False)


if __name__ == "__main__":
    main(sys.argv[1])

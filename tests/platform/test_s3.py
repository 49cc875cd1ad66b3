"""Against a real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest
from pyarrow import fs

import sparktf
from sparktf._platform import storage
from tests.runner import resumable

pytestmark = pytest.mark.slow


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


@pytest.fixture
def env(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on PATH")
    services = ["master", "volume", "filer", "s3"]
    names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(8), strict=True))
    user = {
        "name": "test",
        "credentials": [{"accessKey": "test-key", "secretKey": "test-secret"}],
        "actions": ["Admin"],
    }
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = [
        "weed",
        "server",
        "-s3",
        "-s3.config=s3.json",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += [
        "-master.volumeSizeLimitMB=64",
        "-volume.minFreeSpace=0",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log) as server,
    ):
        try:
            s3 = fs.S3FileSystem(
                endpoint_override=variables["AWS_ENDPOINT_URL"],
                region="us-east-1",
                allow_bucket_creation=True,
            )
            deadline = time.monotonic() + 90
            while True:
                with contextlib.suppress(OSError):
                    s3.create_dir("lake")
                    storage.write_bytes("s3://lake/ready", b"yes")
                    break
                assert time.monotonic() < deadline and server.poll() is None, (
                    tmp_path / "log"
                ).read_text()[-2000:]
                time.sleep(0.5)
            yield variables
        finally:
            server.kill()


def test_rows_checkpoints_and_models_on_s3(spark, env, tmp_path):
    import keras

    local = resumable.table(tmp_path / "rows")
    storage.write_bytes("s3://lake/a b/day=1/part.parquet", (tmp_path / "rows").read_bytes())
    storage.write_bytes("s3://lake/a b/_SUCCESS", b"")
    rows = sparktf.make_spark_converter("s3a://lake/a b/")

    def on_step(worker, step):
        if (worker.attempt, step) == (0, 13):
            resumable.die()

    def train():
        found = resumable.train(local), resumable.train(rows, on_step)
        resumable.build(keras).save("s3://lake/model.keras")
        return found

    runner = sparktf.MirroredStrategyRunner(
        num_slots=1, env=env, max_restarts=1, checkpoint_dir="s3://lake/saved"
    )
    resumable.assert_same(*runner.run(train))
    scored = sparktf.score(spark.sql("select array_repeat(1f, 4)"), "s3a://lake/model.keras")
    assert scored.first().prediction == pytest.approx(
        resumable.build(keras)(np.ones((1, 4))).numpy()[0, 0], abs=1e-5
    )

    rows.delete()
    assert storage.exists("s3://lake/a b/day=1/part.parquet")
    storage.remove("s3://lake/a b/day=1/part.parquet")
    with pytest.raises(sparktf.DataError, match="day=1/part.parquet is missing"):
        rows.dataset(4)

"""On real YARN, HDFS and S3, with dynamic allocation and no setting of sparktf's."""

import io
import json
import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from hdfs_native import Client

from sparktf._platform import storage
from tests import documented, s3, sessions
from tests.hadoop import on_yarn, servers
from tests.programs import ROOT
from tests.serving.test_files import check_storage
from tests.stacks import on_emr7

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), on_emr7]
NAMES = [scenario.__name__ for scenario in on_yarn.IN_CLIENT_MODE]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not servers.can_start():
        pytest.skip(servers.NEEDS)
    sessions.stop()
    root = tmp_path_factory.mktemp("hadoop")
    with servers.cluster(root) as started:
        yield started
    shutil.rmtree(root / "local")


def submit(cluster, folder, command, variables):
    env = {n: v for n, v in os.environ.items() if not n.startswith(("PYSPARK_", "SPARK_"))}
    with open(folder / "log", "w") as log:
        status = subprocess.run(
            ["bash", "-ec", command],
            cwd=folder,
            env={**env, **cluster.variables, **variables},
            stdout=log,
            stderr=log,
            timeout=900,
        ).returncode
    printed = (folder / "log").read_text()
    assert status == 0, printed[-4000:] + cluster.container_logs()[-4000:]
    return printed


def play(cluster, packed, mode, names):
    folder = cluster.root / mode
    variables = documented.prepare(folder, packed.archive, on_yarn.__file__, folder, *names)
    command = documented.command("YARN", ["client", "cluster"].index(mode))
    printed = submit(cluster, folder, command, variables)
    return json.loads((folder / "ended.json").read_text()), printed


def test_hdfs_behaves_as_a_local_disk_does(cluster, tmp_path, monkeypatch):
    def observe(root):
        data, url = bytes(range(256)) * 9000, f"{root}/é [1]*%20/a b"
        for content in (b"", data):
            storage.write_bytes(url, content)
            yield storage.read_bytes(url) == content
        filesystem, path = storage.resolve(url)
        with filesystem.open_input_file(path) as file:
            yield file.size(), file.read_at(9, len(data) - 4), file.read_at(9, len(data))
        yield {name: info.size for name, info in storage.list_files(root).items()}
        yield storage.list_files(f"{root}/none"), storage.exists(f"{root}/none")
        with pytest.raises(FileNotFoundError):
            storage.read_bytes(f"{root}/none")
        storage.remove(root)
        yield storage.exists(url)

    monkeypatch.setenv("HADOOP_USER_NAME", servers.USER)
    assert list(observe(f"{cluster.hdfs}/data/files")) == list(observe(f"{tmp_path}/files"))
    check_storage(f"{cluster.hdfs}/data/models")


def test_the_readmes_program_needs_no_setting(cluster, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "readme.py").write_text(code)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = submit(cluster, tmp_path, "spark-submit readme.py", {"PATH": path})
    assert "Epoch 3/3" in printed and "Epoch 3/3" in cluster.container_logs()
    monkeypatch.setenv("HADOOP_USER_NAME", servers.USER)
    hdfs, home = Client(cluster.hdfs), f"/user/{servers.USER}"
    parts = [s.path for s in hdfs.list_status(f"{home}/scored") if s.path.endswith(".parquet")]
    scored = pd.concat(pd.read_parquet(io.BytesIO(hdfs.read(part).read())) for part in parts)
    assert len(scored) == 10_000 and (scored.prediction.round() == scored.label).mean() > 0.9
    caches = hdfs.get_file_info(f"{home}/.sparktf")
    assert (caches.owner, caches.permission) == (servers.USER, 0o700)
    assert list(hdfs.list_status(f"{home}/.sparktf")) == []


@pytest.fixture(scope="module")
def in_client_mode(cluster, packed):
    return play(cluster, packed, "client", NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_the_documented_command_in_client_mode(in_client_mode, name):
    if in_client_mode[0][name] != "well":
        pytest.fail(in_client_mode[0][name][-4000:], pytrace=False)


def test_no_secret_reaches_a_log(cluster, in_client_mode):
    for log in (in_client_mode[1], cluster.container_logs()):
        assert "A careless line with ***" in log and s3.SECRET not in log


def test_the_documented_command_in_cluster_mode_resumes_in_a_second_attempt(cluster, packed):
    name = on_yarn.a_second_attempt_of_the_application.__name__
    ended, _ = play(cluster, packed, "cluster", [name])
    assert ended == {name: "well"}, ended[name]
    assert re.search("Resuming from hdfs://.*/data/run/.* and 12 steps", cluster.container_logs())

"""Logging to a real MLflow server, and scoring its models. Each program is a process of its own."""

import os
import signal
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.programs import ROOT, run
from tests.test_manual import code_of, said_by

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The whole of MLflow does not install beside the newest pyarrow, so it may lie elsewhere."""
    if not (command := os.environ.get("SPARKTF_MLFLOW")):
        pytest.skip("SPARKTF_MLFLOW does not name the mlflow command of a whole installation")
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = f"server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///db"
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [command, *words.split()],
            cwd=folder,
            env=env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        while True:
            assert process.poll() is None, (folder / "log").read_text()
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("flavour", ["keras", "tf_keras"])
def test_one_run_logs_once_and_its_models_score(server, flavour):
    env = {**os.environ, "TF_USE_LEGACY_KERAS": str(int(flavour == "tf_keras"))}
    assert "all checked" in run(
        "-m", "tests.tracking.program", server, cwd=ROOT, env=env, timeout=550
    )


def test_the_manuals_page(server, tmp_path):
    page = ROOT / "docs/mlflow.md"
    (tmp_path / "page.py").write_text(code_of(page))
    printed = run("page.py", cwd=tmp_path, env={**os.environ, "MLFLOW_TRACKING_URI": server})
    assert [line for line in printed.splitlines() if line.isdigit()] == said_by(page)

"""The examples, the README's code and the commands, each as a program of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.timeout(600)


def run(*arguments, status=0, env=None, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd, timeout=580)
    assert done.returncode == status, (done.stdout + done.stderr)[-4000:]
    return done.stdout + done.stderr


def figure(printed, label):
    return float(re.search(f"{label}[^:]*: (\\S+)", printed)[1])


@pytest.mark.slow
def test_mnist(data):
    printed = run(ROOT / "examples/mnist.py", data / "mnist")
    assert figure(printed, "Test accuracy") >= 0.97
    assert figure(printed, "Largest difference") <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("way", [[], ["servers"], ["pipeline"]], ids=str)
def test_wine_quality(data, way):
    printed = run(ROOT / "examples/wine_quality.py", data / "wine-quality", *way)
    assert figure(printed, "Validation error") < 0.9 * figure(printed, "Error of always")
    if way == ["servers"]:
        assert "TensorBoard: http://127.0.0.1" in printed and "[rank 7 evaluator] step " in printed


@pytest.mark.slow
def test_recommender(data, tmp_path):
    printed = run(ROOT / "examples/recommender.py", data / "ml-latest-small", tmp_path / "top")
    assert figure(printed, "Share of test pairs") >= 0.30
    assert pd.read_parquet(tmp_path / "top").groupby("userId").size().tolist() == [100] * 610


def test_the_readmes_code(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "readme.py").write_text(code)
    run("readme.py", cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)})
    scored = pd.read_parquet(tmp_path / "scored")
    assert (scored.prediction.round() == scored.label).mean() > 0.9
    assert not list(tmp_path.glob("sparktf-*"))


def test_import_leaves_tensorflow_alone():
    code = "import sys; from sparktf import *; print('tensorflow' in sys.modules)"
    assert run("-c", code, cwd=ROOT).strip() == "False"


def test_a_log_line_shows_once_whenever_logging_is_configured():
    code = """
import logging, sparktf
sparktf.MirroredStrategyRunner(num_slots=1, local_mode=True)
logging.getLogger("sparktf").info("before")
logging.basicConfig()
logging.getLogger("sparktf").info("after")
"""
    printed = run("-c", code, cwd=ROOT)
    assert (printed.count("before"), printed.count("after")) == (1, 1)


def test_a_task_imports_little_and_every_public_name_still_resolves():
    code = """
import sys, sparktf.runner._task, sparktf
assert not {"sparktf.scoring", "sparktf.io._converter", "sparktf.runner._run"} & set(sys.modules)
for package in (sparktf, *(getattr(sparktf, n) for n in ("io", "runner", "scoring", "deploy"))):
    assert all(getattr(package, name) and name in dir(package) for name in package.__all__)
print(hasattr(sparktf, "nothing"), sparktf.recommend.top_k is sparktf.top_k)
"""
    assert run("-c", code, cwd=ROOT).endswith("False True\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        ([], 0, "2 tasks reach each other"),
        (["--num-slots", 3], 1, "num_slots=3"),
        (["--timeout", 0.5], 1, "or raise the timeout"),  # a barrier alone takes a second
    ],
)
def test_the_doctors_exit_status_on_a_live_master(options, status, said):
    printed = run(
        "-m", "sparktf", "doctor", "--master", "local[2]", *options, status=status, cwd=ROOT
    )
    assert said in printed and ("FAILED" in printed) == bool(status) and "Traceback" not in printed


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_missing_java_gets_a_remedy(command, tmp_path):
    env = {**os.environ, "JAVA_HOME": str(tmp_path)}
    printed = run("-m", "sparktf", command, status=1, env=env, cwd=ROOT)
    assert "Install Java 17" in printed and "Traceback" not in printed

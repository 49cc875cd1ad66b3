import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from pyspark import SparkContext

from tests import seeds, stacks
from tests.programs import JAVA_OPTIONS, ROOT, run

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ.setdefault("JAVA_TOOL_OPTIONS", JAVA_OPTIONS)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("fresh", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--any-stack", action="store_true", help="Also run the other stack's tests.")
    parser.addoption("--no-skips", action="store_true", help="Fail a test that would be skipped.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--any-stack"):
        others = [item for item in items if stacks.STACK not in stacks.stacks_of(item)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if stacks.STACK in stacks.stacks_of(item)]


def _without_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"It was not run. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = _without_skip((yield), item.config)
    if report.failed and (status := _exit_status_of_the_jvm()) is not None:
        item.session.shouldfail = f"Spark's JVM ended with status {status} in {item.nodeid}"
    return report


def _exit_status_of_the_jvm():
    """Once it has ended, every later test would fail too, and bury the cause."""
    process = getattr(SparkContext._gateway, "proc", None)
    return process and process.poll()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_skip((yield), collector.config)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The {stacks.STACK} stack, with SPARKTF_SEED={seeds.FIRST}")


def pytest_collection_finish():
    """The collector would go over all that TensorFlow's import made, again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def spark():
    """A local[4] session, which lasts until a test asks for another kind."""
    from tests.sessions import session

    return session()


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("SPARKTF_DATA"):
        pytest.skip("SPARKTF_DATA does not name the folder of real data sets")
    return Path(os.environ["SPARKTF_DATA"])


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """This environment as `sparktf pack` writes it, and what that printed."""
    archive = tmp_path_factory.mktemp("packed") / "environment.tar.gz"
    printed = run("-m", "sparktf", "pack", "-o", archive, cwd=ROOT)
    yield SimpleNamespace(archive=archive, printed=printed)
    archive.unlink()

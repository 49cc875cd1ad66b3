import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests.programs import ROOT, run

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PYSPARK_PYTHON"] = sys.executable
# The tests' JVMs are short-lived, and would spend more time compiling than running.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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

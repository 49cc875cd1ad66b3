"""The jars that Hadoop's servers and S3A need besides pyspark's, fetched by Maven."""

import fcntl
import subprocess
from pathlib import Path

import pyspark

SPARK_JARS = Path(pyspark.__file__).parent / "jars"
_KEPT = Path(__file__).parents[2] / "build" / "hadoop"
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"
# The versions that each Hadoop release was built with.
_OTHERS = {
    "3.3.4": {
        "servers": [f"org.bouncycastle:{name}-jdk15on:1.60" for name in ("bcprov", "bcpkix")],
        "s3a": ["com.amazonaws:aws-java-sdk-bundle:1.12.262"],
    },
    "3.5.0": {
        "servers": [
            f"org.bouncycastle:{name}-jdk18on:1.82" for name in ("bcprov", "bcpkix", "bcutil")
        ],
        "s3a": [
            "software.amazon.awssdk:bundle:2.35.4",
            "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.3.1",
        ],
    },
}
_HADOOP = {"servers": "hadoop-client-minicluster", "s3a": "hadoop-aws"}


def hadoop_version():
    return next(SPARK_JARS.glob("hadoop-client-api-*.jar")).stem.rpartition("-")[2]


def artifact(name):
    """The path of the jar `group:artifact:version`."""
    path = _KEPT / "{1}-{2}.jar".format(*name.split(":"))
    _KEPT.mkdir(parents=True, exist_ok=True)
    with open(_KEPT / "lock", "w") as lock:  # CI runs two tests at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            options = [f"-Dartifact={name}", f"-DoutputDirectory={_KEPT}"]
            command = ["mvn", "-B", "-q", _COPY, *options]
            done = subprocess.run(command, capture_output=True, text=True, timeout=900)
            assert done.returncode == 0, done.stdout[-2000:]
    return path


def fetch(purpose):
    """The paths of the jars for "servers" or "s3a"."""
    version = hadoop_version()
    own = f"org.apache.hadoop:{_HADOOP[purpose]}:{version}"
    return [artifact(name) for name in (own, *_OTHERS[version][purpose])]

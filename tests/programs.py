"""Running Python as a user would, in a process of its own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: The tests' JVMs would spend more time compiling than running. With the quick compiler alone, Java
#: keeps 48 MB for code. Minutes of Spark's generated classes fill that, which can end the JVM.
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC"


def run(*arguments, status=0, env=None, cwd=None, timeout=580):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=env, cwd=cwd, timeout=timeout
    )
    assert done.returncode == status, (done.stdout + done.stderr)[-4000:]
    return done.stdout + done.stderr

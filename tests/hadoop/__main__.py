"""`make cluster`: runs the cluster until Ctrl-C."""

import contextlib
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from tests import s3
from tests.hadoop import servers

if not servers.can_start():
    sys.exit(servers.NEEDS)
signal.signal(signal.SIGTERM, signal.default_int_handler)
with (
    contextlib.suppress(KeyboardInterrupt),
    tempfile.TemporaryDirectory(prefix="sparktf-cluster-") as folder,
    servers.cluster(Path(folder)) as cluster,
):
    print(f"YARN, {cluster.hdfs} and s3a://{s3.BUCKET} are up. In another shell, run:\n")
    for name, value in cluster.variables.items():
        print(f"export {name}={shlex.quote(value)}")
    print(f"export PATH={shlex.quote(os.path.dirname(sys.executable))}:$PATH")
    print("spark-submit your_program.py")
    print(f"\nLogs are in {folder}. Ctrl-C stops the cluster and deletes its data.", flush=True)
    signal.pause()

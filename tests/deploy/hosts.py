"""A standalone Spark cluster whose hosts are network namespaces, each with a private folder."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyspark
import pytest

ADDRESSES = {"driver": "10.77.0.1", "one": "10.77.0.2", "two": "10.77.0.3"}
MASTER = "spark://10.77.0.1:7077"
SPARK = Path(pyspark.__file__).parent


def ip(text):
    subprocess.run(["ip", *text.split()], check=True, capture_output=True)


class Hosts:
    def __init__(self, root, undo):
        self.root, self._undo = root, undo
        self.names = {host: f"sparktf{os.getpid()}{host}" for host in ADDRESSES}
        hub = self.names["driver"]
        for host, name in self.names.items():
            ip(f"netns add {name}")
            undo.callback(self._remove, name)
            ip(f"-n {name} link set lo up")
            if host == "driver":
                ip(f"-n {hub} link add lan type bridge")
            else:
                ip(f"-n {hub} link add {host} type veth peer name lan netns {name}")
                ip(f"-n {hub} link set {host} master lan up")
            ip(f"-n {name} addr add {ADDRESSES[host]}/24 dev lan")
            ip(f"-n {name} addr add fd77::{ADDRESSES[host][-1]}/64 dev lan nodad")
            ip(f"-n {name} link set lan up")
            (root / host).mkdir()
        (root / "private").mkdir()
        known = {
            "127.0.0.1": f"localhost {os.uname().nodename}",
            **{a: a for a in ADDRESSES.values()},
        }
        (root / "hosts").write_text(
            "".join(f"{address} {name}\n" for address, name in known.items())
        )

    def _remove(self, name):
        """Every process in a namespace of ours descends from one that we started."""
        for pid in subprocess.check_output(["ip", "netns", "pids", name]).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        ip(f"netns delete {name}")

    def start(self, host, *command, env=()):
        """The folder `private` has the same path on every host, and other contents."""
        private, own, hosts = (shlex.quote(str(self.root / n)) for n in ("private", host, "hosts"))
        script = f'mount --bind {own} {private} && mount --bind {hosts} /etc/hosts && exec "$@"'
        folder = str(self.root / "private")
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables.update(
            SPARK_HOME=str(SPARK),
            SPARK_LOCAL_IP=ADDRESSES[host],
            SPARK_LOCAL_HOSTNAME=ADDRESSES[host],
        )
        variables.update(
            TMPDIR=folder, SPARK_LOCAL_DIRS=folder, SPARK_WORKER_DIR=f"{folder}/work", **dict(env)
        )
        log = self._undo.enter_context(open(self.root / f"{host}.log", "a"))  # noqa: SIM115
        inside = ["ip", "netns", "exec", self.names[host], "sh", "-c", script, "sh"]
        process = subprocess.Popen(
            [*inside, *map(str, command)], env=variables, stdout=log, stderr=log
        )
        self._undo.callback(process.wait)
        self._undo.callback(process.kill)
        return process

    def start_spark(self):
        run = [SPARK / "bin/spark-class"]
        self.start(
            "driver", *run, "org.apache.spark.deploy.master.Master", "-h", ADDRESSES["driver"]
        )
        deadline = time.monotonic() + 90
        while "ALIVE" not in self.log():
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.2)
        for host in ("one", "two"):
            self.start(
                host, *run, "org.apache.spark.deploy.worker.Worker", "-c", "1", "-m", "1g", MASTER
            )

    def submit(self, program, *arguments, settings=(), timeout=500):
        common = {
            "spark.ui.enabled": "false",
            "spark.log.level": "ERROR",
            "spark.sql.shuffle.partitions": 2,
        }
        options = [f"--conf={key}={value}" for key, value in {**common, **dict(settings)}.items()]
        options = [part for option in options for part in option.split("=", 1)]
        env = {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "PYSPARK_DRIVER_PYTHON": sys.executable,
        }
        command = [SPARK / "bin/spark-submit", "--master", MASTER, *options, program, *arguments]
        assert self.start("driver", *command, env=env).wait(timeout) == 0, self.log()[-5000:]

    def log(self):
        return (self.root / "driver.log").read_text()


@contextlib.contextmanager
def cluster(root):
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("hosts in network namespaces need root, iproute2 and nftables")
    with contextlib.ExitStack() as undo:
        hosts = Hosts(root, undo)
        hosts.start_spark()
        yield hosts

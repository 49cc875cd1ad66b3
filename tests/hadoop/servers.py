"""HDFS, YARN and an S3 server on loopback, set up as EMR sets them up.

HDFS is the default file system, and checks permissions. Programs are submitted as a user who is
neither its superuser nor the one that containers run as. Spark's defaults turn dynamic allocation
on. Nothing here has a setting of sparktf's.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

import psutil

from tests import s3
from tests.hadoop import jars, kerberos
from tests.programs import JAVA_OPTIONS

USER, SUPERUSER, HOST = "analyst", "hdfs", "127.0.0.1"
NEEDS = "The Hadoop cluster needs Maven (mvn) and SeaweedFS (weed) on PATH."
_NAME_NODE = "org.apache.hadoop.hdfs.server.namenode.NameNode"
_DATA_NODE = "org.apache.hadoop.hdfs.server.datanode.DataNode"
_RESOURCE_MANAGER = "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager"
_NODE_MANAGER = "org.apache.hadoop.yarn.server.nodemanager.NodeManager"
_HA_ADMIN = "org.apache.hadoop.hdfs.tools.DFSHAAdmin"
_SHELL = "org.apache.hadoop.fs.FsShell"
_LOCAL = "org.apache.hadoop.fs.local"
_LOGGING = """
rootLogger.level = warn
rootLogger.appenderRef.stderr.ref = stderr
appender.stderr.type = Console
appender.stderr.name = stderr
appender.stderr.target = SYSTEM_ERR
appender.stderr.layout.type = PatternLayout
appender.stderr.layout.pattern = %d{HH:mm:ss} %p %c{1}: %m%n%ex
"""


@dataclass
class Cluster:
    root: Path
    hdfs: str
    s3_endpoint: str
    variables: dict  # what a shell needs, to submit to it

    def container_logs(self):
        files = sorted(self.root.glob("containers/*/*/std*"))
        return "\n".join(file.read_text(errors="replace") for file in files)


def can_start():
    return bool(shutil.which("weed") and shutil.which("mvn"))


def _write_site(path, settings):
    rows = [
        f"<property><name>{name}</name><value>{escape(str(value))}</value></property>\n"
        for name, value in settings.items()
    ]
    path.write_text(f"<configuration>\n{''.join(rows)}</configuration>\n")


def _configure(root, s3_endpoint, secure=None):
    """Returns the ports of the name node and the resource manager. `secure` has more settings."""
    conf, any_port = root / "conf", f"{HOST}:0"
    conf.mkdir()
    names, manager, scheduler, tracker, web, localizer = s3.free_ports(6)
    core = {
        "fs.defaultFS": f"hdfs://{HOST}:{names}",
        "hadoop.tmp.dir": root / "data",
        "fs.AbstractFileSystem.file.impl": f"{_LOCAL}.${{env.LOCAL_FS:-LocalFs}}",
        "fs.s3a.endpoint": s3_endpoint,
        "fs.s3a.endpoint.region": "us-east-1",
        "fs.s3a.path.style.access": "true",
        "fs.s3a.access.key": s3.KEY,
        "fs.s3a.secret.key": s3.SECRET,
        "fs.s3a.buffer.dir": root / "s3a",
    }
    hdfs = {
        "dfs.replication": 1,
        "dfs.namenode.safemode.extension": 0,
        "dfs.namenode.http-address": any_port,
        **{f"dfs.datanode.{name}": any_port for name in ("address", "ipc.address", "http.address")},
        "dfs.datanode.hostname": HOST,
    }
    passed_on = "JAVA_HOME,LANG,SPARK_LOCAL_IP,AWS_EC2_METADATA_DISABLED,HADOOP_CONF_DIR"
    yarn = {
        "yarn.resourcemanager.hostname": HOST,
        "yarn.resourcemanager.address": f"{HOST}:{manager}",
        "yarn.resourcemanager.scheduler.address": f"{HOST}:{scheduler}",
        "yarn.resourcemanager.resource-tracker.address": f"{HOST}:{tracker}",
        "yarn.resourcemanager.webapp.address": f"{HOST}:{web}",
        "yarn.resourcemanager.admin.address": any_port,
        "yarn.resourcemanager.connect.retry-interval.ms": 500,
        "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 200,
        "yarn.nodemanager.hostname": HOST,
        "yarn.nodemanager.localizer.address": f"{HOST}:{localizer}",
        "yarn.nodemanager.webapp.address": any_port,
        "yarn.nodemanager.local-dirs": root / "local",
        "yarn.nodemanager.log-dirs": root / "containers",
        "yarn.nodemanager.env-whitelist": passed_on,
        # Like EMR's nodes, this one has a Python with TensorFlow on its PATH.
        "yarn.nodemanager.admin-env": f"PATH={os.path.dirname(sys.executable)}:/usr/bin:/bin",
        "yarn.nodemanager.resource.memory-mb": 14336,
        "yarn.nodemanager.vmem-check-enabled": "false",
        "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
        "yarn.scheduler.maximum-allocation-mb": 8192,
    }
    capacity = {
        "yarn.scheduler.capacity.root.queues": "default",
        "yarn.scheduler.capacity.root.default.capacity": 100,
        "yarn.scheduler.capacity.maximum-am-resource-percent": 1,
    }
    sites = {"core-site": core, "hdfs-site": hdfs, "yarn-site": yarn}
    for name, settings in {**sites, "capacity-scheduler": capacity}.items():
        _write_site(conf / f"{name}.xml", settings | (secure or {}).get(name, {}))
    s3a = os.pathsep.join(map(str, jars.fetch("s3a")))
    java = f"{JAVA_OPTIONS} {kerberos.java_option(root)}" if secure else JAVA_OPTIONS
    spark = {
        "spark.master": "yarn",
        "spark.dynamicAllocation.enabled": "true",
        "spark.yarn.jars": f"local:{jars.SPARK_JARS}/*",
        "spark.ui.enabled": "false",
        "spark.yarn.am.extraJavaOptions": java,
        **{f"spark.{side}.extraClassPath": s3a for side in ("driver", "executor")},
        **{f"spark.{side}.defaultJavaOptions": java for side in ("driver", "executor")},
    }
    (conf / "spark-defaults.conf").write_text("".join(f"{k} {v}\n" for k, v in spark.items()))
    (conf / "log4j2.properties").write_text(_LOGGING)
    source = Path(__file__).with_name("QuickLocalFs.java")
    _run(root, None, "com.sun.tools.javac.Main", "-proc:none", "-d", root / "classes", source)
    return names, manager


def _java(root, main, *arguments):
    path = [root / "conf", root / "classes", *jars.fetch("servers"), jars.SPARK_JARS / "*"]
    options = [*JAVA_OPTIONS.split(), "-Xmx1g", "--add-opens=java.base/java.lang=ALL-UNNAMED"]
    return ["java", *options, "-cp", os.pathsep.join(map(str, path)), main, *arguments]


@contextlib.contextmanager
def _daemon(root, main, env, *arguments):
    env = {**env, "LOCAL_FS": "QuickLocalFs"} if main == _NODE_MANAGER else env
    with open(root / f"{main.rpartition('.')[2]}.log", "a") as log:
        process = psutil.Popen(
            _java(root, main, *arguments), env=env, stdout=log, stderr=log, cwd=root
        )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for started in [*process.children(recursive=True), process]:  # containers too
                with contextlib.suppress(psutil.NoSuchProcess):
                    started.kill()
        process.wait()


def _wait_for_port(root, port, daemons):
    deadline = time.monotonic() + 180
    while True:
        with contextlib.suppress(OSError), socket.create_connection((HOST, port), 1):
            return
        alive = time.monotonic() < deadline and all(d.poll() is None for d in daemons)
        assert alive, "\n".join(log.read_text()[-3000:] for log in root.glob("[A-Z]*.log"))
        time.sleep(0.25)


def _variables(root):
    return {
        "HADOOP_CONF_DIR": str(root / "conf"),
        "SPARK_CONF_DIR": str(root / "conf"),
        "SPARK_LOCAL_IP": HOST,
        "AWS_EC2_METADATA_DISABLED": "true",
        "JAVA_HOME": os.environ.get("JAVA_HOME")
        or str(Path(shutil.which("java")).resolve().parents[1]),
    }


def _run(root, env, *command):
    done = subprocess.run(_java(root, *command), env=env, capture_output=True, timeout=180)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def _make_folders(root, env):
    _run(root, env, _SHELL, "-mkdir", "-p", "/tmp", "/data", f"/user/{USER}")
    _run(root, env, _SHELL, "-chown", USER, "/data", f"/user/{USER}")
    _run(root, env, _SHELL, "-chmod", "1777", "/tmp")


@contextlib.contextmanager
def cluster(root):
    env = {**os.environ, **_variables(root), "HADOOP_USER_NAME": SUPERUSER}
    (root / "s3").mkdir()
    with contextlib.ExitStack() as held:
        endpoint = held.enter_context(s3.server(root / "s3"))
        names, manager = _configure(root, endpoint)
        _run(root, env, _NAME_NODE, "-format", "-nonInteractive")
        mains = (_NAME_NODE, _DATA_NODE, _RESOURCE_MANAGER, _NODE_MANAGER)
        daemons = [held.enter_context(_daemon(root, main, env)) for main in mains]
        for port in (names, manager):
            _wait_for_port(root, port, daemons)
        _make_folders(root, env)
        variables = {**_variables(root), "HADOOP_USER_NAME": USER}
        yield Cluster(root, f"hdfs://{HOST}:{names}", endpoint, variables)


@contextlib.contextmanager
def secure_cluster(root):
    """Under Kerberos, with two name nodes and no S3. Its `hdfs` is the first one's own address.

    That one is active until the file `fail over` appears in `root`. It is then killed.
    """
    env = {**os.environ, **_variables(root), **kerberos.variables(root, SUPERUSER)}
    *ports, unused = s3.free_ports(3)
    first, second = ([f"-Ddfs.ha.namenode.id={name}"] for name in kerberos.NAME_NODES)
    with contextlib.ExitStack() as held:
        held.enter_context(kerberos.realm(root, USER, SUPERUSER))
        settings = kerberos.settings(root, SUPERUSER, ports)
        _, manager = _configure(root, f"http://{HOST}:{unused}", settings)
        _run(root, env, _NAME_NODE, *first, "-format", "-nonInteractive")
        shutil.copytree(root / "names-first", root / "names-second")
        mains = [(_NAME_NODE, *first), (_NAME_NODE, *second), (_DATA_NODE,)]
        mains += [(_RESOURCE_MANAGER,), (_NODE_MANAGER,)]
        daemons = [held.enter_context(_daemon(root, main, env, *more)) for main, *more in mains]
        for port in (*ports, manager):
            _wait_for_port(root, port, daemons)
        _run(root, env, _HA_ADMIN, "-transitionToActive", "first")
        _make_folders(root, env)
        ended = threading.Event()
        held.callback(ended.set)

        def fail_over():
            while not (root / "fail over").exists():
                if ended.wait(0.2):
                    return
            daemons[0].kill()
            (root / "killed").touch()  # and for some seconds no name node is active
            _run(root, env, _HA_ADMIN, "-transitionToActive", "--forceactive", "second")

        threading.Thread(target=fail_over, daemon=True).start()
        variables = {**_variables(root), **kerberos.variables(root, USER)}
        yield Cluster(root, f"hdfs://localhost:{ports[0]}", "", variables)

"""A Kerberos realm on loopback, and the settings of a cluster in it that has two name nodes."""

import contextlib
import os
import subprocess

from tests import s3

REALM, SERVICE, NAME_NODES = "EXAMPLE.TEST", "lake", ("first", "second")
_CONFIGURATION = """
[libdefaults]
default_realm = {realm}
dns_lookup_kdc = false
dns_canonicalize_hostname = false
rdns = false
udp_preference_limit = 1

[realms]
{realm} = {{
    kdc = 127.0.0.1:{port}
    kdc_listen = 127.0.0.1:{port}
    kdc_tcp_listen = 127.0.0.1:{port}
    database_name = {root}/principals
    key_stash_file = {root}/stash
}}
"""


def variables(root, user):
    """Those of a process that has this user's ticket."""
    return {
        "KRB5_CONFIG": str(root / "krb5.conf"),
        "KRB5CCNAME": f"FILE:{root}/{user}.ticket",
        "JAVA_TOOL_OPTIONS": f"{os.environ.get('JAVA_TOOL_OPTIONS', '')} {java_option(root)}",
    }


def java_option(root):
    return f"-Djava.security.krb5.conf={root}/krb5.conf"


@contextlib.contextmanager
def realm(root, user, superuser):
    (port,) = s3.free_ports(1)
    (root / "krb5.conf").write_text(_CONFIGURATION.format(realm=REALM, port=port, root=root))
    env = {**os.environ, **variables(root, user), "KRB5_KDC_PROFILE": str(root / "krb5.conf")}

    def run(*command):
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr

    run("kdb5_util", "create", "-s", "-P", "test")
    principals = {user: user, superuser: f"{superuser}/localhost"}
    for principal in (*principals.values(), "HTTP/localhost"):
        run("kadmin.local", "addprinc", "-randkey", principal)
        run("kadmin.local", "ktadd", "-k", f"{root}/keytab", principal)
    with subprocess.Popen(["krb5kdc", "-n"], env=env, stderr=subprocess.PIPE) as server:
        try:
            server.stderr.readline()  # it says that it is starting, once it listens
            for name, principal in principals.items():
                run("kinit", "-kt", root / "keytab", "-c", root / f"{name}.ticket", principal)
            yield
        finally:
            server.kill()


def settings(root, superuser, ports):
    """By the file that holds them. The name nodes share their edits through a folder."""
    own, keytab = f"{superuser}/localhost@{REALM}", root / "keytab"
    hdfs = {
        "dfs.nameservices": SERVICE,
        f"dfs.ha.namenodes.{SERVICE}": ",".join(NAME_NODES),
        "dfs.namenode.shared.edits.dir": f"file://{root}/edits",
        "dfs.namenode.name.dir": f"file://{root}/names-${{dfs.ha.namenode.id}}",
        f"dfs.client.failover.proxy.provider.{SERVICE}": (
            "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
        ),
        "dfs.block.access.token.enable": "true",
        "dfs.data.transfer.protection": "authentication",
        "dfs.web.authentication.kerberos.principal": f"HTTP/localhost@{REALM}",
        "dfs.web.authentication.kerberos.keytab": keytab,
        "ignore.secure.ports.for.testing": "true",
    }
    for name, port, web in zip(NAME_NODES, ports, s3.free_ports(2), strict=True):
        hdfs[f"dfs.namenode.rpc-address.{SERVICE}.{name}"] = f"localhost:{port}"
        hdfs[f"dfs.namenode.http-address.{SERVICE}.{name}"] = f"localhost:{web}"
    yarn = {"yarn.timeline-service.enabled": "false"}
    for node, manager in (("namenode", "resourcemanager"), ("datanode", "nodemanager")):
        hdfs |= {f"dfs.{node}.kerberos.principal": own, f"dfs.{node}.keytab.file": keytab}
        yarn |= {f"yarn.{manager}.principal": own, f"yarn.{manager}.keytab": keytab}
        yarn[f"yarn.{manager}.webapp.spnego-principal"] = f"HTTP/localhost@{REALM}"
        yarn[f"yarn.{manager}.webapp.spnego-keytab-file"] = keytab
    core = {"fs.defaultFS": f"hdfs://{SERVICE}", "hadoop.security.authentication": "kerberos"}
    return {"core-site": core, "hdfs-site": hdfs, "yarn-site": yarn}

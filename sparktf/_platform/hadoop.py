"""Any process: the Hadoop settings by which Spark finds its files, so that we find the same ones.

The driver reads them from its session. They travel with each job, and never inside a converter or
anything else that a user may store, since they can hold S3's keys.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from pyspark.sql import SparkSession

from sparktf._platform import sessions
from sparktf._platform.backends import backend_of

_DEFAULT_FS = "fs.defaultFS"
_S3_PLACE = (
    *("endpoint", "endpoint.region", "path.style.access", "connection.ssl.enabled", "retry.limit"),
    *("aws.credentials.provider", "assumed.role.arn", "assumed.role.external.id"),
    *("assumed.role.session.name", "assumed.role.policy"),
    *("proxy.host", "proxy.port", "proxy.username", "proxy.ssl.enabled"),
    *("encryption.algorithm", "server-side-encryption-algorithm"),
)
_S3_KEYS = ("access.key", "secret.key", "session.token", "proxy.password")
_EMRFS = ("cse.enabled", "enableServerSideEncryption", "serverSideEncryption.kms.keyId")
_WANTED = "|".join(
    [
        _DEFAULT_FS,
        rf"fs\.s3a\.(bucket\..+\.)?({'|'.join(_S3_PLACE + _S3_KEYS)})",
        r"fs\.viewfs\.mounttable\..+",
        r"dfs\.(nameservices|ha\.namenodes\..+|namenode\.rpc-address\..+|data\.transfer\.protection)",
        r"dfs\.client\.(failover\.proxy\.provider\..+|use\.datanode\.hostname)",
        r"hadoop\.security\.(authentication|key\.provider\.path|token\.service\.use_ip)",
        rf"fs\.s3\.({'|'.join(_EMRFS)})",
    ]
)


@dataclass(frozen=True)
class Settings:
    values: frozenset[tuple[str, str]] = field(default=frozenset(), repr=False)
    user: str = ""  # whom Spark's files belong to

    @property
    def default_fs(self) -> str:
        """Such as `hdfs://namenode:8020`. It is empty where the default is the local disk."""
        url = dict(self.values).get(_DEFAULT_FS, "").strip()
        scheme, _, rest = url.partition(":")
        return "" if scheme == "file" or not rest else f"{scheme}://{rest.strip('/')}"

    @property
    def home(self) -> str:
        """The folder to which Spark adds a relative path."""
        return f"{self.default_fs}/user/{self.user}"

    def for_hdfs(self) -> dict[str, str]:
        return {name: value for name, value in self.values if not name.startswith("fs.s3")}

    def for_bucket(self, bucket: str) -> dict[str, str]:
        """S3A's settings without their prefix. A bucket's own come before the general ones.

        Those of EMRFS for encryption are among them.
        """
        values = dict(self.values)
        found = {
            name: values.get(f"fs.s3a.bucket.{bucket}.{name}", values.get(f"fs.s3a.{name}", ""))
            for name in _S3_PLACE + _S3_KEYS
        }
        found |= {name: values.get(f"fs.s3.{name}", "") for name in _EMRFS}
        return {name: value.strip() for name, value in found.items() if value.strip()}

    def secrets(self) -> list[str]:
        return [value for name, value in self.values if name.endswith(_S3_KEYS)]


current = Settings()


def adopt(settings: Settings) -> None:
    global current
    current = settings


def refresh(spark: SparkSession | None = None) -> Settings:
    """The settings of this session, or of the running one. Without any, those known so far."""
    spark = spark or sessions.existing_session()
    if spark is not None:
        names = [_DEFAULT_FS, *(f"fs.s3a.{name}" for name in _S3_PLACE)]
        names += [f"fs.s3.{name}" for name in _EMRFS]
        values, user = backend_of(spark).hadoop_values(_WANTED, names)
        adopt(Settings(frozenset(values.items()), user))
    return current


def spark_opens(spark: SparkSession, url: str) -> bool:
    """Whether Spark has a file system for this URL, and it leads where ours does."""
    scheme = url.partition(":")[0].lower()
    if scheme.startswith("s3") and any(name.startswith("AWS_ENDPOINT_URL") for name in os.environ):
        return False  # Spark's client may not follow these, and would wait for another service
    return backend_of(spark).has_file_system(scheme)

"""Any process: pyarrow's client of S3, set up as Hadoop's settings ask."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyarrow import fs as pafs

from sparktf.errors import ClusterError

_AMAZON = re.compile(r"(?:https://)?s3(?:[.-][a-z]{2}(?:-[a-z]+)+-\d+)?\.amazonaws\.com/?")
_REGION = re.compile(r"[.-]([a-z]{2}(?:-gov|-iso[a-z]?)?-[a-z]+-\d+)\.(?:vpce\.)?amazonaws\.com")
_RETRIES, _MOST_RETRIES = 7, 10  # S3A's default, and those that take several minutes
# pyarrow's pauses double from 50 ms and S3A's from 500 ms, so it needs more to wait about as long.
_SHORT_RETRIES = 3
_CONNECT_SECONDS, _STALL_SECONDS = 10, 10


def client(bucket: str, s3a: Mapping[str, str], env: Mapping[str, str]) -> pafs.FileSystem:
    if (setting := missing_encryption(s3a, to_read=True)) is not None:
        raise ClusterError(
            f"{setting}, and sparktf cannot decrypt what Spark writes to {bucket}.\nPass "
            "DataFrames to runner.run(), and keep caches, checkpoints and models on HDFS."
        )
    options = s3_options(s3a, env)
    if "endpoint_override" not in options:
        try:  # at Amazon a bucket knows its region, which need not be the cluster's
            options["region"] = pafs.resolve_s3_region(bucket)
        except OSError:
            if "region" not in options:
                raise
    return pafs.S3FileSystem(
        **options,
        retry_strategy=pafs.AwsDefaultS3RetryStrategy(len(pauses(s3a)) + _SHORT_RETRIES),
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_STALL_SECONDS,
    )


def pauses(s3a: Mapping[str, str]) -> list[float]:
    """The seconds between S3A's attempts."""
    return [0.5 * 2**n for n in range(min(int(s3a.get("retry.limit", _RETRIES)), _MOST_RETRIES))]


def missing_encryption(s3a: Mapping[str, str], to_read: bool = False) -> str | None:
    """The setting that asks for an encryption which pyarrow cannot give, or cannot even read."""
    if s3a.get("cse.enabled", "").lower() == "true":
        return "fs.s3.cse.enabled is true"
    name = "encryption.algorithm"
    algorithm = s3a.get(name) or s3a.get(name := "server-side-encryption-algorithm", "")
    asked = f"fs.s3a.{name} is {algorithm}" if algorithm else None
    if algorithm.upper().startswith("CSE") or algorithm.upper() == "SSE-C":
        return asked
    if s3a.get("enableServerSideEncryption", "").lower() == "true" and not asked:
        asked = "fs.s3.enableServerSideEncryption is true"
        algorithm = "SSE-KMS" if "serverSideEncryption.kms.keyId" in s3a else "AES256"
    # Amazon encrypts every new object with its own key. Another server may not.
    is_given = algorithm.upper() == "AES256" and "amazonaws.com" in s3a.get(
        "endpoint", "amazonaws.com"
    )
    return None if to_read or is_given else asked


def s3_options(s3a: Mapping[str, str], env: Mapping[str, str]) -> dict[str, Any]:
    """The arguments of pyarrow's client: from the environment, and else from S3A's settings."""
    options: dict[str, Any] = {}
    named = s3a.get("endpoint", "")
    amazon, in_name = _AMAZON.fullmatch(named), _REGION.search(named)
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or s3a.get("endpoint.region")
    region = region or (in_name and in_name[1]) or None
    # pyarrow 14 does not read the endpoint variables itself.
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    if not endpoint and named and not amazon:
        plain = s3a.get("connection.ssl.enabled", "true").lower() == "false"
        endpoint = named if "://" in named else f"{'http' if plain else 'https'}://{named}"
        # Before 16, pyarrow puts the bucket in the path whenever it has an endpoint.
        can_choose = int(pa.__version__.split(".")[0]) >= 16
        if can_choose and s3a.get("path.style.access", "false").lower() != "true":
            options["force_virtual_addressing"] = True
    if endpoint:
        options["endpoint_override"] = endpoint.rstrip("/")
    if region or endpoint:
        options["region"] = region or "us-east-1"
    has_own = "AWS_ACCESS_KEY_ID" in env or "AWS_PROFILE" in env
    if not has_own and "access.key" in s3a and "secret.key" in s3a:
        options["access_key"], options["secret_key"] = s3a["access.key"], s3a["secret.key"]
        options["session_token"] = s3a.get("session.token")
    if "AssumedRole" in s3a.get("aws.credentials.provider", "") and "assumed.role.arn" in s3a:
        if "access_key" in options or "assumed.role.policy" in s3a:
            raise ClusterError(
                "Spark assumes the role in fs.s3a.assumed.role.arn with Hadoop's own keys or "
                "policy, which pyarrow cannot.\nLet the hosts' role or AWS_ACCESS_KEY_ID assume "
                "it with no policy, or keep sparktf's files on HDFS."
            )
        options["role_arn"] = s3a["assumed.role.arn"]
        options["session_name"] = s3a.get("assumed.role.session.name", "sparktf")
        options["external_id"] = s3a.get("assumed.role.external.id")
    if "proxy.host" in s3a:
        is_secure = s3a.get("proxy.ssl.enabled", "false").lower() == "true"
        options["proxy_options"] = {
            "scheme": "https" if is_secure else "http",
            "host": s3a["proxy.host"],
            "port": int(s3a.get("proxy.port", 443 if is_secure else 80)),
            "username": s3a.get("proxy.username", ""),
            "password": s3a.get("proxy.password", ""),
        }
    return options

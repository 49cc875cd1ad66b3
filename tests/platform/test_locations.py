"""What paths and Hadoop's settings mean. tests/hadoop tries them on real servers."""

import pytest

import sparktf
from sparktf._platform import hadoop, hdfs, paths, s3, storage


@pytest.mark.parametrize(
    "path, url",
    [
        ("/data/a b/", "hdfs://names:8020/data/a b"),
        ("rows/../x", "hdfs://names:8020/user/analyst/x"),
        ("hdfs:///data", "hdfs://names:8020/data"),
        ("hdfs:/data", "hdfs://names:8020/data"),
        ("hdfs://other/data", "hdfs://other/data"),
        ("s3a://bucket/data", "s3a://bucket/data"),
        ("file:/data", "file:///data"),
    ],
)
def test_a_path_means_what_it_means_to_spark(monkeypatch, path, url):
    settings = hadoop.Settings(frozenset({("fs.defaultFS", "hdfs://names:8020/")}), "analyst")
    monkeypatch.setattr(hadoop, "refresh", lambda spark: settings)
    assert paths.to_url(path) == url


def test_databricks_mounts_volumes_beside_dbfs():
    assert storage.resolve("dbfs:/Volumes/a/b")[1] == "/Volumes/a/b"
    assert storage.resolve("dbfs:/Volumes2/a")[1] == "/dbfs/Volumes2/a"


def test_the_environment_comes_before_a_buckets_settings_and_those_before_general_ones():
    values = {
        "fs.s3a.endpoint": "general:9000",
        "fs.s3a.bucket.a.b.endpoint": "own:9000",
        "fs.s3a.connection.ssl.enabled": "false",
        "fs.s3a.path.style.access": "true",
        "fs.s3a.access.key": "some-key",
        "fs.s3a.secret.key": "some-secret",
    }
    settings = hadoop.Settings(frozenset(values.items()))
    own = s3.s3_options(settings.for_bucket("a.b"), {})
    assert (own["endpoint_override"], own["secret_key"]) == ("http://own:9000", "some-secret")
    env = {"AWS_ENDPOINT_URL": "http://set/", "AWS_REGION": "eu-west-1", "AWS_PROFILE": "p"}
    found = s3.s3_options(settings.for_bucket("c"), env)
    assert found == {"endpoint_override": "http://set", "region": "eu-west-1"}
    amazon = {"endpoint": "s3.eu-west-2.amazonaws.com"}
    assert s3.s3_options(amazon, {}) == {"region": "eu-west-2"}
    assert "some-" not in repr(settings) and set(settings.secrets()) == {"some-key", "some-secret"}


@pytest.mark.parametrize(
    ("endpoint", "region"),
    [
        ("s3-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("s3.dualstack.eu-north-1.amazonaws.com", "eu-north-1"),
        ("s3.cn-northwest-1.amazonaws.com.cn", "cn-northwest-1"),
        ("https://bucket.vpce-1a2b-5e6f.s3.ap-southeast-2.vpce.amazonaws.com", "ap-southeast-2"),
        ("store.example:9000", "us-east-1"),
    ],
)
def test_the_region_in_an_endpoints_name(endpoint, region):
    found = s3.s3_options({"endpoint": endpoint}, {})
    assert found["region"] == region and found["endpoint_override"].endswith(endpoint)


def test_an_assumed_role_counts_where_it_does_for_spark():
    role = {"assumed.role.arn": "arn:aws:iam::1:role/r"}
    assert s3.s3_options(role, {}) == {}
    role["aws.credentials.provider"] = "org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider"
    assert s3.s3_options(role, {})["role_arn"] == role["assumed.role.arn"]
    with pytest.raises(sparktf.ClusterError, match="policy"):
        s3.s3_options({**role, "assumed.role.policy": "{}"}, {})


@pytest.mark.parametrize(
    ("values", "writes", "reads"),
    [
        ({"fs.s3a.encryption.algorithm": "AES256"}, True, True),
        ({"fs.s3a.encryption.algorithm": "AES256", "fs.s3a.endpoint": "own:9000"}, False, True),
        ({"fs.s3a.bucket.lake.server-side-encryption-algorithm": "SSE-KMS"}, False, True),
        ({"fs.s3a.bucket.other.encryption.algorithm": "SSE-KMS"}, True, True),
        ({"fs.s3a.encryption.algorithm": "SSE-C"}, False, False),
        ({"fs.s3.enableServerSideEncryption": "true"}, True, True),
        (
            {
                "fs.s3.enableServerSideEncryption": "true",
                "fs.s3.serverSideEncryption.kms.keyId": "k",
            },
            False,
            True,
        ),
        ({"fs.s3.cse.enabled": "true"}, False, False),
    ],
)
def test_encryption_that_pyarrow_cannot_give(values, writes, reads):
    s3a = hadoop.Settings(frozenset(values.items())).for_bucket("lake")
    assert [s3.missing_encryption(s3a, to_read) is None for to_read in (False, True)] == [
        writes,
        reads,
    ]


def test_a_name_nodes_address_is_completed_as_hadoop_does():
    link = "fs.viewfs.mounttable.all.link./data"
    values = {"dfs.ha.namenodes.both": "a,b", link: "hdfs://localhost/data"}
    settings = hadoop.Settings(frozenset(values.items()))
    in_container = {"HADOOP_TOKEN_FILE_LOCATION": "tokens"}
    for authority, env, want in [
        ("localhost", {}, "localhost:8020"),
        ("localhost:9000", in_container, "127.0.0.1:9000"),
        ("both", in_container, "both"),
    ]:
        assert hdfs.client_arguments("hdfs", authority, settings, env)[0] == f"hdfs://{want}"
    url, found = hdfs.client_arguments("viewfs", "all", settings, {})
    assert (url, found[link]) == ("viewfs://all", "hdfs://localhost:8020/data")

"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import socket
import subprocess
import time

from pyarrow import fs

KEY, SECRET, BUCKET = "test-key", "test-secret", "lake"


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def client(endpoint):
    return fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        endpoint_override=endpoint,
        region="us-east-1",
        allow_bucket_creation=True,
    )


@contextlib.contextmanager
def server(folder):
    """Gives the endpoint's URL, once the bucket takes writes."""
    services = ["master", "volume", "filer", "s3"]
    names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(8), strict=True))
    user = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=."]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0", "-master.telemetry=false"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (
        open(folder / "weed.log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            s3, deadline = client(endpoint), time.monotonic() + 90
            while True:
                with contextlib.suppress(OSError):
                    s3.create_dir(BUCKET)
                    with s3.open_output_stream(f"{BUCKET}/ready") as stream:
                        stream.write(b"yes")
                    break
                alive = time.monotonic() < deadline and process.poll() is None
                assert alive, (folder / "weed.log").read_text()[-2000:]
                time.sleep(0.5)
            yield endpoint
        finally:
            process.kill()

"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import http.client
import http.server
import json
import re
import socket
import struct
import subprocess
import threading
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


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self._body()
        self.server.requests.append(self.path)
        fault = self.server.fault(self.command, self.path)
        if fault in ("reset", "stall"):
            time.sleep(15 if fault == "stall" else 0)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        status, headers, data = 503, [], self.server.busy
        if fault is None:
            with contextlib.closing(http.client.HTTPConnection(self.server.target)) as real:
                path = re.sub("^http://[^/]*", "", self.path)
                real.request(self.command, path, body, dict(self.headers))
                response = real.getresponse()
                status, headers, data = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers if name != "Transfer-Encoding"}
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while not parts or not parts[-2].startswith(b"0\r"):
            parts += [line := self.rfile.readline(), self.rfile.read(int(line, 16) + 2)]
        return b"".join(parts)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


@contextlib.contextmanager
def proxy(endpoint):
    """In front of a server. Its `fault(method, path)` gives None, 503, "reset" or "stall"."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as own:
        own.target, own.requests = endpoint.removeprefix("http://"), []
        own.busy = b"<Error><Code>SlowDown</Code></Error>"
        own.fault = lambda method, path: None
        threading.Thread(target=own.serve_forever, daemon=True).start()
        try:
            yield own
        finally:
            own.shutdown()

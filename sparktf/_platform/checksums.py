"""Any process: checksums for what we store."""

from __future__ import annotations

import json
import zlib

from sparktf._platform import storage


def of_json(value: object) -> int:
    """The same before JSON is written and after it is read."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def of_file(url: str) -> int:
    filesystem, path = storage.resolve(url)
    crc = 0
    with filesystem.open_input_stream(path, compression=None) as stream:
        while data := stream.read(8 << 20):
            crc = zlib.crc32(data, crc)
    return crc

"""Any process: reading the JSON that describes something stored, as docs/formats.md has it."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any

from sparktf.errors import DataError


def checksum(value: object) -> int:
    """The same before JSON is written and after it is read."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def require_version(found: int, newest: int, what: str) -> None:
    if found > newest:
        raise DataError(
            f"{what} has format version {found}, and this sparktf reads up to {newest}. "
            "Upgrade sparktf."
        )


@contextlib.contextmanager
def opened(data: str | bytes, newest: int, what: str, remedy: str) -> Iterator[dict[str, Any]]:
    """Gives its values. One that the caller finds missing or wrong means that it is damaged."""
    try:
        values = json.loads(data)
        require_version(int(values["version"]), newest, what)
        yield values
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError):
        raise DataError(f"{what} is damaged. {remedy}") from None

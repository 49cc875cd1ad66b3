"""Any process: holding back Python's garbage collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    if not gc.isenabled():  # whoever has turned it off, on any thread, also turns it on
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()

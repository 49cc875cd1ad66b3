"""Any process: a function's result as a file, into which sharded tables are streamed.

The file holds a pickle, then those tables' rows, and in its last eight bytes the pickle's size.
"""

from __future__ import annotations

import contextvars
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sparktf._models._pickling import Pickler, from_file

_source: contextvars.ContextVar[tuple[IO[bytes], int]] = contextvars.ContextVar("source")


class _StreamingPickler(Pickler):
    def __init__(self, file: IO[bytes], rows: IO[bytes]) -> None:
        super().__init__(file)
        self._rows = rows

    def reducer_override(self, value: Any) -> Any:
        if not getattr(type(value), "is_sharded_table", False):
            return super().reducer_override(value)
        offset = self._rows.tell()
        for chunk in value.chunks():
            self._rows.write(chunk.view(np.uint8))
        return _table, (offset, value.shape, value.dtype.as_numpy_dtype)


def write_result(result: object, path: Path) -> None:
    with path.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as rows:
        _StreamingPickler(file, rows).dump(result)
        size = file.tell()
        rows.seek(0)
        shutil.copyfileobj(rows, file, 1 << 20)
        file.write(size.to_bytes(8, "little"))


def read_result(file: IO[bytes]) -> Any:
    file.seek(-8, os.SEEK_END)
    token = _source.set((file, int.from_bytes(file.read(8), "little")))
    file.seek(0)
    try:
        return from_file(file)
    finally:
        _source.reset(token)


def _table(offset: int, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    file, start = _source.get()
    place = file.tell()
    file.seek(start + offset)
    data = file.read(math.prod(shape) * np.dtype(dtype).itemsize)
    file.seek(place)
    return np.frombuffer(data, dtype).reshape(shape)

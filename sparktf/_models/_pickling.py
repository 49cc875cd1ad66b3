"""Any process: cloudpickle, taught to carry Keras objects and TensorFlow's variables and tables.

These bytes pass between processes of one program. Only trials' results are stored, and a trial
runs again where its bytes do not load.
"""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Iterator
from typing import IO, Any

import cloudpickle

from sparktf._platform import devices, quiet

_FRAMEWORKS = {"keras", "tf_keras", "tensorflow"}
carries_models = contextvars.ContextVar("carries_models", default=True)


@contextlib.contextmanager
def histories_without_models() -> Iterator[None]:
    token = carries_models.set(False)
    try:
        yield
    finally:
        carries_models.reset(token)


class Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if "tensorflow" in sys.modules and not isinstance(value, type):
            roots = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
            if roots & _FRAMEWORKS:
                from sparktf._models import _keras_objects, _tensorflow_objects

                reduced = _keras_objects.reduce(value) or _tensorflow_objects.reduce(value)
                if reduced is not None:
                    return reduced
        return super().reducer_override(value)


def _code(data: bytes, source: list[str]) -> types.CodeType:
    """Code with its file's name and text, which tracebacks and AutoGraph both need."""
    code = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = (0, None, source, code.co_filename)
    return code


def to_bytes(value: object) -> bytes:
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Keras and TensorFlow import each other. Two threads that enter that circle at different
        # points leave both half made, so we always enter at the top of TensorFlow.
        root = module.partition(".")[0]
        if root in _FRAMEWORKS or module.startswith("sparktf._models._keras"):
            quiet.import_tensorflow()
            importlib.import_module(root)
        return super().find_class(module, name)


@devices.sparing_gpu_memory()
def from_file(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()


def from_bytes(data: bytes) -> Any:
    return from_file(io.BytesIO(data))

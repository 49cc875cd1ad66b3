"""Driver: a digest of a function and its arguments, which is the same in the next program.

A pickle would not do: it holds paths of caches, line numbers, and random ids of classes.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import io
import logging
import re
import sys
import types
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
from pyspark import Accumulator, Broadcast

from sparktf._models import Pickler
from sparktf._platform import shipping
from sparktf.io._reading import Table, content_digest

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))


class Digests:
    def __init__(self) -> None:
        self._reducer = Pickler(io.BytesIO())
        self._tables: dict[int, tuple[Table, str]] = {}
        self._is_users = functools.cache(_is_users)

    def of(self, value: object) -> str:
        """Something that cannot be taken apart gets a digest that nothing else has."""
        try:
            return self._digest(value, {})
        except Exception as error:
            logging.getLogger("sparktf").warning(
                "Trials run again, since their arguments cannot be compared: %r", error
            )
            return uuid.uuid4().hex

    def _digest(self, value: Any, known: dict[int, tuple[object, str]]) -> str:
        if type(value) in _PLAIN:
            return hashlib.sha256(repr(value).encode()).hexdigest()
        if id(value) not in known:
            known[id(value)] = value, "within itself"
            digest = hashlib.sha256(type(value).__name__.encode())
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                digest.update(repr((value.dtype.descr, value.shape)).encode() + value.tobytes())
            else:
                parts = [self._digest(part, known) for part in self._parts(value)]
                digest.update(
                    "".join(
                        sorted(parts) if isinstance(value, (set, frozenset)) else parts
                    ).encode()
                )
            known[id(value)] = value, digest.hexdigest()
        return known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[object]:
        if type(value) in (list, tuple, set, frozenset):
            yield from value
        elif type(value) is dict:
            yield from value.items()
        elif isinstance(value, Table):
            if id(value) not in self._tables:
                self._tables[id(value)] = value, content_digest(value)
            yield self._tables[id(value)][1]
        elif isinstance(value, (Broadcast, Accumulator)):
            yield value.value if isinstance(value, Broadcast) else None
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            yield _members(value) if self._is_users(value.__name__) else None
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_names, value.co_varnames, value.co_consts)
        elif isinstance(value, (type, types.FunctionType)):
            yield from self._definition(value)
        elif isinstance(value, (property, staticmethod, classmethod)):
            yield [getattr(value, name, None) for name in ("fget", "fset", "__func__")]
        else:
            yield from self._reduced(value)

    def _definition(self, value: Any) -> Iterator[object]:
        """A library's function or class goes by its name, and the user's own by what it does."""
        is_users = self._is_users(value.__module__)
        yield value.__name__ if is_users else (value.__module__, value.__qualname__)
        if isinstance(value, type):
            yield (value.__bases__, _members(value)) if is_users else None
            return
        if is_users:
            used = [
                (n, value.__globals__[n]) for n in _names(value.__code__) if n in value.__globals__
            ]
            yield value.__code__, value.__defaults__, value.__kwdefaults__, used
            yield [shipping.users_code(name) for name in _imports(value.__code__)]
        if is_users or "<locals>" in value.__qualname__:
            yield [cell.cell_contents for cell in value.__closure__ or ()]

    def _reduced(self, value: Any) -> Iterator[object]:
        reduced = self._reducer.reducer_override(value)
        if reduced is NotImplemented:
            reduce = self._reducer.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        for part in [reduced] if isinstance(reduced, str) else reduced:
            yield list(part) if isinstance(part, Iterator) else part


def _is_users(module: str | None) -> bool:
    found = sys.modules.get(module or "")
    if found is None or module == "__main__":
        return True
    file = getattr(found, "__file__", None)
    return file is not None and shipping.is_users(found.__name__.partition(".")[0], file)


def _members(owner: object) -> list[tuple[str, object]]:
    """Without what Python adds, such as a module's path and a class's line."""
    return [
        (name, member)
        for name, member in vars(owner).items()
        if not re.match("__|_abc_impl", name) or isinstance(member, types.FunctionType)
    ]


def _names(code: types.CodeType) -> list[str]:
    inner = [n for one in code.co_consts if isinstance(one, types.CodeType) for n in _names(one)]
    return sorted({*code.co_names, *inner})


def _imports(code: types.CodeType) -> list[str]:
    """The packages that it imports when it runs."""
    inner = [n for one in code.co_consts if isinstance(one, types.CodeType) for n in _imports(one)]
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    return sorted({name.partition(".")[0] for name in (*own, *inner) if name})

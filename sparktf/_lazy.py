"""Any process: a package's names, imported on first use.

Every task and every child imports these packages, often from a zip with no bytecode, and needs
few of their modules.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def exports(
    package: str, modules: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, from its modules and the names that each gives."""
    homes = {name: module for module, names in modules.items() for name in (module, *names.split())}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return module if name in modules else getattr(module, name)

    return get, lambda: sorted({*vars(sys.modules[package]), *homes})

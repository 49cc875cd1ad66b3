"""Any process: comparing an installed library with the tables of patches and private names."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator

from sparktf import _context
from sparktf._compat._patches import Patch, Replacement
from sparktf._compat._private_names import PRIVATE_NAMES, PrivateNames
from sparktf.errors import SparkTFError

_TESTED = "TensorFlow 2.19 and 2.22, with Keras 3.12 and 3.16 or the matching tf-keras"
NEWEST_TESTED = {"tensorflow": (2, 22), "keras": (3, 16), "tf_keras": (2, 22)}
# Our loops take Keras's place, so an argument that they do not know would be ignored silently.
_WHOLE_SIGNATURES = (Patch.FIT.value, Patch.EVALUATE.value)
_WITHOUT_EFFECT = {"self", "max_queue_size", "workers", "use_multiprocessing"}


def library_of(path: str) -> str:
    return re.split("[.:]", path)[0]


def locate(target: str) -> tuple[object, str]:
    """The module or class that holds a target, and the target's name there."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


@functools.cache
def check_library(library: str, training: bool = False) -> None:
    """Stop if an imported library lacks something that we rely on.

    Outside training only the names that copying and exporting a model need are checked.
    """
    problems = []
    for row in PRIVATE_NAMES:
        if library_of(row.owner) == library and (training or row.outside_training):
            problems += missing_names(row)
    for patch in Patch if training else ():
        problems += differences(patch.value, library)
    if problems:
        more = f", and {len(problems) - 5} more" * (len(problems) > 5)
        raise unknown_internals("; ".join(problems[:5]) + more)
    _warn_if_newer(library)


def differences(row: Replacement, library: str) -> Iterator[str]:
    for target in (target for target in row.targets if library_of(target) == library):
        try:
            owner, name = locate(target)
            stock = None if row.is_new else getattr(owner, name)
        except (ImportError, AttributeError):
            yield f"{target} is missing"
            continue
        if stock is not None and row.parameters:
            taken, expected = set(inspect.signature(stock).parameters), set(row.parameters.split())
            if expected - taken:
                yield f"{target} does not take {' '.join(sorted(expected - taken))}"
            if row in _WHOLE_SIGNATURES and (new := taken - expected - _WITHOUT_EFFECT):
                yield f"{target} also takes {' '.join(sorted(new))}"


def missing_names(row: PrivateNames) -> list[str]:
    try:
        owner = pkgutil.resolve_name(row.owner)
    except (ImportError, AttributeError):
        return [f"{row.owner} is missing"]
    absent = {name for name in row.names.split() if not hasattr(owner, name)}
    if absent:
        absent -= _named_by_methods(owner)
    return [f"{row.owner} has no {name}" for name in sorted(absent)]


def _named_by_methods(owner: object) -> set[str]:
    """A class does not have its instances' attributes, but the code of its methods names them."""
    found: set[str] = set()
    for kind in getattr(owner, "__mro__", ()):
        for member in vars(kind).values():
            functions = (member.fget, member.fset) if isinstance(member, property) else (member,)
            for function in filter(inspect.isfunction, functions):
                found.update(inspect.unwrap(function).__code__.co_names)
    return found


@functools.cache
def _warn_if_newer(library: str) -> None:
    version = getattr(sys.modules[library], "__version__", "")
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if _context.context().is_chief and found > NEWEST_TESTED.get(library, found):
        warnings.warn(
            f"sparktf: {library} {version} is newer than any that sparktf was tested on "
            f"({_TESTED}). The internals that it uses are there, but may behave otherwise.",
            stacklevel=1,
        )


def unknown_internals(fact: str) -> SparkTFError:
    loaded = [sys.modules.get(name) for name in NEWEST_TESTED]
    found = ", ".join(f"{m.__name__} {getattr(m, '__version__', '')}" for m in loaded if m)
    return SparkTFError(
        f"sparktf does not know these internals ({found}): {fact}.\n"
        f"It is tested on {_TESTED}. Install one of those on the driver and the executors."
    )

"""Child process: replacing a library's function, or stopping if it is not the one we expect."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from sparktf.errors import SparkTFError

TESTED = "TensorFlow 2.19 and 2.22, with Keras 3.16 or the matching tf-keras"


def find(root: Any, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        raise unexpected(
            f"{getattr(root, '__name__', type(root).__name__)}.{path} is missing"
        ) from None


def unexpected(fact: str) -> SparkTFError:
    loaded = [sys.modules.get(name) for name in ("tensorflow", "keras", "tf_keras")]
    found = ", ".join(f"{m.__name__} {getattr(m, '__version__', '')}" for m in loaded if m)
    return SparkTFError(
        f"sparktf does not know these internals ({found}): {fact}.\n"
        f"It is tested on {TESTED}. Install one of those on the driver and the executors."
    )


def wrap(owner: Any, name: str, parameters: str = "") -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which gets the stock one first."""
    stock = find(owner, name)
    function: Any = stock.fget if isinstance(stock, property) else stock
    if parameters and not set(parameters.split()) <= set(inspect.signature(function).parameters):
        raise unexpected(f"{name} does not take {parameters}")

    def install(replacement: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(function, *args, **kwargs)

        vars(wrapper)["autograph_info__"] = None  # tells AutoGraph that there is nothing to convert
        setattr(
            owner, name, property(wrapper, stock.fset) if isinstance(stock, property) else wrapper
        )

    return install

"""Any process: checks on arguments."""

from __future__ import annotations

import numbers


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0 seconds, not {value}.")
    return float(value)

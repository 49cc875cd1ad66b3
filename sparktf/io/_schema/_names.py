"""Any process: finding columns by name, in the letter case that Spark's setting allows."""

from __future__ import annotations

import collections
import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sparktf._platform import sessions
from sparktf.errors import DataError

_MOST_SHOWN = 30


def folding(ignore_case: bool) -> Callable[[str], str]:
    """Two names are the same if this makes them equal."""
    return str.lower if ignore_case else str


def find_columns(wanted: Iterable[str], present: Sequence[str], ignore_case: bool) -> list[str]:
    """Each wanted column, as `present` spells it."""
    fold, spellings = folding(ignore_case), collections.defaultdict(list)
    for name in present:
        spellings[fold(name)].append(name)
    found = []
    for name in wanted:
        if not isinstance(name, str):
            raise TypeError(f"A column is given by its name, not as {name!r}.")
        if not (same := spellings[fold(name)]):
            close = difflib.get_close_matches(name, present, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            shown = ", ".join(map(repr, present[:_MOST_SHOWN]))
            more = ", ..." if len(present) > _MOST_SHOWN else ""
            raise DataError(f"There is no column {name!r}.{hint} The columns are {shown}{more}.")
        if len(same) > 1:
            raise DataError(f"Two columns are named {name!r}. Rename or drop one.")
        found += same
    return found


def ignores_case(df: Any) -> bool:
    """For a DataFrame, or anything else that has a `sparkSession`."""
    return sessions.ignores_case(df.sparkSession)


def columns_of(df: Any, wanted: Iterable[str]) -> list[str]:
    """Each wanted column, as the DataFrame spells it."""
    return find_columns(wanted, df.columns, ignores_case(df))


def has_column(df: Any, name: str) -> bool:
    fold = folding(ignores_case(df))
    return fold(name) in map(fold, df.columns)

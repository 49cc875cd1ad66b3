"""Child process: all that training knows of a variable, besides its value.

It stays with the variable, so that it lasts just as long, and serves every model that shares it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

_ATTRIBUTE = "sparktf_state"


@dataclass(frozen=True)
class TrainState:
    #: Of a sharded table, and of its handle: the `Shards` that hold its rows.
    shards: Any = None
    #: Of a part of a table on parameter servers: the whole table.
    whole: Any = None
    #: Of an optimizer's variable: a weak reference to the weight whose state it is.
    owner: Callable[[], Any] = lambda: None
    #: Made in a strategy's scope, which matters with `use_custom_strategy`.
    is_in_scope: bool = False
    #: `strategy.run` has given it rank 0's value.
    is_made_equal: bool = False
    #: Each replica may hold another value.
    is_replicas_own: bool = False
    #: That of its value when the workers were last found to agree.
    agreed_digest: int | None = None


_UNKNOWN = TrainState()


def state_of(variable: object) -> TrainState:
    """A wrapper, as that of mixed precision, shows the state of the variable inside it."""
    return getattr(variable, _ATTRIBUTE, _UNKNOWN)


def shards_of(variable: object) -> Any:
    """None unless it is a sharded table, or the handle of one."""
    return state_of(variable).shards


def note_state(variable: object, **changes: Any) -> None:
    vars(variable)[_ATTRIBUTE] = replace(state_of(variable), **changes)

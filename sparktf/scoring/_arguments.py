"""Driver and executor: which of a UDF's arguments feeds which of a model's inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sparktf.errors import DataError
from sparktf.scoring._serving import Servable, feeds_by_position

_Argument = TypeVar("_Argument")
# A name that is alone, last in a path such as `table.column`, or an alias.
_NAME = re.compile(r"(?:.* AS |(?:(?:`(?:[^`]|``)*`|\w+)\.)*)(?:`((?:[^`]|``)*)`|([^`.()]+))", re.S)


def name_of(column: Any) -> str | None:
    """Of a column's name or a `Column`, which shows it in its repr alone."""
    text = column if isinstance(column, str) else repr(column)[len("Column<'") : -len("'>")]
    found = _NAME.fullmatch(text)
    return found and (found[2] or found[1].replace("``", "`"))


def in_order(
    model: Servable,
    given: Sequence[_Argument],
    names: Sequence[str | None],
    keywords: Mapping[str, _Argument],
) -> list[_Argument]:
    """The arguments in the order of the model's inputs. `names` are those of the `given` ones."""
    if unknown := [name for name in keywords if name not in model.names]:
        raise DataError(f"The model has no input {unknown[0]!r}. Its inputs are {model.names}.")
    rest = [name for name in model.names if name not in keywords]
    if len(given) != len(rest):
        if keywords:
            count = len(given) + len(keywords)
            raise DataError(f"The model takes {model.names}, and was given {count} columns.")
        return list(given)
    # Spark ignores the case of a column's name.
    fold = str.lower if len({name.lower() for name in rest}) == len(rest) else str
    inputs, found = list(map(fold, rest)), [fold(name or "") for name in names]
    if sorted(found) == sorted(inputs):
        given = [given[found.index(name)] for name in inputs]
    else:
        for name, own, other in zip(names, found, inputs, strict=True):
            # One column may feed two inputs.
            if own in inputs and own != other and found[inputs.index(own)] != own:
                raise DataError(
                    f"The model takes {rest}, so by position {name!r} would feed an input of "
                    "another name. Pass the columns as keywords, named after the inputs."
                )
    by_name = {**dict(zip(rest, given, strict=True)), **keywords}
    return [by_name[name] for name in model.names]


def fills(model: Servable, names: Sequence[str | None], fill: Mapping[str, Any]) -> list[Any]:
    """Each argument's fill: that of its column's name, or else that of the input that it feeds."""
    if unknown := [name for name in fill if name not in (*names, *model.names)]:
        raise DataError(
            f"fill= names {unknown[0]!r}, which is none of the UDF's columns, and none of the "
            f"model's inputs {model.names}."
        )
    found = [fill.get(name or "") for name in names]
    for feed in feeds_by_position(model, len(names)):
        for at in feed.columns:
            is_struct_of_inputs = len(names) < len(model.names)
            own = (fill or None) if is_struct_of_inputs else fill.get(feed.input.name)
            found[at] = own if found[at] is None else found[at]
    return found

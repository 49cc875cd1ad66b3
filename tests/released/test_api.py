"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.released import api


@pytest.mark.parametrize("snapshot", Path(__file__).parent.glob("api-*.json"), ids=lambda p: p.stem)
def test_nothing_that_was_released_is_broken(snapshot):
    assert api.breaks(json.loads(snapshot.read_text()), api.current()) == []


@pytest.mark.parametrize(
    ("later", "problems"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, c=2, *, d=3, **more: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, *, b=1, c=2: 0, ["b is passed in another way"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, b=2, *, c: 0, ["b has another default", "c has another default"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_each_kind_of_break_is_found(later, problems):
    released = api.entries("f", lambda a, b=1, *, c=2: 0)
    assert api.breaks(released, api.entries("f", later)) == [f"f: {text}" for text in problems]
    assert api.breaks(released, {}) == ["f: gone"]

"""Child process: sizes that are known only when the step runs, as polynomials in named unknowns.

Two sizes compare equal only if they are equal in every run, so `==` is a proof.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparktf._training.step._function import Function, Ref


_serials = itertools.count()
USUAL_SIZE = 32  # stands in for an unknown size where costs are compared


class Symbol:
    """An integer that `compute` gives as an int32 scalar of `function`."""

    def __init__(
        self,
        function: Function,
        compute: Callable[[], Ref],
        usual: int,
        counts_rows: bool,
        is_size: bool,
    ) -> None:
        self.serial = next(_serials)
        self.function, self.compute = function, compute
        self.usual, self.counts_rows = usual, counts_rows
        self.is_size = is_size  # of some tensor, and so never negative


Product = tuple[Symbol, ...]


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Product, int]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(a + b, key=lambda symbol: symbol.serial)), m * n)
            for a, m in self.terms.items()
            for b, n in terms(other).items()
        )

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(n), *(f"s{s.serial}" for s in product)])
            for product, n in self.terms.items()
        )


Size = int | Polynomial
Dims = tuple[Size, ...]


def unknown(
    function: Function,
    compute: Callable[[], Ref],
    usual: int = USUAL_SIZE,
    counts_rows: bool = False,
    is_size: bool = True,
) -> Polynomial:
    return Polynomial({(Symbol(function, compute, usual, counts_rows, is_size),): 1})


def terms(size: Size) -> Mapping[Product, int]:
    return size.terms if isinstance(size, Polynomial) else {(): int(size)}


def _collect(pairs: Iterable[tuple[Product, int]]) -> Size:
    total: dict[Product, int] = {}
    for product, factor in pairs:
        total[product] = total.get(product, 0) + factor
    total = {product: factor for product, factor in total.items() if factor}
    return Polynomial(total) if any(total) else total.get((), 0)


def symbols(size: Size) -> list[Symbol]:
    return [symbol for product in terms(size) for symbol in product]


def is_count(size: Size) -> bool:
    """Whether it is certain not to be negative."""
    return all(n >= 0 and all(s.is_size for s in product) for product, n in terms(size).items())


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def divide(size: Size, divisor: Size) -> Size | None:
    """The quotient, where it is certain to be whole."""
    if divisor == 0:
        return None
    first, factor = next(iter(terms(divisor).items()))
    parts = []
    for own, count in terms(size).items():
        rest = list(own)
        if count % factor == 0 and all(own.count(s) >= first.count(s) for s in first):
            for symbol in first:
                rest.remove(symbol)
            parts.append((tuple(rest), count // factor))
    candidates = [_collect(parts), *(_collect([part]) for part in parts)]
    return next((quotient for quotient in candidates if quotient * divisor == size), None)


def usual(size: Size) -> int:
    """A likely value, for comparing costs."""
    return sum(n * math.prod(s.usual for s in product) for product, n in terms(size).items())

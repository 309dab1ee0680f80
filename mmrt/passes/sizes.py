"""Sizes that only a run will tell, and what can be said of them all the same."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

Numbers = Sequence[Any]  # integers, with a NaN for each that is unknown

OPEN = math.nan  # a number of which nothing is known. Arithmetic carries it along


class Symbol(float):
    """An unknown size with an identity: wherever the same object stands, a run has the same size.

    It is a NaN, so it equals nothing. Arithmetic that might change it gives OPEN.
    """

    __slots__ = ()

    def __new__(cls) -> Symbol:
        return super().__new__(cls, OPEN)

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else OPEN

    def __mul__(self, other: Any) -> Any:
        return self if other == 1 else OPEN

    __radd__ = __sub__ = __add__
    __rmul__ = __floordiv__ = __mul__


def is_known(number: Any) -> bool:
    return type(number) is int


def are_same(first: Numbers, second: Numbers) -> bool:
    """Say whether two lists of numbers are equal in every run."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or (a is b and type(a) is Symbol) for a, b in pairs)


def product(sizes: Numbers) -> Hashable:
    """Return a value that is equal for two lists of sizes only if their products are."""
    symbols = [id(size) if type(size) is Symbol else object() for size in sizes if not is_known(size)]
    return math.prod(filter(is_known, sizes)), frozenset((each, symbols.count(each)) for each in symbols)

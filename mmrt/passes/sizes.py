"""Sizes that only a run will tell, and what can be said of them all the same."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any

from mmrt._core import MAX_RANK

Numbers = Sequence[Any]  # integers, with a NaN for each that is unknown

OPEN = math.nan  # a number of which nothing is known. Arithmetic carries it along
LARGEST = 1 << 62  # past which a size counts as unknown, or one that doubles at each node would grow without end

_UNKNOWNS = count()


class Symbol(float):
    """A size that is a whole `multiple` of some numbered `unknowns`. Two are equal if they are in every run.

    `Symbol()` is a new unknown. To any other number it is a NaN, and only products and exact quotients keep it.
    """

    __slots__ = ("multiple", "unknowns")
    multiple: int
    unknowns: tuple[int, ...]

    def __new__(cls, multiple: int = 1, unknowns: tuple[int, ...] = ()) -> Symbol:
        symbol = super().__new__(cls, OPEN)
        symbol.multiple, symbol.unknowns = multiple, unknowns or (next(_UNKNOWNS),)
        return symbol

    def __eq__(self, other: object) -> bool:
        return _terms(self) == _terms(other)

    def __ne__(self, other: object) -> bool:
        return _terms(self) != _terms(other)

    def __hash__(self) -> int:
        return hash(_terms(self))

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else OPEN

    def __mul__(self, other: Any) -> Any:
        multiple, unknowns = _terms(other)
        return _size(self.multiple * multiple, [*self.unknowns, *unknowns])

    def __floordiv__(self, other: Any) -> Any:
        multiple, unknowns = _terms(other)
        if self.multiple % multiple or Counter(unknowns) - Counter(self.unknowns):
            return OPEN
        return _size(self.multiple // multiple, [*(Counter(self.unknowns) - Counter(unknowns)).elements()])

    __radd__ = __sub__ = __add__
    __rmul__ = __mul__


def _terms(number: Any) -> tuple[Any, tuple[int, ...]]:
    return (number.multiple, number.unknowns) if type(number) is Symbol else (number, ())


def _size(multiple: Any, unknowns: list[int]) -> Any:
    if not (is_known(multiple) and 0 <= multiple < LARGEST and len(unknowns) <= MAX_RANK):
        return OPEN
    return Symbol(multiple, tuple(sorted(unknowns))) if multiple and unknowns else multiple


def is_known(number: Any) -> bool:
    return type(number) is int


def reshape_target(before: Numbers, after: Numbers) -> list[int] | None:
    """Return the constant with which ONNX's Reshape gives `after`, where a 0 copies a size and a -1 is what remains.

    Beside a size that may be 0, a -1 would be ambiguous, so then only one that is in `after` already is used.
    """
    kept = [not is_known(size) and axis < len(before) and size == before[axis] for axis, size in enumerate(after)]
    target = [0 if is_kept else size if is_known(size) else -1 for size, is_kept in zip(after, kept, strict=True)]
    is_ambiguous = target.count(-1) > 1 or (-1 in target and any(kept) and -1 not in after)
    return None if is_ambiguous or 0 in after else target


def regrouped(before: Numbers, after: Numbers) -> list[tuple[list[int], list[int]]]:
    """Return the smallest runs of axes that a reshape turns into each other. No axis of size 1 is in any."""
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (before, after))
    old_sizes, new_sizes = [before[axis] for axis in old], [after[axis] for axis in new]
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        head, tail = math.prod(old_sizes[:i]), math.prod(old_sizes[i:])
        later = range(cuts[-1][1] + 1, len(new))
        cuts += [(i, j) for j in later if head == math.prod(new_sizes[:j]) or tail == math.prod(new_sizes[j:])][:1]
    return [(old[i:k], new[j:m]) for (i, j), (k, m) in pairwise([*cuts, (len(old), len(new))])]

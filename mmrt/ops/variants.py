"""The values of dtype variant that pass between kernels: lists, optionals, and encoded ragged tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.elements import ElementType, rows_of

_SHORT_WALK = 8  # versions that a read looks through before a copy is the cheaper way
_ANY_ITEMS = ElementType(np.dtype(object), None)


class Variant:
    """To a list that holds it, a variant is a scalar."""

    __slots__ = ()
    shape = ()
    dtype = np.dtype(object)


class Optional(Variant):
    __slots__ = ("values",)

    def __init__(self, values: tuple[Array, ...] | None) -> None:
        self.values = values

    def fetched(self) -> Any:
        """Return what a user gets for it, but for copies: None, its one value, or a list of several."""
        return None if self.values is None else self.values[0] if len(self.values) == 1 else list(self.values)


class Box(Variant):
    """Arrays that are one element of a tensor of variants."""

    __slots__ = ("parts",)

    def __init__(self, parts: tuple[Array, ...]) -> None:
        self.parts = parts


def boxed(elements: Iterable[tuple[Array, ...]]) -> Array:
    return np.fromiter(map(Box, elements), object)


def unboxed(variants: Array) -> list[tuple[Array, ...]]:
    if not all(isinstance(element, Box) for element in variants.flat):
        raise InvalidArgumentError("its input does not hold encoded ragged tensors")
    return [element.parts for element in variants.flat]


class TensorList(Variant):
    """An immutable list that takes constant time to change. An element that was never set is None.

    The newest version owns the elements. A change hands them on to the version that it returns, and leaves behind
    only that successor and the element that it replaced. The versions of a list belong to one thread.
    """

    __slots__ = ("_index", "_items", "_replaced", "_successor", "size", "type")
    _successor: TensorList
    _index: int
    _replaced: Array | None

    def __init__(self, type: ElementType, items: list[Any] | Array) -> None:
        """An array stands for the list of its rows."""
        self.type = type
        self.size = len(items)
        self._items: list[Any] | Array | None = items

    def get(self, index: int) -> Array | None:
        if not 0 <= index < self.size:
            raise self.out_of_range(index)
        items = self._items
        if type(items) is list:
            return items[index]  # type: ignore[no-any-return]
        if isinstance(items, np.ndarray):
            return items[index, ...]
        version = self
        for _ in range(_SHORT_WALK):
            if version._index == index:
                return version._replaced
            version = version._successor
            if version._items is not None:
                return version.get(index)
        return self.items()[index]  # type: ignore[no-any-return]

    def out_of_range(self, index: int) -> InvalidArgumentError:
        return InvalidArgumentError(f"index {index} is out of range for a list of {self.size} elements")

    def as_tensor(self) -> Array | None:
        """Return the tensor whose rows the list is, if it still has one."""
        return self._items if isinstance(self._items, np.ndarray) else None

    def items(self) -> list[Any]:
        """Return the elements, which the next change to this version will overwrite."""
        if self._items is None:
            self._items = self._rebuild()
        elif isinstance(self._items, np.ndarray):
            self._items = rows_of(self._items)
        return self._items

    def fetched(self) -> list[Any]:
        return self.items()

    def _rebuild(self) -> list[Array | None]:
        version, replaced = self, dict[int, Array | None]()
        while version._items is None:
            replaced.setdefault(version._index, version._replaced)
            version = version._successor
        items = version.items()[: self.size]
        items += [None] * (self.size - len(items))
        for index, item in replaced.items():
            if index < self.size:
                items[index] = item
        del self._successor, self._replaced
        return items

    def set(self, index: int, item: Array | None) -> TensorList:
        """Return the list with `item` at `index`, and longer if that is past the end."""
        items = self._items
        if type(items) is not list:
            items = self.items()
        if index >= self.size:
            if 0 <= self.type.limit <= index:
                raise InvalidArgumentError(f"the list is full: it may hold {self.type.limit} elements")
            items += [None] * (index + 1 - self.size)
        elif index < 0:
            raise self.out_of_range(index)
        self._items, self._index, self._replaced = None, index, items[index]
        items[index] = item
        successor = self._successor = TensorList(self.type, items)
        return successor

    def without_last(self) -> TensorList:
        shorter = self.set(self.size - 1, None)
        shorter.items().pop()
        shorter.size -= 1
        return shorter


def sequence_of(tensors: Iterable[Any]) -> TensorList:
    """Return a list whose items may have any shapes, as ONNX's do. Their dtype is checked as a graph is translated."""
    return TensorList(_ANY_ITEMS, list(tensors))


def from_feed(value: Any) -> Any:
    """Return what a user fed for a sequence or an optional, as kernels take it."""
    return Optional(None) if value is None else sequence_of(value) if isinstance(value, list | tuple) else value

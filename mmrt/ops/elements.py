"""What TensorLists and TensorArrays share: elements whose shape is known only in part, and joining and cutting them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.graph.node import Shape
from mmrt.ops import common
from mmrt.ops.registry import require

Sizes = tuple[int, ...] | None  # a size of -1 is unknown, and None is a shape of unknown rank


def show(shape: Sizes) -> str:
    return "of unknown rank" if shape is None else str(Shape(shape))


def is_known(shape: Sizes) -> bool:
    return shape is not None and -1 not in shape


def merged(shape: Sizes, others: Iterable[Sizes]) -> Sizes:
    """Return all that the shapes tell together."""
    for other in others:
        if shape is None:
            shape = other
        elif other is not None and other != shape:
            if len(other) != len(shape) or any(a != b and -1 not in (a, b) for a, b in zip(shape, other, strict=True)):
                raise InvalidArgumentError(f"the element shapes {show(shape)} and {show(other)} do not agree")
            shape = tuple(map(max, shape, other))
    return shape


def zeros(shape: Sizes, dtype: np.dtype[Any], *leading: int) -> Array:
    """Return what stands for elements that were never set."""
    if shape is None or not is_known(shape):
        raise InvalidArgumentError(f"no element is set, and their shape, {show(shape)}, is not fully known")
    return common.zeros((*leading, *shape), dtype)


def check_dtype(given: np.dtype[Any], held: np.dtype[Any]) -> None:
    if given != held:
        raise InvalidArgumentError(f"the elements have dtype {held}, not {given}")


class ElementType:
    """What a list or an array asks of its elements. `limit` is their greatest number, or -1."""

    __slots__ = ("_accepted", "dtype", "limit", "shape")

    def __init__(self, dtype: np.dtype[Any], shape: Sizes, limit: int = -1) -> None:
        self.dtype, self.shape, self.limit = dtype, shape, limit
        self._accepted = shape  # the last shape to pass the check, which a loop then need not repeat

    def check(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        if dtype is not self.dtype or shape != self._accepted:
            check_dtype(dtype, self.dtype)
            merged(self.shape, [shape])
            self._accepted = shape


def stacked(items: Sequence[Array | None], shape: Sizes, dtype: np.dtype[Any]) -> Array:
    present = [item for item in items if item is not None]
    shape = merged(shape, {item.shape for item in present})
    if not present:
        return zeros(shape, dtype, len(items))
    if len(present) < len(items):
        blank = zeros(shape, dtype)
        present = [blank if item is None else item for item in items]
    # np.array is several times faster than np.stack, but would keep strings of rank 0 as arrays.
    return np.stack(present) if dtype.hasobject else np.array(present, dtype)


def joined(items: Sequence[Array], row: Sizes, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return `items` concatenated, and the length of each. `row` is their shape after the first axis."""
    lengths = np.array([len(item) for item in items], np.int64)
    return np.concatenate(items) if items else zeros(row, dtype, 0), lengths


def row_shape(items: Iterable[Array], row: Sizes) -> Sizes:
    shapes = {item.shape for item in items}
    require(() not in shapes, "scalars cannot be concatenated")
    return merged(row, (shape[1:] for shape in shapes))


def rows_of(tensor: Array) -> list[Array]:
    return list(tensor) if tensor.ndim > 1 else [tensor[i, ...] for i in range(len(tensor))]


def scattered(tensor: Array, indices: Array) -> Iterable[tuple[int, Array]]:
    require(
        indices.ndim == 1 and tensor.shape[:1] == indices.shape,
        f"indices of shape {list(indices.shape)} do not give a place for each row of {list(tensor.shape)}",
    )
    return zip(indices.tolist(), rows_of(tensor), strict=True)


def pieces(tensor: Array, lengths: Array) -> list[Array]:
    require(
        lengths.ndim == 1 and lengths.min(initial=0) >= 0 and tensor.shape[:1] == (sum(lengths.tolist()),),
        f"the lengths {lengths} do not divide a tensor of shape {list(tensor.shape)}",
    )
    sizes = lengths.tolist()
    return [tensor[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]

"""TensorArrays, in which TensorFlow 1's loops keep their sequences.

The handle is the array itself, new in each execution. The flow carries nothing: it puts reads after writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.graph.node import Shape
from mmrt.ops.elements import (
    ElementType,
    check_dtype,
    is_known,
    joined,
    merged,
    pieces,
    row_shape,
    scattered,
    stacked,
    zeros,
)
from mmrt.ops.registry import NOTHING, Compute, op, plain_op, require

_CLEARED = object()


class TensorArray:
    """Elements that are each written at most once. `items` is None once it is closed."""

    __slots__ = ("clears", "dynamic", "items", "learns_shape", "type")

    def __init__(self, type: ElementType, size: int, dynamic: bool, clears: bool, learns_shape: bool) -> None:
        self.type, self.dynamic, self.clears, self.learns_shape = type, dynamic, clears, learns_shape
        self.items: list[Any] | None = [None] * size

    def open_items(self) -> list[Any]:
        if self.items is None:
            raise InvalidArgumentError("the TensorArray is closed")
        return self.items

    def narrow(self, shape: tuple[int, ...] | None) -> None:
        self.type = ElementType(self.type.dtype, merged(self.type.shape, [shape]))

    def write(self, index: int, value: Array) -> None:
        items = self.items or self.open_items()
        if self.dynamic and index >= len(items):
            items += [None] * (index + 1 - len(items))
        elif not 0 <= index < len(items):
            raise _out_of_range(index, items)
        self.type.check(value.dtype, value.shape)
        if self.learns_shape:
            self.narrow(value.shape)
            self.learns_shape = False
        if items[index] is not None:
            raise InvalidArgumentError(f"element {index} of the TensorArray has already been written or read")
        items[index] = value

    def write_all(self, values: Iterable[tuple[int, Array]]) -> None:
        for index, value in values:
            self.write(index, value)

    def read(self, index: int, dtype: np.dtype[Any]) -> Array:
        items = self.items or self.open_items()
        if not 0 <= index < len(items):
            raise _out_of_range(index, items)
        if dtype is not self.type.dtype:
            check_dtype(dtype, self.type.dtype)
        item: Array | None = items[index]
        if item is _CLEARED:
            raise InvalidArgumentError(
                f"element {index} of the TensorArray was read before, and clear_after_read is set"
            )
        if item is None:
            require(is_known(self.type.shape), f"element {index} was never written, and its shape is not fully known")
            item = zeros(self.type.shape, dtype)
        items[index] = _CLEARED if self.clears else item
        return item


def _out_of_range(index: int, items: list[Any]) -> InvalidArgumentError:
    return InvalidArgumentError(f"index {index} is out of range for a TensorArray of {len(items)} elements")


def _array_op(verb: str, returns: str) -> Callable[[Compute], Compute]:
    return plain_op(f"TensorArray{verb}V2", f"TensorArray{verb}V3", pure=False, returns=returns)


@op("TensorArrayV2", pure=False, returns="handle:resource")
@op("TensorArrayV3", pure=False, returns="handle:resource flow:float32")
def create(
    *,
    dtype: np.dtype[Any],
    element_shape: Shape | None = None,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> Compute:
    def compute(size: Array) -> tuple[TensorArray, Array]:
        require(size.ndim == 0 and size >= 0, f"{size.tolist()} is not a number of elements")
        kind = ElementType(dtype, element_shape)
        array = TensorArray(kind, int(size), dynamic_size, clear_after_read, identical_element_shapes)
        return array, np.zeros((), np.float32)

    return compute


@_array_op("Write", "float32")
def write(array: TensorArray, index: Array, value: Array, flow: Array) -> Array:
    array.write(index.item(), value)
    return flow


@_array_op("Scatter", "float32")
def scatter(array: TensorArray, indices: Array, value: Array, flow: Array) -> Array:
    array.write_all(scattered(value, indices))
    return flow


@_array_op("Split", "float32")
def split(array: TensorArray, value: Array, lengths: Array, flow: Array) -> Array:
    parts, size = pieces(value, lengths), len(array.open_items())
    require(len(parts) >= size, f"{len(parts)} pieces do not fill a TensorArray of {size} elements")
    array.write_all(enumerate(parts))
    return flow


@op("TensorArrayReadV2", "TensorArrayReadV3", pure=False, returns="dtype")
def read(*, dtype: np.dtype[Any]) -> Compute:
    return lambda array, index, flow: array.read(index.item(), dtype)


@_array_op("Gather", "dtype")
def gather(
    array: TensorArray, indices: Array, flow: Array, *, dtype: np.dtype[Any], element_shape: Shape | None = None
) -> Array:
    require(indices.ndim == 1, f"the indices have shape {list(indices.shape)}, but must be a vector")
    check_dtype(dtype, array.type.dtype)
    array.narrow(element_shape)
    return stacked([array.read(index, dtype) for index in indices.tolist()], array.type.shape, dtype)


@_array_op("Concat", "value:dtype lengths:int64")
def concat(
    array: TensorArray, flow: Array, *, dtype: np.dtype[Any], element_shape_except0: Shape | None = None
) -> tuple[Array, Array]:
    check_dtype(dtype, array.type.dtype)
    items = [array.read(index, dtype) for index in range(len(array.open_items()))]
    return joined(items, row_shape(items, element_shape_except0), dtype)


@_array_op("Size", "int32")
def size(array: TensorArray, flow: Array) -> Array:
    return np.array(len(array.open_items()), np.int32)


@_array_op("Close", NOTHING)
def close(array: TensorArray) -> tuple[()]:
    array.items = None
    return ()

"""TensorLists, in which TensorFlow 2's loops keep their sequences, and optionals."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.graph.node import Shape
from mmrt.ops import common
from mmrt.ops.common import check_indices, integers
from mmrt.ops.elements import (
    ElementType,
    Sizes,
    check_dtype,
    is_known,
    joined,
    merged,
    pieces,
    row_shape,
    scattered,
    show,
    stacked,
    zeros,
)
from mmrt.ops.registry import Compute, op, plain, plain_op, require
from mmrt.ops.variants import Optional, TensorList, Variant

_NO_LENGTHS = np.zeros(0, np.int64)


def _sizes(shape: Array) -> Sizes:
    sizes = tuple(integers(shape))
    require(
        min(sizes, default=0) >= -1 if shape.ndim == 1 else shape.ndim == 0 and sizes == (-1,),
        f"an element shape is a vector of sizes or the scalar -1, not {shape.tolist()}",
    )
    return sizes if shape.ndim else None


def _count(count: Array, least: int = 0) -> int:
    require(count.ndim == 0 and count >= least, f"{count.tolist()} is not a number of elements")
    return int(count)


def _element_shape(source: TensorList, dtype: np.dtype[Any], shape: Array) -> Sizes:
    """Check an op that reads `source`, and return what the two know of its elements' shape."""
    check_dtype(dtype, source.type.dtype)
    return merged(source.type.shape, [_sizes(shape)])


def _stack(items: list[Array | None], shape: Sizes, dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject and any(isinstance(item, Variant) for item in items):
        raise UnimplementedError("lists and optionals cannot be stacked into a tensor")
    return stacked(items, shape, dtype)


@op("EmptyTensorList", returns="variant")
def empty_tensor_list(*, element_dtype: np.dtype[Any]) -> Compute:
    return lambda shape, limit: TensorList(ElementType(element_dtype, _sizes(shape), _count(limit, -1)), [])


@op("TensorListReserve", returns="variant")
def reserve(*, element_dtype: np.dtype[Any]) -> Compute:
    return lambda shape, count: TensorList(ElementType(element_dtype, _sizes(shape)), [None] * _count(count))


def _type_of_rows(tensor: Array, shape: Array) -> ElementType:
    require(tensor.ndim, "a scalar has no rows to put in a list")
    kind = ElementType(tensor.dtype, _sizes(shape))
    kind.check(tensor.dtype, tensor.shape[1:])
    return kind


@plain_op("TensorListScatterIntoExistingList", returns="variant")
def _scatter_into(target: TensorList, tensor: Array, indices: Array) -> TensorList:
    check_dtype(tensor.dtype, target.type.dtype)
    for index, row in scattered(tensor, indices):
        target = target.set(index, row)
    return target


@plain_op("TensorListScatter", "TensorListScatterV2", returns="variant")
def _scatter(tensor: Array, indices: Array, shape: Array, count: Array | None = None) -> TensorList:
    size = -1 if count is None else _count(count, -1)
    if size >= 0:
        check_indices(indices, size)
    return _scatter_into(TensorList(_type_of_rows(tensor, shape), [None] * size), tensor, indices)


@plain_op("TensorListSplit", returns="variant")
def _split(tensor: Array, shape: Array, lengths: Array) -> TensorList:
    sizes = _sizes(shape)
    require(sizes != (), "a tensor cannot be split into scalars")
    row_shape([tensor], sizes and sizes[1:])
    return TensorList(ElementType(tensor.dtype, sizes), pieces(tensor, lengths))


@plain_op("TensorListResize", returns="variant")
def _resize(source: TensorList, count: Array) -> TensorList:
    size = _count(count)
    return source.set(size - 1, None) if size > source.size else TensorList(source.type, source.items()[:size])


@plain_op("TensorListPushBack", returns="variant")
def _push_back(target: TensorList, item: Array) -> TensorList:
    target.type.check(item.dtype, item.shape)
    return target.set(target.size, item)


plain("TensorListFromTensor", lambda tensor, shape: TensorList(_type_of_rows(tensor, shape), tensor), "variant")
plain("TensorListLength", lambda source: np.array(source.size, np.int32), "int32")


@op("TensorListElementShape", returns="shape_type")
def element_shape_of(*, shape_type: np.dtype[Any]) -> Compute:
    return lambda source: np.array(-1 if source.type.shape is None else source.type.shape, shape_type)


@op("TensorListSetItem", returns="variant")
def set_item(*, resize_if_index_out_of_bounds: bool = False) -> Compute:
    def compute(target: TensorList, index: Array, item: Array) -> TensorList:
        position = index.item()
        if position >= target.size and not resize_if_index_out_of_bounds:
            raise target.out_of_range(position)
        target.type.check(item.dtype, item.shape)
        return target.set(position, item)

    return compute


@op("TensorListGetItem", returns="element_dtype")
def get_item(*, element_dtype: np.dtype[Any]) -> Compute:
    def compute(source: TensorList, index: Array, shape: Array) -> Array:
        item = source.get(index.item())
        if item is not None and element_dtype == source.type.dtype:
            return item
        sizes = _element_shape(source, element_dtype, shape)
        if not is_known(sizes):
            sizes = merged(sizes, {other.shape for other in source.items() if other is not None})
        return zeros(sizes, element_dtype)

    return compute


@op("TensorListPopBack", returns="output_handle:variant tensor:element_dtype")
def pop_back(*, element_dtype: np.dtype[Any]) -> Compute:
    def compute(source: TensorList, shape: Array) -> tuple[TensorList, Array]:
        require(source.size, "the list is empty")
        item = source.get(source.size - 1)
        if item is None or element_dtype != source.type.dtype:
            item = zeros(_element_shape(source, element_dtype, shape), element_dtype)
        return source.without_last(), item

    return compute


@plain_op("TensorListStack", returns="element_dtype")
def stack(source: TensorList, shape: Array, *, element_dtype: np.dtype[Any], num_elements: int = -1) -> Array:
    require(num_elements in (-1, source.size), f"the list has {source.size} elements, not {num_elements}")
    sizes = _element_shape(source, element_dtype, shape)
    if source.size and (tensor := source.as_tensor()) is not None:
        merged(sizes, [tensor.shape[1:]])
        return tensor
    return _stack(source.items(), sizes, element_dtype)


@plain_op("TensorListGather", returns="element_dtype")
def gather(source: TensorList, indices: Array, shape: Array, *, element_dtype: np.dtype[Any]) -> Array:
    sizes = _element_shape(source, element_dtype, shape)
    return _stack([source.get(index) for index in common.items(indices)], sizes, element_dtype)


def _concat(source: TensorList, shape: Sizes, leading: Array) -> tuple[Array, Array]:
    """An element that is not set takes its length from `leading`, else from `shape`, else from all the others."""
    require(shape != (), "scalars cannot be concatenated")
    items, dtype = source.items(), source.type.dtype
    present = [item for item in items if item is not None]
    row = row_shape(present, shape and shape[1:])
    lengths = {len(item) for item in present}
    if shape and shape[0] >= 0:
        require(lengths <= {shape[0]}, f"the elements have lengths {sorted(lengths)}, but their shape is {show(shape)}")
        lengths = {shape[0]}
    given = common.items(leading)

    def blank(index: int) -> Array:
        require(index < len(given) or len(lengths) == 1, f"element {index} is not set, and its length is not known")
        return zeros(row, dtype, given[index] if index < len(given) else min(lengths))

    return joined([blank(index) if item is None else item for index, item in enumerate(items)], row, dtype)


@plain_op("TensorListConcat", returns="tensor:element_dtype lengths:int64")
def concat(
    source: TensorList, *, element_dtype: np.dtype[Any], element_shape: Shape | None = None
) -> tuple[Array, Array]:
    check_dtype(element_dtype, source.type.dtype)
    return _concat(source, element_shape and (-1, *element_shape[1:]), _NO_LENGTHS)


@op("TensorListConcatV2", returns="tensor:element_dtype lengths:int64")
def concat_v2(*, element_dtype: np.dtype[Any]) -> Compute:
    return lambda source, shape, leading: _concat(source, _element_shape(source, element_dtype, shape), leading)


@plain_op("TensorListConcatLists", returns="variant")
def concat_lists(a: TensorList, b: TensorList, *, element_dtype: np.dtype[Any]) -> TensorList:
    for source in (a, b):
        check_dtype(element_dtype, source.type.dtype)
    require(a.type.shape == b.type.shape, f"the element shapes {show(a.type.shape)} and {show(b.type.shape)} differ")
    return TensorList(a.type, a.items() + b.items())


plain("OptionalFromValue", lambda *values: Optional(values), "variant")
plain("OptionalNone", lambda: Optional(None), "variant")
plain("OptionalHasValue", lambda optional: np.array(optional.values is not None), "bool")


@plain_op("OptionalGetValue", returns="components:output_types")
def optional_get_value(
    optional: Optional, *, output_types: tuple[np.dtype[Any], ...], output_shapes: tuple[Shape | None, ...]
) -> tuple[Array, ...]:
    require(optional.values is not None, "the optional has no value")
    values = optional.values or ()
    require(len(values) == len(output_types), f"the optional has {len(values)} values, not {len(output_types)}")
    for value, dtype, shape in zip(values, output_types, output_shapes, strict=True):
        ElementType(dtype, shape).check(value.dtype, value.shape)
    return values

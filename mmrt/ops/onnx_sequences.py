"""ONNX's sequences, and what its loops need. A sequence is a TensorList whose items may have any shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.coercion import coerce
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.graph.node import Shape
from mmrt.ops.common import along, axis_of, items, zeros
from mmrt.ops.elements import stacked
from mmrt.ops.movement import split_into
from mmrt.ops.registry import plain, plain_op, require
from mmrt.ops.variants import Optional, TensorList, sequence_of

plain("onnx.Sequence", lambda *tensors: sequence_of(tensors), "variant")


@plain_op("onnx.FromPython", returns="variant")
def from_python(fed: Any, *, containers: tuple[str, ...], element_dtype: np.dtype[Any]) -> Any:
    """Check what a user fed for a sequence or an optional, and give its tensors their dtype."""

    def converted(value: Any, depth: int) -> Any:
        if depth == len(containers):
            return coerce(value, element_dtype, "a tensor in the feed")
        if containers[depth] == "optional":
            return Optional(None if value is None else (converted(value, depth + 1),))
        require(isinstance(value, list | tuple), f"a sequence is fed as a list, not as {type(value).__name__}")
        return sequence_of([converted(item, depth + 1) for item in value])

    return converted(fed.fetched() if isinstance(fed, Optional | TensorList) else fed, 0)


def _index(position: Array, size: int, last: int) -> int:
    index: int = position.item()
    if not -size <= index <= last:
        raise InvalidArgumentError(f"position {index} is out of range for a sequence of {size} tensors")
    return index + size if index < 0 else index


@plain_op("onnx.SequenceInsert", returns="variant")
def insert(sequence: TensorList, item: Array, position: Array | None = None) -> TensorList:
    size = sequence.size
    index = size if position is None else _index(position, size, size)
    if index == size:
        return sequence.set(size, item)
    return sequence_of([*sequence.items()[:index], item, *sequence.items()[index:]])


@plain_op("onnx.SequenceErase", returns="variant")
def erase(sequence: TensorList, position: Array) -> TensorList:
    index = _index(position, sequence.size, sequence.size - 1)
    if index == sequence.size - 1:
        return sequence.without_last()
    return sequence_of(sequence.items()[:index] + sequence.items()[index + 1 :])


@plain_op("onnx.SequenceAt", returns="dtype")
def at(sequence: TensorList, position: Array) -> Array | None:
    return sequence.get(_index(position, sequence.size, sequence.size - 1))


@plain_op("onnx.SplitToSequence", returns="variant")
def split(x: Array, sizes: Array | None = None, *, axis: int, keep_dims: bool) -> TensorList:
    """A scalar `sizes` is that of every part but perhaps the last."""
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis]
    if sizes is None and not keep_dims:
        return sequence_of(x[along(axis, index)] for index in range(length))
    if sizes is not None and sizes.ndim:
        require(sizes.min(initial=0) >= 0, f"the sizes {sizes} are negative")
        return sequence_of(split_into(x, items(sizes), axis))
    size = 1 if sizes is None else sizes.item()
    require(size > 0, f"it cannot split into parts of size {size}")
    return sequence_of(x[along(axis, slice(start, start + size))] for start in range(0, length, size))


@plain_op("onnx.Stack", returns="dtype")
def stack(sequence: TensorList, *, dtype: np.dtype[Any], axis: int, item_shape: Shape | None = None) -> Array:
    """`item_shape` serves only for an empty sequence, which is otherwise an error."""
    if sequence.size:
        whole = stacked(sequence.items(), None, dtype)
    elif item_shape is not None:
        whole = zeros((0, *item_shape), dtype)
    else:
        raise InvalidArgumentError("its sequence is empty")
    return np.moveaxis(whole, 0, axis_of(axis, whole.ndim)) if axis else whole


@plain_op("onnx.Concat", returns="dtype")
def concat(sequence: TensorList, *, axis: int) -> Array:
    require(sequence.size, "its sequence is empty")
    return np.concatenate(sequence.items(), axis_of(axis, sequence.items()[0].ndim))


@plain_op("onnx.CommonLength", returns="int64")
def common_length(*tensors: Array, axes: tuple[int, ...]) -> Array:
    """Give the size that each tensor has along its axis in `axes`."""
    lengths = [x.shape[axis_of(axis, x.ndim)] for x, axis in zip(tensors, axes, strict=True)]
    require(len(set(lengths)) == 1, f"its inputs have the lengths {lengths}, which differ")
    return np.array(lengths[0], np.int64)

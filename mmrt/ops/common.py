"""Checks and conversions that several families of ops share."""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def axis_of(axis: Array | int, rank: int) -> int:
    """Return an axis, given as a number or a tensor of one element, counted from the front."""
    number = axis if isinstance(axis, int) else int(axis.item())
    if not -rank <= number < rank:
        raise InvalidArgumentError(f"axis {number} is out of range for rank {rank}")
    return number % rank


def integers(tensor: Array) -> list[int]:
    return tensor.reshape(-1).tolist()


def check_indices(indices: Array, size: int) -> None:
    """Refuse the negative indices that NumPy would wrap, and those past the end."""
    if indices.size and not 0 <= indices.min() <= indices.max() < size:
        bad = indices[(indices < 0) | (indices >= size)].flat[0]
        raise InvalidArgumentError(f"index {bad} is not in [0, {size})")


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def widen(x: Array) -> Array:
    """Return 16-bit floats as float32, in which TensorFlow accumulates them."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 and x.dtype.kind in "fV" else x


def narrow(result: Array, like: Array) -> Array:
    return np.asarray(result).astype(like.dtype, copy=False)


def truncating_divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # type: ignore[no-any-return]


def reduction_axes(axis: Array, rank: int) -> tuple[int, ...]:
    axes = sorted(axis_of(each, rank) for each in integers(axis))
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"an axis is repeated in {integers(axis)}")
    return tuple(axes)

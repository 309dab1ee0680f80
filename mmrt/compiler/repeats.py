"""Arithmetic on shapes that keeps a large tensor's repeats as strides of 0.

Keras starts attention's mask as ones in the shape of the scores. Written out, it would take as much memory as they do.
"""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import integers
from mmrt.ops.registry import Compute

_LARGE = 1 << 14  # elements, below which a contiguous array is quicker to read
_BROADCASTING = frozenset(
    "Cast OnesLike ZerosLike LogicalAnd LogicalOr LogicalNot Add AddV2 Sub Mul Minimum Maximum SelectV2".split()  # noqa: SIM905
)


def keeping_repeats(op: str, compute: Compute) -> Compute:
    """Return a function that gives what the kernel `compute` does, perhaps as a broadcast view."""

    def fill(dims: Array, value: Array) -> Array:
        shape = integers(dims)
        is_large = math.prod(shape) >= _LARGE
        return np.broadcast_to(compute(np.ones_like(dims), value), shape) if is_large else compute(dims, value)

    def elementwise(*arrays: Array) -> Array:
        if not any(array.size >= _LARGE and 0 in array.strides for array in arrays):
            return compute(*arrays)  # type: ignore[no-any-return]
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        return np.broadcast_to(compute(*map(without_repeats, arrays)), shape)

    return fill if op == "Fill" else elementwise if op in _BROADCASTING else compute


def without_repeats(array: Array) -> Array:
    """Return the array that `array` is a broadcast view of."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]

"""What the ops on sparse tensors share. Each is a matrix of indices, a value for each of its rows, and a shape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import check_indices, integers
from mmrt.ops.registry import require

Sparse = tuple[Array, Array, Array]

PARTS = "output_indices:int64 output_values:T output_shape:int64"


def sizes_of(indices: Array, values: Array, shape: Array) -> list[int]:
    """Return a sparse tensor's shape, having checked that its parts fit each other."""
    if values.ndim != 1 or shape.ndim != 1 or indices.shape != (len(values), len(shape)):
        shapes = f"{list(indices.shape)}, {list(values.shape)} and {list(shape.shape)}"
        raise InvalidArgumentError(f"indices, values and a shape of shapes {shapes} are not a sparse tensor")
    sizes = integers(shape)
    require(min(sizes, default=0) >= 0, f"a sparse tensor cannot have the shape {sizes}")
    for axis, size in zip(indices.T, sizes, strict=True):
        check_indices(axis, size)
    return sizes


def row_major_order(indices: Array) -> Array:
    """Return the stable order of indices. Their positions in the dense tensor might overflow."""
    return np.lexsort(indices.T[::-1]) if indices.size else np.arange(len(indices))


def distinct(indices: Array) -> tuple[Array, Array]:
    """Return the distinct indices in row-major order, and the position among those of each that was given."""
    ordered = indices[order := row_major_order(indices)]
    is_new, positions = np.ones(len(indices), bool), np.empty(len(indices), np.int64)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(1)
    positions[order] = is_new.cumsum() - 1
    return ordered[is_new], positions


def check_order(indices: Array) -> None:
    require((distinct(indices)[1] == np.arange(len(indices))).all(), "its indices are repeated or out of order")


def by_part(tensors: Sequence[Sequence[Array]]) -> list[Array]:
    """Order outputs as TensorFlow does: the first part of every tensor, then the second of every one, and so on."""
    return [part for same in zip(*tensors, strict=True) for part in same]

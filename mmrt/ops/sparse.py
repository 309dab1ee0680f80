"""Sparse tensors, as parsed features and their embeddings use them."""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import check_indices, integers, narrow, widen
from mmrt.ops.registry import Compute, op, plain, require


def _flat(indices: Array, shape: list[int]) -> Array:
    """Return the row-major position of each row of `indices`."""
    require(indices.ndim == 2 and indices.shape[1] == len(shape), f"its indices do not fit the shape {shape}")
    flat = np.zeros(len(indices), np.int64)
    for axis, size in zip(indices.T, shape, strict=True):
        check_indices(axis, size)
        flat = flat * size + axis
    return flat


@op("SparseToDense")
def sparse_to_dense(*, validate_indices: bool = True) -> Compute:
    def compute(indices: Array, shape: Array, values: Array, default: Array) -> Array:
        at = _flat(indices if indices.ndim > 1 else indices.reshape(-1, 1), integers(shape))
        require(values.shape in ((), at.shape) and default.ndim == 0, "its values do not fit its indices")
        require(not validate_indices or (at[1:] > at[:-1]).all(), "its indices are repeated or out of order")
        dense = np.full(integers(shape), default, values.dtype)
        dense.reshape(-1)[at] = values
        return dense

    return compute


def _reshape(indices: Array, shape: Array, new_shape: Array) -> tuple[Array, Array]:
    sizes, total = integers(new_shape), math.prod(integers(shape))
    if -1 in sizes and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = total // known
    require(min(sizes, default=0) >= 0 and math.prod(sizes) == total, f"cannot reshape {shape} to {new_shape}")
    at, moved = _flat(indices, integers(shape)), np.empty((len(indices), len(sizes)), np.int64)
    for axis in reversed(range(len(sizes))):
        at, moved[:, axis] = np.divmod(at, sizes[axis])
    return moved, np.array(sizes, np.int64)


def _fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> tuple[Array, ...]:
    require(indices.shape == (values.size, shape.size) and shape.size, "its indices do not fit its values and shape")
    check_indices(indices[:, 0], shape.item(0))
    empty = np.bincount(indices[:, 0], minlength=shape.item(0)) == 0
    added = np.zeros((empty.sum(), shape.size), np.int64)
    added[:, 0] = np.flatnonzero(empty)
    filled = np.concatenate((indices, added))
    order = filled[:, 0].argsort(kind="stable")
    return filled[order], np.append(values, default.repeat(len(added)))[order], empty, order.argsort()[: len(values)]


plain("SparseReshape", _reshape, "output_indices:int64 output_shape:int64")
plain(
    "SparseFillEmptyRows",
    _fill_empty_rows,
    "output_indices:int64 output_values:T empty_row_indicator:bool reverse_index_map:int64",
)


def _define_segment_sum(name: str, power: float) -> None:
    """Define sums of chosen rows, each divided by its number of rows to some power."""

    def compute(data: Array, indices: Array, segments: Array, count: Array | None = None) -> Array:
        require(indices.ndim == 1 and indices.shape == segments.shape, "it needs a segment for each index")
        require((segments[1:] >= segments[:-1]).all(), "its segment ids must not fall")
        total = int(segments.max(initial=-1)) + 1 if count is None else count.item()
        check_indices(indices, len(data))
        check_indices(segments, total)
        used, starts, sizes = np.unique(segments, return_index=True, return_counts=True)
        sums = np.add.reduceat(widen(data[indices]), starts)
        result = np.zeros((total, *data.shape[1:]), data.dtype)
        result[used] = narrow((sums.T / sizes**power).T if power else sums, data)
        return result

    def factory(*, sparse_gradient: bool = False) -> Compute:
        return compute

    op(f"SparseSegment{name}", f"SparseSegment{name}WithNumSegments")(factory)


_define_segment_sum("Sum", 0)
_define_segment_sum("Mean", 1)
_define_segment_sum("SqrtN", 0.5)

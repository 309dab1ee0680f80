"""Sparse tensors: making them dense, and moving their values."""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._coordinates import PARTS, Sparse, by_part, row_major_order, sizes_of
from mmrt.ops.common import axis_of, check_indices, integers
from mmrt.ops.registry import plain_op, require


def _flat(indices: Array, shape: list[int]) -> Array:
    """Return the row-major position of each row of `indices`."""
    require(indices.ndim == 2 and indices.shape[1] == len(shape), f"its indices do not fit the shape {shape}")
    flat = np.zeros(len(indices), np.int64)
    for axis, size in zip(indices.T, shape, strict=True):
        check_indices(axis, size)
        flat = flat * size + axis
    return flat


@plain_op("SparseToDense")
def sparse_to_dense(
    indices: Array, shape: Array, values: Array, default: Array, *, validate_indices: bool = True
) -> Array:
    at = _flat(indices if indices.ndim > 1 else indices.reshape(-1, 1), integers(shape))
    require(values.shape in ((), at.shape) and default.ndim == 0, "its values do not fit its indices")
    require(not validate_indices or (at[1:] > at[:-1]).all(), "its indices are repeated or out of order")
    dense = np.full(integers(shape), default, values.dtype)
    dense.reshape(-1)[at] = values
    return dense


@plain_op("SparseReshape", returns="output_indices:int64 output_shape:int64")
def _reshape(indices: Array, shape: Array, new_shape: Array) -> tuple[Array, Array]:
    sizes, total = integers(new_shape), math.prod(integers(shape))
    if -1 in sizes and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = total // known
    require(min(sizes, default=0) >= 0 and math.prod(sizes) == total, f"cannot reshape {shape} to {new_shape}")
    at, moved = _flat(indices, integers(shape)), np.empty((len(indices), len(sizes)), np.int64)
    for axis in reversed(range(len(sizes))):
        at, moved[:, axis] = np.divmod(at, sizes[axis])
    return moved, np.array(sizes, np.int64)


_FILLED = "output_values:T empty_row_indicator:bool reverse_index_map:int64"


@plain_op("SparseFillEmptyRows", returns=f"output_indices:int64 {_FILLED}")
def _fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> tuple[Array, ...]:
    require(indices.shape == (values.size, shape.size) and shape.size, "its indices do not fit its values and shape")
    check_indices(indices[:, 0], shape.item(0))
    empty = np.bincount(indices[:, 0], minlength=shape.item(0)) == 0
    added = np.zeros((empty.sum(), shape.size), np.int64)
    added[:, 0] = np.flatnonzero(empty)
    filled = np.concatenate((indices, added))
    order = filled[:, 0].argsort(kind="stable")
    return filled[order], np.append(values, default.repeat(len(added)))[order], empty, order.argsort()[: len(values)]


@plain_op("RaggedFillEmptyRows", returns=f"output_value_rowids:int64 {_FILLED}")
def _fill_empty_ragged_rows(rows: Array, values: Array, count: Array, default: Array) -> tuple[Array, ...]:
    indices, *others = _fill_empty_rows(rows.reshape(-1, 1), values, count.reshape(1), default)
    return indices[:, 0], *others


@plain_op("SparseReorder", returns="output_indices:int64 output_values:T")
def _reorder(indices: Array, values: Array, shape: Array) -> tuple[Array, Array]:
    sizes_of(indices, values, shape)
    order = row_major_order(indices)
    return indices[order], values[order]


@plain_op("SparseConcat", returns=PARTS)
def sparse_concat(*inputs: Array, concat_dim: int, N: int) -> Sparse:
    """Its inputs are N indices, N values and N shapes."""
    shapes = [sizes_of(*inputs[which::N]) for which in range(N)]
    axis, total = axis_of(concat_dim, len(shapes[0])), 0
    moved = [indices.copy() for indices in inputs[:N]]
    for indices, sizes in zip(moved, shapes, strict=True):
        indices[:, axis] += total
        total, sizes[axis] = total + sizes[axis], 0
    require(all(sizes == shapes[0] for sizes in shapes), f"its inputs may differ only along axis {axis}")
    shape = np.array([*shapes[0][:axis], total, *shapes[0][axis + 1 :]], np.int64)
    return *_reorder(np.concatenate(moved), np.concatenate(inputs[N : 2 * N]), shape), shape


@plain_op("SparseSlice", returns=PARTS)
def _slice(indices: Array, values: Array, shape: Array, start: Array, size: Array) -> Sparse:
    sizes_of(indices, values, shape)
    require(start.shape == size.shape == shape.shape, "start and size must each have an element for every axis")
    require((start >= 0).all() and (size >= 0).all(), "start and size must not be negative")
    moved = indices - start
    kept = ((moved >= 0) & (moved < size)).all(1)
    return moved[kept], values[kept], np.minimum(size, np.maximum(shape - start, 0))


@plain_op("SparseSplit", returns=" ".join(f"{part}*num_split" for part in PARTS.split()))
def sparse_split(split_dim: Array, indices: Array, values: Array, shape: Array, *, num_split: int) -> list[Array]:
    sizes = sizes_of(indices, values, shape)
    axis, start, size, parts = axis_of(split_dim, len(sizes)), np.zeros_like(shape), shape.copy(), []
    require(1 <= num_split <= sizes[axis], f"cannot split {sizes[axis]} into {num_split} parts")
    for part in range(num_split):
        size[axis] = sizes[axis] // num_split + (part < sizes[axis] % num_split)
        parts.append(_slice(indices, values, shape, start, size))
        start[axis] += size[axis]
    return by_part(parts)

"""Arithmetic on sparse tensors. As in TensorFlow, a reduction sees only the values that are present."""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._coordinates import PARTS, Sparse, distinct, row_major_order, sizes_of
from mmrt.ops.common import axis_of, conjugate, integers, is_integer, narrow, truncating_divide, widen
from mmrt.ops.registry import Compute, plain, plain_op, require
from mmrt.ops.scatter import combine_rows

_TERMS = 1 << 18  # elements of a product's terms that are held at once


def _aligned(*inputs: Array) -> tuple[Array, Array, Array, Array]:
    """Return the indices of either of two sparse tensors, the values of each there, and where both have one."""
    a, b = inputs[:3], inputs[3:]
    require(sizes_of(*a) == sizes_of(*b), f"its inputs have the shapes {a[2].tolist()} and {b[2].tolist()}")
    indices, positions = distinct(np.concatenate((a[0], b[0])))
    values = np.zeros((2, len(indices)), a[1].dtype)
    np.add.at(values[0], positions[: len(a[1])], a[1])
    np.add.at(values[1], positions[len(a[1]) :], b[1])
    return indices, values[0], values[1], np.bincount(positions) > 1


@plain_op("SparseAdd", returns=PARTS.replace("output", "sum"))
def _add(*inputs: Array) -> Sparse:
    """The last input is the size below which a sum of two values is left out."""
    indices, a, b, in_both = _aligned(*inputs[:-1])
    total = a + b
    kept = ~(in_both & (abs(total) < inputs[-1]))
    return indices[kept], total[kept], inputs[2]


def _extreme(pick: np.ufunc) -> Compute:
    def compute(*inputs: Array) -> tuple[Array, Array]:
        indices, a, b, _ = _aligned(*inputs)
        return indices, pick(a, b)

    return compute


@plain_op("SparseTensorDenseAdd")
def _add_to_dense(indices: Array, values: Array, shape: Array, dense: Array) -> Array:
    sizes = sizes_of(indices, values, shape)
    require(tuple(sizes) == dense.shape, f"its inputs have the shapes {sizes} and {list(dense.shape)}")
    np.add.at(total := dense.copy(), tuple(indices.T), values)
    return total


def _with_dense(combine: Compute) -> Compute:
    def compute(indices: Array, values: Array, shape: Array, dense: Array) -> Array:
        sizes = sizes_of(indices, values, shape)
        lacking = len(sizes) - dense.ndim
        require(
            lacking >= 0 and all(size in (1, full) for size, full in zip(dense.shape, sizes[lacking:], strict=True)),
            f"a dense tensor of shape {list(dense.shape)} does not broadcast to {sizes}",
        )
        places = indices[:, lacking:] * (np.array(dense.shape) != 1)
        return combine(values, dense[(*places.T, ...)])  # type: ignore[no-any-return]

    return compute


def _divide(a: Array, b: Array) -> Array:
    if not is_integer(a):
        return a / b
    require(b.all(), "it divides an integer by zero")
    return truncating_divide(a, b)


plain("SparseSparseMaximum", _extreme(np.maximum), "output_indices:int64 output_values:T")
plain("SparseSparseMinimum", _extreme(np.minimum), "output_indices:int64 output_values:T")
plain("SparseDenseCwiseAdd", _with_dense(np.add))
plain("SparseDenseCwiseMul", _with_dense(np.multiply))
plain("SparseDenseCwiseDiv", _with_dense(_divide))


def _by_group(combine: np.ufunc, values: Array, groups: Array) -> Array:
    """Reduce the values of each group. Groups are numbered from 0, and none is empty."""
    counts = np.bincount(groups)
    return combine.reduceat(values[groups.argsort(kind="stable")], counts.cumsum() - counts, 0, values.dtype)


def _reduction(name: str, combine: np.ufunc) -> None:
    @plain_op(f"{name}Sparse", returns=PARTS)
    def to_sparse(indices: Array, values: Array, shape: Array, axes: Array, *, keep_dims: bool = False) -> Sparse:
        stays = np.ones(len(sizes_of(indices, values, shape)), bool)
        stays[[axis_of(axis, len(stays)) for axis in integers(axes)]] = False
        places, groups = distinct(indices * stays if keep_dims else indices[:, stays])
        totals = narrow(_by_group(combine, widen(values), groups), values)
        return places, totals, np.where(stays, shape, 1) if keep_dims else shape[stays]

    @plain_op(name)
    def to_dense(*inputs: Array, keep_dims: bool = False) -> Array:
        indices, totals, shape = to_sparse(*inputs, keep_dims=keep_dims)
        dense = np.zeros(shape, totals.dtype)
        dense[None][(np.zeros(len(totals), np.intp), *indices.T)] = totals  # the added axis serves rank 0
        return dense


_reduction("SparseReduceSum", np.add)
_reduction("SparseReduceMax", np.maximum)


@plain_op("SparseSoftmax")
def _softmax(indices: Array, values: Array, shape: Array) -> Array:
    """As in TensorFlow, the results are in row-major order, whatever that of the input."""
    require(len(sizes_of(indices, values, shape)) >= 2, "its input must have rank 2 or more")
    order = row_major_order(indices)
    logits, (_, rows) = widen(values[order]), distinct(indices[order, :-1])
    powers = np.exp(logits - _by_group(np.maximum, logits, rows)[rows])
    return narrow(powers / _by_group(np.add, powers, rows)[rows], values)


@plain_op("SparseTensorDenseMatMul")
def sparse_dense_mat_mul(
    indices: Array, values: Array, shape: Array, dense: Array, *, adjoint_a: bool = False, adjoint_b: bool = False
) -> Array:
    sizes, factors, b = sizes_of(indices, values, shape), widen(values), widen(dense)
    if adjoint_a:
        sizes, indices, factors = sizes[::-1], indices[:, ::-1], conjugate(factors)
    b = conjugate(b.T) if adjoint_b else b
    require(
        len(sizes) == b.ndim == 2 and sizes[1] == len(b),
        f"cannot multiply matrices of shapes {sizes} and {list(b.shape)}",
    )
    product, step = np.zeros((sizes[0], b.shape[1]), b.dtype), _TERMS // (b.shape[1] + 1) + 1
    for start in range(0, len(factors), step):
        rows, columns = indices[start : start + step].T
        combine_rows(product, rows, factors[start : start + step, None] * b[columns], np.add)
    return narrow(product, values)

"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.ops.common import conjugate, narrow, widen
from mmrt.ops.registry import Compute, op, plain, require

_SMALL_EINSUM = 1 << 14  # products up to which the search for a BLAS call costs more than it saves


def _product(a: Array, b: Array) -> Array:
    if a.shape[-1] != b.shape[-2]:
        raise InvalidArgumentError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    return narrow(widen(a) @ widen(b), a)


@op("MatMul")
def mat_mul(*, transpose_a: bool = False, transpose_b: bool = False) -> Compute:
    def compute(a: Array, b: Array) -> Array:
        require(a.ndim == b.ndim == 2, f"it needs two matrices, not shapes {list(a.shape)} and {list(b.shape)}")
        return _product(a.T if transpose_a else a, b.T if transpose_b else b)

    return compute


@op("BatchMatMul", "BatchMatMulV2")
def batch_mat_mul(*, adj_x: bool = False, adj_y: bool = False) -> Compute:
    def compute(a: Array, b: Array) -> Array:
        require(min(a.ndim, b.ndim) >= 2, f"it needs rank 2 or more, not shapes {list(a.shape)} and {list(b.shape)}")
        return _product(conjugate(a.swapaxes(-1, -2)) if adj_x else a, conjugate(b.swapaxes(-1, -2)) if adj_y else b)

    return compute


@op("BatchMatMulV3", returns="Tout")
def batch_mat_mul_v3(*, Tout: np.dtype[Any], adj_x: bool = False, adj_y: bool = False) -> Compute:
    product = batch_mat_mul(adj_x=adj_x, adj_y=adj_y)
    return lambda a, b: product(a.astype(Tout, copy=False), b.astype(Tout, copy=False))


@op("SparseMatMul", returns="float32")
def sparse_mat_mul(
    *, transpose_a: bool = False, transpose_b: bool = False, a_is_sparse: bool = False, b_is_sparse: bool = False
) -> Compute:
    """Both matrices are dense. The attributes only hint that they hold many zeros."""
    product = mat_mul(transpose_a=transpose_a, transpose_b=transpose_b)
    return lambda a, b: product(widen(a), widen(b))


@op("Einsum")
def einsum(*, equation: str) -> Compute:
    labels = equation.partition("->")[2].replace("...", "")
    if len(set(labels)) < len(labels):
        raise UnimplementedError(f"its equation {equation!r} repeats a label of the output, which is not handled")

    def compute(*xs: Array) -> Array:
        is_large = len(xs) > 1 and xs[0].size * xs[1].size > _SMALL_EINSUM
        return narrow(np.einsum(equation, *map(widen, xs), optimize=is_large), xs[0])

    return compute


def _cross(a: Array, b: Array) -> Array:
    require(a.shape == b.shape and a.shape[-1:] == (3,), "its inputs must have one shape, which ends with 3")
    following, preceding = (..., [1, 2, 0]), (..., [2, 0, 1])
    return a[following] * b[preceding] - a[preceding] * b[following]  # type: ignore[no-any-return]


plain("Cross", _cross)

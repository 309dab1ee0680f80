"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.ops.common import conjugate, narrow, taking_vectors, widen
from mmrt.ops.registry import Compute, Rewrite, op, plain_op, require

_SMALL_EINSUM = 1 << 14  # products up to which the search for a BLAS call costs more than it saves


@op("_MatMul")
def product(
    *,
    transpose_a: bool,
    transpose_b: bool,
    adjoint: bool = False,
    batched: bool = False,
    vectors: bool = False,
    dtype: Any = None,
) -> Compute:
    """With `adjoint`, a transposition also conjugates. Given a `dtype`, both inputs are first cast to it.

    With `vectors`, either input may have rank 1, as in NumPy.
    """

    def operand(x: Array, transpose: bool) -> Array:
        x = x if dtype is None else x.astype(dtype, copy=False)
        x = conjugate(x) if transpose and adjoint else x
        return x.swapaxes(-1, -2) if transpose else x

    def compute(a: Array, b: Array) -> Array:
        if not (min(a.ndim, b.ndim) >= 2 if batched else a.ndim == b.ndim == 2):
            wanted = "rank 2 or more" if batched else "two matrices"
            raise InvalidArgumentError(f"it needs {wanted}, not shapes {list(a.shape)} and {list(b.shape)}")
        a, b = operand(a, transpose_a), operand(b, transpose_b)
        if a.shape[-1] != b.shape[-2]:
            raise InvalidArgumentError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
        return narrow(widen(a) @ widen(b), a)

    return taking_vectors(compute, transpose_a) if vectors else compute


@op("MatMul")
def mat_mul(*, transpose_a: bool = False, transpose_b: bool = False) -> Compute:
    return Rewrite("_MatMul", transpose_a=transpose_a, transpose_b=transpose_b)


@op("BatchMatMul", "BatchMatMulV2")
@op("BatchMatMulV3", returns="Tout")
def batch_mat_mul(*, adj_x: bool = False, adj_y: bool = False, Tout: Any = None) -> Compute:
    cast = {} if Tout is None else {"dtype": dtypes.lookup(Tout)}
    return Rewrite("_MatMul", transpose_a=adj_x, transpose_b=adj_y, adjoint=True, batched=True, **cast)


@op("SparseMatMul", returns="float32")
def sparse_mat_mul(
    *, transpose_a: bool = False, transpose_b: bool = False, a_is_sparse: bool = False, b_is_sparse: bool = False
) -> Compute:
    """Both matrices are dense. The attributes only hint that they hold many zeros."""
    return Rewrite("_MatMul", transpose_a=transpose_a, transpose_b=transpose_b, dtype=dtypes.FLOAT32)


@op("Einsum")
def einsum(*, equation: str) -> Compute:
    labels = equation.partition("->")[2].replace("...", "")
    if len(set(labels)) < len(labels):
        raise UnimplementedError(f"its equation {equation!r} repeats a label of the output, which is not handled")

    def compute(*xs: Array) -> Array:
        is_large = len(xs) > 1 and xs[0].size * xs[1].size > _SMALL_EINSUM
        return narrow(np.einsum(equation, *map(widen, xs), optimize=is_large), xs[0])

    return compute


@plain_op("Cross")
def _cross(a: Array, b: Array) -> Array:
    require(a.shape == b.shape and a.shape[-1:] == (3,), "its inputs must have one shape, which ends with 3")
    following, preceding = (..., [1, 2, 0]), (..., [2, 0, 1])
    return a[following] * b[preceding] - a[preceding] * b[following]  # type: ignore[no-any-return]

"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import narrow, widen
from mmrt.ops.registry import Compute, op, require


def _product(a: Array, b: Array) -> Array:
    require(a.shape[-1] == b.shape[-2], f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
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
        return _product(a.swapaxes(-1, -2).conj() if adj_x else a, b.swapaxes(-1, -2).conj() if adj_y else b)

    return compute


@op("BatchMatMulV3", returns="Tout")
def batch_mat_mul_v3(*, Tout: np.dtype[Any], adj_x: bool = False, adj_y: bool = False) -> Compute:
    product = batch_mat_mul(adj_x=adj_x, adj_y=adj_y)
    return lambda a, b: product(a.astype(Tout, copy=False), b.astype(Tout, copy=False))


@op("Einsum")
def einsum(*, equation: str) -> Compute:
    return lambda *xs: narrow(np.einsum(equation, *map(widen, xs), optimize=True), xs[0])

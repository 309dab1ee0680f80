"""Ops that pick elements by index or by condition."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of, check_indices
from mmrt.ops.registry import Compute, op, plain, require


def _gather(params: Array, indices: Array, axis: int, batch_dims: int) -> Array:
    check_indices(indices, params.shape[axis])
    if not batch_dims:
        return params.take(indices.reshape(-1), axis).reshape(
            params.shape[:axis] + indices.shape + params.shape[axis + 1 :]
        )
    batch, picked = params.shape[:batch_dims], indices.shape[batch_dims:]
    require(batch_dims <= axis and indices.shape[:batch_dims] == batch, "params and indices differ in their batch")
    outer, inner = params.shape[batch_dims:axis], params.shape[axis + 1 :]
    flat = params.reshape(math.prod(batch), math.prod(outer), params.shape[axis], math.prod(inner))
    taken = np.take_along_axis(flat, indices.reshape(len(flat), 1, math.prod(picked), 1), 2)
    return taken.reshape(batch + outer + picked + inner)


@op("Gather")
def gather(*, validate_indices: bool = True) -> Compute:  # TensorFlow validates whatever this says
    return lambda params, indices: _gather(params, indices, axis_of(0, params.ndim), 0)


@op("GatherV2")
def gather_v2(*, batch_dims: int = 0) -> Compute:
    def compute(params: Array, indices: Array, axis: Array) -> Array:
        batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
        return _gather(params, indices, axis_of(axis, params.ndim), batch)

    return compute


@op("GatherNd")
def gather_nd(*, bad_indices_policy: str = "") -> Compute:
    require(bad_indices_policy in ("", "DEFAULT", "ERROR"), f"bad_indices_policy {bad_indices_policy} is not handled")

    def compute(params: Array, indices: Array) -> Array:
        depth = indices.shape[-1]
        require(depth <= params.ndim, f"indices of depth {depth} do not suit rank {params.ndim}")
        for axis in range(depth):
            check_indices(indices[..., axis], params.shape[axis])
        key: list[Any] = [indices[..., axis] for axis in range(depth)]
        return np.broadcast_to(params[(*key, ...)], indices.shape[:-1] + params.shape[depth:])

    return compute


@op("OneHot")
def one_hot(*, axis: int = -1) -> Compute:
    def compute(indices: Array, depth: Array, on: Array, off: Array) -> Array:
        require(depth >= 0, f"depth {depth} is negative")
        hot = indices[..., None] == np.arange(depth.item())
        return np.where(np.moveaxis(hot, -1, axis_of(axis, hot.ndim)), on, off)

    return compute


def _select(condition: Array, a: Array, b: Array) -> Array:
    require(a.shape == b.shape, f"the branches have shapes {list(a.shape)} and {list(b.shape)}")
    require(condition.shape in ((), a.shape[:1], a.shape), f"a condition of {list(condition.shape)} does not fit")
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


plain("Select", _select)
plain("SelectV2", np.where)
plain("Where", lambda condition: np.argwhere(condition).astype(np.int64), "int64")


@op("TopKV2", returns="values:T indices:index_type")
def top_k(*, sorted: bool = True, index_type: Any = np.int32) -> Compute:
    def compute(x: Array, k: Array) -> tuple[Array, Array]:
        n = x.shape[-1]
        require(0 <= k <= n, f"k is {k}, but the last axis has {n} elements")
        # Ascending over the reversed axis, then reversed: descending, with the lower index first among equals.
        order = n - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1][..., : k.item()]
        return np.take_along_axis(x, order, -1), order.astype(index_type)

    return compute


def _band_part(x: Array, lower: Array, upper: Array) -> Array:
    below = np.arange(x.shape[-2])[:, None] - np.arange(x.shape[-1])
    return np.where(((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper)), x, np.zeros((), x.dtype))


plain("MatrixBandPart", _band_part)

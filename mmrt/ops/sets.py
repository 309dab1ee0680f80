"""Ops that treat a vector as a set, and keep its elements in the order in which they first occur."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of, widen
from mmrt.ops.registry import Compute, op, require

_QUICK_HASH = 200  # elements up to which hashing in Python is quicker than sorting in NumPy


def _first_equal(x: Array) -> Array:
    """Return, for each row, the position of the first that equals it. NaN equals nothing."""
    if x.ndim == 1 and len(x) > _QUICK_HASH and not x.dtype.hasobject:
        order = x.argsort()
        ordered = x[order]
        is_new = np.concatenate(([True], ordered[1:] != ordered[:-1]))
        firsts = np.empty(len(x), np.intp)
        firsts[order] = np.minimum.reduceat(order, is_new.nonzero()[0])[is_new.cumsum() - 1]
        return firsts
    keys = x.tolist() if x.ndim == 1 else map(tuple, x.reshape(len(x), math.prod(x.shape[1:])).tolist())
    seen: dict[Any, int] = {}
    return np.fromiter(map(seen.setdefault, keys, range(len(x))), np.intp, len(x))


@op("Unique", "UniqueV2", returns="y:T idx:out_idx")
def unique(*, out_idx: Any = np.int32) -> Compute:
    def compute(x: Array, axis: Array | None = None) -> tuple[Array, Array]:
        if axis is None or not axis.size:
            require(x.ndim == 1, "without an axis, its input must be a vector")
            at = 0
        else:
            at = axis_of(axis, x.ndim)
        keys = widen(x)
        if keys is not x and x.ndim == 1:  # TensorFlow hashes the bits of 16-bit floats, which sets -0 apart from 0
            keys = np.where(keys == keys, x.view(np.uint16), keys)
        firsts = _first_equal(keys.swapaxes(0, at))
        kept = (firsts == np.arange(len(firsts))).nonzero()[0]
        numbers = np.empty(len(firsts), out_idx)
        numbers[kept] = np.arange(len(kept))
        return x.take(kept, at), numbers[firsts]

    return compute


@op("UniqueWithCounts", "UniqueWithCountsV2", returns="y:T idx:out_idx count:out_idx")
def unique_with_counts(*, out_idx: Any = np.int32) -> Compute:
    find = unique(out_idx=out_idx)

    def compute(*inputs: Array) -> tuple[Array, Array, Array]:
        values, numbers = find(*inputs)
        return values, numbers, np.bincount(numbers).astype(out_idx)

    return compute


@op("ListDiff", returns="out:T idx:out_idx")
def list_diff(*, out_idx: Any = np.int32) -> Compute:
    def compute(x: Array, y: Array) -> tuple[Array, Array]:
        require(x.ndim == y.ndim == 1, "its inputs must be vectors")
        kept = (_first_equal(widen(np.concatenate((y, x))))[len(y) :] >= len(y)).nonzero()[0]
        return x[kept], kept.astype(out_idx)

    return compute

"""Ops that treat a vector as a set, or the last axis of a dense or sparse tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._coordinates import Sparse, check_order, sizes_of
from mmrt.ops._rows import as_sparse
from mmrt.ops.common import axis_of, widen
from mmrt.ops.registry import Compute, check_choice, op, plain_op, require

Sets = tuple[dict[tuple[int, ...], set[Any]], list[int]]  # the sets by their index, and the shape that those index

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


@plain_op("Unique", "UniqueV2", returns="y:T idx:out_idx")
def unique(x: Array, axis: Array | None = None, *, out_idx: Any = np.int32) -> tuple[Array, Array]:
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


@plain_op("UniqueWithCounts", "UniqueWithCountsV2", returns="y:T idx:out_idx count:out_idx")
def unique_with_counts(*inputs: Array, out_idx: Any = np.int32) -> tuple[Array, Array, Array]:
    values, numbers = unique(*inputs, out_idx=out_idx)
    return values, numbers, np.bincount(numbers).astype(out_idx)


@plain_op("onnx.Unique", returns="y:T firsts:int64 numbers:int64 counts:int64")
def unique_with_firsts(x: Array, *, axis: int, in_order: bool) -> tuple[Array, ...]:
    values, numbers, counts = unique_with_counts(x, np.array(axis), out_idx=np.int64)
    firsts = np.unique(numbers, return_index=True)[1]
    if not (in_order and x.size):
        return values, firsts, numbers, counts
    rows = np.moveaxis(widen(values), axis, 0).reshape(len(firsts), -1)
    order = np.array(sorted(range(len(rows)), key=rows.tolist().__getitem__))
    return values.take(order, axis), firsts[order], order.argsort()[numbers], counts[order]


@plain_op("ListDiff", returns="out:T idx:out_idx")
def list_diff(x: Array, y: Array, *, out_idx: Any = np.int32) -> tuple[Array, Array]:
    require(x.ndim == y.ndim == 1, "its inputs must be vectors")
    kept = (_first_equal(widen(np.concatenate((y, x))))[len(y) :] >= len(y)).nonzero()[0]
    return x[kept], kept.astype(out_idx)


def _dense_sets(x: Array) -> Sets:
    require(x.ndim >= 2, f"sets need rank 2 or more, not shape {list(x.shape)}")
    rows = x.reshape(-1, x.shape[-1]).tolist() if x.size else []
    return dict(zip(np.ndindex(x.shape[:-1]), map(set, rows), strict=True)) if rows else {}, list(x.shape[:-1])


def _sparse_sets(indices: Array, values: Array, shape: Array, ordered: bool) -> Sets:
    sizes, sets = sizes_of(indices, values, shape), defaultdict(set)
    require(len(sizes) >= 2, f"sets need rank 2 or more, not shape {sizes}")
    if ordered:
        check_order(indices)
    for index, value in zip(indices[:, :-1].tolist(), values.tolist(), strict=True):
        sets[tuple(index)].add(value)
    return sets, sizes[:-1]


_OPERATIONS: dict[str, Compute] = {
    "a-b": set.difference,
    "b-a": lambda a, b: b - a,
    "intersection": set.intersection,
    "union": set.union,
}


def _combined(operation: str, first: Sets, second: Sets, dtype: np.dtype[Any]) -> Sparse:
    (a, batch), (b, other_batch) = first, second
    require(batch == other_batch, f"its sets are laid out as {batch} and as {other_batch}")
    combine = _OPERATIONS[check_choice("set_operation", operation.lower(), _OPERATIONS)]
    places = sorted(a.keys() | b.keys())
    indices, values, shape = as_sparse([sorted(combine(a.get(at, set()), b.get(at, set()))) for at in places], dtype)
    leading = np.array(places, np.int64).reshape(len(places), len(batch))[indices[:, 0]]
    return np.column_stack((leading, indices[:, 1])), values, np.array([*batch, shape[1]], np.int64)


_RESULT = "result_indices:int64 result_values:T result_shape:int64"


@op("DenseToDenseSetOperation", returns=_RESULT)
def dense_to_dense(*, set_operation: str, validate_indices: bool = True) -> Compute:
    return lambda a, b: _combined(set_operation, _dense_sets(a), _dense_sets(b), a.dtype)


@plain_op("DenseToSparseSetOperation", returns=_RESULT)
def dense_to_sparse(
    a: Array, indices: Array, values: Array, shape: Array, *, set_operation: str, validate_indices: bool = True
) -> Sparse:
    return _combined(set_operation, _dense_sets(a), _sparse_sets(indices, values, shape, validate_indices), a.dtype)


@plain_op("SparseToSparseSetOperation", returns=_RESULT)
def sparse_to_sparse(*inputs: Array, set_operation: str, validate_indices: bool = True) -> Sparse:
    a, b = (
        _sparse_sets(indices, values, shape, validate_indices) for indices, values, shape in (inputs[:3], inputs[3:])
    )
    return _combined(set_operation, a, b, inputs[1].dtype)


@plain_op("SetSize", returns="int32")
def set_size(indices: Array, values: Array, shape: Array, *, validate_indices: bool = True) -> Array:
    sets, batch = _sparse_sets(indices, values, shape, validate_indices)
    sizes = np.zeros(batch, np.int32)
    for place, members in sets.items():
        sizes[place] = len(members)
    return sizes

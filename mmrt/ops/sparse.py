"""Sparse tensors, as parsed and crossed features use them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._hashes import hashes
from mmrt.ops._rows import as_sparse, rows_of, splits_of, tensor
from mmrt.ops.common import check_indices, integers, items
from mmrt.ops.registry import Compute, op, plain, require

_MULTIPLIER = 0xC6A4A7935BD1E995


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


def _joined_hash(seed: int, fingerprints: Iterable[int]) -> int:
    def mixed(x: int) -> int:
        x = x * _MULTIPLIER % 2**64
        return x ^ x >> 47

    for fingerprint in fingerprints:
        seed = mixed(mixed(seed ^ _MULTIPLIER ^ mixed(fingerprint) * _MULTIPLIER))
    return seed


@op("SparseCross", returns="output_indices:int64 output_values:out_type output_shape:int64")
def sparse_cross(*, N: int, hashed_output: bool, num_buckets: int, hash_key: int, out_type: Any) -> Compute:
    """Its inputs are N indices, N values, N shapes, and then the dense features."""

    def features(values: Array) -> Array:
        if not hashed_output:
            return values if values.dtype.hasobject else tensor((b"%d" % n for n in items(values)), values.shape)
        return hashes(items(values)).reshape(values.shape) if values.dtype.hasobject else values.astype(np.uint64)

    def crossed(parts: tuple[Any, ...]) -> Any:
        return (
            _joined_hash(hash_key % 2**64, parts) % (num_buckets or 2**63 - 1) if hashed_output else b"_X_".join(parts)
        )

    def compute(*inputs: Array) -> tuple[Array, Array, Array]:
        columns = []
        for indices, values, shape in zip(inputs[:N], inputs[N : 2 * N], inputs[2 * N : 3 * N], strict=True):
            check_indices(indices[:, 0], shape.item(0))
            columns.append(rows_of(features(values), splits_of(np.bincount(indices[:, 0], minlength=shape.item(0)))))
        require(all(dense.ndim == 2 for dense in inputs[3 * N :]), "a dense feature must be a matrix")
        columns += [features(dense).tolist() for dense in inputs[3 * N :]]
        require(len(set(map(len, columns))) <= 1, "its features differ in their batch")
        return as_sparse([list(map(crossed, product(*row))) for row in zip(*columns, strict=True)], out_type)

    return compute

"""Crossed features: in each row of a batch, every way to take one value of each feature, joined or hashed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._coordinates import Sparse
from mmrt.ops._hashes import hashes, joined_hashes
from mmrt.ops._rows import places, row_lengths, sparse_matrix, splits_of, tensor
from mmrt.ops._sparse import combinations
from mmrt.ops.common import items
from mmrt.ops.registry import Compute, op, require

_SEPARATOR = b"_X_"
_MOST_BUCKETS = 2**63 - 1  # which a count of 0 stands for


class Feature(NamedTuple):
    """Values, each in a row of a batch."""

    values: Array
    rows: Array
    batch: int


def _sparse(indices: Array, values: Array, shape: Array) -> Feature:
    require(values.ndim == 1 and indices.shape == (len(values), 2), "a sparse feature must be a matrix")
    return Feature(values, indices[:, 0], shape.item(0))


def _dense(values: Array) -> Feature:
    require(values.ndim == 2, "a dense feature must be a matrix")
    return Feature(values.reshape(-1), np.arange(values.size) // max(values.shape[1], 1), len(values))


def _ragged(values: Array, splits: Array) -> Feature:
    require(values.ndim == 1, "a ragged feature must be a matrix")
    return Feature(values, places(row_lengths(splits, len(values)))[0], len(splits) - 1)


def _features(inputs: Sequence[Array], count: int) -> list[Feature]:
    """Read `count` indices, as many values and as many shapes, and then the dense features."""
    sparse = inputs[: 3 * count]
    return [*(_sparse(*sparse[which::count]) for which in range(count)), *map(_dense, inputs[3 * count :])]


def _crossed(features: list[Feature], values: list[Array]) -> tuple[list[Array], Array]:
    """Return each feature's part in each combination, out of its `values`, and how many each row has."""
    require(len({feature.batch for feature in features}) == 1, "it needs features, and all of one batch")
    picks, counts = combinations([feature.rows for feature in features], features[0].batch)
    return [each[picked] for each, picked in zip(values, picks, strict=True)], counts


def _joined(features: list[Feature], separator: bytes) -> tuple[Array, Array]:
    texts = [x if x.dtype.hasobject else tensor(b"%d" % n for n in items(x)) for x, _, _ in features]
    parts, counts = _crossed(features, texts)
    return tensor(map(separator.join, zip(*map(items, parts), strict=True))), counts


def _fingerprint(values: Array) -> Array:
    return hashes(values) if values.dtype.hasobject else values


def _hashed(features: list[Feature], values: list[Array], seed: int | None, buckets: int) -> tuple[Array, Array]:
    require(buckets >= 0, "num_buckets must not be negative")
    parts, counts = _crossed(features, values)
    return joined_hashes(parts, seed, buckets or _MOST_BUCKETS), counts


def _cross(features: list[Feature], hashed: bool, seed: int, buckets: int) -> tuple[Array, Array]:
    if not hashed:
        return _joined(features, _SEPARATOR)
    return _hashed(features, [_fingerprint(feature.values) for feature in features], seed % 2**64, buckets)


@op("SparseCross", returns="output_indices:int64 output_values:out_type output_shape:int64")
def sparse_cross(*, N: int, hashed_output: bool, num_buckets: int, hash_key: int) -> Compute:
    return lambda *inputs: sparse_matrix(*_cross(_features(inputs, N), hashed_output, hash_key, num_buckets))


@op("SparseCrossV2", returns="output_indices:int64 output_values:string output_shape:int64")
def sparse_cross_v2(*, N: int) -> Compute:
    return lambda *inputs: sparse_matrix(*_joined(_features(inputs[:-1], N), inputs[-1].item()))


@op("SparseCrossHashed", returns="output_indices:int64 output_values:int64 output_shape:int64")
def sparse_cross_hashed(*, N: int) -> Compute:
    def hashed(values: Array, key: tuple[int, ...] | None, is_dense: bool) -> Array:
        if is_dense and key is None:
            return _fingerprint(values)
        if not values.dtype.hasobject:  # TensorFlow hashes only the low four bytes of a number
            values = tensor(values.astype("<u4").view("V4").tolist())
        return hashes(values, 0, key)

    def compute(*inputs: Array) -> Sparse:
        features, (buckets, strong, salt) = _features(inputs[:-3], N), inputs[-3:]
        require(salt.shape == (2,), "its salt must be two numbers")
        key = tuple(half % 2**64 for half in items(salt)) if strong else None
        values = [hashed(feature.values, key, which >= N) for which, feature in enumerate(features)]
        return sparse_matrix(*_hashed(features, values, None, buckets.item()))

    return compute


@op("RaggedCross", returns="output_values:out_values_type output_row_splits:out_row_splits_type")
def ragged_cross(
    *, Nsparse: int, input_order: str, hashed_output: bool, num_buckets: int, hash_key: int, out_row_splits_type: Any
) -> Compute:
    """`input_order` has R, S or D for each feature. The values and splits of the ragged ones are the first inputs."""
    count = input_order.count("R")

    def compute(*inputs: Array) -> tuple[Array, Array]:
        ragged, others = (
            map(_ragged, inputs[:count], inputs[count : 2 * count]),
            _features(inputs[2 * count :], Nsparse),
        )
        require(
            sorted(input_order) == [*"D" * (len(others) - Nsparse), *"R" * count, *"S" * Nsparse],
            "its input_order does not fit its inputs",
        )
        kinds = {"R": ragged, "S": iter(others[:Nsparse]), "D": iter(others[Nsparse:])}
        values, counts = _cross([next(kinds[kind]) for kind in input_order], hashed_output, hash_key, num_buckets)
        return values, splits_of(counts, out_row_splits_type)

    return compute

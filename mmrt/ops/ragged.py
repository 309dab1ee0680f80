"""Ragged tensors: flat values, and partitions of them into rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._rows import places, row_lengths, splits_of
from mmrt.ops.common import check_indices, integers
from mmrt.ops.registry import Compute, handled, op, require


def _coordinates(levels: Sequence[Array]) -> tuple[list[Array], list[int]]:
    """Return each value's index on every axis, and the bounding shape, from the row lengths of each ragged axis."""
    axes, shape = [np.arange(len(levels[0]))], [len(levels[0])]
    for lengths in levels:
        require(len(lengths) == len(axes[0]), "its partitions do not fit each other")
        rows, columns = places(lengths)
        axes = [*(axis[rows] for axis in axes), columns]
        shape.append(int(lengths.max(initial=0)))
    return axes, shape


def _levels(splits: Sequence[Array], values: Array) -> list[Array]:
    require(values.ndim and splits, "it needs splits, and values that are not a scalar")
    totals = [inner.size - 1 for inner in splits[1:]] + [len(values)]
    return [row_lengths(each, total) for each, total in zip(splits, totals, strict=True)]


@op("RaggedTensorToTensor")
def ragged_tensor_to_tensor(*, row_partition_types: tuple[str, ...], num_row_partition_tensors: int) -> Compute:
    for kind in row_partition_types:
        handled("row_partition_types", kind, ("FIRST_DIM_SIZE", "VALUE_ROWIDS", "ROW_SPLITS"))

    def compute(shape: Array, values: Array, default: Array, *partitions: Array) -> Array:
        levels, count = [], 0
        for kind, partition in zip(row_partition_types, partitions, strict=True):
            if kind == "FIRST_DIM_SIZE":
                count = partition.item()
                continue
            if kind == "ROW_SPLITS":
                levels.append(row_lengths(partition, partition.item(-1)))
            else:
                check_indices(partition, count)
                require((partition[1:] >= partition[:-1]).all(), "its row ids must not fall")
                levels.append(np.bincount(partition, minlength=count))
            count = int(levels[-1].sum())
        require(levels and values.shape[:1] == (count,), "its partitions do not fit its values")
        axes, bounds = _coordinates(levels)
        sizes = [*bounds, *values.shape[1:]]
        if shape.ndim:
            sizes = [size if wanted < 0 else wanted for size, wanted in zip(sizes, integers(shape), strict=True)]
            require(tuple(sizes[len(axes) :]) == values.shape[1:], "its shape does not fit its values")
        dense = np.full(sizes, np.broadcast_to(default, values.shape[1:]), values.dtype)
        if any(size < bound for size, bound in zip(sizes, bounds, strict=False)):
            kept = np.all([axis < size for axis, size in zip(axes, sizes, strict=False)], 0)
            axes, values = [axis[kept] for axis in axes], values[kept]
        dense[tuple(axes)] = values
        return dense

    return compute


@op("RaggedTensorToSparse", returns="sparse_indices:int64 sparse_values:T sparse_dense_shape:int64")
def ragged_tensor_to_sparse(*, RAGGED_RANK: int) -> Compute:
    def compute(*inputs: Array) -> tuple[Array, Array, Array]:
        *splits, values = inputs
        uniform = [np.full(math.prod(values.shape[:axis]), values.shape[axis]) for axis in range(1, values.ndim)]
        axes, bounds = _coordinates(_levels(splits, values) + uniform)
        return (
            np.stack(axes, 1),
            values.reshape(-1),
            np.array([*bounds[: len(splits) + 1], *values.shape[1:]], np.int64),
        )

    return compute


@op("RaggedRange", returns="rt_nested_splits:Tsplits rt_dense_values:T")
def ragged_range(*, Tsplits: Any = np.int64, T: Any = np.int32) -> Compute:
    def compute(*inputs: Array) -> tuple[Array, Array]:
        require(max(x.ndim for x in inputs) <= 1, "its inputs must be scalars or vectors")
        starts, limits, deltas = np.broadcast_arrays(*map(np.atleast_1d, inputs))
        require(deltas.all(), "its deltas must not be zero")
        if starts.dtype.kind == "i":
            counts = -((starts.astype(np.int64) - limits) // deltas)
        else:
            counts = np.ceil((limits - starts) / deltas)
        require((counts <= np.iinfo(Tsplits).max).all(), "a range is too long")
        counts = counts.clip(0).astype(np.int64)
        rows, columns = places(counts)
        return splits_of(counts.tolist(), Tsplits), starts[rows] + columns.astype(starts.dtype) * deltas[rows]

    return compute


@op("RaggedGather", returns="output_nested_splits:Tsplits*OUTPUT_RAGGED_RANK output_dense_values:Tvalues")
def ragged_gather(*, PARAMS_RAGGED_RANK: int, OUTPUT_RAGGED_RANK: int, Tsplits: Any = np.int64) -> Compute:
    def compute(*inputs: Array) -> list[Array]:
        *splits, values, indices = inputs
        levels = _levels(splits, values)
        check_indices(indices, len(levels[0]))
        shape, chosen = indices.shape, indices.reshape(-1)
        gathered = [
            np.arange(math.prod(shape[:axis]) + 1, dtype=Tsplits) * shape[axis] for axis in range(1, len(shape))
        ]
        for starts, lengths in zip(splits, levels, strict=True):
            gathered.append(splits_of(lengths[chosen].tolist(), Tsplits))
            rows, columns = places(lengths[chosen])
            chosen = starts[chosen][rows] + columns
        return [*gathered, values[chosen]]

    return compute


@op("RaggedBincount")
def ragged_bincount(*, binary_output: bool = False) -> Compute:
    def compute(splits: Array, values: Array, size: Array, weights: Array) -> Array:
        lengths = row_lengths(splits, values.size)
        require(values.min(initial=0) >= 0, "its values must not be negative")
        require(weights.size in (0, values.size), "it needs a weight for each value, or none")
        kept = values.reshape(-1) < size.item()
        at = places(lengths)[0][kept], values.reshape(-1)[kept]
        counts = np.zeros((len(lengths), size.item()), weights.dtype)
        if binary_output:
            counts[at] = 1
        else:
            np.add.at(counts, at, weights.reshape(-1)[kept] if weights.size else weights.dtype.type(1))
        return counts

    return compute

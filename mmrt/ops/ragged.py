"""Ragged tensors: flat values, and partitions of them into rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._rows import places, row_lengths, splits_of
from mmrt.ops.common import check_indices, integers
from mmrt.ops.registry import Compute, check_choice, op, plain_op, require
from mmrt.ops.variants import boxed, unboxed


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
        check_choice("row_partition_types", kind, ("FIRST_DIM_SIZE", "VALUE_ROWIDS", "ROW_SPLITS"))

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


@plain_op("RaggedTensorToSparse", returns="sparse_indices:int64 sparse_values:T sparse_dense_shape:int64")
def ragged_tensor_to_sparse(*inputs: Array, RAGGED_RANK: int) -> tuple[Array, Array, Array]:
    *splits, values = inputs
    uniform = [np.full(math.prod(values.shape[:axis]), values.shape[axis]) for axis in range(1, values.ndim)]
    axes, bounds = _coordinates(_levels(splits, values) + uniform)
    return (
        np.stack(axes, 1),
        values.reshape(-1),
        np.array([*bounds[: len(splits) + 1], *values.shape[1:]], np.int64),
    )


@plain_op("RaggedRange", returns="rt_nested_splits:Tsplits rt_dense_values:T")
def ragged_range(*inputs: Array, Tsplits: Any = np.int64, T: Any = np.int32) -> tuple[Array, Array]:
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
    return splits_of(counts, Tsplits), starts[rows] + columns.astype(starts.dtype) * deltas[rows]


def _uniform_splits(shape: tuple[int, ...], dtype: Any) -> list[Array]:
    """Return splits that stand for each axis of `shape` after the first."""
    return [np.arange(math.prod(shape[:axis]) + 1, dtype=dtype) * shape[axis] for axis in range(1, len(shape))]


@plain_op("RaggedGather", returns="output_nested_splits:Tsplits*OUTPUT_RAGGED_RANK output_dense_values:Tvalues")
def ragged_gather(
    *inputs: Array, PARAMS_RAGGED_RANK: int, OUTPUT_RAGGED_RANK: int, Tsplits: Any = np.int64
) -> list[Array]:
    *splits, values, indices = inputs
    levels = _levels(splits, values)
    check_indices(indices, len(levels[0]))
    chosen, gathered = indices.reshape(-1), _uniform_splits(indices.shape, Tsplits)
    for starts, lengths in zip(splits, levels, strict=True):
        gathered.append(splits_of(lengths[chosen], Tsplits))
        rows, columns = places(lengths[chosen])
        chosen = starts[chosen][rows] + columns
    return [*gathered, values[chosen]]


def _rows(splits: Sequence[Array], values: Array) -> list[tuple[Array, ...]]:
    """Return the splits and the values of each row."""
    if not splits:
        return [(values[row, ...],) for row in range(len(values))]
    _levels(splits, values)
    rows = []
    for start, end in pairwise(splits[0].tolist()):
        inner = []
        for level in splits[1:]:
            inner.append(level[start : end + 1] - level[start])
            start, end = level[start], level[end]
        rows.append((*inner, values[start:end]))
    return rows


@op("RaggedTensorToVariant", returns="variant")
def ragged_tensor_to_variant(*, RAGGED_RANK: int, batched_input: bool) -> Compute:
    return lambda *parts: boxed(_rows(parts[:-1], parts[-1])) if batched_input else boxed([parts]).reshape(())


@plain_op(
    "RaggedTensorFromVariant", returns="output_nested_splits:Tsplits*output_ragged_rank output_dense_values:Tvalues"
)
def ragged_tensor_from_variant(
    encoded: Array, *, input_ragged_rank: int, output_ragged_rank: int, Tvalues: Any, Tsplits: Any = np.int64
) -> list[Array]:
    rows, rank = unboxed(encoded), max(output_ragged_rank - encoded.ndim, 0)
    require(
        input_ragged_rank in (-1, rank) and all(len(row) == rank + 1 and row[-1].dtype == Tvalues for row in rows),
        f"it needs rows of {Tvalues} that have {rank} ragged axes",
    )
    values = [row[-1] for row in rows]
    if not encoded.ndim:
        return [*(splits.astype(Tsplits) for splits in rows[0][:-1]), values[0]]
    if not output_ragged_rank:
        return [np.stack(values) if rows else np.zeros(0, Tvalues)]
    levels = [[len(row[0]) - (rank > 0) for row in rows]]
    levels += [[length for row in rows for length in np.diff(row[level])] for level in range(rank)]
    splits = [*_uniform_splits(encoded.shape, Tsplits), *(splits_of(lengths, Tsplits) for lengths in levels)]
    filled = [each for each in values if len(each)] or values[:1]  # an empty row need not know its inner sizes
    return [*splits, np.concatenate(filled) if rows else np.zeros(0, Tvalues)]

"""Ops that pick elements by index or by condition."""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import along, axis_of, check_indices, count_of, filled, integers, zeros
from mmrt.ops.registry import MAX_OUTPUTS, Compute, op, plain, plain_op, require


def take(params: Array, indices: Array, axis: int, batch_dims: int = 0) -> Array:
    check_indices(indices, params.shape[axis])
    if not batch_dims:
        if (flags := params.flags).c_contiguous and flags.aligned:
            return params.take(indices, axis)
        return np.asarray(params[along(axis, indices)])  # `take` would first copy all of it
    batch, picked = params.shape[:batch_dims], indices.shape[batch_dims:]
    require(0 < batch_dims <= axis and indices.shape[:batch_dims] == batch, "params and indices differ in their batch")
    outer, size, inner = params.shape[batch_dims:axis], params.shape[axis], params.shape[axis + 1 :]
    count, repeats = math.prod(batch), math.prod(outer)
    rows: Array = np.arange(count * repeats).reshape(count, repeats, 1) * size + indices.reshape(
        count, 1, math.prod(picked)
    )
    return params.reshape(count * repeats * size, *inner).take(rows, 0).reshape(batch + outer + picked + inner)


@op("Gather")
def gather(*, validate_indices: bool = True) -> Compute:  # TensorFlow validates whatever this says
    return gather_v2()


@op("GatherV2")
def gather_v2(*, batch_dims: int = 0) -> Compute:
    def compute(params: Array, indices: Array, axis: Array | None = None) -> Array:
        """Without an axis, it takes from the first after the batch."""
        batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
        return take(params, indices, axis_of(batch if axis is None else axis, params.ndim), batch)

    return compute


def ignores_bad_indices(policy: str) -> bool:
    require(policy in ("", "DEFAULT", "ERROR", "IGNORE"), f"there is no bad_indices_policy {policy!r}")
    return policy == "IGNORE"


def locate(x: Array, indices: Array, lenient: bool) -> tuple[Array, Array, Array | None]:
    """Return `x` with the axes that `indices` addresses merged into one, and the row that each index names.

    If `lenient`, the rows leave out the indices that are out of range, and a mask tells which were kept.
    """
    if not indices.ndim or indices.shape[-1] > x.ndim:
        raise InvalidArgumentError(f"indices of shape {list(indices.shape)} do not suit rank {x.ndim}")
    depth, kept = indices.shape[-1], None
    sizes, points = x.shape[:depth], indices.reshape(math.prod(indices.shape[:-1]), depth)
    if lenient:
        kept = ((points >= 0) & (points < sizes)).all(1)
        points = points[kept]
    try:
        rows = np.ravel_multi_index(tuple(points.T), sizes) if points.size else np.zeros(len(points), np.intp)
    except ValueError:
        for column, size in zip(points.T, sizes, strict=True):
            check_indices(column, size)
        raise
    return x.reshape((math.prod(sizes), *x.shape[depth:])), np.asarray(rows), kept


@op("GatherNd")
def gather_nd(*, bad_indices_policy: str = "") -> Compute:
    lenient = ignores_bad_indices(bad_indices_policy)

    def compute(params: Array, indices: Array) -> Array:
        table, rows, kept = locate(params, indices, lenient)
        result = table.take(rows, 0)
        if kept is not None:
            found, result = result, zeros((len(kept), *table.shape[1:]), params.dtype)
            result[kept] = found
        return result.reshape(indices.shape[:-1] + table.shape[1:])

    return compute


@plain_op("OneHot")
def one_hot(indices: Array, depth: Array, on: Array, off: Array, *, axis: int = -1) -> Array:
    at, count = axis_of(axis, indices.ndim + 1), count_of(depth, "depth")
    before, after = indices.shape[:at], indices.shape[at:]
    grid = indices.reshape(math.prod(before), math.prod(after))
    result = filled((len(grid), count, grid.shape[1]), off, on.dtype)
    outer, inner = ((grid >= 0) & (grid < count)).nonzero()
    result[outer, grid[outer, inner], inner] = on
    return result.reshape((*before, count, *after))


@plain_op("Select")
def _select(condition: Array, a: Array, b: Array) -> Array:
    if a.shape != b.shape:
        raise InvalidArgumentError(f"the branches have shapes {list(a.shape)} and {list(b.shape)}")
    if not condition.ndim:
        return a if condition else b
    if condition.shape != a.shape:
        if condition.shape != a.shape[:1]:
            raise InvalidArgumentError(f"a condition of {list(condition.shape)} does not fit {list(a.shape)}")
        condition = condition.reshape(condition.shape + (1,) * (a.ndim - 1))
    return np.where(condition, a, b)


@plain_op("Where", returns="int64")
def _where(condition: Array) -> Array:
    if condition.ndim == 1:
        return condition.nonzero()[0][:, None]
    return np.array(condition.nonzero()).T if condition.ndim else np.argwhere(condition)


plain("SelectV2", np.where)


@plain_op("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    axes = axis_of(batch_dim, x.ndim), axis_of(seq_dim, x.ndim)
    require(axes[0] != axes[1], "seq_dim and batch_dim are the same axis")
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    sequences = x.transpose(order)
    count, longest = sequences.shape[:2]
    require(lengths.shape == (count,), f"it needs {count} lengths, not shape {list(lengths.shape)}")
    check_indices(lengths, longest + 1)
    steps = np.arange(longest)
    mirrored = lengths[:, None] - 1 - steps
    result: Array = sequences[np.arange(count)[:, None], np.where(mirrored < 0, steps, mirrored)]
    return result.transpose([order.index(axis) for axis in range(x.ndim)])


def rows_of(data: Array, ids: Array) -> Array:
    """Return `data` with one row for each of `ids`, whose shape it starts with."""
    if data.shape[: ids.ndim] != ids.shape:
        raise InvalidArgumentError(f"shape {list(data.shape)} does not start with that of the ids, {list(ids.shape)}")
    return data.reshape((ids.size, *data.shape[ids.ndim :]))


@op("DynamicPartition", returns="T*num_partitions")
def dynamic_partition(*, num_partitions: int) -> Compute:
    require(0 < num_partitions <= MAX_OUTPUTS, f"cannot make {num_partitions} partitions")
    smallest = np.min_scalar_type(num_partitions)  # up to 16 bits, the sort takes linear time

    def compute(data: Array, partitions: Array) -> tuple[Array, ...]:
        check_indices(partitions, num_partitions)
        ids = partitions.reshape(-1).astype(smallest)
        grouped = rows_of(data, partitions).take(ids.argsort(kind="stable"), 0)
        ends = np.bincount(ids, minlength=num_partitions).cumsum().tolist()
        return tuple([grouped[start:end] for start, end in zip([0, *ends], ends, strict=False)])

    return compute


@plain_op("DynamicStitch", "ParallelDynamicStitch")
def _dynamic_stitch(*inputs: Array) -> Array:
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    parts = [rows_of(part, ids) for part, ids in zip(data, indices, strict=True)]
    require(len({part.shape[1:] for part in parts}) == 1, "the rows of its inputs differ in shape")
    every = np.concatenate(indices, None)
    result = zeros((int(every.max(initial=-1)) + 1, *parts[0].shape[1:]), parts[0].dtype)
    check_indices(every, len(result))
    for ids, part in zip(indices, parts, strict=True):
        result[ids.reshape(-1)] = part
    return result


@plain_op("InvertPermutation")
def _invert_permutation(x: Array) -> Array:
    require(x.ndim == 1, "its input must be a vector")
    check_indices(x, len(x))
    inverse = filled(x.shape, -1, x.dtype)
    inverse[x] = np.arange(len(x))
    require(inverse.min(initial=0) >= 0, "its input repeats an index")
    return inverse


@plain_op("UnravelIndex", returns="Tidx")
def _unravel_index(indices: Array, dims: Array) -> Array:
    check_indices(indices, math.prod(integers(dims)))
    return np.array(np.unravel_index(indices, integers(dims)), indices.dtype)

"""The ops that pick or replace elements by index, as ONNX defines them: a negative index counts from the end."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import axis_of, check_indices, extremes, is_integer
from mmrt.ops.indexing import locate, take
from mmrt.ops.registry import plain_op, require
from mmrt.ops.scatter import combine_rows

_COMBINERS = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _from_front(indices: Array, size: int) -> Array:
    low, high = extremes(indices) if indices.size else (0, -1)
    if low < -size or high >= size:
        raise InvalidArgumentError(f"index {low if low < -size else high} is not in [{-size}, {size})")
    return np.asarray(indices % size) if low < 0 else indices


@plain_op("onnx.Gather")
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    at = axis_of(axis, x.ndim)
    return take(x, _from_front(indices, x.shape[at]), at)


def _points(x: Array, indices: Array, axis: int) -> tuple[Any, ...]:
    """Return the NumPy index in which `indices` give one coordinate, and their own positions the others."""
    at = axis_of(axis, x.ndim)
    fits = indices.ndim == x.ndim and all(n <= x.shape[each] for each, n in enumerate(indices.shape) if each != at)
    require(fits, f"indices of shape {list(indices.shape)} do not suit {list(x.shape)}")
    coordinates: list[Any] = list(np.indices(indices.shape, sparse=True))
    coordinates[at] = _from_front(indices, x.shape[at])
    return tuple(coordinates)


@plain_op("onnx.GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Any:
    return x[_points(x, indices, axis)]


def _rows(x: Array, indices: Array) -> tuple[Array, Array]:
    """As `locate`."""
    if indices.ndim and indices.shape[-1] <= x.ndim and indices.size and indices.min() < 0:
        columns = [_from_front(indices[..., axis], x.shape[axis]) for axis in range(indices.shape[-1])]
        indices = np.stack(columns, -1)
    return locate(x, indices, False)[:2]


@plain_op("onnx.GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int) -> Array:
    batch = indices.shape[:batch_dims]
    require(0 <= batch_dims < indices.ndim and x.shape[:batch_dims] == batch, "its inputs differ in their batch")
    if batch_dims:
        positions = np.moveaxis(np.indices(indices.shape[:-1])[:batch_dims], 0, -1)
        indices = np.concatenate([positions, indices], -1)
    table, rows = _rows(x, indices)
    return table.take(rows, 0).reshape(indices.shape[:-1] + table.shape[1:])


def _reduce_rows(target: Array, rows: Array, updates: Array, reduction: str) -> None:
    """As `combine_rows`. A mean counts the row's own value too, and for integers is rounded down."""
    if reduction != "mean":
        return combine_rows(target, rows, updates, _COMBINERS[reduction])
    touched, places, counts = np.unique(rows, return_inverse=True, return_counts=True)
    wide = object if is_integer(target) else np.float64  # in which no sum overflows
    totals, terms = target[touched].astype(wide), (counts + 1).astype(wide).reshape(-1, *[1] * (target.ndim - 1))
    combine_rows(totals, places, updates.astype(wide), np.add)
    target[touched] = totals // terms if is_integer(target) else totals / terms
    return None


@plain_op("onnx.ScatterElements", donated_input=0)
def scatter_elements(
    x: Array, indices: Array, updates: Array, donate: bool = False, *, axis: int, reduction: str
) -> Array:
    require(updates.shape == indices.shape, "its indices and its updates differ in shape")
    positions = (
        np.ravel_multi_index(_points(x, indices, axis), x.shape).reshape(-1) if indices.size else indices.ravel()
    )
    result = x if donate else x.copy()
    _reduce_rows(result.reshape(-1), positions, updates.reshape(-1), reduction)
    return result


@plain_op("onnx.ScatterND", donated_input=0)
def scatter_nd(x: Array, indices: Array, updates: Array, donate: bool = False, *, reduction: str) -> Array:
    result = x if donate else x.copy()
    table, rows = _rows(result, indices)
    if updates.shape != (shape := indices.shape[:-1] + table.shape[1:]):
        raise InvalidArgumentError(f"the updates have shape {list(updates.shape)}, not {list(shape)}")
    _reduce_rows(table, rows, updates.reshape((len(rows), *table.shape[1:])), reduction)
    return result


@plain_op("onnx.TensorScatter", donated_input=0)
def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, donate: bool = False, *, axis: int, wraps: bool
) -> Array:
    """Write each example's `update` along `axis`, from its own start."""
    at = axis_of(axis, cache.ndim)
    result = cache if donate else cache.copy()
    target, source = np.moveaxis(result, at, 1), np.moveaxis(update, at, 1)
    fits = (
        at
        and source.shape[1] <= target.shape[1]
        and (len(source), *source.shape[2:]) == (len(target), *target.shape[2:])
    )
    require(fits, f"an update of {list(update.shape)} does not fit {list(cache.shape)}")
    positions: Array = np.arange(source.shape[1]) + (0 if starts is None else starts.reshape(len(cache), 1))
    positions = positions % max(target.shape[1], 1) if wraps else positions
    check_indices(positions, target.shape[1])
    target[np.arange(len(cache))[:, None], positions] = source
    return result

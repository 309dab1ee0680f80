"""Ops that give a tensor with some of its rows or elements changed.

Each writer changes its first argument in place, and only after it has checked the rest. These ops give it a copy,
unless the executor donates their input, and those of `updates.py` a variable's own array.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import check_indices, integers, is_integer, zeros
from mmrt.ops.indexing import ignores_bad_indices, locate
from mmrt.ops.movement import Slicer, clamped_box, slicing
from mmrt.ops.registry import Compute, op, require

Writer = Callable[..., None]

COMBINERS = {"Update": None, "Add": np.add, "Sub": np.subtract, "Min": np.minimum, "Max": np.maximum}
_BATCH = 1 << 15  # elements whose positions are spelled out at once


def combine_rows(target: Array, rows: Array, updates: Array, combine: np.ufunc | None) -> None:
    """Combine each update in turn with its row of `target`, which is contiguous; or, with None, replace the row."""
    width = math.prod(target.shape[1:])
    if combine is None:
        target[rows] = updates
    elif width == 1:
        combine.at(target.reshape(-1), rows, updates.reshape(-1))
    elif width:  # `at` is quick only along one axis
        columns, step = np.arange(width), max(_BATCH // width, 1)
        starts = rows.astype(np.intp)[:, None] * width
        for first in range(0, len(rows), step):
            positions = starts[first : first + step] + columns
            combine.at(target.reshape(-1), positions.reshape(-1), updates[first : first + step].reshape(-1))


def _update_rows(target: Array, rows: Array, updates: Array, combine: np.ufunc | None) -> None:
    """As `combine_rows`, but a minimum or a maximum passes over an update that is NaN. It keeps one in the target."""
    if combine in (np.minimum, np.maximum) and not is_integer(updates):
        never_chosen = updates.dtype.type(np.inf if combine is np.minimum else -np.inf)
        updates = np.where(updates == updates, updates, never_chosen)
    combine_rows(target, rows, updates, combine)


def _as_rows(updates: Array, batch: tuple[int, ...], row: tuple[int, ...]) -> Array:
    if updates.shape != batch + row:
        raise InvalidArgumentError(f"the updates have shape {list(updates.shape)}, not {list(batch + row)}")
    return updates.reshape((math.prod(batch), *row))


def row_writer(combine: np.ufunc | None) -> Writer:
    def write(target: Array, indices: Array, updates: Array) -> None:
        require(target.ndim, "a scalar has no rows to update")
        check_indices(indices, len(target))
        if not updates.ndim:
            updates = np.broadcast_to(updates, indices.shape + target.shape[1:])
        _update_rows(target, indices.reshape(-1), _as_rows(updates, indices.shape, target.shape[1:]), combine)

    return write


def nd_writer(combine: np.ufunc | None, bad_indices_policy: str) -> Writer:
    lenient = ignores_bad_indices(bad_indices_policy)

    def write(target: Array, indices: Array, updates: Array) -> None:
        if indices.size == updates.size == 0:
            return
        if indices.ndim == 1:
            indices = indices[:, None]
        table, rows, kept = locate(target, indices, lenient)
        updates = _as_rows(updates, indices.shape[:-1], table.shape[1:])
        _update_rows(table, rows, updates if kept is None else updates[kept], combine)

    return write


def slice_writer(slicer: Slicer) -> Writer:
    def write(target: Array, begin: Array, end: Array, strides: Array, value: Array) -> None:
        target[slicer(begin, end, strides)] = value

    return write


def _write_box(target: Array, value: Array, starts: Array) -> None:
    target[clamped_box(target, starts, value.shape)] = value


def _on_a_copy(write: Writer) -> Compute:
    def compute(x: Array, *arguments: Array, donate: bool = False) -> Array:
        result = x if donate else x.copy()
        write(result, *arguments)
        return result

    return compute


def _tensor_scatter(name: str, combine: np.ufunc | None) -> None:
    @op(name, donated_input=0)
    def build(*, bad_indices_policy: str = "") -> Compute:
        return _on_a_copy(nd_writer(combine, bad_indices_policy))


def _inplace(combine: np.ufunc | None) -> Compute:
    compute = _on_a_copy(row_writer(combine))
    # TensorFlow wraps these rows.
    return lambda x, rows, updates, donate=False: compute(x, rows % max(len(x), 1), updates, donate=donate)


for _name, _combine in COMBINERS.items():
    _tensor_scatter(f"TensorScatter{_name}", _combine)
for _name in ("Update", "Add", "Sub"):
    op(f"Inplace{_name}", donated_input=0)(partial(_inplace, COMBINERS[_name]))
_tensor_scatter("ScatterNdNonAliasingAdd", np.add)
op("XlaDynamicUpdateSlice", donated_input=0)(lambda: _on_a_copy(_write_box))
op("TensorStridedSliceUpdate", donated_input=0)(slicing(lambda slicer: _on_a_copy(slice_writer(slicer))))


@op("ScatterNd")
def scatter_nd(*, bad_indices_policy: str = "") -> Compute:
    write = nd_writer(np.add, bad_indices_policy)

    def compute(indices: Array, updates: Array, shape: Array) -> Array:
        result = zeros(integers(shape), updates.dtype)
        write(result, indices, updates)
        return result

    return compute

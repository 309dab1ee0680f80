"""Lowerings of ops that move elements to places which another input lists, where shapes alone decide those places.

Exporters write the assignment `x[:, 2:5] = y` as a scatter to every index of that box, a reversal as one of sequences
that all have the full length, and sliding windows as a gather with a row of indices for each tap. These come to
slices. Relative attention picks scores by the distance between two tokens, which takes a step of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmrt.compiler._codegen import Value, expect, pick_along_rows
from mmrt.compiler.repeats import without_repeats
from mmrt.dtypes import Array
from mmrt.ops.common import along, axis_of
from mmrt.ops.registry import Compute, Factory

_MOST_SLICES = 32  # that a gather is made of, as each is a copy of its own
_MOST_PLACES = 1 << 24  # that a program holds, and that float32 can count


def _box(indices: Array) -> list[tuple[int, int]] | None:
    """Return the start and the end along each axis, if `indices` list the points of a box in row-major order."""
    if not (indices.ndim and indices.size) or indices.dtype.kind != "i":
        return None
    points = indices.reshape(-1, indices.shape[-1])
    box = [(first, last + 1) for first, last in zip(points[0].tolist(), points[-1].tolist(), strict=True)]
    sizes = [end - start for start, end in box]
    if not all(0 <= start < end for start, end in box) or math.prod(sizes) != len(points):
        return None
    return box if np.array_equal(points - points[0], np.indices(sizes).reshape(len(box), -1).T) else None


def _overwritten(x: Any, update: Any, box: list[tuple[int, int]], axis: int = 0) -> Any:
    if axis == len(box):
        return update
    start, end = box[axis]
    before = [x[along(axis, slice(start))]] if start else []
    after = [x[along(axis, slice(end, None))]] if end < x.shape[axis] else []
    if not (before or after):
        return _overwritten(x, update, box, axis + 1)
    middle = _overwritten(x[along(axis, slice(start, end))], update, box, axis + 1)
    return np.concatenate([*before, middle, *after], axis)


def _scatter(*, reduction: str = "none", bad_indices_policy: str = "") -> Compute:
    def lower(x: Value, indices: Array, updates: Value) -> Any:
        box = _box(indices) or []
        expect(reduction == "none" and 0 < len(box) <= x.ndim)
        expect(all(end <= size for (_, end), size in zip(box, x.shape, strict=False)))
        expect(updates.shape == (*indices.shape[:-1], *x.shape[len(box) :]))
        return _overwritten(x, updates.reshape((*(end - start for start, end in box), *x.shape[len(box) :])), box)

    return lower


def _are_equal(lengths: Array) -> bool:
    return lengths.ndim == 1 and len(set(lengths.tolist())) == 1


def _reverse_sequence(*, seq_dim: int, batch_dim: int = 0) -> Compute:
    def lower(x: Value, lengths: Array) -> Value:
        batch, time = axis_of(batch_dim, x.ndim), axis_of(seq_dim, x.ndim)
        expect(batch != time and lengths.shape == (x.shape[batch],))
        expect(all(length == x.shape[time] for length in lengths.tolist()))
        return x[along(time, slice(None, None, -1))]

    return lower


def _slices(indices: Array) -> list[slice] | None:
    """Return a slice for each row of `indices`, if they are few and all rise by one step."""
    if indices.ndim < 2 or indices.dtype.kind != "i" or not 0 < indices.size <= _MOST_SLICES * indices.shape[-1]:
        return None
    rows = indices.reshape(-1, indices.shape[-1])
    step = int(rows[0, 1] - rows[0, 0]) if rows.shape[1] > 1 else 1
    if step < 1 or rows.min() < 0 or (np.diff(rows) != step).any():
        return None
    return [slice(first, last + 1, step) for first, last in rows[:, [0, -1]].tolist()]


def _gather(*, axis: int) -> Compute:
    def lower(x: Any, indices: Array) -> Any:
        at, slices = axis_of(axis, x.ndim), _slices(indices) or []
        expect(slices and max(part.stop for part in slices) <= x.shape[at])
        parts = [x[along(at, part)] for part in slices]
        joined = np.concatenate(parts, at) if len(parts) > 1 else parts[0]
        return joined.reshape((*x.shape[:at], *indices.shape, *x.shape[at + 1 :]))

    return lower


def _gather_elements(*, axis: int) -> Compute:
    def lower(x: Value, indices: Array) -> Value:
        at, places = axis_of(axis, x.ndim), without_repeats(indices)
        size = x.shape[at]
        expect(indices.ndim == x.ndim and indices.dtype.kind == "i" and 0 < places.size <= _MOST_PLACES)
        expect(-size <= places.min() and places.max() < size <= _MOST_PLACES)
        order = [*range(x.ndim)]
        order[at], order[-1] = order[-1], order[at]
        rows = x.recorder.constant((places % size).astype(np.float32), None).broadcast_to(indices.shape)
        return pick_along_rows(x.transpose(order), rows.transpose(order)).transpose(order)

    return lower


# Per op, its lowering and which of its inputs are values.
LOWERINGS: dict[str, tuple[Factory, slice]] = {
    "onnx.ScatterND": (_scatter, slice(0, None, 2)),
    "TensorScatterUpdate": (_scatter, slice(0, None, 2)),
    "ReverseSequence": (_reverse_sequence, slice(1)),
    "onnx.Gather": (_gather, slice(1)),
    "onnx.GatherElements": (_gather_elements, slice(1)),
}
_SUITS: dict[Factory, Callable[[Array], object]] = {_scatter: _box, _reverse_sequence: _are_equal, _gather: _slices}
_SUITS[_gather_elements] = np.size


def may_lower(op: str, attrs: Mapping[str, Any], places: Array | None) -> bool:
    """`places` is the node's second input, or None if it follows from shapes. Then only a gather's is seldom slices."""
    lowering, _ = LOWERINGS[op]
    suits = lowering is not _gather if places is None else bool(_SUITS[lowering](places))
    return suits and attrs.get("reduction", "none") == "none"

"""Gathers and scatters at constant indices, which are slices and concatenations."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from mmrt import dtypes
from mmrt.graph.node import Node, Ref
from mmrt.ops.common import axis_of
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.identities.common import (
    Simpler,
    added,
    instead,
    rule,
    sizes_of,
)

_MOST_SCATTERED = 1 << 18  # floats up to which a copy of a tensor costs less than a call of NumPy and its indices
_MOST_SLICES = 16  # that take the place of one gather


@rule("GatherV2 onnx.Gather")
def _gather(builder: GraphBuilder, node: Node) -> Simpler:
    """Floats at constant indices that are evenly spaced are a slice, which is a view. Unfolding stacks a few such."""
    x, indices = node.inputs[0], builder.constants[node.inputs[1]].astype(np.int64, casting="safe", copy=False)
    if builder.dtypes.of(x) is not dtypes.FLOAT32 or indices.ndim > 2 or node.attrs.get("batch_dims"):
        return None
    sizes = sizes_of(builder, x)
    axis = axis_of(node.attrs["axis"] if node.op == "onnx.Gather" else builder.constants[node.inputs[2]], len(sizes))
    size, whole = sizes[axis], (1 << axis) - 1

    def bounds(start: int, stop: int, step: int) -> Iterable[Ref]:
        return map(builder.integers, ([0] * axis + [start], [0] * axis + [stop], [1] * axis + [step]))

    if not indices.ndim:
        index = int(indices)
        if (index < 0 and node.op != "onnx.Gather") or index >= size or index < -size:
            return None
        masks = {"begin_mask": whole, "end_mask": whole, "shrink_axis_mask": 1 << axis}
        return instead(node, "StridedSlice", x, *bounds(index, index + 1, 1), **masks)
    rows = np.atleast_2d(indices)
    if not 0 < len(rows) <= _MOST_SLICES:
        return None
    runs = [range(row[0], row[-1] + 1, max(row[1] - row[0], 1) if len(row) > 1 else 1) for row in rows]
    fit = all(run.start >= 0 and run.stop <= size and len(run) == rows.shape[1] for run in runs)
    if not (fit and np.array_equal(rows, runs)):  # a slice would take indices past the end without a word
        return None
    slices, masks = (
        [(x, *bounds(run.start, run.stop, run.step)) for run in runs],
        {"begin_mask": whole, "end_mask": whole},
    )
    if indices.ndim == 1:
        return instead(node, "StridedSlice", *slices[0], **masks)
    return instead(node, "Pack", *(added(builder, node, "StridedSlice", *each, **masks) for each in slices), axis=axis)


@rule("onnx.ScatterND")
def _scatter(builder: GraphBuilder, node: Node) -> Simpler:
    """Constant indices that fill a box, as an assignment to a slice gives, put the updates between slices."""
    x, at, updates = node.inputs
    sizes, indices = sizes_of(builder, x), builder.constants[at]
    depth, is_small = indices.shape[-1], math.prod(sizes) <= _MOST_SCATTERED
    if builder.dtypes.of(x) is not dtypes.FLOAT32 or node.attrs["reduction"] != "none" or not is_small:
        return None
    points = indices.reshape(-1, depth)
    starts, ends = points[0].tolist(), (points[-1] + 1).tolist()
    box = [end - start for start, end in zip(starts, ends, strict=True)]
    fits = min(starts) >= 0 and min(box) > 0 and all(np.less_equal(ends, sizes[:depth])) and depth <= len(sizes)
    if not (
        fits and math.prod(box) == len(points) and sizes_of(builder, updates) == [*indices.shape[:-1], *sizes[depth:]]
    ):
        return None
    if not np.array_equal(np.indices(box).reshape(depth, -1).T + starts, points):
        return None

    def part(axis: int, start: int, size: int) -> Ref:
        begin, extent = [*starts[:axis], start] + [0] * (len(sizes) - axis - 1), [*box[:axis], size, *sizes[axis + 1 :]]
        return added(builder, node, "Slice", x, builder.integers(begin), builder.integers(extent))

    result = added(builder, node, "Reshape", updates, builder.integers([*box, *sizes[depth:]]))
    for axis in reversed(range(depth)):
        before = [part(axis, 0, starts[axis])] if starts[axis] else []
        after = [part(axis, ends[axis], sizes[axis] - ends[axis])] if ends[axis] < sizes[axis] else []
        if before or after:
            result = added(builder, node, "ConcatV2", *before, result, *after, builder.integers(axis))
    return result

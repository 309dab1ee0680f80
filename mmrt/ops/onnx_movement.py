"""The ops that only move elements, and that ONNX defines otherwise than TensorFlow.

The planner runs these same definitions on its symbolic values, so they keep to the calls that those have.
"""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import along, axis_of, distinct_axes, integers, padded
from mmrt.ops.movement import FIRST, mirrored, reshaped, split_into, squeezed
from mmrt.ops.registry import plain_op, require

_LARGEST = ((1 << 31) - 1, (1 << 63) - 1)  # of int32 and int64


@plain_op("onnx.Reshape", view_inputs=FIRST)
def reshape(x: Array, shape: Array) -> Array:
    """A size of 0 is the input's own along that axis."""
    sizes = integers(shape)
    if 0 in sizes:
        require(0 not in sizes[x.ndim :], f"{list(x.shape)} has no size for a 0 in {sizes} to copy")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return reshaped(x, sizes)


@plain_op("onnx.Flatten", view_inputs=FIRST)
def flatten(x: Array, *, axis: int) -> Array:
    require(-x.ndim <= axis <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@plain_op("onnx.Squeeze", view_inputs=FIRST)
def squeeze(x: Array, axes: Array) -> Array:
    return squeezed(x, integers(axes))


@plain_op("onnx.Unsqueeze", view_inputs=FIRST)
def unsqueeze(x: Array, axes: Array) -> Array:
    sizes = list(x.shape)
    for axis in distinct_axes(axes, x.ndim + axes.size):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@plain_op("onnx.SwapAxes", view_inputs=FIRST)
def swap_axes(x: Array, *, first: int, second: int) -> Array:
    order, a, b = list(range(x.ndim)), axis_of(first, x.ndim), axis_of(second, x.ndim)
    order[a], order[b] = b, a
    return x.transpose(order)


@plain_op("onnx.Expand", view_inputs=FIRST)
def expand(x: Array, shape: Array) -> Array:
    """Unlike BroadcastTo, it keeps the input's size where `shape` has a 1."""
    pairs = [*zip_longest(x.shape[::-1], integers(shape)[::-1], fillvalue=1)][::-1]
    if any((own - 1) * (size - 1) * (own - size) or size < 0 for own, size in pairs):  # neither is 1, and they differ
        raise InvalidArgumentError(f"cannot broadcast {list(x.shape)} with {integers(shape)}")
    return np.broadcast_to(x, [own + (own == 1) * (size - 1) for own, size in pairs])  # which needs no branch


@plain_op("onnx.Split", returns="T*num_split", view_inputs=FIRST)
def split(x: Array, *, axis: int, num_split: int) -> tuple[Array, ...]:
    """The last part may be smaller than the others."""
    at = axis_of(axis, x.ndim)
    size = -(-x.shape[at] // num_split)
    return split_into(x, [size] * (num_split - 1) + [x.shape[at] - size * (num_split - 1)], at)


def slices_by_axis(rank: int, starts: list[int], ends: list[int], axes: list[int], steps: list[int]) -> list[slice]:
    """Return a slice for every axis. No `axes` mean the first few, and no `steps` mean steps of 1."""
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise InvalidArgumentError(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} do not make a slice")
    key = [slice(None)] * rank
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards, the largest integer is as good an end as the smallest.
        key[axis_of(axis, rank)] = slice(start, None if end in _LARGEST else end, step)
    return key


@plain_op("onnx.Slice", view_inputs=FIRST)
def slice_(x: Array, starts: Array, ends: Array, axes: Array, steps: Array) -> Array:
    key: list[Any] = slices_by_axis(x.ndim, *map(integers, (starts, ends, axes, steps)))
    for axis, (part, size) in enumerate(zip(key, x.shape, strict=True)):
        if part.step is not None and part.step < 0 and part.start < -size:  # which Python would make empty
            key[axis] = slice(0, part.stop, part.step)
    return x[(*key, ...)]


def widths_by_axis(rank: int, pads: list[Any], axes: list[int]) -> list[list[Any]]:
    """Return the widths before and after every axis. No `axes` mean all."""
    axes, widths = axes or list(range(rank)), [[0, 0] for _ in range(rank)]
    require(len(pads) == 2 * len(axes), f"the pads {pads} do not suit {len(axes)} axes")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis_of(axis, rank)] = [before, after]
    return widths


@plain_op("onnx.Pad", view_inputs=FIRST)
def pad(x: Array, pads: Array, axes: Array, value: Array | None = None, *, mode: str) -> Array:
    """A negative width crops."""
    widths = widths_by_axis(x.ndim, integers(pads), integers(axes))
    for axis, (before, after) in enumerate(widths):
        if min(before, after) < 0:
            size = before + x.shape[axis] + after
            require(size >= 0, f"the pads {integers(pads)} crop more than {list(x.shape)} has")
            x = x[along(axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))]
            widths[axis] = [min(max(before, 0), size), min(max(after, 0), size)]
    if mode == "constant":
        return padded(x, widths, value)
    for axis, (before, after) in enumerate(widths):
        require(x.shape[axis] or not before + after, f"an empty axis has nothing to pad with in mode {mode!r}")
        if before or after:
            x = _bordered(x, axis, before, after, mode)
    return x


def _bordered(x: Array, axis: int, before: int, after: int, mode: str) -> Any:
    size = x.shape[axis]

    def repeated(part: Array, times: int) -> Any:
        head, tail = part.shape[:axis], part.shape[axis:]
        copies = np.broadcast_to(part.reshape((*head, 1, *tail)), (*head, times, *tail))
        return copies.reshape((*head, times * tail[0], *tail[1:]))

    if mode == "edge" or size == 1:
        head = [repeated(x[along(axis, slice(1))], before)] if before else []
        tail = [repeated(x[along(axis, slice(-1, None))], after)] if after else []
        return np.concatenate([*head, x, *tail], axis)
    if mode == "reflect" and max(before, after) < size:
        return mirrored(x, axis, before, after, 1)
    period = mirrored(x, axis, 0, size - 2, 1) if mode == "reflect" else x
    start, length = -before % period.shape[axis], before + size + after
    return repeated(period, -(-(start + length) // period.shape[axis]))[along(axis, slice(start, start + length))]

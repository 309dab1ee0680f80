"""Ops that only move elements: reshaping, slicing, joining and padding.

The planner runs these same definitions on its symbolic values, so they keep to the calls that those have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import along, any_negative, axis_of, conjugate, distinct_axes, filled, integers, items, padded
from mmrt.ops.registry import MAX_OUTPUTS, Compute, Factory, op, plain, plain_op, require

Slicer = Callable[[Array, Array, Array], tuple[Any, ...]]  # from begin, end and strides to a NumPy index

FIRST, ALL = slice(1), slice(None)


@op("Shape", returns="out_type")
def shape(*, out_type: Any = np.int32) -> Compute:
    return lambda x: np.array(x.shape, out_type)


@op("ShapeN", returns="out_type*N")
def shape_n(*, out_type: Any = np.int32) -> Compute:
    return lambda *xs: tuple(np.array(x.shape, out_type) for x in xs)


@op("Size", returns="out_type")
def size(*, out_type: Any = np.int32) -> Compute:
    return lambda x: np.array(x.size, out_type)


plain("Rank", lambda x: np.array(x.ndim, np.int32), "int32")


@plain_op("Reshape", view_inputs=FIRST)
def reshape(x: Array, shape: Array) -> Array:
    return reshaped(x, integers(shape))


def reshaped(x: Array, shape: list[int]) -> Array:
    sizes = shape.copy()
    if -1 in sizes:  # with a zero among the other sizes, what remains of both shapes decides
        sizes[sizes.index(-1)] = (
            math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
            if 0 in sizes
            else x.size // -math.prod(sizes)
        )
    if math.prod(sizes) != x.size or any_negative(sizes):
        raise InvalidArgumentError(f"cannot reshape {list(x.shape)} to {shape}")
    return x.reshape(sizes)


@plain_op("ExpandDims", view_inputs=FIRST)
def _expand(x: Array, axis: Array | int) -> Array:
    at = axis_of(axis, x.ndim + 1)
    return x.reshape((*x.shape[:at], 1, *x.shape[at:]))


@op("Squeeze", view_inputs=FIRST)
def squeeze(*, squeeze_dims: tuple[int, ...] = ()) -> Compute:
    return lambda x: squeezed(x, squeeze_dims)


def squeezed(x: Array, axes: Sequence[int]) -> Array:
    """No `axes` mean all that have size 1."""
    if not axes:
        return x.reshape([size for size in x.shape if size != 1])
    sizes = list(x.shape)
    for axis in axes:
        if x.shape[axis_of(axis, x.ndim)] != 1:
            raise InvalidArgumentError(f"cannot squeeze axis {axis} of {list(x.shape)}")
        sizes[axis] = -1
    return x.reshape([size for size in sizes if size >= 0])


@plain_op("Transpose", view_inputs=FIRST)
def _transpose(x: Array, perm: Array) -> Array:
    rank = x.ndim
    axes = [axis + rank if axis < 0 else axis for axis in integers(perm)]
    if sorted(axes) != list(range(rank)):
        raise InvalidArgumentError(f"{integers(perm)} is not a permutation of {rank} axes")
    return x.transpose(axes)


plain("ConjugateTranspose", lambda x, perm: conjugate(_transpose(x, perm)), view_inputs=FIRST)
plain("BroadcastTo", lambda x, shape: np.broadcast_to(x, integers(shape)), view_inputs=FIRST)
plain("DeepCopy GuaranteeConst", lambda x: x, view_inputs=FIRST)  # no kernel writes to its input
plain("XlaOptimizationBarrier", lambda *xs: xs, "T")


@plain_op("Tile", view_inputs=FIRST)
def tile(x: Array, multiples: Array) -> Array:
    counts = integers(multiples)
    if len(counts) != x.ndim or any_negative(counts):
        raise InvalidArgumentError(f"the multiples {counts} do not suit rank {x.ndim}")
    spaced: list[int] = []
    repeated: list[int] = []
    sizes = []
    for count, size in zip(counts, x.shape, strict=False):
        spaced += 1, size
        repeated += count, size
        sizes.append(count * size)
    x = x.reshape(spaced)
    return (filled(repeated, x, x.dtype) if type(x) is np.ndarray else np.broadcast_to(x, repeated)).reshape(sizes)


@plain_op("Slice", view_inputs=FIRST)
def slice_(x: Array, begin: Array, size: Array) -> Array:
    starts, sizes = integers(begin), integers(size)
    require(len(starts) == len(sizes) == x.ndim, "begin and size must each have an element for every axis")
    key: list[Any] = []
    for start, count, extent in zip(starts, sizes, x.shape, strict=True):
        end = extent if count == -1 else start + count
        if not 0 <= start <= end <= extent:
            raise InvalidArgumentError(f"begin {starts} and size {sizes} do not fit {list(x.shape)}")
        key.append(slice(start, end))
    return x[(*key, ...)]


def clamped_box(x: Array, starts: Array, sizes: Sequence[int]) -> tuple[Any, ...]:
    """Return the index of a box, which XLA moves back inside `x` if it starts too early or ends too late."""
    require(starts.size == len(sizes) == x.ndim, "it needs a start and a size for every axis")
    key = []
    for wanted, size, extent in zip(integers(starts), sizes, x.shape, strict=True):
        require(0 <= size <= extent, "the slice is larger than its input")
        start = min(max(wanted, 0), extent - size)
        key.append(slice(start, start + size))
    return (*key, ...)


# Not a move, or each new start would need a new program.
plain("XlaDynamicSlice", lambda x, starts, sizes: x[clamped_box(x, starts, integers(sizes))])


def slicing(kernel: Callable[[Slicer], Compute]) -> Factory:
    """Return the factory of an op that has StridedSlice's masks, from a function that builds its kernel."""

    def build(
        *,
        begin_mask: int = 0,
        end_mask: int = 0,
        ellipsis_mask: int = 0,
        new_axis_mask: int = 0,
        shrink_axis_mask: int = 0,
    ) -> Compute:
        def slicer(begin: Array, end: Array, strides: Array) -> tuple[Any, ...]:
            starts, stops, steps = integers(begin), integers(end), integers(strides)
            if not len(starts) == len(stops) == len(steps):
                raise InvalidArgumentError(f"begin {starts}, end {stops} and strides {steps} differ in length")
            key: list[Any] = []
            for position, step in enumerate(steps):
                bit = 1 << position
                if ellipsis_mask & bit:
                    key.append(...)
                elif new_axis_mask & bit:
                    key.append(None)
                elif not shrink_axis_mask & bit:
                    start = None if begin_mask & bit else starts[position]
                    key.append(slice(start, None if end_mask & bit else stops[position], step))
                elif step > 0:
                    key.append(starts[position])
                else:
                    raise InvalidArgumentError(f"a single index cannot have a stride of {step}")
            return tuple(key) if ellipsis_mask and ... in key else (*key, ...)

        return kernel(slicer)

    return build


_strided_slice = slicing(lambda slicer: lambda x, begin, end, strides: x[slicer(begin, end, strides)])
op("StridedSlice", view_inputs=FIRST)(_strided_slice)


def _flip(x: Array, flipped: list[Any]) -> Array:
    key: list[Any] = [slice(None, None, -1 if each else 1) for each in flipped]
    return x[(*key, ...)]


@plain_op("Reverse", view_inputs=FIRST)
def reverse(x: Array, dims: Array) -> Array:
    require(dims.shape == (x.ndim,), "dims must have an element for every axis")
    return _flip(x, dims.tolist())


@plain_op("ReverseV2", view_inputs=FIRST)
def reverse_v2(x: Array, axis: Array) -> Array:
    axes = distinct_axes(axis, x.ndim)
    return _flip(x, [each in axes for each in range(x.ndim)])


@plain_op("Roll", view_inputs=FIRST)
def roll(x: Array, shift: Array, axis: Array) -> Array:
    require(shift.shape == axis.shape, "shift and axis differ in shape")
    for steps, each in zip(items(shift), items(axis), strict=True):
        at = axis_of(each, x.ndim)
        if x.size and (cut := -steps % x.shape[at]):
            x = np.concatenate([x[along(at, slice(cut, None))], x[along(at, slice(cut))]], at)
    return x


def _concatenate(parts: tuple[Array, ...], axis: Array) -> Array:
    return np.concatenate(parts, axis_of(axis, parts[0].ndim))


plain("ConcatV2", lambda *inputs: _concatenate(inputs[:-1], inputs[-1]), view_inputs=slice(-1))
plain("Concat", lambda axis, *parts: _concatenate(parts, axis), view_inputs=slice(1, None))


@op("Pack", view_inputs=ALL)
def pack(*, axis: int = 0) -> Compute:
    def compute(*parts: Array) -> Array:
        if not axis and type(parts[0]) is np.ndarray and not parts[0].dtype.hasobject:
            return np.array(parts)
        return np.concatenate([_expand(part, axis) for part in parts], axis)

    return compute


@op("Unpack", returns="T*num", view_inputs=FIRST)
def unpack(*, num: int, axis: int = 0) -> Compute:
    def compute(x: Array) -> tuple[Array, ...]:
        at = axis_of(axis, x.ndim)
        if x.shape[at] != num:
            raise InvalidArgumentError(f"axis {at} of {list(x.shape)} does not have size {num}")
        return tuple([x[along(at, position)] for position in range(num)])

    return compute


def split_into(x: Array, sizes: list[int], axis: int) -> tuple[Array, ...]:
    if any_negative(sizes) or sum(sizes) != x.shape[axis]:
        raise InvalidArgumentError(f"cannot split {x.shape[axis]} into {sizes}")
    return tuple([x[along(axis, slice(end - n, end))] for n, end in zip(sizes, accumulate(sizes), strict=True)])


@op("Split", returns="T*num_split", view_inputs=slice(1, None))
def split(*, num_split: int) -> Compute:
    require(0 < num_split <= MAX_OUTPUTS, f"cannot split into {num_split} parts")

    def compute(axis: Array, x: Array) -> tuple[Array, ...]:
        at = axis_of(axis, x.ndim)
        return split_into(x, [x.shape[at] // num_split] * num_split, at)

    return compute


@op("SplitV", returns="T*num_split", view_inputs=FIRST)
def split_v(*, num_split: int) -> Compute:
    def compute(x: Array, size_splits: Array, axis: Array) -> tuple[Array, ...]:
        at, sizes = axis_of(axis, x.ndim), items(size_splits)
        require(len(sizes) == num_split, f"{len(sizes)} sizes were given for {num_split} parts")
        if -1 in sizes:
            sizes[sizes.index(-1)] = x.shape[at] - sum(sizes) - 1
        return split_into(x, sizes, at)

    return compute


def _paddings(x: Array, paddings: Array) -> list[list[int]]:
    if any_negative(widths := integers(paddings)) or paddings.shape != (x.ndim, 2):
        raise InvalidArgumentError(f"the paddings {widths} do not suit rank {x.ndim}, or are negative")
    return paddings.tolist()  # type: ignore[no-any-return]


@plain_op("Pad", "PadV2", view_inputs=FIRST)
def pad(x: Array, paddings: Array, value: Array | None = None) -> Array:
    return padded(x, _paddings(x, paddings), None if value is None else value.reshape(()))


@op("MirrorPad", view_inputs=FIRST)
def mirror_pad(*, mode: str) -> Compute:
    require(mode in ("REFLECT", "SYMMETRIC"), f"mode {mode!r} is neither REFLECT nor SYMMETRIC")
    edge = int(mode == "REFLECT")  # which does not repeat the edge

    def compute(x: Array, paddings: Array) -> Array:
        for axis, (before, after) in enumerate(_paddings(x, paddings)):
            if before or after:
                x = mirrored(x, axis, before, after, edge)
        return x

    return compute


def mirrored(x: Array, axis: int, before: int, after: int, edge: int) -> Array:
    """Return `x` between reflections of its ends, which leave out the `edge` outermost elements."""
    n = x.shape[axis]
    require(max(before, after) <= n - edge, f"cannot mirror {max(before, after)} of {n} elements")
    mirror = x[along(axis, slice(None, None, -1))]
    head = [mirror[along(axis, slice(n - edge - before, n - edge))]] if before else []
    tail = [mirror[along(axis, slice(edge, edge + after))]] if after else []
    return np.concatenate([*head, x, *tail], axis)

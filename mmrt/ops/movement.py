"""Ops that only move elements: reshaping, slicing, joining and padding.

The planner runs these same definitions on its symbolic values, so they keep to the calls that those have.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of, integers
from mmrt.ops.registry import MAX_OUTPUTS, Compute, op, require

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


@op("Rank", returns="int32")
def rank() -> Compute:
    return lambda x: np.array(x.ndim, np.int32)


@op("Reshape", moves=FIRST)
def reshape() -> Compute:
    def compute(x: Array, shape: Array) -> Array:
        sizes = integers(shape)
        require(min(sizes, default=0) >= -1 and sizes.count(-1) <= 1, f"{sizes} is not a shape")
        if -1 in sizes:  # with a zero among the other sizes, what remains of both shapes decides
            sizes[sizes.index(-1)] = (
                math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
                if 0 in sizes
                else x.size // -math.prod(sizes)
            )
        require(math.prod(sizes) == x.size, f"cannot reshape {list(x.shape)} to {integers(shape)}")
        return x.reshape(sizes)

    return compute


def _expand(x: Array, axis: Array | int) -> Array:
    at = axis_of(axis, x.ndim + 1)
    return x.reshape((*x.shape[:at], 1, *x.shape[at:]))


def _along(axis: int, key: slice | int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, key, ...)


@op("ExpandDims", moves=FIRST)
def expand_dims() -> Compute:
    return _expand


@op("Squeeze", moves=FIRST)
def squeeze(*, squeeze_dims: tuple[int, ...] = ()) -> Compute:
    def compute(x: Array) -> Array:
        axes = {axis_of(axis, x.ndim) for axis in squeeze_dims} or {i for i, n in enumerate(x.shape) if n == 1}
        require(all(x.shape[axis] == 1 for axis in axes), f"cannot squeeze axes {sorted(axes)} of {list(x.shape)}")
        return x.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])

    return compute


@op("Transpose", moves=FIRST)
def transpose() -> Compute:
    def compute(x: Array, perm: Array) -> Array:
        axes = [axis_of(axis, x.ndim) for axis in integers(perm)]
        require(sorted(axes) == list(range(x.ndim)), f"{axes} is not a permutation of {x.ndim} axes")
        return x.transpose(axes)

    return compute


@op("BroadcastTo", moves=FIRST)
def broadcast_to() -> Compute:
    return lambda x, shape: np.broadcast_to(x, integers(shape))


@op("Tile", moves=FIRST)
def tile() -> Compute:
    def compute(x: Array, multiples: Array) -> Array:
        counts = integers(multiples)
        require(len(counts) == x.ndim, f"{len(counts)} multiples were given for rank {x.ndim}")
        pairs = list(zip(counts, x.shape, strict=True))
        spaced = x.reshape([n for _, size in pairs for n in (1, size)])
        return np.broadcast_to(spaced, [n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])

    return compute


@op("Slice", moves=FIRST)
def slice_() -> Compute:
    def compute(x: Array, begin: Array, size: Array) -> Array:
        starts, sizes = integers(begin), integers(size)
        require(len(starts) == len(sizes) == x.ndim, f"begin and size must each have {x.ndim} elements")
        key: list[Any] = []
        for start, count, extent in zip(starts, sizes, x.shape, strict=True):
            end = extent if count == -1 else start + count
            require(0 <= start <= end <= extent, f"begin {starts} and size {sizes} do not fit {list(x.shape)}")
            key.append(slice(start, end))
        return x[(*key, ...)]

    return compute


@op("StridedSlice", moves=FIRST)
def strided_slice(
    *, begin_mask: int = 0, end_mask: int = 0, ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0
) -> Compute:
    def compute(x: Array, begin: Array, end: Array, strides: Array) -> Array:
        key: list[Any] = []
        for position, (start, stop, step) in enumerate(
            zip(integers(begin), integers(end), integers(strides), strict=True)
        ):
            bit = 1 << position
            if ellipsis_mask & bit:
                key.append(...)
            elif new_axis_mask & bit:
                key.append(None)
            elif shrink_axis_mask & bit:
                key.append(start)
            else:
                key.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
        return x[tuple(key) if ... in key else (*key, ...)]

    return compute


@op("ReverseV2", moves=FIRST)
def reverse() -> Compute:
    def compute(x: Array, axis: Array) -> Array:
        axes = [axis_of(each, x.ndim) for each in integers(axis)]
        require(len(set(axes)) == len(axes), f"an axis is repeated in {axes}")
        key: list[Any] = [slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)]
        return x[(*key, ...)]

    return compute


def _concatenate(parts: tuple[Array, ...], axis: Array) -> Array:
    return np.concatenate(parts, axis_of(axis, parts[0].ndim))


@op("ConcatV2", moves=slice(-1))
def concat_v2() -> Compute:
    return lambda *inputs: _concatenate(inputs[:-1], inputs[-1])


@op("Concat", moves=slice(1, None))
def concat() -> Compute:
    return lambda axis, *parts: _concatenate(parts, axis)


@op("Pack", moves=ALL)
def pack(*, axis: int = 0) -> Compute:
    return lambda *parts: np.concatenate([_expand(part, axis) for part in parts], axis)


@op("Unpack", returns="T*num", moves=FIRST)
def unpack(*, num: int, axis: int = 0) -> Compute:
    def compute(x: Array) -> tuple[Array, ...]:
        at = axis_of(axis, x.ndim)
        require(x.shape[at] == num, f"axis {at} of {list(x.shape)} does not have size {num}")
        return tuple(x[_along(at, position)] for position in range(num))

    return compute


def _split(x: Array, sizes: list[int], axis: int) -> tuple[Array, ...]:
    require(min(sizes) >= 0 and sum(sizes) == x.shape[axis], f"cannot split {x.shape[axis]} into {sizes}")
    return tuple(x[_along(axis, slice(end - n, end))] for n, end in zip(sizes, accumulate(sizes), strict=True))


@op("Split", returns="T*num_split", moves=slice(1, None))
def split(*, num_split: int) -> Compute:
    require(0 < num_split <= MAX_OUTPUTS, f"cannot split into {num_split} parts")

    def compute(axis: Array, x: Array) -> tuple[Array, ...]:
        at = axis_of(axis, x.ndim)
        return _split(x, [x.shape[at] // num_split] * num_split, at)

    return compute


@op("SplitV", returns="T*num_split", moves=FIRST)
def split_v(*, num_split: int) -> Compute:
    def compute(x: Array, size_splits: Array, axis: Array) -> tuple[Array, ...]:
        at, sizes = axis_of(axis, x.ndim), integers(size_splits)
        require(len(sizes) == num_split, f"{len(sizes)} sizes were given for {num_split} parts")
        if -1 in sizes:
            sizes[sizes.index(-1)] = x.shape[at] - sum(sizes) - 1
        return _split(x, sizes, at)

    return compute


def _paddings(x: Array, paddings: Array) -> list[list[int]]:
    require(paddings.shape == (x.ndim, 2), f"paddings of shape {list(paddings.shape)} do not suit rank {x.ndim}")
    require(paddings.min(initial=0) >= 0, f"paddings {paddings.tolist()} are negative")
    return paddings.tolist()  # type: ignore[no-any-return]


@op("Pad", "PadV2", moves=FIRST)
def pad() -> Compute:
    def compute(x: Array, paddings: Array, value: Array | None = None) -> Array:
        widths = _paddings(x, paddings)
        fill = value if value is not None else b"" if x.dtype.hasobject else 0
        return np.pad(x, widths, constant_values=fill) if widths else x

    return compute


@op("MirrorPad", moves=FIRST)
def mirror_pad(*, mode: str) -> Compute:
    require(mode in ("REFLECT", "SYMMETRIC"), f"mode {mode!r} is neither REFLECT nor SYMMETRIC")
    edge = int(mode == "REFLECT")  # which does not repeat the edge

    def compute(x: Array, paddings: Array) -> Array:
        for axis, (before, after) in enumerate(_paddings(x, paddings)):
            if before or after:
                n = x.shape[axis]
                require(max(before, after) <= n - edge, f"cannot mirror {max(before, after)} of {n} elements")
                mirror = x[_along(axis, slice(None, None, -1))]
                head = [mirror[_along(axis, slice(n - edge - before, n - edge))]] if before else []
                tail = [mirror[_along(axis, slice(edge, edge + after))]] if after else []
                x = np.concatenate([*head, x, *tail], axis)
        return x

    return compute


def _in_nhwc(data_format: str, compute: Compute) -> Compute:
    require(data_format in ("NHWC", "NCHW"), f"data_format {data_format!r} is neither NHWC nor NCHW")
    if data_format == "NHWC":
        return compute
    return lambda x: compute(x.transpose((0, 2, 3, 1))).transpose((0, 3, 1, 2))


@op("DepthToSpace", moves=FIRST)
def depth_to_space(*, block_size: int, data_format: str = "NHWC") -> Compute:
    def compute(x: Array) -> Array:
        (n, h, w, c), b = x.shape, block_size
        blocks = x.reshape((n, h, w, b, b, c // b**2))
        return blocks.transpose((0, 1, 3, 2, 4, 5)).reshape((n, h * b, w * b, c // b**2))

    require(block_size > 1, f"block_size {block_size} is not above 1")
    return _in_nhwc(data_format, compute)


@op("SpaceToDepth", moves=FIRST)
def space_to_depth(*, block_size: int, data_format: str = "NHWC") -> Compute:
    def compute(x: Array) -> Array:
        (n, h, w, c), b = x.shape, block_size
        blocks = x.reshape((n, h // b, b, w // b, b, c))
        return blocks.transpose((0, 1, 3, 2, 4, 5)).reshape((n, h // b, w // b, c * b**2))

    require(block_size > 1, f"block_size {block_size} is not above 1")
    return _in_nhwc(data_format, compute)


def _blocks(x: Array, block_shape: Array, margins: Array) -> list[int]:
    blocks = integers(block_shape)
    require(len(blocks) < x.ndim and min(blocks, default=1) > 0, f"blocks of {blocks} do not suit {list(x.shape)}")
    require(margins.shape == (len(blocks), 2) and margins.min(initial=0) >= 0, f"{margins.tolist()} are not margins")
    return blocks


@op("SpaceToBatchND", moves=FIRST)
def space_to_batch() -> Compute:
    def compute(x: Array, block_shape: Array, paddings: Array) -> Array:
        blocks = _blocks(x, block_shape, paddings)
        m, rest = len(blocks), x.shape[len(blocks) + 1 :]
        x = np.pad(x, [[0, 0], *paddings.tolist(), *[[0, 0]] * len(rest)], constant_values=0)
        outer = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
        split = x.reshape((x.shape[0], *(n for pair in zip(outer, blocks, strict=True) for n in pair), *rest))
        order = (*range(2, 2 * m + 1, 2), 0, *range(1, 2 * m, 2), *range(2 * m + 1, split.ndim))
        return split.transpose(order).reshape((x.shape[0] * math.prod(blocks), *outer, *rest))

    return compute


@op("BatchToSpaceND", moves=FIRST)
def batch_to_space() -> Compute:
    def compute(x: Array, block_shape: Array, crops: Array) -> Array:
        blocks = _blocks(x, block_shape, crops)
        m, batch = len(blocks), x.shape[0] // math.prod(blocks)
        split = x.reshape((*blocks, batch, *x.shape[1:]))
        order = (m, *(axis for i in range(m) for axis in (m + 1 + i, i)), *range(2 * m + 1, split.ndim))
        sizes = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
        kept = [slice(start, size - end) for size, (start, end) in zip(sizes, crops.tolist(), strict=True)]
        require(all(part.start <= part.stop for part in kept), f"crops {crops.tolist()} exceed {sizes}")
        return split.transpose(order).reshape((batch, *sizes, *x.shape[m + 1 :]))[(slice(None), *kept)]

    return compute

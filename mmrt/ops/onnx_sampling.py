"""ONNX's ops that read channels-last images at positions which are themselves data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import check_indices, integers, narrow, round_half_away, widen
from mmrt.ops.registry import plain_op, require
from mmrt.ops.resize import Taps, cubic, resample_axis
from mmrt.ops.windows import Sizes, Sliding

_MOST_PIXELS = 2**31  # of a batch, as a tap's index has 32 bits


def _around(at: Array, mode: str) -> Taps:
    """Return, along a new first axis, the whole positions that interpolate `at` and their weights."""
    if mode == "nearest":
        return np.rint(at)[None], np.ones((1, *at.shape), at.dtype)
    low = np.floor(at)
    fraction = at - low
    if mode == "linear":
        return np.stack((low, low + 1)), np.stack((1 - fraction, fraction))
    offsets = np.arange(-1, 3, dtype=at.dtype).reshape(-1, *[1] * at.ndim)
    return low + offsets, cubic(abs(offsets - fraction), 0, 0.75).astype(at.dtype)


def _interpolate(images: Array, along_axes: Sequence[Taps]) -> Array:
    """Sum the pixels that the taps of all axes meet at. Each has the shape [taps, image, *points]. Outside is 0."""
    *sizes, channels = images.shape
    require(math.prod(sizes) < _MOST_PIXELS, f"images of shape {list(images.shape)} have too many pixels")
    points = along_axes[0][0].shape[1:]
    pixels = np.arange(len(images), dtype=np.int32).reshape(1, -1, *[1] * (len(points) - 1))
    weights, is_inside = np.ones(pixels.shape, along_axes[0][1].dtype), np.ones(pixels.shape, bool)
    for size, (at, own) in zip(sizes[1:], along_axes, strict=True):
        shape = len(pixels) * len(at), *points
        pixels = (pixels[:, None] * size + at.astype(np.int32)).reshape(shape)
        weights = (weights[:, None] * own).reshape(shape)
        is_inside = (is_inside[:, None] & (at >= 0) & (at < size)).reshape(shape)
    by_tap = len(pixels), math.prod(points)
    taps = np.where(is_inside, pixels, -1).reshape(by_tap).T, weights.reshape(by_tap).T
    return resample_axis(images.reshape(math.prod(sizes), channels), 0, taps).reshape(*points, channels)


def _reflected(at: Array, size: int, align_corners: bool) -> Array:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return low + span - abs((at - low) % (2 * span) - span) if span else np.zeros_like(at)


@plain_op("onnx.GridSample")
def grid_sample(images: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: bool) -> Array:
    """The grid's coordinates run from -1 to 1, and start with that of the last axis."""
    require(
        images.ndim > 2 and grid.ndim == images.ndim and (len(grid), grid.shape[-1]) == (len(images), images.ndim - 2),
        f"a grid of shape {list(grid.shape)} does not suit {len(images)} images of sizes {list(images.shape[1:-1])}",
    )
    grid, along_axes = grid.astype(np.float64 if images.itemsize == 8 else np.float32, copy=False), []
    for axis, size in enumerate(images.shape[1:-1]):
        unit = grid[..., -1 - axis] + 1
        at, weights = _around(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2, mode)
        at = _reflected(at, size, align_corners) if padding_mode == "reflection" else at
        along_axes.append((at if padding_mode == "zeros" else at.clip(0, size - 1), weights))
    return narrow(_interpolate(images, along_axes), images)


@plain_op("onnx.DeformedWindows")
def deformed_windows(
    images: Array, filter_shape: Array, offsets: Array, mask: Array | None = None, *, sliding: Sliding, groups: int
) -> Array:
    """Return, as each output pixel's depth, what the taps of its window meet in each channel once they are moved.

    Each of the `groups` of channels has an offset for every tap and axis, and may have a factor in `mask`.
    """
    batch, *sizes, channels = sliding.to_channels_last(images).shape
    window = tuple(integers(filter_shape)[2:])
    outputs, pads = sliding.fit(tuple(sizes), window)
    taps = math.prod(window)
    require(channels % groups == 0, f"{channels} channels are not {groups} groups")
    for name, given, each in (("offsets", offsets, sliding.rank), ("mask", mask, 1)):
        depth = groups * taps * each
        is_right = given is None or given.shape == (batch, *outputs, depth)
        require(is_right, f"its {name} must have the shape {[batch, depth, *outputs]}")

    def by_group(x: Array, *shape: int) -> Array:
        """Make each group of the last axis an image of its own, whose pixels have `shape`."""
        split = widen(x).reshape(*x.shape[:-1], groups, math.prod(shape))
        return np.moveaxis(split, -2, 1).reshape(batch * groups, *x.shape[1:-1], *shape)

    moves, along_axes = by_group(offsets, taps, sliding.rank), []
    for axis, (output, tap) in enumerate(zip(np.indices(outputs), np.indices(window), strict=True)):
        at = output[..., None] * sliding.strides[axis] - pads[axis][0] + tap.ravel() * sliding.dilations[axis]
        along_axes.append(_around(at.astype(moves.dtype) + moves[..., axis], "linear"))
    met = _interpolate(by_group(images, channels // groups), along_axes)
    met = met if mask is None else met * by_group(mask, taps, 1)
    met = np.moveaxis(met.reshape(batch, groups, *met.shape[1:]), (1, -2), (-3, -1))
    return narrow(met.reshape(batch, *outputs, channels * taps), images)


def _bin_taps(start: Array, length: Array, bins: int, samples: int, size: int) -> Taps:
    """Return the taps of each bin along one axis of a box: two for each of its samples, which may be left open as 0."""
    step = length / bins
    samples = samples or max(math.ceil(step), 0)
    at = start + np.arange(bins, dtype=step.dtype)[:, None] * step
    at = at + (np.arange(samples, dtype=step.dtype) + 0.5) * step / max(samples, 1)
    indices, weights = _around(at.clip(0, size - 1), "linear")
    weights *= (at >= -1) & (at <= size)
    return np.hstack(indices.clip(max=size - 1).astype(np.int32)), np.hstack(weights)  # type: ignore[call-overload]


@plain_op("onnx.RoiAlign")
def roi_align(
    images: Array,
    boxes: Array,
    which: Array,
    *,
    sizes: Sizes,
    scale: float,
    samples: int,
    is_max: bool,
    half_pixel: bool,
) -> Array:
    """A box is its left, top, right and bottom. As in ONNX Runtime, a maximum is that of the weighted pixels."""
    require(which.ndim == 1 and boxes.shape == (len(which), 4), "it needs four corners and an index for each box")
    require(np.isfinite(boxes).all(), "a box is not finite")
    check_indices(which, len(images))
    x, corners = np.ascontiguousarray(widen(images)), widen(boxes) * scale - 0.5 * half_pixel
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = lengths if half_pixel else lengths.clip(1)
    result = np.zeros((len(which), *sizes, x.shape[-1]), x.dtype)
    for out, n, (left, top), (width, height) in zip(result, which, corners[:, :2], lengths, strict=True):
        rows, row_weights = _bin_taps(top, height, sizes[0], samples, x.shape[1])
        columns, column_weights = _bin_taps(left, width, sizes[1], samples, x.shape[2])
        if not (rows.size and columns.size):
            continue
        if is_max:
            weights = np.multiply.outer(row_weights, column_weights)[..., None]
            out[...] = (x[n][rows[..., None, None], columns] * weights).max((1, 3))
        else:
            first, count = rows.min(), rows.shape[1] * columns.shape[1] // 4
            across = resample_axis(x[n, first : rows.max() + 1], 1, (columns, column_weights))
            out[...] = resample_axis(across, 0, (rows - first, row_weights / count))
    return narrow(result, images)


@plain_op("onnx.MaxRoiPool")
def max_roi_pool(images: Array, boxes: Array, *, sizes: Sizes, scale: float) -> Array:
    """A box is its image's index, and its left, top, right and bottom pixels. A bin that is empty gives 0."""
    require(boxes.ndim == 2 and boxes.shape[1] == 5, f"{list(boxes.shape)} is not the shape of a list of boxes")
    which, corners = boxes[:, 0].astype(np.int64), round_half_away(widen(boxes[:, 1:]) * scale).astype(np.int32)
    check_indices(which, len(images))

    def bins(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
        starts, ends = ((each.astype(np.int64) + first).clip(0) for each in (np.floor(edges[:-1]), np.ceil(edges[1:])))
        return [*map(slice, starts, ends)]

    result = np.zeros((len(boxes), *sizes, images.shape[-1]), images.dtype)
    for out, n, (left, top, right, bottom) in zip(result, which, corners.tolist(), strict=True):
        rows, columns = bins(top, bottom, sizes[0]), bins(left, right, sizes[1])
        for y, x in np.ndindex(sizes):
            if (part := images[n, rows[y], columns[x]]).size:
                out[y, x] = part.max((0, 1))
    return result

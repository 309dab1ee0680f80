"""Resizing and cropping images. Positions are worked out in float32, because TensorFlow's rounding decides ties."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops import _vision
from mmrt.ops.common import integers, padded, round_half_away
from mmrt.ops.registry import Compute, check_choice, op, plain_op, require

Taps = tuple[Array, Array]  # for each new pixel, the old ones that it sums and their weights; -1 is no pixel

_per_axis = lru_cache(maxsize=64)  # enough for both axes of an image pyramid
_HALF = np.float32(0.5)
_CUBIC_STEPS = 1024  # TensorFlow reads bicubic weights from a table of this many steps


def new_size(images: Array, size: Array) -> list[int]:
    sizes = integers(size)
    if images.ndim != 4 or 0 in images.shape[1:3] or len(sizes) != 2 or min(sizes) <= 0:
        require(False, f"a batch of images of shape {list(images.shape)} cannot take the size {sizes}")
    return sizes


def _pixels(images: Array) -> Array:
    return np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)


def _scale(old: int, new: int, align_corners: bool) -> np.float32:
    corner = int(align_corners and min(old, new) > 1)
    return np.float32(old - corner) / np.float32(new - corner)


def _sources(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Return where each new pixel falls among the old."""
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers exclude each other")
    return (np.arange(new, dtype=np.float32) + _HALF * half_pixel_centers) * _scale(old, new, align_corners)


@_per_axis
def _nearest(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    at = _sources(old, new, align_corners, half_pixel_centers)
    return (round_half_away(at) if align_corners else at).astype(np.intp)


@plain_op("ResizeNearestNeighbor")
def resize_nearest(
    images: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    height, width = new_size(images, size)
    # Whole rows are cheap to copy, so the columns are picked while there are the fewest rows.
    for axis, new in ((1, height), (2, width))[:: 1 if height < images.shape[1] else -1]:
        at = _nearest(images.shape[axis], new, align_corners, half_pixel_centers)
        images = images.take(at, axis, mode="clip")
    return images


@_per_axis
def _linear(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    return (_sources(old, new, align_corners, half_pixel_centers) - _HALF * half_pixel_centers).clip(0, old - 1)[None]


@plain_op("ResizeBilinear", returns="float32")
def resize_bilinear(
    images: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    height, width = new_size(images, size)
    ys = _linear(images.shape[1], height, align_corners, half_pixel_centers)
    xs = _linear(images.shape[2], width, align_corners, half_pixel_centers)
    if images.shape[1:3] == (height, width):
        return images.astype(np.float32, copy=False)
    count = len(images)
    which = np.arange(count, dtype=np.int32)
    return _vision.sample(_pixels(images), which, ys.repeat(count, 0), xs.repeat(count, 0))


def _crop_grid(start: Array, end: Array, old: int, new: int) -> Array:
    last = np.float32(old - 1)
    if new == 1:
        return np.asarray(_HALF * (start + end) * last)
    return np.asarray(start * last + np.arange(new, dtype=np.float32) * ((end - start) * last / np.float32(new - 1)))


@op("CropAndResize", returns="float32")
def crop_and_resize(*, method: str = "bilinear", extrapolation_value: float = 0.0) -> Compute:
    check_choice("method", method, ("bilinear", "nearest"))

    def compute(images: Array, boxes: Array, which: Array, size: Array) -> Array:
        height, width = new_size(images, size)
        if boxes.size == which.size == 0:
            return np.empty((0, height, width, images.shape[3]), np.float32)
        require(which.ndim == 1 and boxes.shape == (len(which), 4), "it needs four corners and an index for each box")
        ys = _crop_grid(boxes[:, 0:1], boxes[:, 2:3], images.shape[1], height)
        xs = _crop_grid(boxes[:, 1:2], boxes[:, 3:4], images.shape[2], width)
        which = np.ascontiguousarray(which)
        return _vision.sample(_pixels(images), which, ys, xs, extrapolation_value, method == "nearest")

    return compute


def resample_axis(x: Array, axis: int, taps: Taps) -> Array:
    """Replace an axis with weighted sums along it. They have the dtype of the weights, float32 or float64."""
    (indices, weights), before, after = taps, x.shape[:axis], x.shape[axis + 1 :]
    flat = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
    if weights.dtype == np.float32:
        sums = _vision.resample(_pixels(flat), np.ascontiguousarray(indices, np.int32), np.ascontiguousarray(weights))
    else:
        sums = np.einsum("ontc,nt->onc", padded(flat, ((0, 0), (0, 1), (0, 0)))[:, indices], weights)
    return sums.reshape(*before, len(indices), *after)


def _resample(images: Array, rows: Taps, columns: Taps) -> Array:
    # Summing rows is the cheaper pass, so the columns are summed while there are the fewest rows.
    for axis, taps in ((1, rows), (2, columns))[:: 1 if len(rows[0]) < images.shape[1] else -1]:
        images = resample_axis(images if axis == 1 else images.astype(np.float32, copy=False), axis, taps)
    return images


def _resampling(taps: Callable[[int, int], Taps]) -> Compute:
    def compute(images: Array, size: Array) -> Array:
        height, width = new_size(images, size)
        return _resample(images, taps(images.shape[1], height), taps(images.shape[2], width))

    return compute


def normalised(indices: Array, weights: Array, used: Array) -> Taps:
    weights = np.where(used, weights, 0).astype(np.float32)
    total = weights.sum(1, keepdims=True)
    np.divide(weights, total, out=weights, where=abs(total) >= 1000 * np.finfo(np.float32).tiny)
    return np.where(used, indices, -1).astype(np.int32), weights


def cubic(x: Array, b: float, c: float) -> Array:
    """Mitchell and Netravali's family of cubic filters."""
    near = ((12 - 9 * b - 6 * c) * x + (12 * b + 6 * c - 18)) * x * x + (6 - 2 * b)
    far = (((-b - 6 * c) * x + (6 * b + 30 * c)) * x - (12 * b + 48 * c)) * x + (8 * b + 24 * c)
    return np.select([x < 1, x < 2], [near, far]) / 6


@_per_axis
def _bicubic_taps(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Taps:
    at = (_sources(old, new, align_corners, half_pixel_centers) - _HALF * half_pixel_centers)[:, None]
    offsets = np.arange(-1, 3)
    indices = np.floor(at) + offsets
    distances = abs(np.rint((at - np.floor(at)) * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
    if half_pixel_centers:
        return normalised(indices, cubic(distances, 0, 0.5), (indices >= 0) & (indices < old))
    return indices.clip(0, old - 1).astype(np.int32), cubic(distances, 0, 0.75).astype(np.float32)


@op("ResizeBicubic", returns="float32")
def resize_bicubic(*, align_corners: bool = False, half_pixel_centers: bool = False) -> Compute:
    return _resampling(lambda old, new: _bicubic_taps(old, new, align_corners, half_pixel_centers))


@_per_axis
def _area_taps(old: int, new: int, align_corners: bool) -> Taps:
    scale = _scale(old, new, align_corners)
    edges = np.arange(new + 1, dtype=np.float32)[:, None] * scale
    start, end = edges[:-1], edges[1:]
    indices = np.floor(start) + np.arange(int(scale) + 2, dtype=np.float32)
    covered = np.where((indices < start) & (indices + 1 > end), scale, end.clip(max=indices + 1) - start.clip(indices))
    return np.where(indices < end, indices.clip(max=old - 1), -1).astype(np.int32), covered


@op("ResizeArea", returns="float32")
def resize_area(*, align_corners: bool = False) -> Compute:
    add_up = _resampling(lambda old, new: _area_taps(old, new, align_corners))

    def compute(images: Array, size: Array) -> Array:
        sums: Array = add_up(images, size)
        down, across = (_scale(images.shape[axis], sums.shape[axis], align_corners) for axis in (1, 2))
        return np.divide(sums, down * across, out=sums)

    return compute


def _lanczos(x: Array, radius: int) -> Array:
    return np.where(x > radius, 0, np.sinc(x) * np.sinc(x / radius))


_FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {  # the radius, and the weight at a distance
    **{f"lanczos{radius}": (radius, partial(_lanczos, radius=radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x) * (x < 1.5)),
    "box": (1, lambda x: np.heaviside(0.5 - x, 0.5)),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, partial(cubic, b=0, c=0.5)),
    "mitchellcubic": (2, partial(cubic, b=1 / 3, c=1 / 3)),
}


@_per_axis
def _filter_taps(old: int, new: int, scale: float, shift: float, kernel_type: str, antialias: bool) -> Taps:
    require(scale > 0, f"its scale must be positive, but is {scale}")
    radius, weight = _FILTERS[kernel_type]
    step = np.float32(1 / scale)
    stretch = max(step, np.float32(1)) if antialias else np.float32(1)
    reach = np.float32(radius) * stretch
    at = (np.arange(new, dtype=np.float32)[:, None] + _HALF) * step - step * np.float32(shift)
    first, last = np.ceil(at - reach - _HALF).clip(0, old - 1), np.floor(at + reach - _HALF).clip(0, old - 1)
    indices = first + np.arange(min(2 * np.ceil(reach) + 1, old), dtype=np.float32)
    distances = abs((indices + _HALF - at) * (np.float32(1) / stretch))
    return normalised(indices, weight(distances.astype(np.float64)), (indices <= last) & (at >= 0) & (at <= old))


@op("ScaleAndTranslate", returns="float32")
def scale_and_translate(*, kernel_type: str = "lanczos3", antialias: bool = True) -> Compute:
    kernel_type = check_choice("kernel_type", kernel_type.lower(), _FILTERS)

    def compute(images: Array, size: Array, scale: Array, translation: Array) -> Array:
        require(scale.shape == translation.shape == (2,), "its scale and its translation must each be two numbers")
        axes = zip(new_size(images, size), images.shape[1:3], scale.tolist(), translation.tolist(), strict=True)
        rows, columns = (_filter_taps(old, new, *move, kernel_type, antialias) for new, old, *move in axes)
        return _resample(images, rows, columns)

    return compute

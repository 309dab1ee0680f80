"""Resizing images."""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import integers
from mmrt.ops.registry import Compute, op, require


def _targets(images: Array, size: Array) -> list[tuple[int, int]]:
    sizes = integers(size)
    require(images.ndim == 4 and 0 not in images.shape[1:3], f"{list(images.shape)} is not a batch of images")
    require(len(sizes) == 2 and min(sizes) > 0, f"{sizes} is not a height and a width")
    return list(enumerate(sizes, 1))


def _sources(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Return where each new pixel falls among the old. In float32, because TensorFlow's rounding decides ties."""
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers exclude each other")
    corner = int(align_corners and new > 1)
    scale = np.float32(old - corner) / np.float32(new - corner)
    return (np.arange(new, dtype=np.float32) + np.float32(0.5 * half_pixel_centers)) * scale


@op("ResizeNearestNeighbor")
def resize_nearest(*, align_corners: bool = False, half_pixel_centers: bool = False) -> Compute:
    def compute(images: Array, size: Array) -> Array:
        for axis, new in _targets(images, size):
            at = _sources(images.shape[axis], new, align_corners, half_pixel_centers).astype(np.float64)
            images = images.take(np.floor(at + 0.5 * align_corners).astype(np.intp), axis, mode="clip")
        return images

    return compute


@op("ResizeBilinear", returns="float32")
def resize_bilinear(*, align_corners: bool = False, half_pixel_centers: bool = False) -> Compute:
    def compute(images: Array, size: Array) -> Array:
        images = images.astype(np.float32, copy=False)
        for axis, new in reversed(_targets(images, size)):
            at = _sources(images.shape[axis], new, align_corners, half_pixel_centers) - 0.5 * half_pixel_centers
            low, high = (images.take(edge(at).astype(np.intp), axis, mode="clip") for edge in (np.floor, np.ceil))
            images = low + (high - low) * (at - np.floor(at)).reshape(-1, *[1] * (3 - axis))
        return images

    return compute

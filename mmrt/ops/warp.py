"""Projective transforms of images."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import round_half_away
from mmrt.ops.registry import Compute, check_choice, op, require
from mmrt.ops.resize import new_size


def _reflected(at: Array, size: int) -> Array:
    within = np.fmod(at, 2 * size)
    below = np.where(within < -size, within + 2 * size, -within - 1)
    return np.where(at < 0, below, np.where(within >= size, 2 * size - within - 1, within)).clip(0, size - 1)


def _wrapped(at: Array, size: int) -> Array:
    turns = np.trunc(at / max(size - 1, 1))  # TensorFlow counts in periods one shorter than those that it subtracts
    return np.where(at < 0, at - size * (turns - 1), np.where(at > size - 1, at - size * turns, at)).clip(0, size - 1)


_FILLS: dict[str, Callable[[Array, int], Array]] = {
    "CONSTANT": lambda at, size: at,
    "NEAREST": lambda at, size: at.clip(0, size - 1),
    "REFLECT": _reflected,
    "WRAP": _wrapped,
}


@op("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def image_projective_transform(*, interpolation: str, fill_mode: str = "CONSTANT") -> Compute:
    nearest = check_choice("interpolation", interpolation, ("NEAREST", "BILINEAR")) == "NEAREST"
    bring_inside = _FILLS[check_choice("fill_mode", fill_mode, _FILLS)]

    def warp(image: Array, t: Array, rows: Array, columns: Array, fill: Array) -> Array:
        height, width, channels = image.shape
        framed = np.full((channels, height + 2, width + 2), fill, image.dtype)
        framed[:, 1:-1, 1:-1] = image.transpose(2, 0, 1)
        planes = framed.reshape(channels, (height + 2) * (width + 2))

        def index(at: Array, size: int) -> Array:
            return np.fmin(np.fmax(at, -1), size).astype(np.intp) + 1

        scale = t[6] * columns + t[7] * rows + 1
        x = bring_inside((t[0] * columns + t[1] * rows + t[2]) / scale, width)
        y = bring_inside((t[3] * columns + t[4] * rows + t[5]) / scale, height)
        if nearest:
            result = planes.take(index(round_half_away(y), height) * (width + 2) + index(round_half_away(x), width), 1)
        else:
            planes, left, top = planes.astype(np.float32, copy=False), np.floor(x), np.floor(y)
            first, second = index(left, width), index(left + 1, width)
            upper, lower = (
                (left + 1 - x) * planes.take(row + first, 1) + (x - left) * planes.take(row + second, 1)
                for row in (index(top, height) * (width + 2), index(top + 1, height) * (width + 2))
            )
            result = (top + 1 - y) * upper + (y - top) * lower
        result[:, scale == 0] = fill
        return result.transpose(1, 2, 0)  # type: ignore[no-any-return]

    def compute(images: Array, transforms: Array, size: Array, fill: Array | int = 0) -> Array:
        height, width = new_size(images, size)
        require(transforms.shape in ((1, 8), (len(images), 8)), "it needs 8 numbers for each image, or for all")
        rows, columns = np.arange(height, dtype=np.float32)[:, None], np.arange(width, dtype=np.float32)
        result = np.empty((len(images), height, width, images.shape[3]), images.dtype)
        for n, image in enumerate(images):
            result[n] = warp(
                image, transforms[n % len(transforms)], rows, columns, np.asarray(fill).astype(images.dtype)
            )
        return result

    return compute

"""Colour spaces, and adjustments of colour."""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import narrow, widen
from mmrt.ops.registry import plain_op, require

Planes = tuple[Array, Array, Array]


def _planes(images: Array) -> Planes:
    require(images.shape[-1:] == (3,), f"its input must have 3 channels, but has shape {list(images.shape)}")
    first, second, third = np.ascontiguousarray(widen(images).reshape(-1, 3).T)
    return first, second, third


def _pixels(planes: Planes, like: Array) -> Array:
    return narrow(np.stack(planes, 1).reshape(like.shape), like)


def _hue(red: Array, green: Array, blue: Array) -> Planes:
    """Return the hue in [0, 1), and the highest channel and its lead over the lowest."""
    high = np.maximum(np.maximum(red, green), blue)
    spread = high - np.minimum(np.minimum(red, green), blue)
    sixths = np.where(
        red == high, green - blue, np.where(green == high, blue - red + 2 * spread, red - green + 4 * spread)
    )
    hue = np.where(spread > 0, sixths / (6 * spread), 0)
    return hue + (hue < 0), high, spread


def _rgb(hue: Array, high: Array, spread: Array) -> Planes:
    sixths = hue * 6
    shortfalls = 2 - abs(sixths - 3), abs(sixths - 2) - 1, abs(sixths - 4) - 1
    red, green, blue = (high - spread * shortfall.clip(0, 1) for shortfall in shortfalls)
    return red, green, blue


def _saturation(high: Array, spread: Array) -> Array:
    return np.where(high > 0, spread / high, 0)


@plain_op("RGBToHSV")
def rgb_to_hsv(images: Array) -> Array:
    hue, high, spread = _hue(*_planes(images))
    return _pixels((hue, _saturation(high, spread), high), images)


@plain_op("HSVToRGB")
def hsv_to_rgb(images: Array) -> Array:
    hue, saturation, value = _planes(images)
    return _pixels(_rgb(hue, value, saturation * value), images)


@plain_op("AdjustHue")
def adjust_hue(images: Array, delta: Array) -> Array:
    hue, high, spread = _hue(*_planes(images))
    hue += delta.item()
    return _pixels(_rgb(hue - np.floor(hue), high, spread), images)


@plain_op("AdjustSaturation")
def adjust_saturation(images: Array, scale: Array) -> Array:
    hue, high, spread = _hue(*_planes(images))
    return _pixels(_rgb(hue, high, (_saturation(high, spread) * scale.item()).clip(0, 1) * high), images)


@plain_op("AdjustContrastv2")
def adjust_contrast(images: Array, factor: Array) -> Array:
    require(images.ndim >= 3, f"its input must be images, but has shape {list(images.shape)}")
    x = widen(images)
    height, width = x.shape[-3:-1]
    means = x.sum(-3, keepdims=True).sum(-2, keepdims=True) / (height * width)
    # Spread over a row, since NumPy's inner loop would otherwise cover one pixel.
    means = means.repeat(width, -2)
    return narrow((x - means) * factor.item() + means, images)

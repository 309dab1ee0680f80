"""ONNX's Resize, along any axes. Positions are worked out in float32, because ONNX Runtime's rounding decides ties."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import along, axis_of, integers, is_integer, items, limits, narrow
from mmrt.ops.registry import Compute, op, require
from mmrt.ops.resize import Taps, cubic, normalised, resample_axis

_HALF = np.float32(0.5)
CROPPING = "tf_crop_and_resize"
TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    CROPPING,
)
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_WHOLE_NUMBER_SLACK = 1e-4  # above the rounding error of a sum of bytes, which truncating must not turn into a whole 1


class Stretch(NamedTuple):
    """What happens to one axis. A `scale` of 0 is that of the sizes. A crop lies between two fractions of the axis."""

    old: int
    new: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    @property
    def ratio(self) -> float:
        return self.scale or float(np.float32(self.new) / np.float32(self.old))


class Method(NamedTuple):
    """The attributes that say how pixels are made. A `rounding` of "" is down when enlarging, and up otherwise."""

    mode: str
    transform: str
    rounding: str = ""
    cubic_a: float = -0.75
    excludes_outside: bool = False
    antialias: bool = False


def scaled_size(size: int, scale: float) -> int:
    return size * int(scale) if scale % 1 == 0 else int(np.float32(size) * np.float32(scale))


def _sources(transform: str, stretch: Stretch) -> Array:
    """Return where each new pixel falls among the old."""
    old, new, scale, start, end = map(np.float32, stretch._replace(scale=stretch.ratio))
    at: Array = np.arange(stretch.new, dtype=np.float32)
    if new == 1 and transform in ("align_corners", "pytorch_half_pixel", CROPPING):
        at += _HALF * (start + end) * (old - 1) if transform == CROPPING else 0
    elif transform == CROPPING:
        at = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    elif transform == "align_corners":
        at = at * (old - 1) / (new - 1)
    elif transform == "asymmetric":
        at = at / scale
    elif transform == "tf_half_pixel_for_nn":
        at = (at + _HALF) / scale
    else:
        shift = old / 2 * (1 - new / (scale * old)) if transform == "half_pixel_symmetric" else np.float32(0)
        at = shift + (at + _HALF) / scale - _HALF
    return at


@lru_cache(maxsize=64)  # enough for both axes of an image pyramid
def taps_of(method: Method, stretch: Stretch) -> Taps:
    """Return the old pixels that each new one sums, and their weights. The nearest pixel is a sum of one."""
    at, last = _sources(method.transform, stretch).astype(np.float64)[:, None], stretch.old - 1
    if method.mode == "nearest":
        rounded = ROUNDINGS[method.rounding or ("ceil" if stretch.ratio < 1 else "floor")](at)
        return rounded.clip(0, last).astype(np.int32), np.ones(at.shape, np.float32)
    squeeze = min(stretch.ratio, 1) if method.antialias else 1
    reach = math.ceil((1 if method.mode == "linear" else 2) / squeeze)
    at = at.clip(0, last) if method.mode == "linear" and not method.antialias else at
    indices = np.floor(at) + np.arange(1 - reach, reach + 1)
    distances = abs(indices - at) * squeeze
    weights = np.maximum(1 - distances, 0) if method.mode == "linear" else cubic(distances, 0, -method.cubic_a)
    is_used = (indices >= 0) & (indices <= last) if method.excludes_outside else np.True_
    return normalised(indices.clip(0, last), weights, is_used & (weights != 0))


def _stretches(old: list[int], scales: Array, sizes: Array, policy: str) -> list[Stretch]:
    require(bool(scales.size) != bool(sizes.size), "it needs either scales or sizes")
    count = scales.size + sizes.size
    require(count == len(old), f"it has {count} scales or sizes for {len(old)} axes")
    if scales.size:
        require(all(0 < scale < math.inf for scale in items(scales)), f"its scales {items(scales)} must be positive")
        return [Stretch(size, scaled_size(size, scale), scale) for size, scale in zip(old, items(scales), strict=True)]
    pairs = list(zip(old, integers(sizes), strict=True))
    require(
        all(new >= 0 and (size or not new) for size, new in pairs), f"sizes of {old} cannot become {integers(sizes)}"
    )
    stretches = [Stretch(size, new, 0) for size, new in pairs]
    if policy == "stretch":
        return stretches
    scale = (min if policy == "not_larger" else max)(stretch.ratio if stretch.old else 1.0 for stretch in stretches)
    return [Stretch(size, int(np.float32(size) * np.float32(scale) + _HALF), scale) for size in old]


def _changed_axes(
    shape: tuple[int, ...], roi: Array, scales: Array, sizes: Array, axes: tuple[int, ...], policy: str, crops: bool
) -> dict[int, Stretch]:
    """Return what happens to each axis that changes."""
    named = [axis_of(axis, len(shape)) for axis in axes] or list(range(len(shape)))
    require(len(set(named)) == len(named), f"an axis is repeated in {list(axes)}")
    stretches = _stretches([shape[axis] for axis in named], scales, sizes, policy)
    if crops and roi.size:
        require(roi.size == 2 * len(named), f"its roi must be {2 * len(named)} numbers")
        bounds = zip(stretches, *roi.reshape(2, -1).tolist(), strict=True)
        stretches = [stretch._replace(start=start, end=end) for stretch, start, end in bounds]
    elif all(stretch.old == stretch.new for stretch in stretches):  # as in ONNX Runtime, whatever the scales
        return {}
    return {
        axis: stretch
        for axis, stretch in zip(named, stretches, strict=True)
        if stretch.old != stretch.new or stretch.scale not in (0, 1) or (stretch.start, stretch.end) != (0, 1)
    }


def resize_from(resample: Callable[[Any, Method, dict[int, Stretch], float], Any]) -> Callable[..., Compute]:
    """Return the factory of `onnx.Resize`, from a function of a tensor, the method, its changed axes and the fill."""

    def build(*, method: tuple[Any, ...], axes: tuple[int, ...], policy: str, fill: float) -> Compute:
        how = Method(*method)

        def compute(x: Any, roi: Array, scales: Array, sizes: Array) -> Any:
            changes = _changed_axes(x.shape, roi, scales, sizes, axes, policy, how.transform == CROPPING)
            return resample(x, how, changes, fill) if changes else x

        return compute

    return build


def _outside(method: Method, changes: dict[int, Stretch]) -> Iterator[tuple[int, Array]]:
    """Yield each axis along which a crop leaves the image, and the new pixels that do."""
    for axis, stretch in changes.items() if method.transform == CROPPING else ():
        at = _sources(method.transform, stretch)
        if (is_outside := (at < 0) | (at > stretch.old - 1)).any():
            yield axis, is_outside


def _resize(given: Array, method: Method, changes: dict[int, Stretch], fill: float) -> Array:
    shape = [changes[axis].new if axis in changes else size for axis, size in enumerate(given.shape)]
    if 0 in shape:
        return np.empty(shape, given.dtype)
    x = given
    for axis in sorted(changes, key=lambda axis: (changes[axis].ratio, -axis)):  # what shrinks most goes first
        stretch = changes[axis]
        indices, weights = taps_of(method, stretch)
        if method.mode == "nearest":
            x = x.take(indices[:, 0], axis)
        else:
            x = resample_axis(x, axis, (indices, weights.astype(np.float64) if x.itemsize == 8 else weights))
    for axis, is_outside in _outside(method, changes):
        x[along(axis, is_outside)] = fill
    if is_integer(given) and method.mode != "nearest":  # ONNX Runtime truncates, unless it antialiases
        x = np.rint(x) if method.antialias else x + np.copysign(_WHOLE_NUMBER_SLACK, x)
        x = x.clip(limits(given.dtype).min, limits(given.dtype).max)
    return narrow(x, given)


op("onnx.Resize")(resize_from(_resize))

"""Cutting patches out of images and volumes."""

from __future__ import annotations

import math

from numpy.lib.stride_tricks import as_strided

from mmrt.dtypes import Array
from mmrt.ops.common import padded
from mmrt.ops.registry import Compute, op
from mmrt.ops.sliding import parse_sliding, spatial_sizes
from mmrt.ops.windows import Sizes, Sliding


def _patches(sliding: Sliding, window: Sizes) -> Compute:
    def compute(x: Array) -> Array:
        counts, pads = sliding.fit(sliding.to_channels_last(x).shape[1:-1], window)
        x = padded(x, ((0, 0), *pads, (0, 0)))
        batch, channels = x.shape[0], x.shape[-1]
        steps = [
            step * n for by in (sliding.strides, sliding.dilations) for step, n in zip(x.strides[1:], by, strict=False)
        ]
        view = as_strided(x, (batch, *counts, *window, channels), (x.strides[0], *steps, x.strides[-1]))
        return view.copy().reshape(batch, *counts, math.prod(window) * channels)

    return compute


@op("ExtractImagePatches")
def extract_image_patches(*, ksizes: Sizes, strides: Sizes, rates: Sizes, padding: str) -> Compute:
    return _patches(parse_sliding("NHWC", padding, strides, rates), spatial_sizes("ksizes", ksizes, "NHWC"))


@op("ExtractVolumePatches")
def extract_volume_patches(*, ksizes: Sizes, strides: Sizes, padding: str) -> Compute:
    sliding = parse_sliding("NDHWC", padding, strides)
    extract = _patches(sliding, spatial_sizes("ksizes", ksizes, "NDHWC"))

    def compute(x: Array) -> Array:
        # Where SAME patches stop short of the end, this op alone centres them.
        axes = zip(sliding.to_channels_last(x).shape[1:-1], ksizes[1:-1], sliding.strides, strict=True)
        spare = [max((size - 1) % stride + 1 - taps, 0) * (padding == "SAME") for size, taps, stride in axes]
        return extract(x[:, spare[0] // 2 :, spare[1] // 2 :, spare[2] // 2 :])  # type: ignore[no-any-return]

    return compute

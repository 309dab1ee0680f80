"""ONNX's ops on windows that are neither a convolution nor a pool. Their images have the channels first."""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import check_indices, integers, narrow, widen
from mmrt.ops.registry import plain_op, require
from mmrt.ops.sliding import max_with_pixels, overlap_add
from mmrt.ops.windows import Sizes, Sliding


@plain_op("onnx.MaxPoolIndices", returns="int64")
def max_pool_indices(x: Array, *, sliding: Sliding, window: Sizes, column_major: bool) -> Array:
    """Return where each window's maximum is in the flattened input."""
    _, pixels = max_with_pixels(sliding, sliding.to_channels_last(x), window)
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    if column_major:
        pixels = np.arange(math.prod(sizes)).reshape(sizes, order="F").take(pixels)
    planes = np.arange(batch * channels).reshape(batch, channels, *[1] * sliding.rank)
    return np.asarray(sliding.from_channels_last(pixels) + planes * math.prod(sizes))


@plain_op("onnx.MaxUnpool")
def max_unpool(x: Array, indices: Array, wanted: Array | None = None, *, sliding: Sliding, window: Sizes) -> Array:
    """As in ONNX Runtime and torch, the indices count in the result even if its shape is `wanted`."""
    require(x.shape == indices.shape, f"values of shape {list(x.shape)} have indices of shape {list(indices.shape)}")
    sizes, _ = sliding.spread(sliding.to_channels_last(x).shape[1:-1], window, (0,) * sliding.rank)
    result = np.zeros((*x.shape[:2], *sizes) if wanted is None else integers(wanted), x.dtype)
    check_indices(indices, result.size)
    result.put(indices, x)
    return result


@plain_op("onnx.Col2Im")
def columns_to_image(
    given: Array, image_shape: Array, block_shape: Array, *, strides: Sizes, dilations: Sizes, pads: Sizes
) -> Array:
    """Sum blocks into the places of an image that they were cut from."""
    x, sizes, window = widen(given), tuple(integers(image_shape)), tuple(integers(block_shape))
    require(sizes and min(*sizes, *window) > 0, f"blocks of {list(window)} do not suit an image of {list(sizes)}")
    sliding = Sliding.of_onnx(len(sizes), strides, dilations, pads)._replace(channels_first=True)
    counts, widths = sliding.fit(sizes, window)
    require(
        x.ndim == 3 and x.shape[1] % math.prod(window) == 0 and x.shape[2] == math.prod(counts),
        f"{list(x.shape)} is not {list(counts)} blocks of {list(window)}",
    )
    channels = x.shape[1] // math.prod(window)
    blocks = np.moveaxis(x.reshape(len(x), channels, *window, *counts), (0, 1), (len(window), -1))
    result, cuts = np.zeros((len(x), *sizes, channels), x.dtype), tuple([before for before, _ in widths])
    return narrow(
        sliding.from_channels_last(overlap_add(sliding, window, counts, cuts, result, blocks.__getitem__)), given
    )

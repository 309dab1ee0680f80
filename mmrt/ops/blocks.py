"""Ops that move blocks of pixels into the channels or the batch, and back.

As with those of `movement.py`, the planner runs these definitions on its symbolic values.
"""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import integers, padded
from mmrt.ops.movement import FIRST
from mmrt.ops.registry import Compute, Factory, check_choice, op, plain_op, require


def _in_nhwc(data_format: str, compute: Compute) -> Compute:
    if check_choice("data_format", data_format, ("NHWC", "NCHW")) == "NHWC":
        return compute
    return lambda x: compute(x.transpose((0, 2, 3, 1))).transpose((0, 3, 1, 2))


@op("DepthToSpace", view_inputs=FIRST)
def depth_to_space(*, block_size: int, data_format: str = "NHWC", by_channel: bool = False) -> Compute:
    """The depth holds a block pixel by pixel, or else `by_channel`."""

    def compute(x: Array) -> Array:
        (n, h, w, c), b = x.shape, block_size
        if by_channel:
            blocks = x.reshape((n, h, w, c // b**2, b, b)).transpose((0, 1, 2, 4, 5, 3))
        else:
            blocks = x.reshape((n, h, w, b, b, c // b**2))
        return blocks.transpose((0, 1, 3, 2, 4, 5)).reshape((n, h * b, w * b, c // b**2))

    require(block_size > 1, f"block_size {block_size} is not above 1")
    return _in_nhwc(data_format, compute)


@op("SpaceToDepth", view_inputs=FIRST)
def space_to_depth(*, block_size: int, data_format: str = "NHWC", by_channel: bool = False) -> Compute:
    order = (0, 1, 3, 5, 2, 4) if by_channel else (0, 1, 3, 2, 4, 5)

    def compute(x: Array) -> Array:
        (n, h, w, c), b = x.shape, block_size
        blocks = x.reshape((n, h // b, b, w // b, b, c))
        return blocks.transpose(order).reshape((n, h // b, w // b, c * b**2))

    require(block_size > 1, f"block_size {block_size} is not above 1")
    return _in_nhwc(data_format, compute)


def _blocks(x: Array, block_shape: Array, margins: Array) -> list[int]:
    blocks, widths = integers(block_shape), integers(margins)
    require(len(blocks) < x.ndim and min(blocks, default=1) > 0, f"blocks of {blocks} do not suit {list(x.shape)}")
    require(margins.shape == (len(blocks), 2) and min(widths, default=0) >= 0, f"{widths} are not margins")
    return blocks


@plain_op("SpaceToBatchND", view_inputs=FIRST)
def space_to_batch_nd(x: Array, block_shape: Array, paddings: Array) -> Array:
    blocks = _blocks(x, block_shape, paddings)
    m, rest = len(blocks), x.shape[len(blocks) + 1 :]
    x = padded(x, [[0, 0], *paddings.tolist(), *[[0, 0]] * len(rest)])
    outer = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    split = x.reshape((x.shape[0], *(n for pair in zip(outer, blocks, strict=True) for n in pair), *rest))
    order = (*range(2, 2 * m + 1, 2), 0, *range(1, 2 * m, 2), *range(2 * m + 1, split.ndim))
    return split.transpose(order).reshape((x.shape[0] * math.prod(blocks), *outer, *rest))


@plain_op("BatchToSpaceND", view_inputs=FIRST)
def batch_to_space_nd(x: Array, block_shape: Array, crops: Array) -> Array:
    blocks = _blocks(x, block_shape, crops)
    m, batch = len(blocks), x.shape[0] // math.prod(blocks)
    split = x.reshape((*blocks, batch, *x.shape[1:]))
    order = (m, *(axis for i in range(m) for axis in (m + 1 + i, i)), *range(2 * m + 1, split.ndim))
    sizes = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    kept = [slice(start, size - end) for size, (start, end) in zip(sizes, crops.tolist(), strict=True)]
    require(all(part.start <= part.stop for part in kept), f"crops {crops.tolist()} exceed {sizes}")
    return split.transpose(order).reshape((batch, *sizes, *x.shape[m + 1 :]))[(slice(None), *kept)]


def _in_squares(compute: Compute) -> Factory:
    def build(*, block_size: int) -> Compute:
        require(block_size > 1, f"block_size {block_size} is not above 1")
        blocks = np.array([block_size] * 2)
        return lambda x, margins: compute(x, blocks, margins)

    return build


op("SpaceToBatch", view_inputs=FIRST)(_in_squares(space_to_batch_nd))
op("BatchToSpace", view_inputs=FIRST)(_in_squares(batch_to_space_nd))

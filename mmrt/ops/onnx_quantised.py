"""ONNX's quantisation: to and from integers, and exact products of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.graph.node import Node
from mmrt.ops.common import EXACT_IN_FLOAT32, LARGEST_FACTOR, along, axis_of, integer_range, taking_vectors
from mmrt.ops.onnx_casts import to_narrow_float
from mmrt.ops.registry import Compute, create_kernel, op, plain_op, require
from mmrt.ops.windows import Sliding

_EXACT_DEPTH = EXACT_IN_FLOAT32 // LARGEST_FACTOR**2  # products that float32 can always sum


def spread(terms: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    """Make scales or zero points broadcast to `shape`. There is one in all, or one per index or block of `axis`."""
    if terms.size == 1:
        return terms.reshape(())
    at = axis_of(axis, len(shape))
    if not block_size and terms.shape == (shape[at],):
        return terms.reshape(-1, *[1] * (len(shape) - at - 1))
    if block_size and terms.ndim == len(shape) and terms.shape[at] == -(-shape[at] // block_size):
        repeated = terms.repeat(min(block_size, shape[at]), at)[along(at, slice(shape[at]))]
        return np.broadcast_to(repeated, shape)
    blocks = f" in blocks of {block_size}" if block_size else ""
    raise InvalidArgumentError(
        f"scales or zero points of shape {list(terms.shape)} do not suit axis {axis} of {list(shape)}{blocks}"
    )


@plain_op("onnx.QuantizeLinear", returns="dtype")
def quantize_linear(
    x: Array, scale: Array, zero: Array, *, dtype: np.dtype[Any], axis: int, block_size: int, saturate: bool
) -> Any:
    """It divides in the dtype of `scale`."""
    scale, zero = (spread(terms, x.shape, axis, block_size) for terms in (scale, zero.astype(np.float32)))
    steps = np.asarray(x.astype(scale.dtype, copy=False) / scale).astype(np.float32, copy=False)
    if (bounds := integer_range(dtype.name)) is None:
        return to_narrow_float(np.where(zero == 0, steps, steps + zero), dtype=dtype, saturate=saturate)
    return np.clip(np.rint(steps) + zero, *bounds).astype(dtype)


@plain_op("onnx.DequantizeLinear", returns="float32")
def dequantize_linear(x: Array, scale: Array, zero: Array, *, axis: int, block_size: int) -> Array:
    y = x.astype(np.float32)
    y -= spread(zero.astype(np.float32), x.shape, axis, block_size)
    y *= spread(scale, x.shape, axis, block_size)
    return y


@plain_op("onnx.IntegerMatMul", returns="int32")
def integer_mat_mul(a: Array, b: Array, zero: Array) -> Any:
    """Multiply, as NumPy does, `a` by `b` less its zero points. The sums are exact, and wrap only as int32 does.

    `b` has 8-bit integers. `a` has such integers less their zero points already, in float32.
    """

    def multiply(left: Array, right: Array) -> Any:
        fits = min(left.ndim, right.ndim) >= 2 and left.shape[-1] == right.shape[-2]
        require(fits, f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
        parts = [slice(start, start + _EXACT_DEPTH) for start in range(0, left.shape[-1] or 1, _EXACT_DEPTH)]
        return sum(
            (left[..., part] @ (right[..., part, :].astype(np.float32) - zero)).astype(np.int32) for part in parts
        )

    return taking_vectors(multiply, False)(a, b)


@op("onnx.IntegerConvolution", returns="int32")
def integer_convolution(*, sliding: Sliding, groups: int) -> Compute:
    """As `onnx.IntegerMatMul`, for `_Convolution`."""
    convolve = create_kernel(Node("", "_Convolution", (), {"sliding": sliding, "groups": groups}))

    def compute(x: Array, filters: Array, zero: Array) -> Any:
        return convolve(x.astype(np.float64), filters.astype(np.float64) - zero).astype(np.int64).astype(np.int32)

    return compute

"""ONNX Runtime's ops on weights of a few bits, with a scale for each block of them."""

from __future__ import annotations

from mmrt.dtypes import UINT8
from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx.attending import known_rank, part, reshaped
from mmrt.frontends.onnx.building import FLOAT32, INT32, INT64, Value, cast, constant, emit, shape_of, size_along
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.creation import LAST
from mmrt.frontends.onnx.rules.indexing import gather
from mmrt.frontends.onnx.rules.movement import concat
from mmrt.frontends.onnx.rules.quantised import dequantised
from mmrt.ops.common import axis_of
from mmrt.ops.registry import require

# The numbers that bitsandbytes' codes stand for: a float of 4 bits, and quantiles of the normal distribution.
_FP4 = tuple(sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _unpacked(x: Value, bits: int) -> Value:
    if bits not in (2, 4, 8):
        raise UnimplementedError(f"its attribute bits={bits} is not handled")
    return x if bits == 8 else emit("onnx.UnpackBits", x, bits=bits, dtype=UINT8)


def _times(a: Value, weights: Value, is_transposed: bool, bias: Value | None = None) -> Value:
    y = emit(
        "_MatMul", cast(a, FLOAT32), weights, transpose_a=False, transpose_b=is_transposed, batched=True, vectors=True
    )
    return cast(y if bias is None else y + cast(bias, FLOAT32), a.dtype)


@rule("com.microsoft::MatMulNBits")
def mat_mul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    block_of: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # the least that will do, and float32 is the most
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """`block_of` names the block whose scale each of the K rows has. By default they follow each other."""
    if weight_prepacked or (b.shape and 0 in b.shape):
        raise UnimplementedError("weights that are empty, or prepacked for a GPU, are not handled")
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    blocks = -(-K // block_size)
    codes, scales = part(_unpacked(reshaped(b, N, -1), bits), 1, 0, K), reshaped(scales, N, blocks)
    if zeros is not None:
        zeros = reshaped(zeros, N, -1)
        zeros = part(_unpacked(zeros, bits) if zeros.dtype is UINT8 else zeros, 1, 0, blocks)
    if block_of is not None:
        picked, block_size = part(block_of, 0, 0, K), 1
        scales, zeros = gather(scales, picked, axis=1), zeros and gather(zeros, picked, axis=1)
    weights = dequantised(codes, scales, zeros or constant(1 << bits - 1, UINT8), 1, block_size)
    return _times(a, weights, True, bias)


@rule("com.microsoft::MatMulBnb4")
def mat_mul_bnb4(
    a: Value,
    b: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # which changes no result
    transB: int = 1,
) -> Value:
    """Each byte has two codes, the high one first."""
    if quant_type not in (0, 1):
        raise UnimplementedError(f"its attribute quant_type={quant_type} is not handled")
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    numbers = _NF4 if quant_type else _FP4
    pairs = constant([(high, low) for high in numbers for low in numbers], FLOAT32)
    flat = part(reshaped(gather(pairs, cast(b, INT32), axis=0), -1), 0, 0, N * K)
    return _times(a, reshaped(dequantised(flat, reshaped(scales, -1), None, 0, block_size), N, K), bool(transB))


@rule("com.microsoft::GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only what is picked is dequantised, unless the blocks lie along the same axis. An index out of range gives 0."""
    rank = known_rank(data, "its data")
    along, blocked = axis_of(gather_axis, rank), axis_of(quantize_axis, rank)
    size, wanted = size_along(data, along), reshaped(cast(indices, INT64), -1)
    allowed = emit("Minimum", emit("Maximum", wanted, -size), size - 1)

    def picked(x: Value, is_due: bool) -> Value:
        is_shared = x.shape is not None and x.shape[along] == 1
        return gather(x, allowed, axis=along) if is_due and (x is data or not is_shared) else x

    is_early = along != blocked
    codes, factors, zeros = picked(data, is_early), picked(scales, is_early), zeros and picked(zeros, is_early)
    if data.dtype is UINT8:
        codes = _unpacked(codes, bits)
        zeros = part(_unpacked(zeros, bits), -1, 0, size_along(scales, -1)) if zeros else constant(1 << bits - 1, UINT8)
    rows = dequantised(codes, factors, zeros, blocked, block_size or LAST)
    rows = rows if is_early else gather(rows, allowed, axis=along)
    is_inside = reshaped(emit("Equal", wanted, allowed), -1, *[1] * (rank - along - 1))
    rows, sizes = emit("SelectV2", is_inside, rows, rows.like(0)), shape_of(rows)
    shape = concat(part(sizes, 0, 0, along), shape_of(indices), part(sizes, 0, along + 1), axis=0)
    return cast(emit("Reshape", rows, shape), scales.dtype)

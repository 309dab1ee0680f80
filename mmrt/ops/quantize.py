"""Ops between floats and the small integers that stand for them.

One rounding error can move a result by a whole step, so the arithmetic follows TensorFlow's order and precision.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of, limits, narrow, round_half_away
from mmrt.ops.registry import Compute, op, plain_op, require

_MODES = ("MIN_COMBINED", "MIN_FIRST", "SCALED")


def _half_up(x: Array) -> Array:
    return np.floor(x + x.dtype.type(0.5))  # type: ignore[no-any-return]


def _rounding(round_mode: str) -> Compute:
    known: dict[str, Compute] = {"HALF_TO_EVEN": np.rint, "HALF_AWAY_FROM_ZERO": round_half_away, "HALF_UP": _half_up}
    require(round_mode in known, f"there is no round_mode {round_mode!r}")
    return known[round_mode]


def _clamp(x: Array, low: Any, high: Any) -> Array:
    return np.maximum(np.minimum(x, high), low)  # type: ignore[no-any-return]


def _ranges(x: Array, low: Array, high: Array, axis: int) -> tuple[Array, Array]:
    """Shape the bounds to broadcast against `x`. An axis of -1 means one range for the whole tensor."""
    shape = () if axis == -1 else (x.shape[axis], *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))
    return low.reshape(shape), high.reshape(shape)


def _scales(low: Array, high: Array, lowest: Any, highest: Any) -> tuple[Array, Array]:
    """Return the largest factors that keep each bound within the codes."""
    most = low.dtype.type(limits(low.dtype).max)
    return np.where(lowest * low > 0, lowest / low, most), np.where(highest * high > 0, highest / high, most)


@op("Dequantize", returns="dtype")
def dequantize(
    *, mode: str = "MIN_COMBINED", narrow_range: bool = False, axis: int = -1, dtype: Any = np.float32
) -> Compute:
    require(mode in _MODES, f"there is no mode {mode!r}")

    def compute(x: Array, low: Array, high: Array) -> Array:
        (low, high), codes = _ranges(x, low, high, axis), x.astype(np.float32)
        lowest, highest = np.float32(np.iinfo(x.dtype).min), np.float32(np.iinfo(x.dtype).max)
        step = (high - low) / (highest - lowest)
        if mode == "SCALED":
            values = codes * (np.maximum(low / (lowest + narrow_range), high / highest) if lowest else high / highest)
        elif mode == "MIN_FIRST":  # the range moves so that zero falls on a code
            values = np.where(step == 0, low, round_half_away(low / step) * step + (codes - lowest) * step)
        else:
            values = low + (codes - lowest) * step
        return np.asarray(values, dtype)

    return compute


@op("QuantizeV2", returns="output:T output_min:float32 output_max:float32")
def quantize(
    *,
    T: np.dtype[Any],
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> Compute:
    require(mode in _MODES, f"there is no mode {mode!r}")
    require(mode == "SCALED" or round_mode == "HALF_AWAY_FROM_ZERO", f"{round_mode} needs the mode SCALED")
    rounded, codes, single = _rounding(round_mode), np.iinfo(T), np.float32
    lowest, highest = single(codes.min + (narrow_range and mode == "SCALED")), single(codes.max)

    def compute(x: Array, given_low: Array, given_high: Array) -> tuple[Array, Array, Array]:
        low, high = _ranges(x, given_low, given_high, axis)
        require((low <= high).all(), "min_range exceeds max_range")
        least = np.maximum(np.maximum(abs(low), abs(high)), single(1)) * single(ensure_minimum_range)
        low = np.minimum(low, single(0))
        high = np.maximum(np.maximum(high, low + least), single(0))
        scale = ((codes.max - codes.min) / (high - low).astype(float)).astype(single)
        if mode == "SCALED":
            scale = np.minimum(*_scales(low, high, lowest, highest))
            low, high = lowest / scale, highest / scale
            result = rounded(_clamp(x, low, high) * scale)
        elif mode == "MIN_FIRST":
            result = rounded(x * scale) - (rounded(low * scale) - lowest)
        else:
            result = (_clamp(x, low, high) - low) * scale
            result = rounded(result + lowest) if lowest else _half_up(result)
        result = _clamp(result.astype(float), codes.min, codes.max).astype(T)
        shape = () if axis == -1 else (-1,)
        return result, np.reshape(low, shape), np.reshape(high, shape)

    return compute


@op("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Compute:
    require(0 < num_bits < 63 - signed_input, f"num_bits {num_bits} is out of range")
    rounded, top = _rounding(round_mode), 2 ** (num_bits - signed_input)

    def compute(x: Array, low: Array, high: Array) -> Array:
        if not x.size:
            return x
        if not range_given:
            others = tuple([each for each in range(x.ndim) if axis == -1 or each != axis_of(axis, x.ndim)])
            low, high = np.asarray(np.fmin.reduce(x, others)), np.asarray(np.fmax.reduce(x, others))
        low, high = _ranges(x, low, high, axis)
        require(not (low > high).any(), "input_min exceeds input_max")
        lowest, highest = x.dtype.type(narrow_range - top if signed_input else 0), x.dtype.type(top - 1)
        by_low, by_high = _scales(low, high, lowest, highest)
        low_decides = by_low < by_high
        step = np.where(low_decides, low / lowest, high / highest)
        if range_given:
            x = _clamp(x, np.where(low_decides, low, lowest * step), np.where(low_decides, highest * step, high))
        return narrow(rounded(x * np.minimum(by_low, by_high)) * step, x)

    return compute


@op("QuantizeAndDequantizeV3")
def quantize_and_dequantize_v3(
    *, signed_input: bool = True, range_given: bool = True, narrow_range: bool = False, axis: int = -1
) -> Compute:
    return lambda x, low, high, num_bits: quantize_and_dequantize(
        signed_input=signed_input,
        num_bits=num_bits.item(),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )(x, low, high)


def _fake_quant(low: Array, high: Array, num_bits: int, narrow_range: bool, divides: bool = False) -> Compute:
    """Return the function that rounds to `num_bits` over a range, which moves so that zero falls on a code."""
    require(2 <= num_bits <= 16, f"num_bits {num_bits} is not in [2, 16]")
    lowest, highest = np.float32(narrow_range), np.float32(2**num_bits - 1)
    is_blank = (low == 0) & (high == 0)
    span = np.where(is_blank, np.float32(1), high - low)
    step, scale = span / (highest - lowest), (highest - lowest) / span
    zero = round_half_away(_clamp(lowest - low / step, lowest, highest))
    low, high = (lowest - zero) * step, np.where(is_blank, np.float32(0), (highest - zero) * step)
    offset = _half_up(-low * scale)

    def compute(x: Array) -> Array:
        shifted = _clamp(x, low, high) - low
        return _half_up((shifted / step if divides else shifted * scale) - offset) * step

    return compute


@op("FakeQuantWithMinMaxArgs", returns="float32")
def fake_quant_args(*, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False) -> Compute:
    require(min < max, f"min {min} is not below max {max}")
    return _fake_quant(np.array(min, np.float32), np.array(max, np.float32), num_bits, narrow_range)


@op("FakeQuantWithMinMaxVars", returns="float32")
def fake_quant_vars(*, num_bits: int = 8, narrow_range: bool = False) -> Compute:
    @lru_cache(1)  # the range is nearly always a constant
    def for_range(low: float, high: float) -> Compute:
        return _fake_quant(np.array(low, np.float32), np.array(high, np.float32), num_bits, narrow_range, divides=True)

    return lambda x, low, high: for_range(low.item(), high.item())(x)


@plain_op("FakeQuantWithMinMaxVarsPerChannel", returns="float32")
def fake_quant_per_channel(x: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False) -> Any:
    require(x.ndim and low.shape == high.shape == x.shape[-1:], "it needs a min and a max for each channel")
    return _fake_quant(low, high, num_bits, narrow_range)(x)

"""Weights that were stored as small integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of
from mmrt.ops.registry import Compute, op, require


@op("Dequantize", returns="dtype")
def dequantize(
    *, mode: str = "MIN_COMBINED", narrow_range: bool = False, axis: int = -1, dtype: Any = np.float32
) -> Compute:
    require(mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED"), f"there is no mode {mode!r}")

    def compute(x: Array, low: Array, high: Array) -> Array:
        shape = () if axis == -1 else (-1, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))
        low, high, codes = low.reshape(shape), high.reshape(shape), x.astype(np.float32)
        lowest, highest = np.float32(np.iinfo(x.dtype).min), np.float32(np.iinfo(x.dtype).max)
        step = (high - low) / (highest - lowest)
        if mode == "SCALED":
            values = codes * (np.maximum(low / (lowest + narrow_range), high / highest) if lowest else high / highest)
        elif mode == "MIN_FIRST":  # the range moves so that zero falls on a code
            steps = np.trunc(low / step + np.copysign(np.float32(0.5), low))
            values = np.where(step == 0, low, steps * step + (codes - lowest) * step)
        else:
            values = low + (codes - lowest) * step
        return np.asarray(values).astype(dtype, copy=False)

    return compute

"""Ops that make a tensor from a shape or a range."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import filled, integers, is_integer, narrow, widen, zeros
from mmrt.ops.registry import Compute, op, plain, plain_op, require

plain("Fill", lambda dims, value: filled(integers(dims), value.reshape(()), value.dtype))
plain("ZerosLike", lambda x: zeros(x.shape, x.dtype))
plain("OnesLike", lambda x: filled(x.shape, 1, x.dtype))
plain("BroadcastArgs", lambda a, b: np.array(np.broadcast_shapes(integers(a), integers(b)), a.dtype))


@op("Empty")
def empty(*, dtype: np.dtype[Any], init: bool = False) -> Compute:
    return lambda shape: zeros(integers(shape), dtype)


@plain_op("Range", returns="Tidx")
def _range(start: Array, limit: Array, delta: Array) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    if not (first <= last if step > 0 else step < 0 and first >= last):
        raise InvalidArgumentError(f"steps of {step} never lead from {first} to {last}")
    if is_integer(start):
        return np.arange(first, last, step, dtype=start.dtype)
    steps = np.arange(math.ceil(abs((limit - start) / delta)), dtype=widen(start).dtype)
    return narrow(widen(start) + steps * widen(delta), start)


@plain_op("onnx.Range")
def _range_or_nothing(start: Array, limit: Array, delta: Array) -> Array:
    """Steps that lead away from the limit give no elements."""
    is_empty = (limit.item() - start.item()) * delta.item() < 0
    return np.empty(0, start.dtype) if is_empty else _range(*(x.reshape(()) for x in (start, limit, delta)))


@plain_op("LinSpace")
def _linspace(start: Array, stop: Array, num: Array) -> Array:
    require(num > 0, "num must be positive")
    points = np.linspace(start.item(), stop.item(), num.item())
    points[0] = start.item()  # even if the step is not finite
    return narrow(points, start)

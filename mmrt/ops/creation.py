"""Ops that make a tensor from a shape or a range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import integers, is_integer, narrow
from mmrt.ops.registry import Compute, op, plain, require

plain("Fill", lambda dims, value: np.full(integers(dims), value, value.dtype))
plain("ZerosLike", lambda x: np.full(x.shape, b"" if x.dtype.hasobject else 0, x.dtype))
plain("OnesLike", np.ones_like)
plain("BroadcastArgs", lambda a, b: np.array(np.broadcast_shapes(integers(a), integers(b)), a.dtype))


def _range(start: Array, limit: Array, delta: Array) -> Array:
    require(delta != 0, "delta is 0")
    require(start <= limit if delta > 0 else start >= limit, f"steps of {delta} never lead from {start} to {limit}")
    if is_integer(start):
        return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)
    return narrow(start + np.arange(math.ceil(abs((limit - start) / delta))).astype(start.dtype) * delta, start)


plain("Range", _range, "Tidx")
plain("LinSpace", lambda start, stop, num: narrow(np.linspace(start, stop, num.item()), start))


def _random(seed: int, seed2: int, draw: Callable[[np.random.Generator, list[int]], Array]) -> Compute:
    """A seeded op repeats from Session to Session, though not with TensorFlow's numbers."""
    if not (seed or seed2):  # a generator kept here would give every forked worker the same numbers
        return lambda shape: draw(np.random.default_rng(), integers(shape))
    generator = np.random.default_rng([seed % 2**64, seed2 % 2**64])
    return lambda shape: draw(generator, integers(shape))


@op("RandomUniform", pure=False)
def random_uniform(*, dtype: np.dtype[Any], seed: int = 0, seed2: int = 0) -> Compute:
    # Whole multiples of the dtype's precision at 1, so that no rounding, here or after adding 1, reaches the top.
    steps = 2 ** (np.finfo(dtype).nmant if dtype.kind == "f" else 7)
    return _random(seed, seed2, lambda rng, shape: np.asarray(rng.integers(0, steps, shape) / steps).astype(dtype))


@op("RandomStandardNormal", pure=False)
def random_standard_normal(*, dtype: np.dtype[Any], seed: int = 0, seed2: int = 0) -> Compute:
    return _random(seed, seed2, lambda rng, shape: rng.standard_normal(shape).astype(dtype))

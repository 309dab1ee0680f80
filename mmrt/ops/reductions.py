"""Ops that reduce or scan along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of, is_integer, narrow, reduction_axes, truncating_divide, widen
from mmrt.ops.registry import Compute, op

Axes = tuple[int, ...]


def _sum(x: Array, axes: Axes) -> Any:
    # NumPy adds along an outer axis one row at a time, which loses digits in float32.
    return x.sum(axes, np.float64 if x.dtype == np.float32 else None, keepdims=True)


def _mean(x: Array, axes: Axes) -> Any:
    total, count = _sum(x, axes), math.prod(x.shape[axis] for axis in axes)
    return truncating_divide(total, np.array(max(count, 1), total.dtype)) if is_integer(x) else total / count


def _extreme(x: Array, sign: int) -> Any:
    return (np.iinfo(x.dtype).max if sign > 0 else np.iinfo(x.dtype).min) if is_integer(x) else sign * np.inf


def _reduction(name: str, reduce: Callable[[Array, Axes], Any], returns: str = "") -> None:
    @op(name, returns=returns)
    def build(*, keep_dims: bool = False) -> Compute:
        def compute(x: Array, axis: Array) -> Array:
            axes = reduction_axes(axis, x.ndim)
            result = narrow(reduce(widen(x), axes), x)
            return result if keep_dims else result.squeeze(axes)

        return compute


_reduction("Sum", _sum)
_reduction("Mean", _mean)
_reduction("Prod", lambda x, axes: x.prod(axes, keepdims=True))
_reduction("Max", lambda x, axes: x.max(axes, keepdims=True, initial=_extreme(x, -1)))
_reduction("Min", lambda x, axes: x.min(axes, keepdims=True, initial=_extreme(x, 1)))
_reduction("All", lambda x, axes: x.all(axes, keepdims=True), "bool")
_reduction("Any", lambda x, axes: x.any(axes, keepdims=True), "bool")


@op("ArgMax", returns="output_type")
def arg_max(*, output_type: Any = np.int64) -> Compute:
    return lambda x, axis: np.argmax(x, axis_of(axis, x.ndim)).astype(output_type)


@op("ArgMin", returns="output_type")
def arg_min(*, output_type: Any = np.int64) -> Compute:
    return lambda x, axis: np.argmin(x, axis_of(axis, x.ndim)).astype(output_type)


def _scan(name: str, combine: np.ufunc) -> None:
    @op(name)
    def build(*, exclusive: bool = False, reverse: bool = False) -> Compute:
        def compute(x: Array, axis: Array) -> Array:
            at = axis_of(axis, x.ndim)
            rows = np.moveaxis(widen(x), at, 0)[:: -1 if reverse else 1]
            if exclusive:
                rows = np.concatenate([np.full_like(rows[:1], combine.identity), rows[:-1]])
            return narrow(np.moveaxis(combine.accumulate(rows)[:: -1 if reverse else 1], 0, at), x)

        return compute


_scan("Cumsum", np.add)
_scan("Cumprod", np.multiply)

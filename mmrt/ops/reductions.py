"""Ops that reduce or scan along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import (
    along,
    axis_of,
    conjugate,
    extreme,
    filled,
    is_integer,
    narrow,
    reduction_axes,
    truncating_divide,
    widen,
)
from mmrt.ops.registry import Compute, op, plain, plain_op

Axes = tuple[int, ...]

_add: Compute = np.add.reduce


def _sum(x: Array, axes: Axes, keep: bool) -> Any:
    # NumPy adds along an outer axis one row at a time, which loses digits in float32.
    return _add(x, axes, np.float64 if x.dtype.char == "f" else None, keepdims=keep)


def _mean(x: Array, axes: Axes, keep: bool) -> Any:
    total, count = _sum(x, axes, keep), math.prod([x.shape[axis] for axis in axes])
    if not count and x.dtype.kind != "f":  # TensorFlow gives NaN only for real floats
        return total
    return truncating_divide(total, np.array(count, total.dtype)) if is_integer(x) else total / count


def _norm(x: Array, axes: Axes, keep: bool) -> Any:
    return np.sqrt(_sum(x * conjugate(x), axes, keep))


def _folding(combine: np.ufunc, sign: int = 0) -> Callable[[Array, Axes, bool], Any]:
    """With no elements to reduce, the result is the identity, or else the extreme in the direction of `sign`."""

    def reduce(x: Array, axes: Axes, keep: bool) -> Any:
        if sign and not x.size:
            return combine.reduce(x, axes, keepdims=keep, initial=extreme(x, sign))
        return combine.reduce(x, axes, x.dtype, keepdims=keep)

    return reduce


def _kernel(reduce: Callable[[Array, Axes, bool], Any], keep: bool) -> Compute:
    return lambda x, axis: narrow(reduce(widen(x), reduction_axes(axis, x.ndim), keep), x)


@op("Mean")
def mean(*, keep_dims: bool = False, zero_if_empty: bool = False) -> Compute:
    """The mean of no floats is NaN in TensorFlow, but 0 in ONNX Runtime."""
    return _kernel(lambda x, *how: (_sum if zero_if_empty and not x.size else _mean)(x, *how), keep_dims)


def _reduction(name: str, reduce: Callable[[Array, Axes, bool], Any], returns: str = "") -> None:
    @op(name, returns=returns)
    def build(*, keep_dims: bool = False) -> Compute:
        return _kernel(reduce, keep_dims)


_reduction("Sum", _sum)
_reduction("EuclideanNorm", _norm)
_reduction("Prod", _folding(np.multiply))
_reduction("Max", _folding(np.maximum, -1))
_reduction("Min", _folding(np.minimum, 1))
_reduction("All", _folding(np.logical_and), "bool")
_reduction("Any", _folding(np.logical_or), "bool")
plain("L2Loss", lambda x: narrow(_sum(np.square(widen(x)), tuple(range(x.ndim)), False) / 2, x))


plain("onnx.AxesOrAll", lambda axes, rank: axes if axes.size else np.arange(rank.item(), dtype=axes.dtype))


def _position(name: str, find: Callable[..., Any], worst: float) -> None:
    @op(name, returns="output_type")
    def build(*, output_type: Any = np.int64) -> Compute:
        def compute(given: Array, axis: Array) -> Any:
            x = widen(given)
            if x.dtype.kind == "f" and x.size and math.isnan(x.item(x.argmax())):  # NumPy picks NaN; TensorFlow never
                x = np.where(x == x, x, worst)
            return np.asarray(find(x, axis_of(axis, x.ndim))).astype(output_type, copy=False)

        return compute


_position("ArgMax", np.ndarray.argmax, -np.inf)
_position("ArgMin", np.ndarray.argmin, np.inf)


def _scan(name: str, combine: np.ufunc) -> None:
    @plain_op(name)
    def compute(x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
        at = axis_of(axis, x.ndim)
        direction = along(at, slice(None, None, -1 if reverse else 1))
        terms = widen(x)[direction]
        if exclusive:
            given, terms = terms, filled(x.shape, combine.identity, terms.dtype)
            terms[along(at, slice(1, None))] = given[along(at, slice(-1))]
        return narrow(combine.accumulate(terms, at, terms.dtype)[direction], x)


_scan("Cumsum", np.add)
_scan("Cumprod", np.multiply)
_scan("CumulativeLogsumexp", np.logaddexp)

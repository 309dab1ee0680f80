"""Softmax, and the norms of layers and vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx.building import (
    FLOAT64,
    Value,
    axes_from,
    cast,
    constant,
    emit,
    shape_of,
    size_along,
    swapped,
    widened,
)
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.reductions import reduced


def _hardmax(x: Value) -> Value:
    return emit("OneHot", emit("ArgMax", x, constant(-1)), size_along(x, -1), x.like(1), x.like(0))


def on_rows(function: Callable[[Value], Value], x: Value, *, axis: int, opset: int) -> Value:
    """Before opset 13, a row is all the axes from `axis` on."""
    if opset >= 13 or axis in (-1, (x.rank or 0) - 1):
        return swapped(function(swapped(x, axis)), axis)
    return emit("Reshape", function(emit("onnx.Flatten", x, axis=axis)), shape_of(x))


rule("Softmax")(partial(on_rows, partial(emit, "Softmax")))
rule("LogSoftmax")(partial(on_rows, partial(emit, "LogSoftmax")))
rule("Hardmax")(partial(on_rows, _hardmax))


def inverse_root_mean_square(x: Value, axes: Value, epsilon: float) -> Value:
    return emit("Rsqrt", reduced("Mean", emit("Square", x), axes) + epsilon)


def _stashed(x: Value, stash_type: int) -> Value:
    """Statistics are never taken in fewer bits than float32's, or than the input has."""
    return cast(x, FLOAT64) if dtype_of(stash_type) is FLOAT64 else widened(x)


@rule("LayerNormalization")
def layer_norm(
    given: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """Return the result, the mean and the inverse of the standard deviation."""
    x, axes = _stashed(given, stash_type), axes_from(given, axis)
    mean = reduced("Mean", x, axes)
    centred = x - mean
    factor = inverse_root_mean_square(centred, axes, epsilon)
    y = centred * factor * cast(scale, x.dtype)
    y = y if bias is None else y + cast(bias, x.dtype)
    return [cast(y, given.dtype), *(cast(each, dtype_of(stash_type)) for each in (mean, factor))]


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(given: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Value]:
    """Return the result, and the inverse of the root mean square."""
    x = _stashed(given, stash_type)
    factor = inverse_root_mean_square(x, axes_from(given, axis), epsilon)
    return [cast(x * factor * cast(scale, x.dtype), scale.dtype), cast(factor, dtype_of(stash_type))]


@rule("LpNormalization")
def lp_norm(given: Value, *, axis: int, p: int) -> Value:
    """A vector of zeros stays one."""
    if p not in (1, 2):
        raise UnimplementedError(f"its attribute p={p} is not handled")
    x = widened(given)
    total = reduced("Sum", emit("Abs" if p == 1 else "Square", x), constant([axis]))
    norm = total if p == 1 else emit("Sqrt", total)
    return cast(emit("SelectV2", emit("Equal", norm, x.like(0)), x.like(0), x / norm), given.dtype)

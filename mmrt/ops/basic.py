"""Ops that hold a graph together, or check it, and compute nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.graph.node import Shape
from mmrt.ops.registry import NOTHING, Compute, op, plain, plain_op, require

plain("Identity StopGradient Snapshot", lambda x: x)
plain("IdentityN", lambda *xs: xs, "T")
plain("NoOp", lambda: (), NOTHING)


@op("PreventGradient")
def prevent_gradient(*, message: str = "") -> Compute:
    return lambda x: x


@op("Const")
def const(*, value: Array) -> Compute:
    return lambda: value


@op("Placeholder", "PlaceholderV2")
def placeholder(*, shape: Shape | None = None) -> Compute:
    raise InvalidArgumentError("it must be fed")


@op("PlaceholderWithDefault")
def placeholder_with_default(*, shape: Shape | None = None) -> Compute:
    return lambda default: default


@op("EnsureShape")
def ensure_shape(*, shape: Shape | None) -> Compute:
    def compute(x: Array) -> Array:
        require(shape is None or shape.admits(x.shape), f"its input has shape {list(x.shape)}, not {shape}")
        return x

    return compute


@plain_op("onnx.EnsureDtype", returns="dtype")
def ensure_dtype(x: Array, *, dtype: np.dtype[Any]) -> Array:
    x = np.asarray(x)
    require(x.dtype == dtype, f"its kernel gave {x.dtype}, not {dtype}. Declare the type in the model's value_info.")
    return x


@plain_op("onnx.UnlessTraining")
def unless_training(x: Array, dropout_rate: Array, is_training: Array) -> Array:
    if is_training.any() and dropout_rate.any():
        raise UnimplementedError("it is in training mode, which is not handled")
    return x


@plain_op("Assert", pure=False, returns=NOTHING)
def assert_(condition: Array, *data: Array, summarize: int = 3) -> tuple[()]:
    if not condition.all():
        shown = " ".join(str(item.reshape(-1)[: summarize if summarize >= 0 else None].tolist()) for item in data)
        raise InvalidArgumentError(f"assertion failed: {shown}")
    return ()


@plain_op("CheckNumerics", pure=False)
def check_numerics(x: Array, *, message: str) -> Array:
    require(np.isfinite(x).all(), f"{message}: the tensor holds NaN or Inf")
    return x

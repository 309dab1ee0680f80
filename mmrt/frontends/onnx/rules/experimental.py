"""The ops that early opsets marked as experimental. The standard dropped most, but ONNX Runtime still runs them."""

from __future__ import annotations

from mmrt.frontends.onnx.building import Value, constant, emit
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.creation import LAST
from mmrt.frontends.onnx.rules.movement import Sizes, slice_

rule("DynamicSlice")(slice_)


@rule("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@rule("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@rule("ImageScaler")
def image_scaler(x: Value, *, bias: tuple[float, ...] = (0.0,), scale: float = 1.0) -> Value:
    return x * scale + constant([[[each]] for each in bias], x.dtype)


@rule("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return emit("Tanh", x * beta) * alpha


@rule("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return emit("Softplus", x * beta) * alpha


@rule("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return emit("SelectV2", emit("Greater", x, x.like(alpha)), x, x.like(0))


@rule("Crop")
def crop(x: Value, *, border: Sizes, scale: Sizes = ()) -> Value:
    """`scale` is the result's height and width, which then override the right and bottom borders."""
    left, top, right, bottom = border
    ends = (top + scale[0], left + scale[1]) if scale else (-bottom or LAST, -right or LAST)
    return slice_(x, starts=(top, left), ends=ends, axes=(2, 3))

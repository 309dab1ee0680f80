"""Arithmetic, logic and activations."""

from __future__ import annotations

import math
from functools import partial, reduce

from mmrt.frontends.onnx.building import BOOL, FLOAT64, Value, cast, constant, emit, scalar, shape_of, widened
from mmrt.frontends.onnx.rules import rule
from mmrt.ops.common import TANH_GELU_CUBIC, TANH_GELU_SLOPE
from mmrt.ops.registry import check_choice

_NAMED_ALIKE = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div Equal Erf Exp
    Expm1 Floor Greater Less Log Log1p Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub
    Tan Tanh"""
_OPS = {name: name for name in _NAMED_ALIKE.split()} | {
    "Add": "AddV2",
    "And": "LogicalAnd",
    "BitwiseNot": "Invert",
    "GreaterOrEqual": "GreaterEqual",
    "IsNaN": "IsNan",
    "LessOrEqual": "LessEqual",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "PRelu": "onnx.PRelu",
    "Where": "SelectV2",
    "Xor": "NotEqual",
}


def _directly(op: str, *inputs: Value) -> Value:
    return emit(op, *inputs)


def _pairwise(op: str, *inputs: Value) -> Value:
    return reduce(partial(emit, op), inputs)


for _theirs, _ours in _OPS.items():
    rule(_theirs)(partial(_directly, _ours))
for _theirs, _ours in {"Sum": "AddV2", "Max": "Maximum", "Min": "Minimum"}.items():
    rule(_theirs)(partial(_pairwise, _ours))


@rule("Mean")
def mean(*inputs: Value) -> Value:
    return cast(_pairwise("AddV2", *map(widened, inputs)) / len(inputs), inputs[0].dtype)


@rule("Mod")
def mod(a: Value, b: Value, *, fmod: int) -> Value:
    return emit("Mod" if fmod else "FloorMod", a, b)


@rule("Pow")
def power(base: Value, exponent: Value) -> Value:
    if base.dtype.numpy.kind not in "iu":
        return cast(emit("Pow", widened(base), cast(exponent, widened(base).dtype)), base.dtype)
    if exponent.dtype.numpy.kind in "iu":
        return emit("onnx.IntegerPow", base, exponent)
    return cast(emit("Pow", cast(base, FLOAT64), cast(exponent, FLOAT64)), base.dtype)


@rule("BitShift")
def bit_shift(x: Value, counts: Value, *, direction: str) -> Value:
    return emit(f"onnx.Shift{check_choice('direction', direction, ('LEFT', 'RIGHT')).title()}", x, counts)


@rule("IsInf")
def is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    found, x = emit("IsInf", x), x if x.dtype is FLOAT64 else cast(x, FLOAT64)
    for is_detected, other_side in ((detect_negative, "Greater"), (detect_positive, "Less")):
        if not is_detected:
            found = emit("LogicalAnd", found, emit(other_side, x, x.like(0)))
    return found


@rule("Clip")
def clip(
    x: Value, low: Value | None = None, high: Value | None = None, *, min: float | None = None, max: float | None = None
) -> Value:
    """The bounds are attributes before opset 11. Exporters write them as vectors of one element too."""
    for op, bound, number in (("Maximum", low, min), ("Minimum", high, max)):
        if bound is not None:
            x = emit(op, x, scalar(bound))
        elif number is not None:
            x = emit(op, x, x.like(number))
    return x


@rule("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return emit("LeakyRelu", x, alpha=alpha)


@rule("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    curve = emit("Elu", x)
    return curve if alpha == 1 else emit("SelectV2", emit("Less", x, x.like(0)), curve * alpha, x)


@rule("Selu")
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return cast(elu(widened(x), alpha=alpha) * gamma, x.dtype)


@rule("Celu")
def celu(x: Value, *, alpha: float) -> Value:
    curve = emit("Expm1", widened(x) / alpha) * alpha
    return emit("SelectV2", emit("Less", x, x.like(0)), cast(curve, x.dtype), x)


@rule("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return cast(clip(widened(x) * alpha + beta, min=0, max=1), x.dtype)


@rule("Gelu")
def gelu(given: Value, *, approximate: str = "none") -> Value:
    x = widened(given)
    if check_choice("approximate", approximate, ("none", "tanh")) == "tanh":
        curve = emit("Tanh", x * (x * x * (TANH_GELU_CUBIC * TANH_GELU_SLOPE) + TANH_GELU_SLOPE))
    else:
        curve = emit("Erf", x * math.sqrt(0.5))
    return cast(x * (curve * 0.5 + 0.5), given.dtype)


@rule("Dropout")
def dropout(
    x: Value,
    rate: Value | None = None,
    is_training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    opset: int,
    outputs: tuple[bool, ...],
) -> list[Value]:
    """It drops nothing, and refuses to train."""
    if is_training is not None:
        x = emit("onnx.UnlessTraining", x, rate or x.like(ratio), is_training)
    if len(outputs) < 2:
        return [x]
    return [x, emit("Fill", shape_of(x), constant(1, BOOL if opset >= 10 else x.dtype))]

"""Lowerings of elementwise ops and reductions."""

from __future__ import annotations

from functools import partial, reduce
from math import nan

from mmrt.compiler._codegen import Value, apply, expect, normalise, reduce_axes
from mmrt.ops.common import SELU_ALPHA, SELU_SCALE, reduction_axes
from mmrt.ops.registry import Compute, Factory, without_attributes


def _reciprocal(x: Value) -> Value:
    return apply("div", x.recorder.scalar(1), x)


def _square(x: Value) -> Value:
    return apply("mul", x, x)


def _power(x: Value, exponent: Value) -> Value:
    if exponent.number in (2, 3):
        return _square(x) if exponent.number == 2 else apply("mul", _square(x), x)
    return apply("pow", x, exponent)


def _negated(x: Value) -> Value:
    return apply("mul", x, -1.0)


def _floor(x: Value) -> Value:
    nearest = apply("round", x)
    return apply("sub", nearest, apply("less", x, nearest))


def _add_n(*xs: Value) -> Value:
    expect(all(x.shape == xs[0].shape for x in xs))
    return reduce(partial(apply, "add"), xs)


def _log_softmax(x: Value) -> Value:
    shifted = apply("sub", x, apply("row_max", x))
    is_largest = apply("equal", shifted, 0.0)
    below = apply("row_sum", apply("unless", apply("exp", shifted), is_largest))
    others = apply("add", below, apply("add", apply("row_sum", is_largest), -1.0))
    return apply("sub", shifted, apply("softplus", apply("log", others)))  # which is log1p


def _choose(mask: Value, a: Value, b: Value) -> Value:
    return apply("add", apply("when", a, mask), apply("unless", b, mask))


def _select(mask: Value, a: Value, b: Value) -> Value:
    expect(a.shape == b.shape and mask.shape in ((), a.shape[:1], a.shape))
    return _choose(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b)


_TESTS: dict[str, Compute] = {
    "Less": partial(apply, "less"),
    "LessEqual": partial(apply, "at_most"),
    "Greater": lambda a, b: apply("less", b, a),
    "GreaterEqual": lambda a, b: apply("at_most", b, a),
    "Equal": partial(apply, "equal"),
    "NotEqual": lambda a, b: apply("equal", apply("equal", a, b), 0.0),
}

_PLAIN: dict[str, Compute] = {
    "Add AddV2": partial(apply, "add"),
    "AddN": _add_n,
    "Sub": partial(apply, "sub"),
    "Mul": partial(apply, "mul"),
    "Div RealDiv": partial(apply, "div"),
    "Maximum": partial(apply, "max"),
    "Minimum": partial(apply, "min"),
    "ClipByValue": lambda x, low, high: apply("max", apply("min", x, high), low),
    "Pow": _power,
    "SquaredDifference": lambda a, b: _square(apply("sub", a, b)),
    "Square": _square,
    "Neg": _negated,
    "Abs": partial(apply, "abs"),
    "Floor": _floor,
    "Ceil": lambda x: _negated(_floor(_negated(x))),
    "Round Rint": partial(apply, "round"),
    "Sqrt": partial(apply, "sqrt"),
    "Rsqrt": lambda x: _reciprocal(apply("sqrt", x)),
    "Reciprocal Inv": _reciprocal,
    "Exp": partial(apply, "exp"),
    "Log": partial(apply, "log"),
    "Sin": partial(apply, "sin"),
    "Cos": partial(apply, "cos"),
    "Tanh": partial(apply, "tanh"),
    "Sigmoid": partial(apply, "sigmoid"),
    "Erf": partial(apply, "erf"),
    "Erfc": partial(apply, "erfc"),
    "Relu": lambda x: apply("max", x, 0.0),
    "Relu6": lambda x: apply("min", apply("max", x, 0.0), 6.0),
    "Elu": lambda x: apply("elu", x, 1.0),
    "Selu": lambda x: apply("mul", apply("elu", x, SELU_ALPHA), SELU_SCALE),
    "Softplus": partial(apply, "softplus"),
    "Softsign": lambda x: apply("div", x, apply("add", apply("abs", x), 1.0)),
    "Select": _select,
    "SelectV2": _choose,
    "_UnlessNan": partial(apply, "unless_nan"),
    "onnx.PRelu": partial(apply, "leaky"),
    "Softmax": lambda x: apply("softmax", x, nan),
    "LogSoftmax": _log_softmax,
}


def _mask(*, test: str) -> Compute:
    return _TESTS[test]


def _rounded(*, precision: str) -> Compute:
    return partial(apply, precision)


def _gelu(*, uses_tanh: bool) -> Compute:
    return partial(apply, "tanh_gelu" if uses_tanh else "gelu")


def _normalised(*, epsilon: float, centres: bool) -> Compute:
    return lambda x, axis: normalise(x, reduction_axes(axis, x.ndim), float(epsilon), centres)


def _leaky_relu(*, alpha: float = 0.2) -> Compute:
    return lambda x: apply("leaky", x, float(alpha))


def _bias_add(*, data_format: str = "NHWC") -> Compute:
    def lower(x: Value, bias: Value) -> Value:
        axis = 1 if data_format.startswith("NC") else len(x.shape) - 1
        expect(len(x.shape) >= 2 and bias.shape == (x.shape[axis],))
        return apply("add", x, bias if axis == len(x.shape) - 1 else bias.reshape((bias.size, *[1] * (x.ndim - 2))))

    return lower


def _reduction(kind: str) -> Factory:
    def build(*, keep_dims: bool = False, zero_if_empty: bool = False) -> Compute:  # no step takes an empty tensor
        return lambda x, axis: reduce_axes(kind, x, reduction_axes(axis, x.ndim), keep_dims)

    return build


def _minimum(*, keep_dims: bool = False) -> Compute:
    return lambda x, axis: _negated(_reduction("max")(keep_dims=keep_dims)(_negated(x), axis))


_FACTORIES: dict[str, Factory] = {names: without_attributes(compute) for names, compute in _PLAIN.items()}
_FACTORIES.update({"_Mask": _mask, "_Rounded": _rounded, "LeakyRelu": _leaky_relu, "BiasAdd BiasAddV1": _bias_add})
_FACTORIES["_Gelu"] = _gelu

LOWERINGS = {op: (factory, slice(None)) for names, factory in _FACTORIES.items() for op in names.split()}
LOWERINGS |= {op: (_reduction(op.lower()), slice(1)) for op in ("Sum", "Mean", "Max")}
LOWERINGS["Min"] = _minimum, slice(1)
LOWERINGS["_Normalised"] = _normalised, slice(1)

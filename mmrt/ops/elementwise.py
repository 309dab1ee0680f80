"""Ops on one element, or one broadcast pair, at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.ops.common import SELU_ALPHA, SELU_SCALE, is_integer, narrow, truncating_divide, widen
from mmrt.ops.registry import Compute, op, plain, require


def _widened(function: Callable[[Array], Array]) -> Compute:
    """For a formula of several steps, which would otherwise round to 16 bits after each."""
    return lambda x: narrow(function(widen(x)), x)


def _from_math(function: Callable[[float], float]) -> Compute:
    return lambda x: narrow(np.fromiter(map(function, x.astype(float).flat), float, x.size).reshape(x.shape), x)


def _division(on_integers: Compute, on_floats: Compute) -> Compute:
    def compute(a: Array, b: Array) -> Any:
        if not is_integer(a):
            return on_floats(a, b)
        require(b.all() or not a.size, "integer division by zero")
        return on_integers(a, b)

    return compute


def _power(a: Array, b: Array) -> Any:
    require(not is_integer(b) or b.min(initial=0) >= 0, "an integer cannot be raised to a negative power")
    return np.power(a, b)


def _add_n(*xs: Array) -> Any:
    require(len({x.shape for x in xs}) == 1, f"the inputs differ in shape: {[list(x.shape) for x in xs]}")
    return reduce(np.add, xs)


def _zero_where(condition: Array, x: Array) -> Array:
    return np.where(condition, np.zeros((), x.dtype), x)


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _shift(function: Compute) -> Compute:
    return lambda a, b: function(a, np.clip(b, 0, 8 * a.itemsize - 1).astype(a.dtype))


_SAME_DTYPE: dict[str, Compute] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Rsqrt": _widened(lambda x: 1 / np.sqrt(x)),
    "Reciprocal Inv": np.reciprocal,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round Rint": lambda x: x if is_integer(x) else np.rint(x),
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Erf": _from_math(math.erf),
    "Erfc": _from_math(math.erfc),
    "Relu": lambda x: narrow(np.maximum(x, 0), x),
    "Relu6": lambda x: narrow(np.clip(x, 0, 6), x),
    "Sigmoid": _widened(lambda x: 1 / (1 + np.exp(-x))),
    "Softplus": _widened(lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))),
    "Softsign": _widened(lambda x: x / (1 + np.abs(x))),
    "Elu": _widened(_elu),
    "Selu": _widened(lambda x: SELU_SCALE * _elu(x, SELU_ALPHA)),
    "Add AddV2": np.add,
    "AddN": _add_n,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div RealDiv": _division(truncating_divide, np.divide),
    "TruncateDiv": _division(truncating_divide, lambda a, b: np.trunc(a / b)),
    "FloorDiv": _division(np.floor_divide, lambda a, b: np.floor(a / b)),
    "FloorMod": _division(np.mod, np.mod),
    "Mod TruncateMod": _division(np.fmod, np.fmod),
    "DivNoNan": lambda a, b: _zero_where(b == 0, a / b),
    "MulNoNan": lambda a, b: _zero_where(b == 0, a * b),
    "Pow": _power,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "ClipByValue": lambda x, low, high: np.maximum(np.minimum(x, high), low),
    "SquaredDifference": lambda a, b: (a - b) * (a - b).conj(),
    "Atan2": np.arctan2,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Invert": np.invert,
    "LeftShift": _shift(np.left_shift),
    "RightShift": _shift(np.right_shift),
}
_BOOLEAN: dict[str, Compute] = {
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "IsNan": np.isnan,
    "IsInf": np.isinf,
    "IsFinite": np.isfinite,
}
for _names, _compute in _SAME_DTYPE.items():
    plain(_names, _compute)
for _names, _compute in _BOOLEAN.items():
    plain(_names, _compute, "bool")


def _comparison(compare: Compute, strict: bool, when_incompatible: bool) -> Compute:
    def lenient(a: Array, b: Array) -> Any:
        try:
            return compare(a, b)
        except ValueError:
            return np.array(when_incompatible)

    return compare if strict else lenient


@op("Equal", returns="bool")
def equal(*, incompatible_shape_error: bool = True) -> Compute:
    return _comparison(np.equal, incompatible_shape_error, False)


@op("NotEqual", returns="bool")
def not_equal(*, incompatible_shape_error: bool = True) -> Compute:
    return _comparison(np.not_equal, incompatible_shape_error, True)


@op("LeakyRelu")
def leaky_relu(*, alpha: float = 0.2) -> Compute:
    return _widened(lambda x: np.where(x > 0, x, x * alpha))


@op("Cast", returns="DstT")
def cast(*, DstT: np.dtype[Any], Truncate: bool = False) -> Compute:
    if Truncate:
        raise UnimplementedError("its attribute Truncate=True is not handled")
    if DstT.hasobject:
        raise UnimplementedError("a cast to string is not handled")
    return lambda x: (x.real if x.dtype.kind == "c" and DstT.kind not in "cb" else x).astype(DstT, copy=False)

"""Ops on one element, or one broadcast pair, at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.graph.node import Shape
from mmrt.ops.basic import check_numerics
from mmrt.ops.common import SELU_ALPHA, SELU_SCALE, conjugate, is_integer, limits, narrow, truncating_divide, widen
from mmrt.ops.registry import Compute, op, plain, plain_op, require


def _widened(function: Callable[[Array], Array]) -> Compute:
    """For a formula of several steps, which would otherwise round to 16 bits after each."""
    return lambda x: narrow(function(widen(x)), x)


def _division(on_integers: Compute, on_floats: Compute) -> Compute:
    def compute(a: Array, b: Array) -> Any:
        if not is_integer(a):
            return on_floats(a, b)
        require(np.count_nonzero(b) == b.size or not a.size, "integer division by zero")
        return on_integers(a, b)

    return compute


def _power(a: Array, b: Array) -> Any:
    require(not is_integer(b) or b.min(initial=0) >= 0, "an integer cannot be raised to a negative power")
    return np.power(a, b)


def _add_n(*xs: Array) -> Any:
    require(len({x.shape for x in xs}) == 1, "the inputs differ in shape")
    return reduce(np.add, xs)


def _sign(x: Array) -> Any:
    return _zero_where(x == 0, x / np.abs(x)) if x.dtype.kind == "c" else np.sign(x)


def _squared_difference(a: Array, b: Array) -> Any:
    difference = a - b
    return difference * conjugate(difference)


@plain_op("PopulationCount", returns="uint8")
def _population_count(x: Array) -> Any:
    bits = np.unpackbits(np.ascontiguousarray(x).view(np.uint8))
    return bits.reshape(*x.shape, 8 * x.itemsize).sum(-1, np.uint8)


def _zero_where(condition: Array, x: Array) -> Array:
    return np.where(condition, np.zeros((), x.dtype), x)


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _shift(function: Compute) -> Compute:
    return lambda a, b: function(a, np.clip(b, 0, 8 * a.itemsize - 1).astype(a.dtype))


_SAME_DTYPE: dict[str, Compute] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": _sign,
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
    "Relu": lambda x: narrow(np.maximum(x, 0), x),
    "Relu6": lambda x: narrow(np.minimum(np.maximum(x, 0), 6), x),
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
    "Xdivy": lambda a, b: _zero_where(a == 0, a / b),
    "Xlogy": lambda a, b: _zero_where(a == 0, a * np.log(b)),
    "Xlog1py": lambda a, b: _zero_where(a == 0, a * np.log1p(b)),
    "NextAfter": np.nextafter,
    "Pow": _power,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "ClipByValue": lambda x, low, high: np.maximum(np.minimum(x, high), low),
    "SquaredDifference": _squared_difference,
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
plain("onnx.ShiftLeft", np.left_shift)  # which shift every bit out, where TensorFlow's stop at the last
plain("onnx.ShiftRight", np.right_shift)
plain_op("CheckNumericsV2", pure=False)(check_numerics)


@plain_op("onnx.IntegerPow")
def _integer_power(a: Array, b: Array) -> Any:
    """A negative power is rounded towards zero."""
    return np.where((b < 0) & (abs(a) != 1), 0, np.power(a, abs(b).astype(a.dtype))).astype(a.dtype, copy=False)


@op("AccumulateNV2")
def accumulate_n(*, shape: Shape | None = None) -> Compute:
    return _add_n


@op("ApproximateEqual", returns="bool")
def approximate_equal(*, tolerance: float = 1e-5) -> Compute:
    return lambda a, b: np.abs(a - b) < a.dtype.type(tolerance)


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


@op("_Mask")
def mask(*, test: str) -> Compute:
    """A comparison of floats that gives ones and zeros."""
    compare: Compute = np.equal if test == "Equal" else np.not_equal if test == "NotEqual" else _BOOLEAN[test]
    return lambda a, b: compare(a, b).astype(a.dtype)


plain("_UnlessNan", lambda x, fill: np.where(np.isnan(x), fill, x))
plain("onnx.PRelu", lambda x, slope: np.where(x > 0, x, x * slope))


@op("LeakyRelu")
def leaky_relu(*, alpha: float = 0.2) -> Compute:
    return _widened(lambda x: np.where(x > 0, x, x * alpha))


def _truncated(x: Array, target: np.dtype[Any]) -> Array:
    """Clear the bits of the fraction that `target` lacks, so that a cast to it rounds towards zero."""
    # TensorFlow rounds whatever else it casts to bfloat16.
    if x.dtype.kind not in "fc" or target.kind not in "fcV" or (target.name == "bfloat16" and x.dtype != np.float32):
        return x
    spare = max(limits(x.dtype).nmant - limits(target).nmant, 0)
    bits = np.ascontiguousarray(x).view(f"u{x.real.itemsize}")
    return np.where(x == x, (bits >> spare << spare).view(x.dtype).reshape(x.shape), x)


@op("Cast", returns="DstT")
def cast(*, DstT: np.dtype[Any], SrcT: np.dtype[Any] | None = None, Truncate: bool = False) -> Compute:
    if DstT.hasobject != (SrcT is not None and SrcT.hasobject):
        raise UnimplementedError("a cast between strings and numbers is not handled")
    is_real = DstT.kind != "c"

    def compute(x: Array) -> Array:
        if Truncate:
            x = _truncated(x, DstT)
        return (x.real if is_real and x.dtype.kind == "c" else x).astype(DstT, copy=False)

    return compute


@plain_op("_Narrow", returns="dtype")
def _narrow(x: Array, *, dtype: np.dtype[Any]) -> Array:
    """A cast from the float32 that a narrower tensor was computed in. Readers that can use `x` itself skip it."""
    return x.astype(dtype)


@op("_Rounded")
def rounded(*, precision: str) -> Compute:
    """The float32 numbers that a cast to the dtype named `precision` would leave."""
    dtype = dtypes.lookup(precision).numpy
    return lambda x: x.astype(dtype).astype(np.float32)


@plain_op("Bitcast", returns="type")
def bitcast(x: Array, *, type: np.dtype[Any]) -> Array:
    shape = x.shape
    if x.itemsize > type.itemsize:
        shape = (*shape, x.itemsize // type.itemsize)
    elif x.itemsize < type.itemsize:
        count = type.itemsize // x.itemsize
        require(shape[-1:] == (count,), f"the last axis of {list(shape)} must have size {count}")
        shape = shape[:-1]
    return np.require(x.ravel().view(type), requirements="A").reshape(shape)

"""Linear quantisation, and the ops on quantised tensors, in the standard and in ONNX Runtime's own domain.

Products sum their integers exactly. Every other op dequantises its inputs, works in float32, and quantises its result.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mmrt.dtypes import UINT8, DType
from mmrt.frontends.onnx.building import FLOAT32, Value, axes_from, cast, constant, emit, scalar, swapped
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import normalising, rule, windows, with_attributes_of
from mmrt.frontends.onnx.rules.movement import concat
from mmrt.frontends.onnx.rules.products import mat_mul
from mmrt.frontends.onnx.rules.reductions import reduced
from mmrt.ops.registry import require
from mmrt.ops.windows import Sizes, Sliding

_LEVELS = 255  # the steps from the least uint8 to the greatest


def _terms(terms: Value | None) -> Value:
    """Return scales or zero points in float32, and as a scalar if there is only one. No zero point means 0."""
    if terms is None:
        return constant(0, FLOAT32)
    is_single = terms.shape is not None and all(size == 1 for size in terms.shape)
    return cast(scalar(terms) if is_single else terms, FLOAT32)


def quantised(
    x: Value, scale: Value, zero: Value | None, dtype: DType, axis: int = 1, block_size: int = 0, saturate: int = 1
) -> Value:
    require(block_size >= 0, f"block_size is {block_size}, which is negative")
    attrs = {"dtype": dtype, "axis": axis, "block_size": block_size, "saturate": bool(saturate)}
    return emit("onnx.QuantizeLinear", x, scale, _terms(zero), **attrs)


def dequantised(x: Value, scale: Value, zero: Value | None = None, axis: int = 1, block_size: int = 0) -> Value:
    """The result is float32."""
    require(block_size >= 0, f"block_size is {block_size}, which is negative")
    return emit("onnx.DequantizeLinear", x, _terms(scale), _terms(zero), axis=axis, block_size=block_size)


def _requantised(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    """Quantise a result by one scale, to the dtype of its zero point or else of the input `like`."""
    return quantised(y, scalar(cast(scale, FLOAT32)), zero and scalar(zero), (zero or like).dtype)


@rule("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """Like ONNX Runtime, it divides in float32 unless `precision` says otherwise."""
    dtype = dtype_of(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    require(zero is None or zero.dtype is dtype, f"output_dtype is {dtype}, but its zero point has another")
    scale = cast(_terms(scale), dtype_of(precision) if precision else FLOAT32)
    return quantised(x, scale, zero, dtype, axis, block_size, saturate)


@rule("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize_linear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    return cast(dequantised(x, scale, zero, axis, block_size), dtype_of(output_dtype) if output_dtype else scale.dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    """Return the result, its scale and its zero point. A tensor of zeros has a scale of 1, as in ONNX Runtime."""

    def largest(values: Value) -> Value:
        rows = reduced("Max", values, constant([-1])) if x.rank else values  # long rows are the quickest to reduce
        return emit("Maximum", reduced("Max", rows, axes_from(x, 0), False), x.like(0))

    below = largest(-x)
    spread = largest(x) + below
    scale = emit("SelectV2", emit("Equal", spread, x.like(0)), x.like(1), spread / _LEVELS)
    zero = quantised(below, scale, None, UINT8)
    return [quantised(x, scale, zero, UINT8), scale, zero]


def _by_row(terms: Value) -> Value:
    """A vector has a term for each row of the left matrix."""
    return emit("Reshape", terms, constant([-1, 1])) if terms.rank == 1 else terms


def _zero_points(x: Value, zero: Value | None) -> Value:
    require(zero is None or zero.dtype is x.dtype, f"a tensor of {x.dtype} has a zero point of another dtype")
    return _terms(zero)


def _are_bytes(*operands: Value) -> bool:
    return all(x.dtype.name in ("int8", "uint8") for x in operands)


@rule("MatMulInteger")
def mat_mul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """QLinearMatMul may also give it 8-bit floats, whose product is float32."""
    left, zero = cast(a, FLOAT32) - _by_row(_zero_points(a, a_zero)), _zero_points(b, b_zero)
    if _are_bytes(a, b):
        return emit("onnx.IntegerMatMul", left, b, zero)
    return mat_mul(left, cast(b, FLOAT32) - zero)


@rule("com.microsoft::MatMulIntegerToFloat")
def mat_mul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = cast(mat_mul_integer(a, b, a_zero, b_zero), FLOAT32) * (_terms(a_scale) * _terms(b_scale))
    return cast(y if bias is None else y + cast(bias, FLOAT32), a_scale.dtype)


@rule("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_mat_mul(
    x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize_linear(cast(x, FLOAT32))
    return cast(mat_mul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias), x.dtype)


def _rescaled(sums: Value, factor: Value, y_scale: Value, y_zero: Value | None, like: Value) -> Value:
    """Quantise sums that are in units of `factor`. The scales are combined first, which is how ONNX Runtime rounds."""
    return _requantised(sums * (factor / _terms(y_scale)), constant(1, FLOAT32), y_zero, like)


@rule("QLinearMatMul")
def q_linear_mat_mul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    sums = cast(mat_mul_integer(a, b, a_zero, b_zero), FLOAT32)
    return _rescaled(sums, _by_row(_terms(a_scale)) * _terms(b_scale), y_scale, y_zero, a)


@rule("com.microsoft::QGemm")
def q_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Without `y_scale`, the result is float32."""
    left, right = swapped(a, -2) if transA else a, swapped(b, -2) if transB else b
    sums = cast(mat_mul_integer(left, right, a_zero, b_zero), FLOAT32)
    sums, factor = sums if bias is None else sums + cast(bias, FLOAT32), _terms(a_scale) * alpha * _terms(b_scale)
    return sums * factor if y_scale is None else _rescaled(sums, factor, y_scale, y_zero, a)


def _convolved(
    image: Value, w: Value, x_zero: Value | None, w_zero: Value | None, sliding: Sliding, groups: int
) -> Value:
    """Return the sums for a channels-last image."""
    require(_are_bytes(image, w), f"it needs 8-bit integers, not {image.dtype} and {w.dtype}")
    centred = cast(image, FLOAT32) - scalar(_zero_points(image, x_zero))
    inputs = centred, windows.filters_of(w, sliding.rank), _zero_points(w, w_zero)
    return emit("onnx.IntegerConvolution", *inputs, sliding=sliding, groups=groups)


@rule("ConvInteger")
@with_attributes_of(windows.sliding_of)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, group: int = 1, **window: Any
) -> Value:
    rank = (sliding := windows.sliding_of(x, w, **window)).rank
    sums = _convolved(windows.to_channels_last(x, rank), w, x_zero, w_zero, sliding, group)
    return windows.to_channels_first(sums, rank)


@rule("QLinearConv", "com.microsoft::QLinearConv")
@with_attributes_of(windows.sliding_of)
def q_linear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    group: int = 1,
    **window: Any,
) -> Value:
    rank = (sliding := windows.sliding_of(x, w, **window)).rank
    image = x if channels_last else windows.to_channels_last(x, rank)
    sums = cast(_convolved(image, w, x_zero, w_zero, sliding, group), FLOAT32)
    sums = sums if bias is None else sums + cast(bias, FLOAT32)
    y = _rescaled(sums, _terms(x_scale) * _terms(w_scale), y_scale, y_zero, x)
    return y if channels_last else windows.to_channels_first(y, rank)


def _binary(
    op: str,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    return _requantised(emit(op, dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero)), y_scale, y_zero, a)


rule("com.microsoft::QLinearAdd")(partial(_binary, "AddV2"))
rule("com.microsoft::QLinearMul")(partial(_binary, "Mul"))


def _between_integers(*ops: str) -> Callable[[Callable[..., Value]], None]:
    """Decorate a rule for one float32 input, to make it that of ops which take a quantised one and give another."""

    def register(inner: Callable[..., Value]) -> None:
        @rule(*ops)
        @with_attributes_of(inner)
        def translate(
            x: Value, scale: Value, zero: Value | None, y_scale: Value, y_zero: Value | None = None, **attrs: Any
        ) -> Value:
            return _requantised(inner(dequantised(x, scale, zero), **attrs), y_scale, y_zero, x)

    return register


@_between_integers("com.microsoft::QLinearSigmoid")
def _sigmoid(x: Value) -> Value:
    return emit("Sigmoid", x)


@_between_integers("com.microsoft::QLinearLeakyRelu")
def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return emit("LeakyRelu", x, alpha=alpha)


@_between_integers("com.microsoft::QLinearSoftmax")
def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    """Here `opset` is an attribute: that of the Softmax which this stands for."""
    return normalising.on_rows(partial(emit, "Softmax"), x, axis=axis, opset=opset)


@_between_integers("com.microsoft::QLinearReduceMean")
def _reduce_mean(x: Value, *, axes: Sizes, keepdims: int) -> Value:
    return reduced("Mean", x, constant(axes) if axes else axes_from(x, 0), bool(keepdims))


@_between_integers("com.microsoft::QLinearGlobalAveragePool")
def _global_average_pool(x: Value, *, channels_last: int = 0) -> Value:
    return reduced("Mean", x, axes_from(x, 2) - int(bool(channels_last)))


@_between_integers("com.microsoft::QLinearAveragePool")
def _average_pool(
    x: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    rank = len(kernel_shape)
    y = windows.average_pool(
        windows.to_channels_first(x, rank) if channels_last else x,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return windows.to_channels_last(y, rank) if channels_last else y


@rule("com.microsoft::QLinearConcat")
def q_linear_concat(y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    require(inputs and len(inputs) % 3 == 0, "each of its parts needs a scale and a zero point")
    parts = [
        dequantised(x, scale, zero) for x, scale, zero in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    ]
    return _requantised(concat(*parts, axis=axis), y_scale, y_zero, inputs[0])


@rule("com.microsoft::QLinearWhere")
def q_linear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = emit("SelectV2", condition, dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero))
    return _requantised(y, y_scale, y_zero, a)

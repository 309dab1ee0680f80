"""Changes of dtype."""

from __future__ import annotations

from mmrt import dtypes
from mmrt.dtypes import STRING, DType
from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx.building import FLOAT32, FLOAT64, INT64, Value, cast, emit
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule
from mmrt.graph.node import Shape
from mmrt.ops.common import integer_range
from mmrt.ops.registry import check_choice, require

_INT8 = dtypes.lookup("int8")


def _is_narrow(dtype: DType) -> bool:
    """Say whether it is one of ml_dtypes' types of a byte or less, between which there are few casts."""
    return dtype.itemsize == 1 and not dtype.format


def converted(x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    if x.dtype is dtype:
        return x
    is_whole = integer_range(dtype.name) is not None
    if _is_narrow(x.dtype):
        x = cast(x, _INT8 if integer_range(x.dtype.name) else FLOAT32)
    if dtype is STRING:
        return emit("onnx.ToString", cast(x, FLOAT32) if x.dtype.name == "bfloat16" else x)
    if x.dtype is STRING:
        x = emit("onnx.FromString", x, dtype=INT64 if is_whole else FLOAT64)
    if not _is_narrow(dtype):
        return cast(x, dtype)
    if is_whole:
        return emit("onnx.ToNarrowInteger", x, dtype=dtype)
    x = x if x.dtype is FLOAT64 else cast(x, FLOAT32)
    if dtype.name == "float8_e8m0fnu":
        check_choice("round_mode", round_mode, ("up", "down", "nearest"))
        return emit("onnx.ToPowerOfTwo", x, dtype=dtype, saturate=bool(saturate), round_mode=round_mode)
    return emit("onnx.ToNarrowFloat", x, dtype=dtype, saturate=bool(saturate))


@rule("Cast")
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, dtype_of(to), saturate, round_mode)


@rule("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype, saturate, round_mode)


def _bits(dtype: DType) -> int:
    """The first digit in the name of a type that is narrower than a byte is its width."""
    return int(next(filter(str.isdigit, dtype.name))) if dtype.name in dtypes.SUB_BYTE else 8 * dtype.itemsize


@rule("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    require(_bits(x.dtype) == _bits(dtype) > 0, f"{x.dtype} and {dtype} differ in width")
    return emit("onnx.BitCast", x, dtype=dtype, bits=_bits(dtype))


@rule("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: tuple[int, ...], output_dtype: int) -> Value:
    family, _, kind = format.partition(":")
    if family != "gguf" or not kind.islower():
        raise UnimplementedError(f"its attribute format={format!r} is not handled")
    require(min(shape, default=-1) >= 0, f"{list(shape)} is not a shape")
    return cast(emit("onnx.DequantizeGguf", x, kind=kind.upper(), shape=Shape(shape)), dtype_of(output_dtype))

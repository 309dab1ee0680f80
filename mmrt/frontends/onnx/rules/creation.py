"""Constants, shapes, and tensors that are made from shapes."""

from __future__ import annotations

from mmrt import dtypes
from mmrt.frontends.onnx.building import FLOAT32, INT64, Value, cast, constant, emit, scalar, shape_of
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule
from mmrt.ops.registry import require

LAST = (1 << 63) - 1  # an end that lies past every axis's


@rule("Constant")
def constant_(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
    value_string: str | None = None,
    value_strings: tuple[str, ...] | None = None,
) -> Value:
    found = [tensor for tensor in (value, sparse_value) if tensor is not None]
    found += [constant(numbers, FLOAT32) for numbers in (value_float, value_floats) if numbers is not None]
    found += [constant(numbers, INT64) for numbers in (value_int, value_ints) if numbers is not None]
    if value_string is not None:
        found.append(constant(_encoded(value_string), dtypes.STRING))
    if value_strings is not None:
        found.append(constant([*map(_encoded, value_strings)], dtypes.STRING))
    require(len(found) == 1 and isinstance(found[0], Value), "it needs exactly one value")
    return found[0]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@rule("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    return emit("BroadcastTo", scalar(value or constant(0, FLOAT32)), shape)


@rule("Shape")
def shape(x: Value, *, start: int = 0, end: int = LAST) -> Value:
    if (start, end) == (0, LAST):
        return shape_of(x)
    return emit("StridedSlice", shape_of(x), constant([start]), constant([end]), constant([1]))


@rule("Size")
def size(x: Value) -> Value:
    return emit("Size", x, out_type=INT64)


@rule("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    wide = dtype_of(stash_type) if start.dtype.name in ("float16", "bfloat16") else start.dtype
    return cast(emit("onnx.Range", *(cast(bound, wide) for bound in (start, limit, delta))), start.dtype)


@rule("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    ones = emit("Fill", shape_of(x), constant(1, x.dtype if dtype is None else dtype_of(dtype)))
    return emit("onnx.Trilu", emit("onnx.Trilu", ones, constant(k), upper=True), constant(k), upper=False)

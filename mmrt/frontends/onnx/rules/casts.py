"""Changes of dtype."""

from __future__ import annotations

from mmrt.frontends.onnx.building import Value, cast
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule


@rule("Cast")
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, dtype_of(to))


@rule("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, like.dtype)

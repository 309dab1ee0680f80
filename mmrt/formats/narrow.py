"""The element types that are narrower than a byte."""

from __future__ import annotations

import math
from typing import Any


class Packed:
    """An element type narrower than a byte. Its elements follow each other in row-major order, low bits first.

    A tensor of them has dtype uint8, and its `quantization` has their `type`, as its file spelled it, and their
    `shape`. `name` is the spelling of ONNX and TFLite. torch's dtype holds one byte's elements of the last axis.
    """

    __slots__ = ("bits", "name", "safetensors", "torch")

    def __init__(self, name: str, bits: int, safetensors: str = "", torch: str = "") -> None:
        self.name, self.bits, self.safetensors, self.torch = name, bits, safetensors, torch

    def nbytes(self, count: int) -> int:
        return -(-count * self.bits // 8)


_PACKED = (
    Packed("FLOAT4E2M1", 4, "F4", "float4_e2m1fn_x2"),
    Packed("FLOAT6E2M3", 6, "F6_E2M3"),
    Packed("FLOAT6E3M2", 6, "F6_E3M2"),
    Packed("INT4", 4),
    Packed("UINT4", 4),
    Packed("INT2", 2),
    Packed("UINT2", 2),
)
PACKED = {spelling: each for each in _PACKED for spelling in (each.name, each.safetensors) if spelling}
PACKED_BY_TORCH = {each.torch: each for each in _PACKED if each.torch}


def packed_as(quantization: dict[str, Any] | None, nbytes: int) -> tuple[Packed, tuple[int, ...]] | None:
    """Return the type and shape of the packed elements that a `quantization` describes, if they fill `nbytes`."""
    match quantization:
        case {"type": str(kind), "shape": [*shape]} if kind in PACKED:
            if all(type(size) is int and size >= 0 for size in shape):
                return (PACKED[kind], tuple(shape)) if math.prod(shape) * PACKED[kind].bits == 8 * nbytes else None
    return None

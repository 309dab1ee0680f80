"""ONNX's conversions that NumPy's `astype` does not do: of strings, of packed bits, and to the narrowest types."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.extras import library
from mmrt.graph.node import Shape
from mmrt.ops.common import integer_range, limits, round_half_away, widen
from mmrt.ops.registry import Compute, op, plain_op, require

_MOST_EXPONENT = 127  # of float8_e8m0fnu, whose code is the exponent plus this
_NO_EXPONENT = 255  # its code for NaN
_ROUNDS_UP_PAST = {"up": 0.5, "nearest": math.nextafter(0.75, 0), "down": 1.0}  # a mantissa, from 0.5 to below 1
_NOT_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


@plain_op("onnx.ToNarrowFloat", returns="dtype")
def to_narrow_float(x: Array, *, dtype: np.dtype[Any], saturate: bool) -> Array:
    """With `saturate`, what is too large becomes the largest number, in place of infinity or NaN."""
    largest = float(limits(dtype).max)
    return np.asarray(np.clip(x, -largest, largest) if saturate else x).astype(dtype)


@plain_op("onnx.ToNarrowInteger", returns="dtype")
def to_narrow_integer(x: Array, *, dtype: np.dtype[Any]) -> Array:
    """An integer keeps its low bits. A float is rounded, as in ONNX Runtime, and gives 0 if it is out of range."""
    if x.dtype.kind not in "biu":
        low, high = integer_range(dtype.name) or (0, 0)
        whole = round_half_away(widen(x))
        x = np.where((low <= whole) & (whole <= high), whole, 0)
    return x.astype(np.int8).astype(dtype)


@op("onnx.ToPowerOfTwo", returns="dtype")
def to_power_of_two(*, dtype: np.dtype[Any], saturate: bool, round_mode: str) -> Compute:
    """A cast to float8_e8m0fnu, which has neither a sign nor a zero."""

    def compute(x: Array) -> Array:
        size = np.abs(x.astype(np.float64))
        least, most = 2.0**-_MOST_EXPONENT, 2.0**_MOST_EXPONENT
        mantissa, exponent = np.frexp(np.clip(size, least, most))
        codes = exponent - 1 + (mantissa > _ROUNDS_UP_PAST[round_mode]) + _MOST_EXPONENT
        is_number = size == size if saturate else (least <= size) & (size <= most)
        return np.where(is_number, codes, _NO_EXPONENT).astype(np.uint8).view(dtype)

    return compute


@plain_op("onnx.ToString", returns="string")
def to_string(x: Array) -> Array:
    """A float gets eight digits, as in ONNX Runtime."""
    is_whole = x.dtype.kind in "biu"
    texts = [f"{number:d}" if is_whole else f"{number:.8g}" for number in x.reshape(-1).tolist()]
    return np.array([_NOT_FINITE.get(text, text).encode() for text in texts], object).reshape(x.shape)


def _number(text: bytes, is_whole: bool) -> float:
    """An integer loses its fraction, and all but its low 64 bits."""
    try:
        if not is_whole:
            return float(text)
        return (int(text) if text.strip().lstrip(b"+-").isdigit() else int(float(text))) % (1 << 64)
    except (ValueError, OverflowError):
        raise InvalidArgumentError(f"{text[:40]!r} is not {'an integer' if is_whole else 'a number'}") from None


@plain_op("onnx.FromString", returns="dtype")
def from_string(x: Array, *, dtype: np.dtype[Any]) -> Array:
    is_whole = dtype.kind in "iu"
    numbers = np.array([_number(text, is_whole) for text in x.flat], np.uint64 if is_whole else np.float64)
    return numbers.astype(dtype).reshape(x.shape)


@plain_op("onnx.BitCast", returns="dtype")
def bit_cast(x: Array, *, dtype: np.dtype[Any], bits: int) -> Array:
    """Both dtypes have elements of this many bits."""
    if bits < 8 or dtype.kind == "b":  # so that a bool is 0 or 1, and a narrow element has no stray bits
        codes = x.view(np.uint8) & (1 << bits) - 1
        return np.asarray(codes != 0 if dtype.kind == "b" else codes).view(dtype)
    return np.require(x.view(dtype), requirements="A")


@plain_op("onnx.UnpackBits", returns="dtype")
def unpack_bits(packed: Array, *, bits: int, dtype: np.dtype[Any], shape: Shape | None = None) -> Array:
    """Give a byte to each of the elements that follow each other in `packed`, low bits first.

    They fill `shape`. Without one, they lengthen the last axis.
    """
    require(packed.ndim and packed.dtype == np.uint8 and 0 < bits <= 8, "it needs bytes that hold narrow elements")
    if shape is None:
        shape = Shape((*packed.shape[:-1], packed.shape[-1] * 8 // bits))
    count, flat = math.prod(shape), packed.reshape(-1)
    require(flat.size == -(-count * bits // 8), f"{flat.size} bytes do not hold {list(shape)} elements of {bits} bits")
    if 8 % bits:
        rows = np.unpackbits(flat, count=count * bits, bitorder="little").reshape(count, bits)
        return np.packbits(rows, 1, "little").view(dtype).reshape(shape)
    codes = np.stack([flat >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return codes.reshape(-1)[:count].view(dtype).reshape(shape)


@op("onnx.DequantizeGguf", returns="float32")
def dequantize_gguf(*, kind: str, shape: Shape) -> Compute:
    """Decode the blocks of one of GGML's types."""
    gguf = library("gguf", "gguf")
    refusal = UnimplementedError(f"the installed gguf library cannot decode {kind}")
    if (found := getattr(gguf.GGMLQuantizationType, kind, None)) is None:
        raise refusal
    elements, nbytes = gguf.GGML_QUANT_SIZES[found]
    require(shape and shape[-1] % elements == 0, f"the last size of {list(shape)} is not a multiple of {elements}")
    count = math.prod(shape) // elements

    def compute(x: Array) -> Any:
        require(x.shape == (count * nbytes,), f"{list(shape)} needs {count * nbytes} bytes, not {list(x.shape)}")
        if not count:
            return np.zeros(shape, np.float32)
        try:
            return gguf.dequantize(x.reshape(count, nbytes), found).reshape(shape)
        except NotImplementedError:
            raise refusal from None

    return compute

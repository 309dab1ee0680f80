"""Strings as raw numbers, as base64 and as code points."""

from __future__ import annotations

import base64
import codecs
import re
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._rows import mapping, rows_of, splits_of, tensor
from mmrt.ops.common import items
from mmrt.ops.registry import Compute, check_choice, op, plain, plain_op, require

_BASE64 = re.compile(rb"[\w-]*={0,2}")
_ENCODINGS = {"UTF8": "utf-8", "UTF16BE": "utf-16-be", "UTF16LE": "utf-16-le", "UTF32BE": "utf-32-be"}
_ERRORS = ("strict", "replace", "ignore")
_SURROGATES, _LAST_POINT = 0xD800, 0x10FFFF


def _numbers(texts: list[bytes], size: int, shape: tuple[int, ...], out_type: Any, little_endian: bool) -> Array:
    dtype = np.dtype(out_type)
    require(size % dtype.itemsize == 0, f"{size} bytes are not a whole number of {dtype} values")
    data = np.frombuffer(b"".join(texts), dtype if dtype.kind != "b" else np.uint8).astype(dtype, copy=False)
    return (data if little_endian else data.byteswap()).reshape(*shape, size // dtype.itemsize)


@plain_op("DecodeRaw", returns="out_type")
def decode_raw(x: Array, *, out_type: Any, little_endian: bool = True) -> Array:
    sizes = set(map(len, texts := items(x)))
    require(len(sizes) <= 1, "its strings must all have one length")
    return _numbers(texts, max(sizes, default=0), x.shape, out_type, little_endian)


@plain_op("DecodePaddedRaw", returns="out_type")
def decode_padded_raw(x: Array, length: Array, *, out_type: Any, little_endian: bool = True) -> Array:
    require((size := length.item()) > 0, "fixed_length must be positive")
    return _numbers([np.array(items(x), f"S{size}").tobytes()], size, x.shape, out_type, little_endian)


def _from_base64(text: bytes) -> bytes:
    whole = len(text) % 4 == 0 if text.endswith(b"=") else len(text) % 4 != 1
    require(whole and _BASE64.fullmatch(text), "its input is not web-safe base64")
    return base64.urlsafe_b64decode(text + b"=" * (-len(text) % 4))


plain("DecodeBase64", mapping(_from_base64), "string")


@op("EncodeBase64", returns="string")
def encode_base64(*, pad: bool = False) -> Compute:
    return mapping(lambda text: base64.urlsafe_b64encode(text).rstrip(b"" if pad else b"="))


def _mark(error: Any) -> tuple[str, int]:
    """Stand for malformed bytes by a surrogate that tells their number. No decoder gives a surrogate otherwise."""
    return chr(_SURROGATES + error.end - error.start), error.end


codecs.register_error("mmrt.mark", _mark)


def _codec(name: str, value: str) -> str:
    return _ENCODINGS[check_choice(name, value.upper().replace("-", ""), _ENCODINGS)]


@op("UnicodeDecodeWithOffsets", returns="row_splits:Tsplits char_values:int32 char_to_byte_starts:int64")
@op("UnicodeDecode", returns="row_splits:Tsplits char_values:int32")
def unicode_decode(
    *,
    input_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
    Tsplits: Any = np.int64,
) -> Compute:
    codec = _codec("input_encoding", input_encoding)
    check_choice("errors", errors, _ERRORS)
    limits = np.array([0, 0x80, 0x800, 0x10000])  # where a character grows
    sizes = np.array([len(chr(point).encode(codec)) for point in limits])

    def compute(x: Array) -> tuple[Array, Array, Array]:
        texts = [text.decode(codec, "mmrt.mark") for text in items(x)]
        splits = splits_of([*map(len, texts)])
        points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<i4")
        malformed = points >> 11 == _SURROGATES >> 11
        require(errors != "strict" or not malformed.any(), f"its input is not valid {input_encoding}")
        widths = np.where(malformed, points - _SURROGATES, sizes[limits.searchsorted(points, "right") - 1])
        ends = np.append(0, widths.cumsum())
        starts = ends[:-1] - ends[splits[:-1]].repeat(np.diff(splits))
        bad = malformed | (points < 0x20) if replace_control_characters else malformed
        if errors == "ignore":
            return np.append(0, (~bad).cumsum())[splits].astype(Tsplits), points[~bad], starts[~bad]
        return splits.astype(Tsplits), np.where(bad, np.int32(replacement_char), points), starts

    return compute


@op("UnicodeEncode", returns="string")
def unicode_encode(*, output_encoding: str, errors: str = "replace", replacement_char: int = 0xFFFD) -> Compute:
    codec = _codec("output_encoding", output_encoding)
    substitute = "" if check_choice("errors", errors, _ERRORS) == "ignore" else chr(replacement_char)

    def character(point: int) -> str:
        if 0 <= point <= _LAST_POINT and point >> 11 != _SURROGATES >> 11:
            return chr(point)
        require(errors != "strict", f"{point} is not a Unicode character")
        return substitute

    return lambda points, splits: tensor("".join(map(character, row)).encode(codec) for row in rows_of(points, splits))

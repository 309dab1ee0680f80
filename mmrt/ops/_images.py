"""Image files of any format as pixels."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.ops import _png_files
from mmrt.ops._gif_files import read_gif
from mmrt.ops._jpeg_files import check_box, read_jpeg
from mmrt.ops.registry import require

SIGNATURES = {"Jpeg": b"\xff\xd8\xff", "Png": _png_files.SIGNATURE, "Gif": b"GIF8", "Bmp": b"BM"}


def format_of(data: bytes, *accepted: str) -> str:
    found = next((name for name in accepted if data.startswith(SIGNATURES[name])), None)
    if found is None and data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        raise UnimplementedError("its input is a WebP image, which is not handled")
    if found is None:
        raise InvalidArgumentError(f"its input is not a {' or '.join(map(str.upper, accepted))} file")
    return found


def read_bmp(data: bytes, channels: int) -> Array:
    """As in TensorFlow, the rows are taken as they lie: a palette is not applied."""
    require(len(data) >= 32, "its input is a truncated BMP file")
    offset, _, width, height, _, bits = struct.unpack_from("<iiiiHH", data, 10)
    stored = bits // 8
    require(stored in (1, 3, 4) and channels != 2, f"a BMP of {bits} bits cannot be read with {channels} channels")
    stride = -(-width * stored // 4) * 4
    require(width > 0 and height and 0 <= offset <= len(data) - stride * abs(height), "its input is a damaged BMP file")
    rows = np.ndarray((abs(height), width, stored), np.uint8, data, offset, (stride, stored, 1))
    rows = rows[::-1] if height > 0 else rows
    pixels = np.full((*rows.shape[:2], channels or stored), 255, np.uint8)
    require(stored == 1 or pixels.shape[2] > 1, "a colour BMP cannot be read as grey")
    pixels[..., :3] = rows[..., 2::-1]
    if stored == pixels.shape[2] == 4:
        pixels[..., 3] = rows[..., 3]
    return pixels


def as_dtype(pixels: Array, dtype: Any) -> Array:
    if pixels.dtype == dtype:
        return pixels
    if dtype == np.float32:
        return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)
    return pixels.astype(np.uint16) << 8 if dtype == np.uint16 else (pixels >> 8).astype(np.uint8)


def read_still(
    data: bytes, channels: int, dtype: Any = np.uint8, box: Sequence[int] | None = None, *jpeg_options: Any
) -> Array:
    """Decode a JPEG, a PNG or a GIF of one frame. TensorFlow's op for each format takes the others too."""
    format = format_of(data, "Jpeg", "Png", "Gif")
    if format == "Jpeg":
        return as_dtype(read_jpeg(data, channels, box, *jpeg_options), dtype)
    if format == "Png":
        pixels = _png_files.read_png(data, channels, dtype)
        if pixels.dtype == np.uint8 != dtype:
            pixels = pixels * np.uint16(257)
    else:
        pixels, *later = read_gif(data, channels)
        require(not later, "its input is an animated GIF")
    return as_dtype(pixels if box is None else pixels[check_box(box, *pixels.shape[:2])], dtype)

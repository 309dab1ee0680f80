"""Image files as pixels. Pillow does the decompressing, and is set to give TensorFlow's pixels."""

from __future__ import annotations

import io
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import Error, InvalidArgumentError, UnimplementedError
from mmrt.extras import library
from mmrt.ops._jpeg import smooth_rgb
from mmrt.ops.registry import require

SIGNATURES = {"Jpeg": b"\xff\xd8\xff", "Png": b"\x89PNG\r\n\x1a\n", "Gif": b"GIF8", "Bmp": b"BM"}
_MOST_VALUES = 1 << 29  # TensorFlow's limit, which keeps a small file from claiming all memory
_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # of 32768, as libpng has them
_PNG_DEPTH, _PNG_TYPE = 24, 25  # offsets in the file
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6


def pillow(module: str) -> Any:
    return library(f"PIL.{module}", "image")


def format_of(data: bytes, *accepted: str) -> str:
    found = next((name for name in accepted if data.startswith(SIGNATURES[name])), None)
    if found is None and data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        raise UnimplementedError("its input is a WebP image, which is not handled")
    if found is None:
        raise InvalidArgumentError(f"its input is not a {' or '.join(map(str.upper, accepted))} file")
    return found


def _check_size(*sizes: int) -> None:
    require(math.prod(sizes) < _MOST_VALUES, f"an image of shape {list(sizes)} is too large")


@contextmanager
def opened(data: bytes, format: str) -> Iterator[Any]:
    """Open `data` with one format's reader, so that no other of Pillow's readers ever sees it."""
    reader = getattr(pillow(f"{format}ImagePlugin"), f"{format}ImageFile")
    try:
        image = reader(io.BytesIO(data))
        _check_size(image.height, image.width, len(image.getbands()))
        yield image
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InvalidArgumentError(f"its input is a damaged {format.upper()} file: {error}") from error


def _values(image: Any, layout: str = "") -> Array:
    raw = image.tobytes("raw", layout or image.mode)
    return np.frombuffer(raw, np.uint8).reshape(image.height, image.width, -1)


def _read_jpeg(data: bytes, channels: int, ratio: int = 1, smooth: bool = True, fast: bool = True) -> Array:
    require(channels in (0, 1, 3), f"a JPEG cannot have {channels} channels")
    with opened(data, "Jpeg") as image:
        (_, most_across, most_down, _), *chroma = image.layer
        steps = {(most_across / across, most_down / down) for _, across, down, _ in chroma}
        (width, height), mode = image.size, image.mode
        subsampled = bool(steps - {(1, 1)}) and not (mode == "RGB" and channels == 1)
        if subsampled and not (smooth or fast):
            raise UnimplementedError("INTEGER_ACCURATE without fancy_upscaling is not handled")
        # When it shrinks, libjpeg lets the DCT widen chroma that was halved both ways. It never smooths a thin image.
        smooth &= subsampled and ratio < 8 and not (ratio > 1 and steps == {(2, 2)})
        smooth &= steps == {(1, 2)} or -(-width // ratio) > 4
        is_ycbcr = mode == "RGB" and image.info.get("adobe_transform") != 0
        by_hand = smooth and fast and is_ycbcr and steps in ({(2, 2)}, {(2, 1)}, {(1, 2)})
        image.draft("L" if channels == 1 else "YCbCr" if by_hand else None, None)
        # `draft` takes a size, from which it cannot tell the ratio of a thin image, and has no say in the DCT.
        image._size = -(-width // ratio), -(-height // ratio)
        codec, _, offset, arguments = image.tile[0]
        image.tile = [pillow("ImageFile")._Tile(codec, (0, 0, *image.size), offset, arguments)]
        image.decoderconfig = ratio, int(fast and (by_hand or not smooth))
        if by_hand:
            ((across, down),) = steps
            return smooth_rgb(_values(image, "YCbCrX"), across == 2, down == 2)
        pixels = _values(image)
        if mode == "CMYK":
            require(channels != 1, "a CMYK JPEG cannot be read as grey")
            light = (255 - pixels if "adobe" in image.info else pixels).astype(np.uint16)
            return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
        return pixels.repeat(3, 2) if channels == 3 and mode == "L" else pixels


def _png_samples(data: bytes) -> tuple[Array, Any]:
    """Return a PNG's samples in 8 or 16 bits, and the colour that is transparent, if any."""
    with opened(data, "Png") as image:
        depth, kind = data[_PNG_DEPTH], data[_PNG_TYPE]
        key = image.info.get("transparency")
        if kind == _PALETTE:
            return _values(image.convert("RGB" if key is None else "RGBA")), None
        if depth < 16:
            scale = 255 // (2**depth - 1) if depth in (2, 4) else 1
            key = None if key is None else np.multiply(key, scale)
            return _values(image.convert("L") if depth == 1 else image), key
        if kind == _GREY:
            return np.asarray(image).astype(np.uint16)[..., None], key

    def unpacked(layout: str) -> Array:
        with opened(data, "Png") as image:
            image.tile = [tile._replace(args=layout) for tile in image.tile]
            return _values(image)

    # Pillow keeps one byte of each colour sample, but can be told which.
    if kind == _GREY_ALPHA:
        return unpacked("RGBA").view(">u2").astype(np.uint16), None
    return unpacked(f"{image.mode};16B").astype(np.uint16) << 8 | unpacked(f"{image.mode};16L"), key


def _read_png(data: bytes, channels: int) -> Array:
    pixels, key = _png_samples(data)
    stored = pixels.shape[2]
    if channels in (0, stored):
        return pixels
    colour = pixels[..., : 3 if stored >= 3 else 1]
    if stored % 2 == 0:
        alpha = pixels[..., -1:]
    else:
        # TensorFlow fills a missing alpha with the file's own highest value, so with 1 for a 1-bit image.
        opaque = 2 ** data[_PNG_DEPTH] - 1 if key is None else np.iinfo(pixels.dtype).max
        alpha = np.full_like(pixels[..., :1], opaque)
        alpha[(pixels == key).all(2) if key is not None else False] = 0
    if channels < 3 <= stored:
        rounding = 1 << 14 if pixels.dtype == np.uint16 else 0
        colour = ((colour @ _GREY_WEIGHTS + rounding) >> 15).astype(pixels.dtype)[..., None]
    elif stored < 3 <= channels:
        colour = colour.repeat(3, 2)
    return colour if channels % 2 else np.concatenate((colour, alpha), 2)


def read_gif(data: bytes, channels: int, first_only: bool = False) -> Array:
    require(channels in (0, 3), f"a GIF cannot have {channels} channels")
    with opened(data, "Gif") as image:
        count = 1 if first_only else image.n_frames
        _check_size(count, image.height, image.width, 3)
        frames = np.zeros((count, image.height, image.width, 3), np.uint8)
        for number, frame in enumerate(frames):
            image.seek(number)
            image.dispose = None  # TensorFlow draws each frame over the last, whatever the file asks
            pixels = _values(image.convert("RGBA"))
            np.copyto(frame, pixels[..., :3], where=pixels[..., 3:] > 0)
        return frames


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


def read_still(data: bytes, channels: int, dtype: Any = np.uint8, *jpeg_options: Any) -> Array:
    """Decode a JPEG, a PNG or a GIF of one frame. TensorFlow's op for each format takes the others too."""
    format = format_of(data, "Jpeg", "Png", "Gif")
    if format == "Jpeg":
        pixels = _read_jpeg(data, channels, *jpeg_options)
    elif format == "Png":
        pixels = _read_png(data, channels)
        if pixels.dtype == np.uint8 != dtype:
            pixels = pixels * np.uint16(257)
    else:
        pixels, *later = read_gif(data, channels)
        require(not later, "its input is an animated GIF")
    return as_dtype(pixels, dtype)


def png_file(pixels: Array, level: int) -> bytes:
    """Written here, as Pillow cannot write 16-bit colour."""
    height, width, channels = pixels.shape
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).reshape(height, -1).view(np.uint8)
    filtered = np.full((height, rows.shape[1] + 1), 2, np.uint8)  # filter 2 is the difference from the row above
    filtered[:, 1:] = np.diff(rows, axis=0, prepend=np.uint8(0))
    kind = (_GREY, _GREY_ALPHA, _RGB, _RGBA)[channels - 1]
    header = struct.pack(">IIBBxxx", width, height, 8 * pixels.itemsize, kind)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(filtered.tobytes(), level), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return SIGNATURES["Png"] + b"".join(framed)

"""JPEG files as the pixels that TensorFlow gives."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.ops._jpeg import smooth_rgb
from mmrt.ops._pixels import check_size, damaged, decompress
from mmrt.ops.registry import require

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # but not padding, or a marker that stands alone
_START, _END, _SCAN, _JFIF, _ADOBE = 0xD8, 0xD9, 0xDA, 0xE0, 0xEE
_DCT_FRAMES = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
_OTHER_FRAMES = (0xC3, 0xC5, 0xC6, 0xC7, 0xCB, 0xCD, 0xCE, 0xCF)  # lossless and hierarchical
_FRAME = struct.Struct(">BHHB")  # bits, height, width, components
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_BLOCK = 8  # pixels on a side


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the contents of each segment before the first scan. As libjpeg does, pass over junk."""
    offset = 2
    while (found := _MARKER.search(data, offset)) and (marker := found[0][1]) not in (_START, _END):
        if marker == _SCAN:
            return
        start = found.end() + 2
        offset = max(start, found.end() + int.from_bytes(data[found.end() : start], "big"))
        yield marker, data[start:offset]
    raise damaged("JPEG", "it ends before its pixels")


class Header:
    """A JPEG's size, how it stores colour, and how many samples of each component a unit has across and down."""

    def __init__(self, data: bytes) -> None:
        frame, is_jfif, transform = b"", False, None
        for marker, body in _segments(data):
            require(marker not in _OTHER_FRAMES, "a lossless or hierarchical JPEG cannot be read")
            if marker in _DCT_FRAMES and not frame:
                frame = body
            elif marker == _JFIF and body.startswith(b"JFIF\0") and len(body) >= 14:
                is_jfif = True
            elif marker == _ADOBE and body.startswith(b"Adobe") and len(body) >= 12:
                transform = body[11]
        if len(frame) < _FRAME.size:
            raise damaged("JPEG", "it does not give its size")
        bits, self.height, self.width, count = _FRAME.unpack_from(frame)
        require(bits == 8 and count in _MODES, f"a JPEG with {count} components of {bits} bits cannot be read")
        names, rates = frame[_FRAME.size :: 3], frame[_FRAME.size + 1 :: 3]
        self.samples = [divmod(rate, 16) for rate in rates]
        if len(rates) != count or not all(map(all, self.samples)):
            raise damaged("JPEG", "its components are not valid")
        self.mode, self.is_adobe = _MODES[count], transform is not None
        self.is_ycbcr = count == 3 and (is_jfif or (transform != 0 if self.is_adobe else names != b"RGB"))


def check_box(box: Sequence[int], height: int, width: int) -> tuple[slice, slice]:
    """Return the rows and the columns of a box that is given by its top, left, height and width."""
    top, left, rows, columns = box
    require(0 <= top < top + rows <= height and 0 <= left < left + columns <= width, f"{box} is not in the image")
    return slice(top, top + rows), slice(left, left + columns)


def _smooth_box(pixels: Array, rows: slice, columns: slice, unit: int, across: bool, down: bool) -> Array:
    """libjpeg smooths a box as if the image began with the first unit of columns that it meets, and ended with it."""
    start = columns.start // unit * unit
    part = np.ascontiguousarray(pixels[:, start : columns.stop])
    if across and part.shape[1] <= 2:  # one sample wide, which it does not smooth at all
        down = False
    return smooth_rgb(part, across, down)[rows, columns.start - start :]


def read_jpeg(
    data: bytes, channels: int, box: Sequence[int] | None, ratio: int = 1, smooth: bool = True, fast: bool = True
) -> Array:
    require(channels in (0, 1, 3), f"a JPEG cannot have {channels} channels")
    header = Header(data)
    check_size(header.height, header.width, len(header.samples))
    require(channels != 1 or header.mode != "CMYK", "a CMYK JPEG cannot be read as grey")
    height, width = -(-header.height // ratio), -(-header.width // ratio)
    rows, columns = check_box((0, 0, height, width) if box is None else box, height, width)

    (most_across, most_down), *chroma = header.samples
    steps = {(most_across / across, most_down / down) for across, down in chroma}
    subsampled = bool(steps - {(1, 1)}) and channels != 1
    if subsampled and not (smooth or fast):
        raise UnimplementedError("INTEGER_ACCURATE without fancy_upscaling is not handled")
    # When it shrinks, libjpeg lets the DCT widen chroma that was halved both ways. It never smooths a thin image.
    smooth &= subsampled and ratio < 8 and not (ratio > 1 and steps == {(2, 2)})
    smooth &= steps == {(1, 2)} or width > 4
    by_hand = smooth and fast and header.is_ycbcr and steps in ({(2, 2)}, {(2, 1)}, {(1, 2)})
    mode = "L" if channels == 1 else "YCbCr" if by_hand else header.mode
    pixels = decompress("JPEG", data, mode, height, width, mode, "", ratio, int(fast and (by_hand or not smooth)))
    if by_hand:
        ((across, down),) = steps
        return _smooth_box(pixels, rows, columns, _BLOCK // ratio * most_across, across == 2, down == 2)
    pixels = pixels[rows, columns]
    if mode == "CMYK":
        light = (pixels if header.is_adobe else 255 - pixels).astype(np.uint16)
        return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
    return pixels.repeat(3, 2) if channels == 3 and mode == "L" else pixels

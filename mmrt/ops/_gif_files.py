"""GIF files as the pixels that TensorFlow gives."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._pixels import check_size, damaged, decompress
from mmrt.ops.registry import require

_SCREEN_FLAGS, _SCREEN_END = 10, 13  # offsets in the file
_DESCRIPTOR = struct.Struct("<xHHHHB")  # left, top, width, height, flags
_HAS_PALETTE, _IS_INTERLACED, _PALETTE_BITS = 0x80, 0x40, 0x07
_CONTROL = b"!\xf9\x04"  # starts the extension that may make one of the next frame's colours transparent


class _Frame(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    is_interlaced: bool
    palette: bytes
    transparent: int | None
    compressed: bytes  # the size of a code, and then blocks of codes


def _palette(data: bytes, offset: int, flags: int) -> bytes:
    return data[offset : offset + (6 << (flags & _PALETTE_BITS))] if flags & _HAS_PALETTE else b""


def _past_blocks(data: bytes, offset: int) -> int:
    while offset < len(data) and data[offset]:
        offset += 1 + data[offset]
    return offset + 1


def _frames(data: bytes) -> Iterator[_Frame]:
    """As in TensorFlow, the frames end at anything that is neither a frame nor an extension."""
    if len(data) < _SCREEN_END:
        return
    shared = _palette(data, _SCREEN_END, data[_SCREEN_FLAGS])
    offset, transparent = _SCREEN_END + len(shared), None
    while offset + _DESCRIPTOR.size < len(data) and data[offset] in b"!,":
        if data.startswith(b"!", offset):
            if data.startswith(_CONTROL, offset):
                transparent = data[offset + 6] if data[offset + 3] & 1 else None
            offset = _past_blocks(data, offset + 2)
            continue
        left, top, width, height, flags = _DESCRIPTOR.unpack_from(data, offset)
        own = _palette(data, offset + _DESCRIPTOR.size, flags)
        start = offset + _DESCRIPTOR.size + len(own)
        offset = _past_blocks(data, start + 1)
        is_interlaced = bool(flags & _IS_INTERLACED)
        yield _Frame(left, top, width, height, is_interlaced, own or shared, transparent, data[start:offset])
        transparent = None


def _draw(frame: _Frame, canvas: Array) -> None:
    if not frame.compressed:
        raise damaged("GIF", "it ends before a frame's pixels")
    check_size(frame.height, frame.width)
    options = frame.compressed[0], frame.is_interlaced, -1
    indices = decompress("GIF", frame.compressed[1:], "P", frame.height, frame.width, *options)
    covered = canvas[frame.top : frame.top + frame.height, frame.left : frame.left + frame.width]
    indices = indices[: covered.shape[0], : covered.shape[1]]
    shown = True if frame.transparent is None else indices != frame.transparent
    colours = np.frombuffer(frame.palette, np.uint8).reshape(-1, 3)
    if not len(colours) or indices.max(initial=0, where=shown) >= len(colours):
        raise damaged("GIF", "a pixel's colour is not in its palette")
    np.copyto(covered, colours.take(indices[..., 0], 0, mode="clip"), where=shown)


def read_gif(data: bytes, channels: int, first_only: bool = False) -> Array:
    """TensorFlow draws each frame over the last, whatever the file asks, on a canvas as large as the largest."""
    require(channels in (0, 3), f"a GIF cannot have {channels} channels")
    frames = list(_frames(data))
    if not frames:
        raise damaged("GIF", "it has no frames")
    shape = 1 if first_only else len(frames), max(f.height for f in frames), max(f.width for f in frames), 3
    check_size(*shape)
    images = np.zeros(shape, np.uint8)
    for number, canvas in enumerate(images):
        if number:
            canvas[...] = images[number - 1]
        _draw(frames[number], canvas)
    return images

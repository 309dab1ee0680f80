"""PNG files as the pixels that TensorFlow's libpng gives, and pixels as PNG files."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._pixels import check_size, damaged, decompress

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBBxx?")  # width, height, bits, kind, whether it is interlaced
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_DEPTHS = {_GREY: (1, 2, 4, 8, 16), _RGB: (8, 16), _PALETTE: (1, 2, 4, 8), _GREY_ALPHA: (8, 16), _RGBA: (8, 16)}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by the bytes of a pixel
# The first row and column of each pass of an interlaced image, and its steps down and across.
_PASSES = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))
_CRITICAL = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_COLOUR_SPACE = (b"gAMA", b"sRGB", b"iCCP", b"sBIT")  # these count only before the palette

_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # of 32768
_UNIT = 100_000  # a gamma of 1, as a file writes it
_SRGB_GAMMA = 45_455
_NEARLY_ONE = 5_000  # a gamma within this of 1 is not applied
_BITS_FOR_BYTES = 11  # of a 16-bit sample that go through gamma, if only 8 are wanted
# The Adler-32 sums of the ICC profiles that libpng knows for sRGB. A compressed profile ends with its sum.
_SRGB_PROFILES = (0x0A3FD9F6, 0x4909E5E1, 0xFD2144A1, 0x209C35D2, 0xA054D762, 0xF784F3FB, 0x0398F3FC)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the name and the contents of each chunk but the last, leaving out ancillary ones that are damaged."""
    offset, view = len(SIGNATURE), memoryview(data)
    while True:
        name = data[offset + 4 : offset + 8]
        end = offset + 8 + int.from_bytes(data[offset : offset + 4], "big")
        if end + 4 > len(data) or not name.isalpha():
            raise damaged("PNG", f"there is no whole chunk at byte {offset}")
        if name == b"IEND":
            return
        is_intact = zlib.crc32(view[offset + 4 : end]) == int.from_bytes(data[end : end + 4], "big")
        if name[:1].isupper() and not (is_intact and name in _CRITICAL):
            raise damaged("PNG", f"its {name.decode()} chunk {'is unknown' if is_intact else 'fails its checksum'}")
        if is_intact:
            yield name, view[offset + 8 : end]
        offset = end + 4


class _File:
    """A PNG's header, its compressed pixels, and the first of each chunk before them that says how to read them."""

    def __init__(self, data: bytes) -> None:
        chunks, parts = _chunks(data), list[memoryview]()
        name, header = next(chunks, (b"", b""))
        if name != b"IHDR" or len(header) != _HEADER.size:
            raise damaged("PNG", "it does not start with a header")
        self.width, self.height, self.depth, self.kind, self.is_interlaced = _HEADER.unpack(header)
        if self.depth not in _DEPTHS.get(self.kind, ()):
            raise damaged("PNG", f"colour type {self.kind} with {self.depth} bits is not valid")
        check_size(self.height, self.width, _CHANNELS[self.kind])
        self.chunks: dict[bytes, bytes] = {}
        for name, body in chunks:
            if name == b"IDAT":
                parts.append(body)
            elif not parts and self._takes(name, len(body)):
                self.chunks.setdefault(name, bytes(body))
        if self.kind == _PALETTE and b"PLTE" not in self.chunks:
            raise damaged("PNG", "it has no valid palette")
        self.compressed = b"".join(parts)

    def _takes(self, name: bytes, size: int) -> bool:
        if name == b"PLTE":
            return size % 3 == 0 < size <= 3 * 256
        if name == b"tRNS" and self.kind == _PALETTE:
            return 0 < size <= min(len(self.chunks.get(b"PLTE", b"")) // 3, 2**self.depth)
        if name == b"tRNS":
            return self.kind in (_GREY, _RGB) and size == 2 * _CHANNELS[self.kind]
        return name in _COLOUR_SPACE and b"PLTE" not in self.chunks

    def _bytes(self, mode: str, layout: str) -> Array:
        raw = decompress("PNG", self.compressed, mode, self.height, self.width, layout, self.is_interlaced)
        if self.is_interlaced or not raw[-1].any():  # Pillow leaves zeros where the stream ends after a whole row
            self._check_length()
        return raw

    def _check_length(self) -> None:
        size, bits = 0, self.depth * _CHANNELS[self.kind]
        for top, left, down, across in _PASSES if self.is_interlaced else [(0, 0, 1, 1)]:
            if columns := len(range(left, self.width, across)):
                size += len(range(top, self.height, down)) * (1 + -(-columns * bits // 8))
        try:
            if len(zlib.decompressobj().decompress(self.compressed, size)) < size:
                raise damaged("PNG", "not enough image data")
        except zlib.error as error:
            raise damaged("PNG", error) from None

    def samples(self) -> Array:
        """Return the numbers that the file stores, each in 8 or 16 bits."""
        if self.depth < 8:
            return self._bytes("P", f"P;{self.depth}")
        if (mode := _MODES.get(_CHANNELS[self.kind] * self.depth // 8)) is not None:
            raw = self._bytes(mode, mode)
            return raw if self.depth == 8 else raw.view(">u2").astype(np.uint16)
        mode = _MODES[_CHANNELS[self.kind]]  # Pillow keeps one byte of each colour sample, but can be told which
        high, low = (self._bytes(mode, f"{mode};16{order}") for order in "BL")
        return np.stack((low, high), -1).view("<u2")[..., 0]

    def palette(self) -> Array:
        """Return a colour for every index, with alpha if the file gives any."""
        colours, alpha = (np.frombuffer(self.chunks.get(name, b""), np.uint8) for name in (b"PLTE", b"tRNS"))
        table = np.tile(np.array([0, 0, 0, 255], np.uint8), (256, 1))
        table[: len(colours) // 3, :3], table[: len(alpha), 3] = colours.reshape(-1, 3), alpha
        return table if len(alpha) else table[:, :3]

    def alpha(self, samples: Array) -> Array:
        """Return the alpha of an image that has no channel for it."""
        if b"tRNS" not in self.chunks:  # TensorFlow takes the file's own highest value, so 1 for a 1-bit image
            return np.full_like(samples[..., :1], 2**self.depth - 1)
        key = np.frombuffer(self.chunks[b"tRNS"], ">u2") & 2**self.depth - 1
        return (samples != key).any(2, keepdims=True) * samples.dtype.type(np.iinfo(samples.dtype).max)  # type: ignore[no-any-return]

    def gamma(self) -> int:
        profile = int.from_bytes(self.chunks.get(b"iCCP", b"")[-4:], "big")
        if len(self.chunks.get(b"sRGB", b"")) == 1 or profile in _SRGB_PROFILES:
            return _SRGB_GAMMA
        given = self.chunks.get(b"gAMA", b"")
        gamma = int.from_bytes(given, "big")
        return gamma if len(given) == 4 and 16 <= gamma <= _UNIT**2 // 16 else _UNIT

    def gamma_bits(self, dtype: Any) -> int:
        """Return how many of a sample's high bits go through gamma."""
        if self.depth < 16:
            return 8
        declared = self.chunks.get(b"sBIT", b"")
        is_valid = len(declared) == _CHANNELS[self.kind] and 0 < min(declared) <= max(declared) <= 16
        bits = max(*declared[:3], 8) if is_valid else 16
        return min(bits, _BITS_FOR_BYTES) if dtype == np.uint8 else bits


def _inverse(gamma: int) -> int:
    return int(_UNIT**2 / gamma + 0.5)


def _is_applied(gamma: int) -> bool:
    return abs(gamma - _UNIT) > _NEARLY_ONE


def _curve(gamma: int, bits: int, dtype: Any) -> Array:
    """Return each value of `bits` bits raised to a gamma, over the whole range of `dtype`."""
    levels = np.linspace(0, 1, 2**bits) ** (gamma / _UNIT if _is_applied(gamma) else 1)
    return np.floor(levels * np.iinfo(dtype).max + 0.5).astype(dtype)


def _grey(colour: Array, file: _File, dtype: Any) -> Array:
    """Weigh red, green and blue, in linear light if the file has a gamma. `dtype` is what the result will become."""
    gamma, half = file.gamma(), 1 << 14
    if not (_is_applied(gamma) or _is_applied(_inverse(gamma))):
        return ((colour @ _GREY_WEIGHTS + (half if file.depth == 16 else 0)) >> 15).astype(colour.dtype)
    bits = file.gamma_bits(dtype)
    spare = 8 * colour.itemsize - bits
    light = (_curve(_inverse(gamma), bits, colour.dtype)[colour >> spare] @ _GREY_WEIGHTS + half) >> 15
    weighed = _curve(_inverse(_inverse(gamma)), bits, colour.dtype)[light >> spare]
    red = colour[..., 0]  # a pixel that is grey already only loses its spare bits
    if file.depth == 16 and dtype == np.uint8:
        highest = ((np.arange(255) * 257 + 128) * (2**bits - 1) + 32768) // 65535  # that gives each byte
        kept = (highest.searchsorted(red >> spare) * 257).astype(np.uint16)
    else:
        kept = _curve(_UNIT, bits, colour.dtype)[red >> spare]
    return np.asarray(np.where((red == colour[..., 1]) & (red == colour[..., 2]), kept, weighed))


def read_png(data: bytes, channels: int, dtype: Any) -> Array:
    """Return pixels of 8 or 16 bits, as the file has them, for a result of `dtype`."""
    file = _File(data)
    pixels = samples = file.samples()
    if file.kind == _PALETTE:
        pixels = file.palette().take(samples[..., 0], 0)
    elif file.depth < 8:
        pixels = samples * np.uint8(255 // (2**file.depth - 1))
    stored = pixels.shape[2]
    if channels in (0, stored):
        return pixels
    colour = pixels[..., : 3 if stored >= 3 else 1]
    if channels < 3 <= stored:
        colour = _grey(colour, file, dtype)[..., None]
    elif stored < 3 <= channels:
        colour = colour.repeat(3, 2)
    if channels % 2:
        return colour
    return np.concatenate((colour, file.alpha(samples) if stored % 2 else pixels[..., -1:]), 2)


def png_file(pixels: Array, level: int) -> bytes:
    """Written here, as Pillow cannot write 16-bit colour."""
    height, width, channels = pixels.shape
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).reshape(height, -1).view(np.uint8)
    filtered = np.full((height, rows.shape[1] + 1), 2, np.uint8)  # filter 2 is the difference from the row above
    filtered[:, 1:] = np.diff(rows, axis=0, prepend=np.uint8(0))
    header = _HEADER.pack(width, height, 8 * pixels.itemsize, (_GREY, _GREY_ALPHA, _RGB, _RGBA)[channels - 1], False)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(filtered.tobytes(), level), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return SIGNATURE + b"".join(framed)

"""The index of a `.mmrt` file."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

import mmrt
from fuzz._weights import TENSORS, use
from mmrt._core import FOOTER_SIZE, MAGIC


def seeds(folder: Path) -> Iterator[bytes]:
    blocks = mmrt.Tensor(mmrt.MemoryAllocation(b"\1\2"), np.uint8, [2], 0, {"type": "F4", "shape": [4]})
    words = mmrt.Tensor(mmrt.MemoryAllocation(b"\2....ab"), np.uint8, [7], 0, {"type": "string", "shape": [1]})
    for tensors in ({}, TENSORS | {"tied": TENSORS["layer/w"]}, {"blocks": blocks, "words": words}):
        mmrt.save(folder / "seed", tensors, {"step": "9"}, fsync=False)
        yield (folder / "seed").read_bytes()


def sealed(data: bytes) -> bytes:
    """Return a package with its last 8 bytes and every checksum made right again, as far as they can be found."""
    end = data.rfind(MAGIC, 0, -8) + len(MAGIC)
    if (footer := end - FOOTER_SIZE) < 0:
        return data
    file = bytearray(data[:-8] + end.to_bytes(8, "little"))
    size, _, entries = struct.unpack_from("<3Q", file, footer)
    body = max(footer - size, 0)
    for entry in range(body, min(body + 40 * entries, footer - 40), 40):
        offset, length = struct.unpack_from("<2Q", file, entry)
        struct.pack_into("<Q", file, entry + 16, xxhash.xxh3_64_intdigest(file[offset : offset + length]))
    checksums = xxhash.xxh3_64_intdigest(file[end:]), xxhash.xxh3_128_digest(file[body:footer])
    struct.pack_into("<Q16s", file, footer + 40, *checksums)
    state = 0xCBF29CE484222325
    for byte in file[footer : footer + 64]:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    struct.pack_into("<I", file, footer + 64, (state ^ state >> 32) % 2**32)
    return bytes(file)


def run(data: bytes, folder: Path) -> None:
    with suppress(mmrt.errors.Error):
        use(data)
    use(sealed(data))

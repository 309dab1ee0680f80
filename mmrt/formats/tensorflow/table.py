"""LevelDB's sorted table, in which TensorFlow keeps the index of a checkpoint.

A footer locates a block whose values locate the blocks of records. Damage raises ValueError.
"""

from __future__ import annotations

from collections.abc import Iterator

from fastcrc import crc32

from mmrt._proto import varints
from mmrt.limits import MAX_HEADER, check_header

_FOOTER, _TRAILER = 48, 5
_PLAIN, _SNAPPY = 0, 1
_MAX_GROWTH = 64  # Snappy cannot expand a block this much, nor can keys that start afresh at every 16th


def masked(crc: int) -> int:
    """Return a CRC-32C as TensorFlow stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def records(table: memoryview, path: str) -> Iterator[tuple[bytes, bytes]]:
    """Yield each key and value, in order, checking each block as it is reached."""
    (_, _, *root), _ = varints(table[-_FOOTER:], 0, 4)
    reached = unpacked = 0
    check_header(len(table), path)
    for _, handle in _block_records(_block(table, *root)):
        (offset, size), _ = varints(handle, 0, 2)
        if offset != reached:
            raise ValueError(f"a block starts at offset {offset}, not at {reached}")
        reached = offset + size + _TRAILER
        for key, value in _block_records(_block(table, offset, size)):
            if (unpacked := unpacked + len(key) + len(value)) > MAX_HEADER:
                check_header(unpacked, path)
            yield key, value


def _block(table: memoryview, offset: int, size: int) -> bytes:
    if offset + size + _TRAILER > len(table) - _FOOTER:
        raise ValueError(f"the block at offset {offset} passes the end of the file")
    block = bytes(table[offset : offset + size + _TRAILER])
    if masked(crc32.iscsi(block[:-4])) != int.from_bytes(block[-4:], "little"):
        raise ValueError(f"the block at offset {offset} does not match its checksum")
    if block[size] == _PLAIN:
        return block[:size]
    if block[size] != _SNAPPY or varints(block, 0, 1)[0][0] > _MAX_GROWTH * size:
        raise ValueError(f"the block at offset {offset} is compressed in an unknown way")
    import cramjam  # only early versions of TensorFlow compress

    return bytes(cramjam.snappy.decompress_raw(block[:size]))


def _block_records(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A key starts with some bytes of the one before it. The block ends with a counted list that serves searches."""
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    at, key, allowance = 0, b"", _MAX_GROWTH * len(block)
    while at != end:
        (shared, fresh, size), start = varints(block, at, 3)
        at, allowance = start + fresh + size, allowance - shared
        if at > end or shared > len(key) or allowance < 0:
            raise ValueError("a record does not fit its block")
        key = key[:shared] + block[start : start + fresh]
        yield key, block[start + fresh : at]

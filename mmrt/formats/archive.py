"""Zip archives, read where they lie. NumPy and torch both save them."""

from __future__ import annotations

import io
import struct
import zipfile

from mmrt._core import Allocation


class Stream(io.RawIOBase):
    """A file object over an allocation, which `io.BytesIO` would copy."""

    def __init__(self, file: Allocation) -> None:
        self._view, self._position = memoryview(file), 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._view))[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._view[self._position :][: None if size < 0 else size])
        self._position += len(data)
        return data


def open_archive(file: Allocation) -> zipfile.ZipFile:
    return zipfile.ZipFile(Stream(file))


def data_offset(file: Allocation, member: zipfile.ZipInfo) -> int | None:
    """Return where a member's bytes start, or None if they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    signature, name, extra = struct.unpack_from("<4s22xHH", file, member.header_offset)
    if signature != b"PK\x03\x04":
        raise ValueError(f"the header of {member.filename!r} is corrupt")
    return int(member.header_offset + 30 + name + extra)


def check_crcs(file: Allocation, archive: zipfile.ZipFile, unmap: bool) -> None:
    for member in archive.infolist():
        if member.CRC:  # torch can be told to write none
            with archive.open(member) as stream:
                while stream.read(1 << 20):
                    pass
        if unmap:
            file.evict(from_cache=False)

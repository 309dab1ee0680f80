"""Zip archives, read where they lie. NumPy and torch both save them."""

from __future__ import annotations

import io
import struct
import zipfile

from mmrt._core import Allocation
from mmrt.errors import UnimplementedError
from mmrt.formats.opened import Opened
from mmrt.limits import MAX_GROWTH, MAX_HEADER, check_header

_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_GROWTH}
_ENCRYPTED = 1  # among a member's flags


class Stream(io.RawIOBase):
    """A file object over an allocation, which `io.BytesIO` would copy."""

    def __init__(self, opened: Opened) -> None:
        self._view, self._path, self._position = memoryview(opened.file), opened.path, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._view))[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._view[self._position : None if size < 0 else self._position + size]
        if len(data) > MAX_HEADER:  # only what lists the contents is read in one piece
            check_header(len(data), self._path)
        self._position += len(data)
        return data.tobytes()


def open_archive(opened: Opened) -> zipfile.ZipFile:
    """Refuses an archive that could unpack to more than `MAX_GROWTH` times its size."""
    archive = zipfile.ZipFile(Stream(opened))
    for member in archive.infolist():
        if member.compress_type not in _GROWTH:  # of the others, zipfile unpacks gigabytes to read one byte
            raise UnimplementedError(
                f"{opened.path}: {member.filename!r} is compressed, but not with deflate. Unpack it, and zip it again."
            )
        if member.flag_bits & _ENCRYPTED:
            raise UnimplementedError(f"{opened.path} is an encrypted zip archive. Unpack it first.")
        if member.file_size > _GROWTH[member.compress_type] * member.compress_size:
            raise ValueError(f"{member.filename!r} cannot unpack to {member.file_size} bytes")
    if sum(member.compress_size for member in archive.infolist()) > opened.file.nbytes:
        raise ValueError("its members overlap, or pass the end of the file")
    return archive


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

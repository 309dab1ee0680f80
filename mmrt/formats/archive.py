"""Zip archives, read where they lie. NumPy and torch both save them."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import IO

from mmrt._core import Allocation
from mmrt.errors import DataLossError, UnimplementedError
from mmrt.formats.listed import reading
from mmrt.formats.opened import Opened
from mmrt.limits import MAX_GROWTH, MAX_HEADER, check_header
from mmrt.storage.checks import Checks, Part, Pieces
from mmrt.storage.entry import Entry

_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_GROWTH}
_ENCRYPTED = 1  # among a member's flags
_UNPACKED_AT_ONCE = 1 << 20  # bytes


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


class ArchiveChecks(Checks):
    """A part is a member that has a CRC, as torch can be told to write none. It is numbered by its header's offset."""

    def __init__(self, opened: Opened, archive: zipfile.ZipFile) -> None:
        self._file, self._path, self._archive = opened.file, opened.path, archive
        self._members = {_part(member): member for member in archive.infolist() if member.CRC}
        super().__init__((opened.file,), opened.verify)

    def parts(self) -> list[Part]:
        return list(self._members)

    def covering(self, entry: Entry, member: zipfile.ZipInfo) -> Entry:
        """Make `entry` wait for the member that it lies in. A compressed one is checked as it is unpacked."""
        is_due = self.pending and member.CRC and member.compress_type == zipfile.ZIP_STORED
        return entry.checked(self, [_part(member)]) if is_due else entry

    def check_part(self, part: Part, pieces: Pieces) -> None:
        from fastcrc import crc32  # several times as fast as zlib's, and not needed for a file that has passed

        member, crc = self._members[part], 0
        with reading(self._path, "zip"):
            offset = data_offset(self._file, member)
        if offset is None:
            return self._unpack(member, pieces)
        if offset + member.file_size <= self._file.nbytes:
            for piece in pieces(self._file.slice(offset, member.file_size)):
                crc = crc32.iso_hdlc(memoryview(piece), crc)
        if crc != member.CRC:
            raise DataLossError(f"{self._path} is damaged: {member.filename!r} does not match its CRC")

    def _unpack(self, member: zipfile.ZipInfo, pieces: Pieces) -> None:
        with reading(self._path, "zip"), self._archive.open(member) as stream:
            for piece in pieces(self._file.slice(member.header_offset, member.compress_size)):
                # About as much as the piece unpacks to, so that the check stops and unmaps as any other does.
                for _ in range(piece.nbytes * member.file_size // member.compress_size // _UNPACKED_AT_ONCE):
                    stream.read(_UNPACKED_AT_ONCE)
            read_to_end(stream)


def _part(member: zipfile.ZipInfo) -> Part:
    return member.header_offset, member.file_size, member.CRC


def read_to_end(stream: IO[bytes]) -> None:
    """zipfile checks a member's CRC only when its last byte is read."""
    while stream.read(_UNPACKED_AT_ONCE):
        pass

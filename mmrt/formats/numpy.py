"""NumPy's `.npy`, whose one tensor is called "arr_0", and `.npz`. Nothing is ever unpickled."""

from __future__ import annotations

import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.formats.archive import ArchiveChecks, data_offset, open_archive, read_to_end
from mmrt.formats.listed import (
    ListedPackage,
    as_metadata,
    checked_shape,
    copied,
    from_array,
    placed,
    require_readable,
    swap_bytes,
    unreadable,
    unused_name,
)
from mmrt.formats.opened import Opened
from mmrt.storage.entry import Entry
from mmrt.storage.package import ALIGNMENT, Package

_VERSION = 3
_PIECE = 1 << 20
_HEADER = 10_012  # NumPy refuses a longer one, but only once it has read it all
_BAD_NAME = r"[\0\ud800-\udfff]|(^|[/\\])\.\.[/\\]"  # a name is a path to whoever unpacks the archive


def read(opened: Opened) -> Package | None:
    file = opened.file
    if bytes(memoryview(file)[:2]) != b"PK":
        head = partial(io.BytesIO, bytes(memoryview(file)[:_HEADER]))
        return ListedPackage(opened, "npy", {"arr_0": _entry(opened, "arr_0", head, 0, file.nbytes)})
    archive = open_archive(opened)
    members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
    if archive.infolist() and not members:
        return None
    checks, entries = ArchiveChecks(opened, archive), {}
    for name, member in members.items():
        entry = _entry(opened, name, partial(archive.open, member), data_offset(file, member), member.file_size)
        entries[name] = checks.covering(entry, member)
    for member in archive.infolist():
        if not member.filename.endswith((".npy", "/")):
            name = unused_name(member.filename, entries)
            entries[name] = checks.covering(_bytes_entry(opened, name, archive, member), member)
    metadata = partial(_metadata, archive.comment)
    return ListedPackage(opened, "npz", entries, metadata=metadata, checks=[checks])


def _metadata(comment: bytes) -> dict[str, str]:
    return as_metadata(json.loads(comment)) if comment.startswith(b'{"') else {}


def _bytes_entry(opened: Opened, name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry:
    """List a member that is not an array as its bytes, as `numpy.load` does."""
    shape = (member.file_size,)
    if (offset := data_offset(opened.file, member)) is not None:
        return placed(opened, name, dtypes.UINT8, shape, offset)
    fill = from_array(lambda: np.frombuffer(archive.read(member), np.uint8))
    return copied(opened, name, dtypes.UINT8, shape, "it is compressed", fill)


def _entry(opened: Opened, name: str, reopen: Callable[[], Any], offset: int | None, size: int) -> Entry:
    with reopen() as stream:
        head = io.BytesIO(stream.read(_HEADER))
    if (version := npy.read_magic(head)[0]) > _VERSION:
        return unreadable(opened, name, (), f"in version {version} of NumPy's format")
    try:
        sizes, column_major, stored = (npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0)(head)
    except ValueError as error:
        if not str(error).startswith("descr is not a valid dtype"):
            raise
        return unreadable(opened, name, (), f"of a dtype that NumPy does not know ({str(error).split()[-1]:.40})")
    shape, start = checked_shape(opened, name, map(int, sizes)), head.tell()
    if stored.kind not in "biufc":
        return unreadable(opened, name, shape, f"an array of {stored}")
    dtype, swapped = dtypes.lookup(stored), not stored.isnative
    if math.prod(shape) * dtype.itemsize > size - start:
        raise ValueError(f"{name!r} has fewer bytes than its shape needs")
    if offset is not None:
        strides = (
            tuple(dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape))) if column_major else None
        )
        return placed(opened, name, dtype, shape, offset + start, swapped=swapped, strides=strides)

    def fill(target: Array) -> None:
        with reopen() as stream:
            stream.seek(start)
            for at in range(0, len(target), _PIECE):
                piece = target[at : at + _PIECE]
                piece[:] = np.frombuffer(stream.read(len(piece)), np.uint8).reshape(piece.shape)
            read_to_end(stream)
        if column_major:
            elements = target.view(stored)
            elements.reshape(shape)[...] = elements.reshape(shape, order="F")
        if swapped:
            swap_bytes(target, dtype)

    return copied(opened, name, dtype, shape, "it is compressed", fill)


def write(file: Any, entries: Mapping[str, Entry], metadata: dict[str, str]) -> None:
    """Write a `.npz` whose arrays are all aligned, so that it can be mapped. The metadata is the archive's comment."""
    require_readable(entries)
    for name, entry in entries.items():
        if (not entry.dtype.format and entry.dtype.itemsize < 16) or entry.quantization is not None:
            raise InvalidArgumentError(f"a .npz cannot hold {name!r}, which is quantised or of dtype {entry.dtype}")
        if len(name.encode(errors="replace")) > 60_000 or re.search(_BAD_NAME, name):
            raise InvalidArgumentError(f"a .npz cannot hold the name {name!r:.100}")
    comment = json.dumps(metadata).encode() if metadata else b""
    if len(comment) > 0xFFFF:
        raise InvalidArgumentError(f"a .npz can hold 65535 bytes of metadata, but this model has {len(comment)}")
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, entry in entries.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            # A local header has 30 bytes, the name, and here two extra fields: this one, and 20 bytes for zip64.
            padding = -(file.position + 30 + len(member.filename.encode()) + 4 + 20) % ALIGNMENT
            member.extra = b"mm" + padding.to_bytes(2, "little") + bytes(padding)
            stream: IO[bytes]
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, entry.read().numpy(), allow_pickle=False)

"""torch's checkpoints and TorchScript's archives: a pickle, and beside or after it the records that its tensors view.

The pickle is parsed and never loaded, so this needs no torch and runs none of the file's code.
"""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from zipfile import ZipFile, ZipInfo

import numpy as np

from mmrt import dtypes
from mmrt._core import Allocation
from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.formats import narrow, pickles
from mmrt.formats.archive import ArchiveChecks, Stream, data_offset, open_archive
from mmrt.formats.listed import ListedPackage, checked_shape, copied, from_array, placed, swap_bytes, unreadable
from mmrt.formats.opened import Opened
from mmrt.formats.torch_names import Names
from mmrt.formats.torch_tensors import Found, Unsupported, View, storage_of
from mmrt.limits import check_header
from mmrt.storage.entry import Entry
from mmrt.storage.package import Package

_LEGACY_VERSION = 1001
_DESCRIPTIONS = "data.pkl", "constants.pkl", "byteorder"


class _Record(NamedTuple):
    """A storage's bytes, which lie in the file at `offset` unless they are compressed."""

    offset: int | None
    nbytes: int
    read: Callable[[], bytes | Allocation]
    big_endian: bool = False


def read(opened: Opened) -> Package | None:
    if bytes(memoryview(opened.file)[:2]) != b"PK":
        names, entries = _listed(opened, *_read_legacy(opened))
        return ListedPackage(opened, "torch", entries, metadata=names.metadata.copy)
    archive = open_archive(opened)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members:
        return None
    names, entries = _listed(opened, *_read_zip(opened, archive, members))
    checks = ArchiveChecks(opened, archive)
    for name, found in names.tensors.items():
        if isinstance(found, View):
            checks.covering(entries[name], members[found.storage.key])
    return ListedPackage(
        opened,
        "TorchScript" if "constants.pkl" in members else "torch",
        entries,
        metadata=names.metadata.copy,
        checks=[checks],
        unchecked=[opened.file] if any(member.file_size and not member.CRC for member in members.values()) else [],
    )


def _listed(opened: Opened, roots: list[Any], records: dict[str, _Record]) -> tuple[Names, dict[str, Entry]]:
    names = Names(opened, roots)
    return names, {name: _entry(opened, name, found, records) for name, found in names.tensors.items()}


def _read_zip(opened: Opened, archive: ZipFile, members: dict[str, ZipInfo]) -> tuple[list[Any], dict[str, _Record]]:
    """The storages of NAME.pkl are the members of the folder NAME."""
    check_header(sum(info.file_size for key, info in members.items() if key in _DESCRIPTIONS), opened.path)
    big_endian = "byteorder" in members and _unpacked(archive, members["byteorder"]) == b"big"

    def parse(name: str) -> Any:
        stream = io.BytesIO(_unpacked(archive, members[f"{name}.pkl"]))
        return pickles.parse(stream, opened.path, partial(storage_of, path=opened.path, folder=f"{name}/"))

    roots = [parse("data")]
    if "constants.pkl" in members:  # a frozen module keeps its weights here, and its code knows them by these names
        constants = [(f"CONSTANTS.c{number}", each) for number, each in enumerate(parse("constants"))]
        roots.append(pickles.Instance(pickles.DICT, pairs=constants))
    return roots, {
        key: _Record(data_offset(opened.file, info), info.file_size, partial(_unpacked, archive, info), big_endian)
        for key, info in members.items()
        if key.startswith(("data/", "constants/"))
    }


def _unpacked(archive: ZipFile, member: ZipInfo) -> bytes:
    if not member.CRC:  # torch can be told to write none, and zipfile checks one only if it is there
        member = copy.copy(member)
        del member.CRC
    return archive.read(member)


def _read_legacy(opened: Opened) -> tuple[list[Any], dict[str, _Record]]:
    """Five pickles follow each other, and then each record as its number of elements and its bytes."""
    stream, view = Stream(opened), memoryview(opened.file)
    itemsizes: dict[str, int] = {}

    def persistent(identifier: tuple[Any, ...]) -> Any:
        if identifier[0] == "module":  # a class, with its source code
            return identifier[1]
        storage = storage_of(identifier, opened.path)
        itemsizes.setdefault(storage.key, storage.itemsize)
        return storage

    parse = partial(pickles.parse, stream, opened.path, persistent)
    _magic, version = parse(), parse()
    if isinstance(version, int) and version != _LEGACY_VERSION:
        raise UnimplementedError(f"{opened.path} is a torch checkpoint of version {version}. Save it again in torch.")
    _system, root, keys = parse(), parse(), parse()
    records, at = {}, stream.tell()
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        start, nbytes = at + 8, int.from_bytes(view[at : at + 8], "little") * itemsizes[key]
        if (at := start + nbytes) > len(view):
            raise ValueError(f"the storage at offset {start} passes the end of the file")
        records[key] = _Record(start, nbytes, partial(opened.file.slice, start, nbytes))
    return [root], records


def _entry(opened: Opened, name: str, found: Found, records: dict[str, _Record]) -> Entry:
    shape = checked_shape(opened, name, found.shape)
    if isinstance(found, Unsupported):
        return unreadable(opened, name, shape, found.kind)
    if isinstance(found, View):
        if found.storage.key not in records:
            raise ValueError(f"the storage of {name!r} is missing")
        return _view_entry(opened, name, found, records[found.storage.key])
    dtype = dtypes.lookup(found.dtype)
    return copied(opened, name, dtype, shape, "it lies inside a pickle", from_array(partial(found.astype, dtype.numpy)))


def _view_entry(opened: Opened, name: str, view: View, record: _Record) -> Entry:
    shape, dtype, quantization = view.shape, dtypes.BY_NAME.get(view.dtype), None
    if (packed := narrow.PACKED_BY_TORCH.get(view.dtype)) is not None:
        *outer, last = shape or (1,)
        dtype, quantization = dtypes.UINT8, {"type": packed.name, "shape": [*outer, last * 8 // packed.bits]}
    if dtype is None or not dtype.itemsize:
        return unreadable(opened, name, shape, f"a tensor of torch.{view.dtype}")
    if 0 in shape:
        return placed(opened, name, dtype, shape, 0, quantization=quantization)
    start = view.storage.start + view.offset * dtype.itemsize
    strides = tuple(stride * dtype.itemsize for stride in view.strides)
    last_element = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last_element + dtype.itemsize > record.nbytes:
        raise ValueError(f"{name!r} passes the end of its storage")
    if record.offset is not None and not (view.conjugated or view.negated):
        return placed(
            opened,
            name,
            dtype,
            shape,
            record.offset + start,
            swapped=record.big_endian,
            strides=None if _is_row_major(view) else strides,
            quantization=quantization,
        )

    def fill(target: Array) -> None:
        stored = np.ndarray(shape, f"V{dtype.itemsize}", memoryview(record.read()), start, strides)
        target.view(stored.dtype).reshape(shape)[...] = stored
        if record.big_endian:
            swap_bytes(target, dtype)
        elements = target.view(dtype.numpy)
        if view.conjugated:
            np.conjugate(elements, out=elements)
        if view.negated:
            np.negative(elements, out=elements)

    reason = "it is compressed" if record.offset is None else "it is a conjugated or negated view"
    return copied(opened, name, dtype, shape, reason, fill, quantization)


def _is_row_major(view: View) -> bool:
    """The stride of an axis of size 1 is never used."""
    return all(
        size == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )

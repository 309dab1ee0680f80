"""TensorFlow's checkpoints, or tensor bundles: a table, PREFIX.index, of where each tensor lies in the shards."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
from fastcrc import crc32

from mmrt import dtypes
from mmrt._core import Allocation
from mmrt._proto import Message, message_classes, varint
from mmrt.dtypes import Array, DType
from mmrt.errors import DataLossError, NotFoundError, UnimplementedError
from mmrt.formats.bundle import string_lengths
from mmrt.formats.folders import names_in
from mmrt.formats.listed import ListedPackage, checked_shape, copied, placed, reading, unreadable
from mmrt.formats.mistakes import LFS_POINTER, TABLE_MAGIC, mistake
from mmrt.formats.opened import Opened
from mmrt.formats.tensorflow import slices, table
from mmrt.limits import MAX_HEADER
from mmrt.storage.checks import Checks, Part, Pieces
from mmrt.storage.entry import Entry
from mmrt.storage.package import Package

FORMAT = "TensorFlow checkpoint"

_VERSION = 1
_VERSION_1_START = rb"(.{2,10})?\0\0[\x80-\xff]*[\0-\x7f]\n"  # a first record with no key that lists tensors
_VARIANT = dtypes.BY_NAME["variant"]
_MESSAGES = {
    "Header": "1:num_shards:int32 2:big_endian:bool 3:version:Version",
    "Version": "1:producer:int32 2:min_consumer:int32",
    "Stored": """1:dtype:int32 2:shape:Shape 3:shard_id:int32 4:offset:int64 5:size:int64 6:crc32c:fixed32
        7:slices:Slice*""",
    "Shape": "2:dim:Dim*",
    "Dim": "1:size:int64",
    "Slice": "1:extent:Extent*",
    "Extent": "1:start:int64 2:length:int64?",
}
INDEX_MESSAGES = message_classes(_MESSAGES)


def read(opened: Opened) -> Package:
    bundle = Bundle(opened)
    return ListedPackage(opened, FORMAT, bundle.entries, checks=[bundle.checks], siblings=bundle.shards)


def read_prefix(beside: Opened, prefix: str) -> Package:
    return read(index_beside(beside, prefix))


def prefix_of(opened: Opened) -> str:
    """Return a file's name less its suffix. That is empty for a checkpoint that was saved to "folder/"."""
    return os.path.basename(opened.path).rsplit(".", 1)[0]


def index_beside(opened: Opened, prefix: str) -> Opened:
    """Open the index of the checkpoint that `opened` belongs to."""
    if opened.has_sibling(f"{prefix}.index"):
        return opened.sibling(f"{prefix}.index")
    if prefix and opened.has_sibling(prefix) and _is_table(older := opened.sibling(prefix)):
        return older  # of version 1, which is refused for what it is
    others = [name for name in names_in(os.path.dirname(opened.path)) if name.endswith(".index")]
    remedy = f"Its folder has only {', '.join(others[:5])}." if others else "Copy all of the checkpoint's files."
    raise NotFoundError(f"{opened.path} needs the checkpoint {prefix}.index beside it, which is missing. {remedy}")


def _version_1(path: str) -> UnimplementedError:
    return UnimplementedError(
        f"{path} is a checkpoint of version 1, as TensorFlow wrote before 0.12. "
        "Restore it in TensorFlow and save it again."
    )


def _is_table(opened: Opened) -> bool:
    return memoryview(opened.file)[-len(TABLE_MAGIC) :] == TABLE_MAGIC


def _name(key: bytes) -> str:
    return key.decode("utf-8", "backslashreplace")


def _shape(stored: Message) -> tuple[int, ...]:
    return tuple(dim.size for dim in stored.shape.dim)


class Bundle:
    """A checkpoint's tensors by key, and the shards that they lie in by path."""

    def __init__(self, index: Opened) -> None:
        if not _is_table(index):
            raise mistake(index)
        if index.file.nbytes > MAX_HEADER and re.match(_VERSION_1_START, memoryview(index.file)[:32], re.DOTALL):
            raise _version_1(index.path)  # whose table holds the tensors themselves, so the limit is not the cause
        self._index = index
        self._homes: dict[int, Opened] = {}
        with reading(index.path, "checkpoint"):
            records = table.records(memoryview(index.file), index.path)
            self._header = self._read_header(*next(records))
            parse = INDEX_MESSAGES["Stored"].FromString
            stored = {key: parse(value) for key, value in records}
            self._open_shards(list(stored.values()))
            self.checks = _BundleChecks(index, self._homes, self._header.big_endian)
            self.entries = {
                _name(key): self._listed(key, each, stored)
                for key, each in list(stored.items())
                if not key.startswith(b"\0")  # as the keys of slices do
            }
        self.shards = {home.path: home for home in self._homes.values()}

    def _read_header(self, key: bytes, value: bytes) -> Message:
        path = self._index.path
        if not key and value.startswith(b"\n"):
            raise _version_1(path)
        header = INDEX_MESSAGES["Header"].FromString(value)
        if key or header.num_shards < 1:
            raise ValueError("it has no header")
        if header.version.min_consumer > _VERSION:
            needed = header.version.min_consumer
            raise UnimplementedError(f"{path} needs a reader of version {needed} of checkpoints. Upgrade mmrt.")
        return header

    def _open_shards(self, stored: list[Message]) -> None:
        ends: dict[int, int] = {}
        for each in sorted((each for each in stored if each.size), key=lambda each: each.offset):
            if each.size < 0 or each.offset < ends.get(each.shard_id, 0):
                raise ValueError("two of its tensors overlap")
            ends[each.shard_id] = each.offset + each.size
        index, count = self._index, self._header.num_shards
        prefix = prefix_of(index)
        for number, end in sorted(ends.items()):
            home = self._homes[number] = index.sibling(f"{prefix}.data-{number:05}-of-{count:05}", may_be_empty=True)
            if home.file.nbytes != end and memoryview(home.file)[: len(LFS_POINTER)] == LFS_POINTER:
                raise mistake(home)
            if home.file.nbytes < end:
                raise DataLossError(
                    f"{home.path} is truncated: it has {home.file.nbytes} bytes, but its index needs {end}. "
                    "Was its download or copy interrupted?"
                )

    def _place(self, stored: Message) -> tuple[Opened, int]:
        return (self._homes[stored.shard_id], stored.offset) if stored.size else (self._index, 0)

    def _listed(self, key: bytes, whole: Message, stored: dict[bytes, Message]) -> Entry:
        name = _name(key)
        entry, pieces = self._assembled(key, whole, stored) if whole.slices else (self._whole(name, whole), [whole])
        return entry.checked(self.checks, [self.checks.add(name, piece) for piece in pieces])

    def _whole(self, name: str, stored: Message) -> Entry:
        (home, offset), dtype = self._place(stored), dtypes.BY_CODE.get(stored.dtype)
        shape = checked_shape(self._index, name, _shape(stored))
        if dtype is None or not dtype.itemsize:
            described = {"type": dtype.name if dtype else f"dtype {stored.dtype}", "shape": list(shape)}
            return placed(home, name, dtypes.UINT8, (stored.size,), offset, quantization=described)
        if math.prod(shape) * dtype.itemsize != stored.size:
            raise ValueError(f"tensor {name!r} has {stored.size} bytes, which do not fit its shape")
        return placed(home, name, dtype, shape, offset, swapped=self._header.big_endian, unmap=True)

    def _assembled(self, key: bytes, whole: Message, stored: dict[bytes, Message]) -> tuple[Entry, list[Message]]:
        """Return a partitioned variable, and its slices."""
        name, dtype, pieces = _name(key), dtypes.BY_CODE.get(whole.dtype), []
        shape = checked_shape(self._index, name, _shape(whole))
        for each in whole.slices:
            box, piece = slices.box_of(each.extent, shape), stored.pop(slices.key_of(key, each.extent), None)
            if piece is None or piece.dtype != whole.dtype or _shape(piece) != slices.sizes_of(box):
                raise ValueError(f"a slice of tensor {name!r} is missing")
            pieces.append((box, piece, self._whole(name, piece)))
        return self._from_slices(name, dtype, shape, pieces), [piece for _, piece, _ in pieces]

    def _from_slices(
        self, name: str, dtype: DType | None, shape: tuple[int, ...], pieces: list[tuple[slices.Box, Message, Entry]]
    ) -> Entry:
        if dtype is None or not dtype.itemsize:
            return unreadable(self._index, name, shape, f"a partitioned variable of {dtype or 'an unknown dtype'}")
        if not slices.tile([box for box, _, _ in pieces], shape):
            return unreadable(self._index, name, shape, "a partitioned variable of which only a part was saved")
        pieces.sort(key=lambda piece: [span.start for span in piece[0]])
        if _in_a_row([piece for _, piece, _ in pieces], shape):
            home, offset = self._place(pieces[0][1])
            return placed(home, name, dtype, shape, offset, swapped=self._header.big_endian, unmap=True)

        def fill(target: Array) -> None:
            elements = target.view(dtype.numpy).reshape(shape)
            for box, piece, entry in pieces:
                elements[box] = entry.read().numpy()
                home, offset = self._place(piece)
                home.file.slice(offset, piece.size).evict(from_cache=False)

        return copied(self._index, name, dtype, shape, "it is stored in slices", fill)


class _BundleChecks(Checks):
    """A part is a tensor or a slice of one. The index has checksums of its own, which pass as it is read."""

    def __init__(self, index: Opened, shards: dict[int, Opened], big_endian: bool) -> None:
        self._homes = {number: (home.file, home.path) for number, home in shards.items()}
        self._nowhere = index.file, index.path  # where a tensor with no bytes lies
        self._order = ">" if big_endian else "<"
        self._stored: dict[Part, tuple[str, Message]] = {}
        super().__init__([index.file, *(home.file for home in shards.values())], index.verify)

    def add(self, name: str, stored: Message) -> Part:
        part = (stored.shard_id << 64) + stored.offset, stored.size, stored.crc32c
        self._stored[part] = name, stored
        return part

    def parts(self) -> list[Part]:
        return list(self._stored)

    def check_part(self, part: Part, pieces: Pieces) -> None:
        name, stored = self._stored[part]
        file, path = self._homes[stored.shard_id] if stored.size else self._nowhere
        try:
            data = file.slice(stored.offset if stored.size else 0, stored.size)
            intact = table.masked(self._checksum(stored, data, pieces)) == stored.crc32c
        except (ValueError, IndexError):
            intact = False
        if not intact:
            raise DataLossError(f"{path} is damaged: tensor {name!r} does not match its checksum")

    def _checksum(self, stored: Message, data: Allocation, pieces: Pieces) -> int:
        """A length that is stored as a varint counts as a number of fixed width."""
        crc = 0
        if stored.dtype == dtypes.STRING.code:
            lengths, end = string_lengths(memoryview(data), math.prod(_shape(stored)))
            crc, data = crc32.iscsi(np.array(lengths, f"{self._order}u4").tobytes()), data.slice(end)
        elif stored.dtype == _VARIANT.code:  # each is a length, a message and 4 bytes of checksum
            view, end = memoryview(data), 0
            while end < len(view):
                length, start = varint(view, end)
                if (end := start + length + 4) > len(view):
                    raise ValueError("an element passes the end of its tensor")
                crc = crc32.iscsi(np.array(length, f"{self._order}u8").tobytes(), crc)
                crc = _extended(crc, pieces(data.slice(start, length + 4)))
            return crc
        return _extended(crc, pieces(data))


def _extended(crc: int, pieces: Iterable[Allocation]) -> int:
    for piece in pieces:
        crc = crc32.iscsi(memoryview(piece), crc)
    return crc


def _in_a_row(pieces: list[Message], shape: tuple[int, ...]) -> bool:
    """Say whether slices are whole rows that follow each other in one shard, and so are the tensor as they lie."""
    offsets = accumulate((piece.size for piece in pieces), initial=pieces[0].offset)
    return all(
        piece.size and (piece.shard_id, piece.offset, _shape(piece)[1:]) == (pieces[0].shard_id, offset, shape[1:])
        for piece, offset in zip(pieces, offsets, strict=False)
    )

"""Writing packages."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmrt import dtypes
from mmrt._core import FOOTER_SIZE, MAX_RANK, Allocation, Guard, IndexBuilder, MemoryAllocation, Tensor
from mmrt.coercion import coerce
from mmrt.dtypes import Array, DType
from mmrt.errors import DataLossError, InvalidArgumentError
from mmrt.storage import directory
from mmrt.storage.atomic import AtomicFile
from mmrt.storage.filesystem import DEFAULT_GRAPH, PREFIX, Path
from mmrt.storage.index_checks import HEADER
from mmrt.storage.package import ALIGNMENT, GRAPH, INDEX_REGION, QUANTIZATION

_NO_BYTES = xxhash.xxh3_64_intdigest(b"")
_SHAREABLE = np.ndarray, Allocation
_CHUNK = 4 << 20  # still in cache when it is hashed; it also bounds the memory used to reorder a tensor


class Region(NamedTuple):
    name: str
    offset: int
    length: int


class Writer:
    """Streams tensors into a package, one at a time.

    Nothing appears at `path` until `close`, or the end of a `with` block that raised nothing.
    """

    version = 1  # of the format: the lowest that has all that was written

    def __init__(self, path: Path, metadata: Mapping[str, str] | None = None, *, fsync: bool = True) -> None:
        self._metadata = _encode_metadata(metadata or {})
        self._fsync = fsync
        self._index = IndexBuilder()
        # By region, in plain lists: a container for each of a million tensors would keep the garbage collector busy.
        self._names: list[str] = []
        self._offsets: list[int] = []
        self._lengths: list[int] = []
        self._checksums: list[int] = []
        self._sources: list[weakref.ref[Any] | None] = []
        self._by_place: dict[Hashable, int] = {}
        self.file = AtomicFile(path, has_checksums=True)
        self.file.write(HEADER)

    def add(self, name: str, tensor: Any) -> Region:
        """Write an array, or anything that converts to one, and return where it lies. An empty one lies nowhere.

        The same memory added under two names is stored once.
        """
        return self._region(self._add(name, tensor, False))

    def __contains__(self, name: str) -> bool:
        return self._index.has(name, False)

    def __setitem__(self, name: str, tensor: Any) -> None:
        self._add(name, tensor, False)

    def add_section(self, name: str, data: Any) -> Region:
        """Write bytes or an array that belongs to the package but is not one of its tensors."""
        return self._region(self._add(name, np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data, True))

    def close(self) -> None:
        """Write the index and the directory, and put the package in place."""
        file = self.file
        file.require_open()
        try:
            body = self._index.body(self._metadata)
            start, length = self._align(), len(body) + FOOTER_SIZE
            regions = zip(self._names, self._offsets, self._lengths, strict=True)
            ending = directory.encode(chain(regions, [(PREFIX + INDEX_REGION, start, length)]), start + length)
            checksums = xxhash.xxh3_64_intdigest(ending), xxhash.xxh3_128_digest(body)
            for part in (body, self._index.footer(len(body), len(self._metadata), *checksums, self.version), ending):
                file.write(part)
            file.commit(self._fsync)
        finally:
            self.abort()

    def abort(self) -> None:
        """Drop what was written, and leave `path` as it was."""
        self.file.discard()

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.abort()
        elif not self.file.committed:
            self.close()

    def _region(self, number: int | None) -> Region:
        if number is None:
            return Region("", 0, 0)
        return Region(self._names[number], self._offsets[number], self._lengths[number])

    def _add(self, name: str, value: Any, section: bool) -> int | None:
        """Return the number of the region that holds `value`, if it needs one."""
        if type(value) is np.ndarray and value.base is None:
            return self._store(name, value, section)
        try:
            with Guard((value,)):
                return self._store(name, value, section)
        except DataLossError:
            self.abort()  # what was written may be wrong
            raise

    def _store(self, name: str, value: Any, section: bool) -> int | None:
        if self.file.closed:  # the descriptor itself is looked at when a block is written, as that takes system calls
            self.file.require_open()
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a tensor's name must be a str, not {name!r}")
        if self._index.has(name, section):
            raise InvalidArgumentError(f"{self.file.path} already has a tensor named {name!r}")
        dtype, array = _as_stored(name, value)
        try:
            return self._append(name, value, section, dtype, array)
        except BaseException:
            self.abort()  # part of a tensor may have been written
            raise

    def _append(self, name: str, value: Any, section: bool, dtype: DType, array: Array) -> int | None:
        nbytes, number, offset, checksum = array.nbytes, None, 0, _NO_BYTES
        if nbytes:
            ready = MemoryAllocation(array) if array.flags.c_contiguous and array.dtype.isnative else None
            place = (array.ctypes.data, array.strides) if ready is None else ready.address
            number = self._by_place.get(place)
            if number is None or not self._still_holds(number, array):
                number = self._by_place[place] = self._write(array, ready)
                self._names.append(DEFAULT_GRAPH if section and name == GRAPH else f"{PREFIX}{number}")
                owner = value.allocation.root if isinstance(value, Tensor) else value
                self._sources.append(weakref.ref(owner) if isinstance(owner, _SHAREABLE) else None)
            offset, checksum = self._offsets[number], self._checksums[number]
        self._index.add(name, section, dtype, array.shape, offset, nbytes, checksum)
        if isinstance(value, Tensor) and value.quantization is not None:
            self.add_section(QUANTIZATION + name, json.dumps(value.quantization).encode())
        return number

    def _still_holds(self, number: int, array: Array) -> bool:
        """Say whether a region came from this very memory, which has been neither freed nor refilled since."""
        source = self._sources[number]
        alive = source is not None and source() is not None
        return alive and self._lengths[number] == array.nbytes and self._checksums[number] == _checksum(array)

    def _write(self, array: Array, ready: Allocation | None) -> int:
        offset = self._align()
        if ready is not None and ready.nbytes <= _CHUNK:
            self.file.write(ready)
            checksum = xxhash.xxh3_64_intdigest(ready)
        else:
            checksum = _checksum(array, self.file.write)
        self._offsets.append(offset)
        self._lengths.append(array.nbytes)
        self._checksums.append(checksum)
        return len(self._offsets) - 1

    def _align(self) -> int:
        if padding := -self.file.position % ALIGNMENT:
            self.file.write(bytes(padding))
        return self.file.position


def _as_stored(name: str, value: Any) -> tuple[DType, Array]:
    """Return the dtype under which `value` is stored, and an array with its shape and bytes."""
    if isinstance(value, Tensor):  # as opaque elements, so that bfloat16 needs no NumPy dtype
        dtype = value.element_type
        return dtype, np.ndarray(value.shape, f"V{dtype.itemsize}", memoryview(value.raw()))
    array = value if type(value) is np.ndarray else coerce(value, None, f"tensor {name!r}")
    try:
        dtype = dtypes.lookup(array.dtype)
    except InvalidArgumentError:
        dtype = dtypes.STRING
    if dtype.name in dtypes.SUB_BYTE:
        raise InvalidArgumentError(f"tensor {name!r} has dtype {dtype}, which is narrower than a byte. Pack it first.")
    if not dtype.itemsize:
        raise InvalidArgumentError(f"tensor {name!r} has dtype {array.dtype}, but a package holds only numbers")
    if array.ndim > MAX_RANK:
        raise InvalidArgumentError(f"tensor {name!r} has rank {array.ndim}, past the limit of {MAX_RANK}")
    if array is not value and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InvalidArgumentError(
            f"tensor {name!r} has masked elements, which a package cannot mark. Fill them first."
        )
    return dtype, array


def _chunks(array: Array) -> Iterator[memoryview]:
    """Yield the elements as little-endian, row-major bytes."""
    if array.nbytes <= _CHUNK:
        yield (
            np.ascontiguousarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
            .reshape(-1)
            .view(np.uint8)
            .data
        )
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        rows = max(1, len(array) * _CHUNK // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def _checksum(array: Array, write: Callable[[memoryview], object] = id) -> int:
    checksum = xxhash.xxh3_64()
    for chunk in _chunks(array):
        write(chunk)
        checksum.update(chunk)
    return checksum.intdigest()


def _encode_metadata(metadata: Mapping[str, str]) -> bytes:
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InvalidArgumentError(f"metadata maps str to str, but holds {key!r}: {value!r}")
    return json.dumps(dict(metadata), sort_keys=True).encode()


def save(
    path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None, *, fsync: bool = True
) -> None:
    """Write `tensors` to a package at `path`, replacing any file there in one step."""
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(f"save takes a path and then a dict of tensors, not a {type(tensors).__name__}")
    with Writer(path, metadata, fsync=fsync) as writer:
        for name, tensor in tensors.items():
            writer[name] = tensor

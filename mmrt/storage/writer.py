"""Writing packages."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmrt import dtypes
from mmrt._core import FOOTER_SIZE, Tensor, build_footer, build_index
from mmrt.dtypes import Array, DType
from mmrt.errors import FailedPreconditionError, InvalidArgumentError
from mmrt.storage import directory
from mmrt.storage.atomic import AtomicFile
from mmrt.storage.filesystem import DEFAULT_GRAPH, PREFIX, Path
from mmrt.storage.package import ALIGNMENT, GRAPH, HEADER, INDEX_REGION

_Row = tuple[DType, tuple[int, ...], int, int, int]  # dtype, shape, offset, nbytes, checksum
_CHUNK = 16 << 20  # bounds the memory used to reorder a tensor, and the wait for Ctrl-C


class Region(NamedTuple):
    name: str
    offset: int
    length: int


class Writer:
    """Streams tensors into a package, one at a time.

    Nothing appears at `path` until `close`, or the end of a `with` block that raised nothing.
    """

    def __init__(self, path: Path, metadata: Mapping[str, str] | None = None, *, fsync: bool = True) -> None:
        self._metadata = _encode_metadata(metadata or {})
        self._fsync = fsync
        self._tensors: dict[str, _Row] = {}
        self._sections: dict[str, _Row] = {}
        self._regions: dict[int, Region] = {}  # by offset
        self._sources: dict[tuple[Any, ...], tuple[weakref.ref[Any], _Row]] = {}
        self._file = AtomicFile(path)
        self._file.write(HEADER)

    def add(self, name: str, tensor: Any) -> Region:
        """Write an array, or anything that converts to one, and return where it lies. An empty one lies nowhere.

        The same memory added under two names is stored once.
        """
        return self._add(self._tensors, name, tensor, None)

    def __setitem__(self, name: str, tensor: Any) -> None:
        self.add(name, tensor)

    def add_section(self, name: str, data: Any) -> Region:
        """Write bytes or an array that belongs to the package but is not one of its tensors."""
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        return self._add(self._sections, name, array, DEFAULT_GRAPH if name == GRAPH else None)

    def close(self) -> None:
        """Write the index and the directory, and put the package in place."""
        file = self._open_file()
        try:
            body, counts = build_index(self._tensors, self._sections, self._metadata)
            start, length = self._align(), len(body) + FOOTER_SIZE
            ending = directory.encode([*self._regions.values(), (PREFIX + INDEX_REGION, start, length)], start + length)
            file.write(body)
            file.write(build_footer(counts, xxhash.xxh3_64_intdigest(ending), xxhash.xxh3_128_digest(body)))
            file.write(ending)
            file.commit(self._fsync)
        finally:
            file.discard()

    def abort(self) -> None:
        """Drop what was written, and leave `path` as it was."""
        self._file.discard()

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.abort()
        elif not self._file.committed:
            self.close()

    def _add(self, table: dict[str, _Row], name: str, value: Any, region: str | None) -> Region:
        self._open_file()
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a tensor's name must be a str, not {name!r}")
        if name in table:
            raise InvalidArgumentError(f"{self._file.path} already has a tensor named {name!r}")
        dtype, array = as_stored(name, value)
        if not array.size:
            table[name] = dtype, array.shape, 0, 0, xxhash.xxh3_64_intdigest(b"")
            return Region("", 0, 0)
        place = array.ctypes.data, array.shape, array.strides, array.dtype, dtype
        source, row = self._sources.get(place, (None, None))
        # Memory that is still alive may yet have been refilled since it was written.
        if source is None or row is None or source() is None or _checksum(array) != row[4]:
            row = self._write(dtype, array)
            self._regions[row[2]] = Region(region or f"{PREFIX}{len(self._regions)}", row[2], row[3])
            with suppress(TypeError):  # lists and numbers have no memory to share
                self._sources[place] = weakref.ref(value.allocation if isinstance(value, Tensor) else value), row
        table[name] = row
        return self._regions[row[2]]

    def _write(self, dtype: DType, array: Array) -> _Row:
        try:
            offset, checksum = self._align(), xxhash.xxh3_64()
            for chunk in _chunks(array):
                checksum.update(chunk)
                self._file.write(chunk)
        except BaseException:
            self.abort()  # part of a tensor has been written
            raise
        return dtype, array.shape, offset, array.nbytes, checksum.intdigest()

    def _align(self) -> int:
        self._file.write(bytes(-self._file.position % ALIGNMENT))
        return self._file.position

    def _open_file(self) -> AtomicFile:
        if self._file.closed:
            raise FailedPreconditionError(f"the writer of {self._file.path} is closed")
        return self._file


def as_stored(name: str, value: Any) -> tuple[DType, Array]:
    """Return the dtype under which `value` is stored, and an array with its shape and bytes."""
    if isinstance(value, Tensor):  # as opaque elements, so that bfloat16 needs no NumPy dtype
        dtype = value.element_type
        return dtype, np.ndarray(value.shape, f"V{dtype.itemsize}", memoryview(value.raw()))
    array = dtypes.coerce(value, None, f"tensor {name!r}")
    try:
        dtype = dtypes.lookup(array.dtype)
    except InvalidArgumentError:
        dtype = dtypes.STRING
    if not dtype.itemsize:
        raise InvalidArgumentError(f"tensor {name!r} has dtype {array.dtype}, but a package holds only numbers")
    if array.ndim > dtypes.MAX_RANK:
        raise InvalidArgumentError(f"tensor {name!r} has rank {array.ndim}, past the limit of {dtypes.MAX_RANK}")
    if isinstance(value, np.ndarray) and array is not value and np.ma.is_masked(value):
        raise InvalidArgumentError(
            f"tensor {name!r} has masked elements, which a package cannot mark. Fill them first."
        )
    return dtype, array


def _chunks(array: Array) -> Iterator[memoryview]:
    """Yield the elements as little-endian, row-major bytes."""
    if array.nbytes <= _CHUNK:
        yield np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        rows = max(1, len(array) * _CHUNK // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def _checksum(array: Array) -> int:
    checksum = xxhash.xxh3_64()
    for chunk in _chunks(array):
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
            writer.add(name, tensor)

"""File systems with TensorFlow's methods: the local disk, and the regions of a mapped package."""

from __future__ import annotations

import fnmatch
import glob
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from mmrt._core import Allocation, Guard, MemoryAllocation, MMapAllocation, find_index
from mmrt.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    UnimplementedError,
    from_os_error,
)
from mmrt.storage import directory
from mmrt.storage.index_checks import HEADER, IndexChecks

Path = str | os.PathLike[str]

PREFIX = "memmapped_package://"
DEFAULT_GRAPH = f"{PREFIX}."


class FileStatistics(NamedTuple):
    length: int
    mtime_nsec: int = 0
    is_directory: bool = False


class RandomAccessFile:
    """Reads at any offset, from any number of threads, without copying."""

    def __init__(self, name: str, region: Allocation) -> None:
        self.name = name
        self._view, self._guard = memoryview(region), Guard((region,))

    def read(self, offset: int, n: int) -> memoryview:
        """Return `n` bytes from `offset`. A short read raises OutOfRangeError, with the bytes in its `data`."""
        if offset < 0 or n < 0:
            raise InvalidArgumentError(f"cannot read {n} bytes at offset {offset} of {self.name}")
        self._guard.check()
        data = self._view[offset : offset + n]
        if offset >= len(self._view) or len(data) < n:
            message = f"{n} bytes at offset {offset} pass the end of {self.name}, which has {len(self._view)}"
            raise OutOfRangeError(message, data)
        return data


class FileSystem:
    """A read-only file system. A subclass gives `stat`, regions and listing, and may add the writing methods."""

    def stat(self, name: Path) -> FileStatistics:
        raise self._unimplemented("stat", name)

    def new_read_only_memory_region_from_file(self, name: Path) -> Allocation:
        raise self._unimplemented("map", name)

    def get_children(self, name: Path) -> list[str]:
        raise self._unimplemented("list", name)

    def get_matching_paths(self, pattern: Path) -> list[str]:
        raise self._unimplemented("match", pattern)

    def file_exists(self, name: Path) -> bool:
        try:
            self.stat(name)
        except NotFoundError:
            return False
        return True

    def get_file_size(self, name: Path) -> int:
        return self.stat(name).length

    def is_directory(self, name: Path) -> bool:
        return self.stat(name).is_directory

    def new_random_access_file(self, name: Path) -> RandomAccessFile:
        return RandomAccessFile(os.fspath(name), self.new_read_only_memory_region_from_file(name))

    def new_writable_file(self, name: Path) -> IO[bytes]:
        raise self._unimplemented("write", name)

    def new_appendable_file(self, name: Path) -> IO[bytes]:
        raise self._unimplemented("append to", name)

    def delete_file(self, name: Path) -> None:
        raise self._unimplemented("delete", name)

    def create_dir(self, name: Path) -> None:
        raise self._unimplemented("create", name)

    def delete_dir(self, name: Path) -> None:
        raise self._unimplemented("delete", name)

    def rename_file(self, source: Path, target: Path) -> None:
        raise self._unimplemented("rename", source)

    def _unimplemented(self, action: str, name: Path) -> UnimplementedError:
        return UnimplementedError(f"{type(self).__name__} cannot {action} {name}: it is read-only")


@contextmanager
def os_errors(action: str) -> Iterator[None]:
    """Turn the operating system's errors into mmrt's. `action` completes "cannot ..."."""
    try:
        yield
    except OSError as error:
        raise from_os_error(error, action) from None


class LocalFileSystem(FileSystem):
    """Ordinary paths."""

    def stat(self, name: Path) -> FileStatistics:
        with os_errors(f"stat {name}"):
            status = os.stat(name)
        return FileStatistics(status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))

    def new_read_only_memory_region_from_file(self, name: Path) -> Allocation:
        return MMapAllocation(name) if self.get_file_size(name) else MemoryAllocation(b"")

    def get_children(self, name: Path) -> list[str]:
        with os_errors(f"list {name}"):
            return sorted(os.listdir(name))

    def get_matching_paths(self, pattern: Path) -> list[str]:
        return sorted(glob.glob(os.fspath(pattern)))

    def new_writable_file(self, name: Path) -> IO[bytes]:
        with os_errors(f"write {name}"):
            return io.BufferedWriter(io.FileIO(name, "w"))

    def new_appendable_file(self, name: Path) -> IO[bytes]:
        with os_errors(f"append to {name}"):
            return io.BufferedWriter(io.FileIO(name, "a"))

    def delete_file(self, name: Path) -> None:
        with os_errors(f"delete {name}"):
            os.unlink(name)

    def create_dir(self, name: Path) -> None:
        with os_errors(f"create {name}"):
            os.mkdir(name)

    def delete_dir(self, name: Path) -> None:
        with os_errors(f"delete {name}"):
            os.rmdir(name)

    def rename_file(self, source: Path, target: Path) -> None:
        with os_errors(f"rename {source} to {target}"):
            os.replace(source, target)


class _Mounted(NamedTuple):
    path: str
    file: Allocation
    regions: dict[str, tuple[int, int]]
    checks: IndexChecks | None  # a package that TensorFlow wrote has none

    def place_of(self, name: Path) -> tuple[int, int]:
        if (place := self.regions.get(os.fspath(name))) is None:
            raise NotFoundError(f"{self.path} has no region named {os.fspath(name)!r}")
        Guard((self.file,)).check()
        return place


class MemmappedFileSystem(FileSystem):
    """The regions of one package, as read-only files named `memmapped_package://NAME`.

    A region that was handed out stays valid when the file system is dropped or initialised again. One of a `.mmrt`
    has passed its checksum.
    """

    MEMMAPPED_PACKAGE_PREFIX = PREFIX
    MEMMAPPED_PACKAGE_DEFAULT_GRAPH_DEF = DEFAULT_GRAPH

    def __init__(self) -> None:
        self._mounted: _Mounted | None = None

    @staticmethod
    def is_memmapped_package_filename(name: Path) -> bool:
        return os.fspath(name).startswith(PREFIX)

    @staticmethod
    def is_well_formed_memmapped_package_filename(name: Path) -> bool:
        return re.fullmatch(rf"{PREFIX}[A-Za-z0-9_.]*", os.fspath(name)) is not None

    @property
    def initialized(self) -> bool:
        return self._mounted is not None

    def initialize_from_file(self, path: Path, env: FileSystem | None = None) -> None:
        """Map the package at `path`, through `env` if given. A failure keeps the previous package."""
        file = (env or LocalFileSystem()).new_read_only_memory_region_from_file(path)
        if not file.nbytes:
            raise InvalidArgumentError(f"{path} is empty (0 bytes), not a package")
        self.initialize_from_allocation(file, os.fspath(path))

    def initialize_from_allocation(
        self, file: Allocation, path: str = "the package", checks: IndexChecks | None = None
    ) -> None:
        """Serve the package whose bytes are `file`. `path` names it in messages. `checks` are those of its Package."""
        with Guard((file,)):
            regions = directory.decode(file, path)
            if checks is None and (index := find_index(file, path)) is not None:
                checks = IndexChecks(file, path, index, True)
            if checks is None and memoryview(file)[: len(HEADER)] == HEADER:
                raise DataLossError(f"{path} is damaged: it has lost its index")
            if checks is not None and checks.pending:
                checks.check_directory()
        self._mounted = _Mounted(path, file, regions, checks)

    def stat(self, name: Path) -> FileStatistics:
        package = self._package()
        if name == PREFIX and PREFIX not in package.regions:
            return FileStatistics(0, is_directory=True)
        return FileStatistics(package.place_of(name)[1])

    def new_read_only_memory_region_from_file(self, name: Path) -> Allocation:
        package = self._package()
        offset, length = package.place_of(name)
        if package.checks is not None and package.checks.pending:
            with Guard((package.file,)):
                package.checks.require_spans([(offset, offset + length)])
        return package.file.slice(offset, length)

    def get_children(self, name: Path = PREFIX) -> list[str]:
        """Return the regions' names, without the prefix, which is the package's only directory."""
        if not self.is_directory(name):
            raise FailedPreconditionError(f"{name} is a region, not a directory")
        return [region.removeprefix(PREFIX) for region in self._package().regions]

    def get_matching_paths(self, pattern: Path) -> list[str]:
        return fnmatch.filter(self._package().regions, os.fspath(pattern))

    def _package(self) -> _Mounted:
        if self._mounted is None:
            raise FailedPreconditionError("no package is mapped. Call initialize_from_file first.")
        return self._mounted

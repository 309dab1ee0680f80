"""What the whole host holds of some files: their pages in the cache, and the processes that map them."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmrt.memory import Area, Memory, areas_of, usage
from mmrt.storage.filesystem import os_errors

_STEP = 1 << 30  # bytes asked about at a time; also more than a cached page can reach past the end of a file
_PROT_NONE = 0


class File(NamedTuple):
    path: str  # with links resolved, as the kernel names a mapping
    status: os.stat_result
    key: tuple[str, int]  # as the kernel lists its mappings, which on overlayfs and btrfs is not as `stat` does
    cached: int | None  # None where the kernel will not say

    def is_mapped_by(self, area: Area) -> bool:
        if area.file != self.key:
            return self._copy_in(area) == self.status.st_ctime_ns
        with suppress(OSError):  # btrfs lists all its subvolumes as one device, and each numbers its own inodes
            other = os.stat(area.path)
            return other.st_ino != self.status.st_ino or other.st_dev == self.status.st_dev
        return True

    def has_replaced(self, area: Area) -> bool:
        """It was renamed over the area's file, or was overwritten and the guard moved the area to a copy."""
        return area.file != self.key and (
            area.path == f"{self.path} (deleted)" or self._copy_in(area) not in (None, self.status.st_ctime_ns)
        )

    def _copy_in(self, area: Area) -> int | None:
        """If the area maps one of the host's copies of this file, return the file's time of change at the copying."""
        inode = f"{self.status.st_dev:x}-{self.status.st_ino:x}"
        found = re.search(rf"/mmrt-[a-z]+-\w+/{inode}-\w+-\w+-(\w+)-", area.path)  # as a mapping's `version` is made
        return int(found[1], 16) if found else None


class Process(NamedTuple):
    pid: int
    command: str
    replaced: bool  # the figures are of an older file that had the path
    memory: Memory


def examine(path: str) -> File:
    """Ask about a file without reading any of it."""
    with os_errors(f"examine {path}"), open(path, "rb", buffering=0) as file:
        status = os.fstat(descriptor := file.fileno())
        with _untouched(descriptor, 0, 1) as address:
            key = next(area.file for area in areas_of(measured=False) if area.start <= address < area.end)
        size, cached = status.st_size, None
        # To a caller who neither owns a file nor may write it, Linux says that every page is cached, even this one.
        if not _cached_bytes(descriptor, (size // _STEP + 2) * _STEP, 1):
            cached = sum(_cached_bytes(descriptor, at, min(_STEP, size - at)) for at in range(0, size, _STEP))
    return File(os.path.realpath(path), status, key, cached)


@contextmanager
def _untouched(descriptor: int, offset: int, length: int) -> Iterator[int]:
    """Give the address of a mapping that cannot be read. Python's own mmap will not pass the end of a file."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    size = ctypes.c_size_t(length)
    address = libc.mmap(None, size, _PROT_NONE, mmap.MAP_SHARED, descriptor, ctypes.c_int64(offset))
    _check(address)
    try:
        yield address
    finally:
        libc.munmap(ctypes.c_void_p(address), size)


def _cached_bytes(descriptor: int, offset: int, length: int) -> int:
    flags = np.zeros(-(-length // mmap.PAGESIZE), np.uint8)
    with _untouched(descriptor, offset, length) as address:
        _check(
            ctypes.CDLL(None, use_errno=True).mincore(ctypes.c_void_p(address), ctypes.c_size_t(length), flags.ctypes)
        )
    flags &= 1
    return int(np.count_nonzero(flags)) * mmap.PAGESIZE - int(flags[-1]) * (-length % mmap.PAGESIZE)


def _check(result: int) -> None:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def processes(files: list[File]) -> tuple[list[Process], int]:
    """Return those that map any of `files`, and the number of processes that the caller may not look into."""
    found, unreadable = [], 0
    for pid in sorted(map(int, filter(str.isdecimal, os.listdir("/proc")))):
        try:
            found += _rows(pid, files)
        except PermissionError:
            unreadable += 1
        except (FileNotFoundError, ProcessLookupError):
            continue  # it has ended
    return found, unreadable


def _rows(pid: int, files: list[File]) -> list[Process]:
    def sorted_out(areas: list[Area]) -> dict[bool, list[Area]]:
        current = [area for area in areas if any(file.is_mapped_by(area) for file in files)]
        older = [area for area in areas if any(file.has_replaced(area) for file in files)]
        return {replaced: some for replaced, some in ((False, current), (True, older)) if some}

    if not sorted_out(areas_of(pid, measured=False)):
        return []
    command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0 ").replace("\0", " ")
    return [Process(pid, command, replaced, usage(some, pid)) for replaced, some in sorted_out(areas_of(pid)).items()]

"""A process's memory as Linux accounts for it. Elsewhere no mapping is seen, and its figures are 0."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np

_PAGEMAP_STEP = 1 << 18  # pages described by one read
_PRESENT_FROM_FILE = np.uint64(1 << 63 | 1 << 61)


class Memory(NamedTuple):
    """What a model takes in one process, in bytes."""

    mapped: int  # the extent of its files that is mapped, in whole pages
    resident: int  # what the process has in RAM: mapped pages that it has used, and `private`
    proportional: int  # the same, with each page divided among those that map it
    private: int  # what no other process can share: copies, and pages that were written


class ProcessMemory(NamedTuple):
    private: int  # anonymous memory, which no other process can share
    file_resident: int
    file_proportional: int


class Area(NamedTuple):
    """One mapping in a process's address space."""

    start: int
    end: int
    offset: int
    file: tuple[str, int]  # the device and inode; the inode is 0 for anonymous memory
    path: str
    resident: int
    proportional: int
    anonymous: int

    @property
    def pages(self) -> range:
        """The numbers of the file's pages that it maps."""
        return range(self.offset // mmap.PAGESIZE, (self.offset + self.end - self.start) // mmap.PAGESIZE)


class Held(Protocol):
    copied: str | None

    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


def areas_of(process: int | str = "self", *, measured: bool = True) -> list[Area]:
    """List a process's mappings. Unless `measured`, their sizes in RAM are 0, and the kernel walks no page table."""
    with open(f"/proc/{process}/{'smaps' if measured else 'maps'}", "rb") as file:
        text = os.fsdecode(file.read())
    areas = []
    for start, end, offset, device, inode, path, details in re.findall(
        r"(?m)^(\w+)-(\w+) \S+ (\w+) (\S+) (\d+) *(.*)\n((?:[A-Z].*\n)*)", text
    ):
        sizes = {key: int(size) << 10 for key, size in re.findall(r"\n(Rss|Pss|Anonymous): *(\d+)", details)}
        resident, proportional, anonymous = (sizes.get(key, 0) for key in ("Rss", "Pss", "Anonymous"))
        place = int(start, 16), int(end, 16), int(offset, 16)
        areas.append(Area(*place, (device, int(inode)), path.replace(r"\012", "\n"), resident, proportional, anonymous))
    return areas


def _own_areas() -> list[Area]:
    try:
        return areas_of()
    except FileNotFoundError:
        return []


def usage(areas: Iterable[Area], process: int | str = "self") -> Memory:
    """Add up mappings of files. A page that several of them map counts once, where smaps lists it under each."""
    by_file: dict[tuple[str, int], list[Area]] = {}
    for area in areas:
        by_file.setdefault(area.file, []).append(area)
    mapped = resident = proportional = private = 0
    for same in by_file.values():
        extent, written = _extent(same), sum(area.anonymous for area in same)
        clean = sum(area.resident for area in same) - written
        used = [area for area in same if area.resident > area.anonymous]
        if _extent(used) < sum(area.end - area.start for area in used):
            clean = min(clean, extent)
            with suppress(OSError):  # some sandboxes have no pagemap
                clean = _distinct_bytes(used, process)
        mapped, resident, private = mapped + extent, resident + clean + written, private + written
        proportional += sum(area.proportional for area in same)
    return Memory(mapped, resident, proportional, private)


def _extent(areas: list[Area]) -> int:
    count = reached = 0
    for pages in sorted((area.pages for area in areas), key=lambda pages: pages.start):
        count, reached = count + len(range(max(pages.start, reached), pages.stop)), max(reached, pages.stop)
    return count * mmap.PAGESIZE


def _distinct_bytes(areas: list[Area], process: int | str) -> int:
    present = np.zeros(max(area.pages.stop for area in areas), bool)
    with open(f"/proc/{process}/pagemap", "rb", buffering=0) as pagemap:
        for area in areas:
            pagemap.seek(area.start // mmap.PAGESIZE * 8)
            for first in area.pages[::_PAGEMAP_STEP]:
                entries = np.frombuffer(pagemap.read(min(_PAGEMAP_STEP, area.pages.stop - first) * 8), np.uint64)
                present[first : first + len(entries)] |= entries & _PRESENT_FROM_FILE == _PRESENT_FROM_FILE
    return int(np.count_nonzero(present)) * mmap.PAGESIZE


def memory_of(files: Sequence[Held]) -> Memory:
    """Return what these allocations take, together with this process's other mappings of the same bytes."""
    areas = [area for area in _own_areas() if area.file[1]]
    own: set[Area] = set()
    copies = 0
    for start, end, copied, is_mapping in {
        (file.address, file.address + file.nbytes, file.copied, hasattr(file, "fileno")) for file in files
    }:
        # By address, as a file's name may have moved on. Borrowed memory may be somebody's mapping too.
        under = (
            []
            if (copied and not is_mapping) or start == end
            else [area for area in areas if area.start < end and start < area.end]
        )
        own.update(under)
        copies += 0 if under or is_mapping else end - start
    mapped, *in_ram = usage(area for area in areas if any(_overlap(area, other) for other in own))
    return Memory(mapped, *(size + copies for size in in_ram))


def _overlap(a: Area, b: Area) -> bool:
    return a.file == b.file and a.pages.start < b.pages.stop and b.pages.start < a.pages.stop


def process_memory(path: str | os.PathLike[str] | None = None) -> ProcessMemory:
    """Return the process's private bytes, and its part in the mappings of the file at `path`."""
    areas, wanted = _own_areas(), None if path is None else os.path.realpath(path)
    file = usage(area for area in areas if area.path == wanted)
    return ProcessMemory(sum(area.anonymous for area in areas), file.resident, file.proportional)

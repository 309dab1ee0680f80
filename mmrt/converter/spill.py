"""Spill: keeping a conversion's memory bounded by its largest tensor, however many there are."""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from typing import IO

import numpy as np

from mmrt._core import Allocation, MMapAllocation
from mmrt.dtypes import Array
from mmrt.storage.filesystem import os_errors
from mmrt.storage.package import ALIGNMENT, is_mapped

_IN_MEMORY = 256 << 20  # bytes of large arrays that may stay private
_LARGE = 64 << 10  # bytes from which an array counts
_RELEASES = 1000  # pages are let go about this often while as many bytes are written as are mapped


class Spill(ExitStack):
    """Moves private arrays to nameless files in `folder`, and lets go of the pages of those and of `sources`."""

    def __init__(self, folder: str, sources: list[Allocation]) -> None:
        super().__init__()
        self.folder, self.mappings = folder, list(sources)
        self.file: IO[bytes] | None = None
        self.kept = self.used = self.written = self.due = 0

    def keep(self, array: Array) -> Array:
        if array.nbytes < _LARGE or array.dtype.hasobject or is_mapped(array):
            return array
        self.kept += array.nbytes
        if self.kept <= _IN_MEMORY:
            return array
        with os_errors(f"write a temporary file in {self.folder}"):
            if self.file is None or self.used + array.nbytes > self.mappings[-1].nbytes:
                self.file, self.used = self.enter_context(tempfile.TemporaryFile(dir=self.folder)), 0  # noqa: SIM115
                os.ftruncate(self.file.fileno(), self.kept)  # each as large as all before it, so there are few
                self.mappings.append(MMapAllocation(self.file.fileno(), huge_pages=False, guarded=False))
            with open(self.file.fileno(), "wb", closefd=False) as stream:  # so that a failure is not flushed again
                stream.seek(start := self.used)
                stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.used += array.nbytes + -array.nbytes % ALIGNMENT
        self.release()
        return np.ndarray(array.shape, array.dtype, self.mappings[-1], start)  # type: ignore[arg-type]

    def release(self, written: int = 0) -> None:
        """The kernel may walk the page tables of every mapping, so larger ones are released less often."""
        self.written = max(self.written, written)
        if (done := self.kept + self.written) >= self.due:
            self.due = done + sum(mapping.nbytes for mapping in self.mappings) // _RELEASES
            for mapping in self.mappings:
                mapping.evict(from_cache=False)

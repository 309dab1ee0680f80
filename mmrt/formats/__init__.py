"""Opening a model file, whose format is told by its content and never by its name."""

from __future__ import annotations

import os
from typing import Any

from mmrt._core import find_index
from mmrt.dtypes import Array
from mmrt.errors import NotFoundError
from mmrt.formats.opened import Mode, Opened, open_source
from mmrt.storage.package import IndexedPackage, Package


def open(
    source: Any, *, mode: Mode = "auto", offset: int = 0, length: int | None = None, huge_pages: bool = True
) -> Package:
    """Map a model, and return its tensors as a read-only mapping.

    `source` is a path, a model's folder, a checkpoint's prefix, a descriptor or open file, or bytes in memory. `offset`
    and `length` pick a part of it. With `mode="auto"`, bytes that cannot be mapped are copied, and say so; "map" makes
    that an error, and "copy" reads the whole file into memory.
    """
    try:
        opened = open_source(source, mode, offset, length, huge_pages)
    except NotFoundError:
        from mmrt.formats.folders import file_behind

        if not isinstance(source, str | os.PathLike) or (path := file_behind(os.fsdecode(source))) is None:
            raise
        opened = open_source(path, mode, offset, length, huge_pages)
    return read(opened)


def read(opened: Opened) -> Package:
    index = find_index(opened.file, opened.path)
    if index is None:
        from mmrt.formats.foreign import read_foreign

        return read_foreign(opened)
    if opened.file.address % 8:
        return read(opened.aligned())
    return IndexedPackage(opened.file, opened.path, index)


def load(source: Any, **options: Any) -> dict[str, Array]:
    """Return a read-only NumPy view of each of a model's tensors. It takes what `open` takes."""
    with open(source, **options) as package:
        return package.arrays()

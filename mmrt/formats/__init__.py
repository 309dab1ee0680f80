"""Opening a model file, whose format is told by its content and never by its name."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from mmrt._core import Allocation, Guard, Index, find_index
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, NotFoundError
from mmrt.formats.opened import Mode, Opened, open_source
from mmrt.storage.package import NARROW_VERSION, IndexedPackage, Package


def open(
    source: Any,
    *,
    mode: Mode = "auto",
    offset: int = 0,
    length: int | None = None,
    huge_pages: bool = True,
    stage: str | os.PathLike[str] | None = None,
    verify: bool = True,
) -> Package:
    """Map a model, and return its tensors as a read-only mapping.

    `source` is a path, a model's folder, a checkpoint's prefix, a descriptor or open file, or bytes in memory. `offset`
    and `length` pick a part of it. With `mode="auto"`, bytes that cannot be mapped in place, or not safely, are mapped
    from the host's copy; "map" never copies, and "copy" reads the whole file into memory. A URL, or a path when `stage`
    names a folder, is first copied to this host, once however many processes ask. Unless `verify` is off, a tensor is
    handed out only once it has passed the checksum that its format keeps, in this process or an earlier one here.
    """
    return open_expecting(source, None, mode, offset, length, huge_pages, stage, verify)


def open_expecting(
    source: Any,
    identity: str | None,
    mode: Mode = "auto",
    offset: int = 0,
    length: int | None = None,
    huge_pages: bool = True,
    stage: Any = None,
    verify: bool = True,
    foreign: Callable[[Opened], Package] | None = None,
) -> Package:
    """A staged copy that has this `identity` is taken without asking the source. `foreign` is as in `read`."""
    location = staged = None
    if stage is not None or is_url(source):
        from mmrt.formats.staged import stage as copy_to_host

        if not isinstance(source, str | os.PathLike):
            raise InvalidArgumentError("only a path or a URL can be staged")
        location, stage = str(source) if is_url(source) else absolute(source), stage and absolute(stage)
        source, staged = copy_to_host(location, stage, identity)
    try:
        opened = open_source(source, mode, offset, length, huge_pages)
    except NotFoundError:
        from mmrt.formats.folders import file_behind

        if not isinstance(source, str | os.PathLike) or (path := file_behind(os.fsdecode(source))) is None:
            raise
        opened = open_source(path, mode, offset, length, huge_pages)
    if staged:
        from mmrt.storage.copies import hold

        hold(opened.file)
    opened.verify = verify
    package = read(opened, foreign)
    if opened.has_path:
        options = mode, offset, length, huge_pages, stage, verify, *([foreign] if package.stands_for else [])
        package.origin = Origin(location or absolute(opened.path), options, staged or identity_of(package))
    return package


class Origin:
    """Where a package came from, which is all that its pickle holds. `options` are those of `open`, in order."""

    __slots__ = ("identity", "location", "options")

    def __init__(self, location: str, options: tuple[Any, ...], identity: str) -> None:
        self.location, self.options, self.identity = location, options, identity

    def __reduce__(self) -> tuple[Any, ...]:
        from mmrt.formats.origin import reopen  # which a first answer does without

        return reopen, (self.location, self.options, self.identity)


def identity_of(package: Package) -> str:
    """Return its content id, or else the size and modification time that its files had when they were opened."""
    if (content_id := package.stands_for or package.content_id) is not None:
        return content_id
    import xxhash

    versions = [b"%d:%d" % (file.nbytes, file.root.modified) for file in package.files]
    return xxhash.xxh3_128_hexdigest(b" ".join(versions))


def is_url(source: Any) -> bool:
    return isinstance(source, str) and "://" in source


def absolute(path: str | os.PathLike[str]) -> str:
    name = path if type(path) is str else os.fsdecode(path)
    return name if name.startswith("/") else os.path.join(os.getcwd(), name)


def read(opened: Opened, foreign: Callable[[Opened], Package] | None = None) -> Package:
    """A file that is not a `.mmrt` goes to `foreign`, or else to its format's reader."""
    with Guard((opened.file,)):
        index = find_index(opened.file, opened.path)
        if index is None and foreign is not None:
            return foreign(opened)
        if index is None:
            from mmrt.formats.foreign import read_foreign

            return read_foreign(opened)
        if opened.file.address % 8:
            from mmrt.formats.aligned import aligned

            return read(aligned(opened))
        return indexed(opened.file, opened.path, index, opened.verify)


def indexed(file: Allocation, path: str, index: Index, verify: bool = True) -> IndexedPackage:
    """Return the `.mmrt` file that has this index."""
    if index.version < NARROW_VERSION:
        return IndexedPackage(file, path, index, verify)
    from mmrt.storage.narrow_package import NarrowPackage

    return NarrowPackage(file, path, index, verify)


def load(source: Any, **options: Any) -> dict[str, Array]:
    """Return a read-only NumPy view of each of a model's tensors. It takes what `open` takes."""
    with open(source, **options) as package:
        return package.arrays()

"""Opened: a model file's bytes, and how the caller wants them held."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable
from typing import Any, Literal

from mmrt._core import Allocation, FileCopyAllocation, MemoryAllocation, MMapAllocation, aligned_copy
from mmrt.errors import FailedPreconditionError, InvalidArgumentError, UnknownError, from_os_error

Mode = Literal["auto", "map", "copy"]

_PATHS = str, os.PathLike
_ON_REQUEST = "a copy was asked for"


class Opened:
    """`path` names the file in messages. It is a real path, beside which other files may lie, only if `has_path`.

    `on_sibling` is given this path and the name of each file that a reader asks for, before that is looked at. It is
    passed on to those files, and so is `verify`, which says whether checksums are checked.
    """

    __slots__ = ("file", "has_path", "huge_pages", "mode", "on_sibling", "path", "verify")

    def __init__(self, file: Allocation, path: str, has_path: bool, mode: Mode, huge_pages: bool) -> None:
        self.file, self.path, self.has_path, self.mode, self.huge_pages = file, path, has_path, mode, huge_pages
        self.on_sibling: Callable[[str, str], None] | None = None
        self.verify = True

    def has_sibling(self, name: str) -> bool:
        return exists(self._beside(name))

    def _beside(self, name: str) -> str:
        if not self.has_path:
            raise FailedPreconditionError(f"{self.path} needs the file {name!r} beside it, so open it by its path")
        if self.on_sibling:
            self.on_sibling(self.path, name)
        return os.path.join(os.path.dirname(self.path), name)

    def sibling(self, name: str, *, may_be_empty: bool = False) -> Opened:
        """Open a file that this one names, which must lie in or below its folder.

        A link may lead beside this file's own target, as those in a Hugging Face cache do.
        """
        path = self._beside(name)
        if not (names_below(name) and leads_below(path, os.path.dirname(self.path), self.path)):
            raise InvalidArgumentError(f"{self.path} names {name!r}, which lies outside its folder")
        if not exists(path):
            missing = OSError(errno.ENOENT, f"{os.strerror(errno.ENOENT)}. Was all of the model copied?")
            raise from_os_error(missing, f"read {self.path}, which needs {name} beside it")
        if may_be_empty and os.path.isfile(path) and not os.path.getsize(path):
            sibling = Opened(MemoryAllocation(b""), path, True, self.mode, self.huge_pages)
        else:
            sibling = open_source(path, self.mode, 0, None, self.huge_pages)
        sibling.on_sibling, sibling.verify = self.on_sibling, self.verify
        return sibling


def exists(path: str) -> bool:
    """Unlike `os.path.lexists`, never take a file that may not be looked at for one that is absent."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError as error:
        raise from_os_error(error, f"look for {path}") from None
    return True


def names_below(name: str) -> bool:
    return "\0" not in name and not os.path.isabs(name) and ".." not in name.split("/")


def leads_below(path: str, folder: str, asker: str) -> bool:
    """Say whether the links in `path` end in or below `folder`, or beside the target of `asker`."""
    target, folder = os.path.realpath(path), os.path.realpath(folder)
    beside_target = os.path.dirname(target) == os.path.dirname(os.path.realpath(asker))
    return beside_target or os.path.commonpath([target, folder]) == folder


def frozen_copy(source: Allocation, reason: str) -> Allocation:
    copy = aligned_copy(source)
    copy.copied = reason
    copy.freeze()
    return copy


def check_copy_allowed(mode: Mode, what: str, reason: str) -> None:
    if mode == "map":
        raise FailedPreconditionError(
            f"{what} cannot be mapped, because {reason}. Allow a copy, or run `mmrt convert`."
        )


def open_source(source: Any, mode: Mode, offset: int, length: int | None, huge_pages: bool) -> Opened:
    if mode not in ("auto", "map", "copy"):
        raise InvalidArgumentError(f"mode is 'auto', 'map' or 'copy', not {mode!r}")
    has_path = isinstance(source, _PATHS)
    if has_path:
        path = source if type(source) is str else os.fsdecode(source)
        file = _from_file(path, path, mode, offset, length, huge_pages)
    elif type(source) is int or isinstance(source, io.FileIO | io.BufferedReader | io.BufferedRandom):
        descriptor = source if isinstance(source, int) else source.fileno()
        path = f"descriptor {descriptor}"
        file = _from_file(descriptor, path, mode, offset, length, huge_pages)
    else:
        path, file = "the model in memory", _in_memory(source).slice(offset, length)
        file = frozen_copy(file, _ON_REQUEST) if mode == "copy" else file
    if not file.nbytes:
        raise InvalidArgumentError(f"{path} is empty (0 bytes)")
    return Opened(file, path, has_path, mode, huge_pages)


def _in_memory(source: Any) -> Allocation:
    if isinstance(source, Allocation):
        return source
    try:
        return MemoryAllocation(source.getbuffer() if isinstance(source, io.BytesIO) else source)
    except InvalidArgumentError:
        raise InvalidArgumentError(
            f"a model is a path, an open file or contiguous bytes, not a {type(source).__name__}. "
            "Save or export it first."
        ) from None


def _from_file(source: str | int, path: str, mode: Mode, offset: int, length: int | None, huge: bool) -> Allocation:
    reason = _ON_REQUEST
    if mode != "copy":
        try:
            mapping = MMapAllocation(source, offset, length, huge_pages=huge)
            mapping.may_move = mode == "auto"
            return mapping
        except UnknownError as error:
            if error.errno not in (errno.ENODEV, errno.ENOSYS):
                raise
        reason = "its file system does not support mmap"
        check_copy_allowed(mode, path, reason)
    copy = FileCopyAllocation(source, offset, length)
    copy.copied = reason
    return copy

"""A file that replaces its destination whole, or not at all."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

from mmrt._core import Descriptor, reserve_disk, write_back
from mmrt.errors import FailedPreconditionError, InvalidArgumentError, from_os_error
from mmrt.storage.checks import remember_written
from mmrt.storage.filesystem import Path, os_errors
from mmrt.storage.temporary import Temporary, has_its_name

# Written in whole, aligned blocks of this size, a file enters the page cache as huge pages, which map far faster.
_BLOCK = 2 << 20
_MOST_AT_ONCE = 16 * _BLOCK  # bounds the wait for Ctrl-C


class AtomicFile:
    """Writes to a sibling of `path`. `commit` syncs it and renames it over `path`, keeping that file's mode.

    Readers that have the old file mapped are undisturbed. What a killed writer leaves behind is removed by the
    next write to the same path. A file that `has_checksums` has passed them once it is in place.
    """

    _temporary: Temporary | None = None

    def __init__(self, path: Path, *, has_checksums: bool = False) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            raise InvalidArgumentError(f"expected a path to write to, got {type(path).__name__}")
        self.path = os.fsdecode(path)
        self.position = 0
        self._has_checksums = has_checksums
        self.committed = False
        self.after_block: list[Callable[[int], object]] = []  # given the position whenever bytes have gone to the file
        self._pending = bytearray()
        self._target = self.path if os.path.isabs(self.path) else os.path.join(os.getcwd(), self.path)
        mode = self._mode_to_keep()
        try:
            with os_errors(f"write {self.path}"):
                self._temporary = Temporary(self._target)
                file = self._temporary.claim(0o666 if mode is None else mode)
                if mode is not None:  # which the umask may have narrowed
                    os.fchmod(file.fileno(), mode)
        except BaseException:
            self.discard()
            raise

    def _mode_to_keep(self) -> int | None:
        try:
            mode = os.stat(self._target).st_mode
        except OSError:
            return None
        if not stat.S_ISREG(mode):
            kind = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise InvalidArgumentError(f"cannot write {self.path}: it is {kind}")
        return stat.S_IMODE(mode)

    @property
    def closed(self) -> bool:
        return self._temporary is None

    def write(self, data: Any) -> int:
        """If this raises, the file must be discarded."""
        view = memoryview(data).cast("B")
        size = len(view)
        while len(self._pending) + len(view) >= _BLOCK:
            taken = min((len(self._pending) + len(view)) // _BLOCK * _BLOCK, _MOST_AT_ONCE) - len(self._pending)
            parts = [memoryview(self._pending), view[:taken]]
            self._pending, self.position, view = bytearray(), self.position + taken, view[taken:]
            self._drain(parts)
            for call in self.after_block:
                call(self.position)
        self._pending += view
        self.position += len(view)
        return size

    def tell(self) -> int:
        return self.position

    def flush(self) -> None:
        """Do nothing, as nobody can see the file before `commit`. zipfile calls this."""

    def commit(self, fsync: bool = True) -> None:
        try:
            self._drain([memoryview(self._pending)])
            file = self.require_open()
            with os_errors(f"write {self.path}"):
                if fsync:
                    write_back(file.fileno(), self.position)
                    os.fsync(file.fileno())
                if not has_its_name(file):  # as where two hosts write one path, and cannot see each other's locks
                    raise FailedPreconditionError(f"cannot write {self.path}: its temporary file was removed")
                written = os.fstat(file.fileno())
                os.replace(file.name, self._target)
                self.committed = True
                file.close()
                if fsync:
                    _sync_folder(os.path.dirname(self._target))
            if self._has_checksums:
                remember_written(self._target, written)
        finally:
            self.discard()

    def require_open(self) -> Descriptor:
        if self._temporary is None or self._temporary.file is None or self._temporary.file.closed:
            raise FailedPreconditionError(f"the writer of {self.path} is closed")
        return self._temporary.file

    def _drain(self, parts: list[memoryview]) -> None:
        file = self.require_open()
        try:
            reserve_disk(
                file.fileno(), os.lseek(file.fileno(), 0, os.SEEK_CUR), sum(map(len, parts))
            )  # a third faster on ext4
            while any(parts):
                done = os.writev(file.fileno(), parts)
                for position, part in enumerate(parts):
                    parts[position], done = part[done:], max(done - len(part), 0)
        except OSError as error:
            raise from_os_error(error, f"write {self.path}") from None

    def discard(self) -> None:
        if self._temporary is not None:
            self._temporary.remove()
            self._temporary = None

    def __enter__(self) -> AtomicFile:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.commit() if error is None else self.discard()

    def __del__(self) -> None:
        self.discard()


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # the file is in place by now, and some mounts cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

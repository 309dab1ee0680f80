"""A file that replaces its destination whole, or not at all."""

from __future__ import annotations

import fcntl
import io
import itertools
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

import xxhash

from mmrt._core import reserve_disk
from mmrt.errors import InvalidArgumentError, from_os_error
from mmrt.storage.filesystem import Path, os_errors

# Written in whole, aligned blocks of this size, a file enters the page cache as huge pages, which map far faster.
_BLOCK = 2 << 20


class AtomicFile:
    """Writes to a sibling of `path`. `commit` syncs it and renames it over `path`, keeping that file's mode.

    Readers that have the old file mapped are undisturbed. What a killed writer leaves behind is removed by the
    next write to the same path.
    """

    def __init__(self, path: Path) -> None:
        self._file: io.FileIO | None = None
        if not isinstance(path, str | bytes | os.PathLike):
            raise InvalidArgumentError(f"expected a path to write to, got {type(path).__name__}")
        self.path = os.fsdecode(path)
        self.position = 0
        self.committed = False
        self.after_block: list[Callable[[], object]] = []  # called whenever some bytes have gone to the file
        self._pending = bytearray()
        self._target = self.path if os.path.isabs(self.path) else os.path.join(os.getcwd(), self.path)
        self._owner = os.getpid()
        if os.path.exists(self._target) and not os.path.isfile(self._target):
            kind = "a directory" if os.path.isdir(self._target) else "not a regular file"
            raise InvalidArgumentError(f"cannot write {self.path}: it is {kind}")
        with os_errors(f"write {self.path}"):
            self._temporary, descriptor = _claim_sibling(self._target)
            self._file = io.FileIO(descriptor, "w")
            with suppress(FileNotFoundError):  # at once, so that a private file's successor is never readable
                os.fchmod(descriptor, stat.S_IMODE(os.stat(self._target).st_mode))

    @property
    def closed(self) -> bool:
        return self._file is None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        size = len(view)
        if len(self._pending) + size >= _BLOCK:
            left = (len(self._pending) + size) % _BLOCK
            self._drain([memoryview(self._pending), view[: size - left]])
            self._pending, view = bytearray(), view[size - left :]
            for call in self.after_block:
                call()
        self._pending += view
        self.position += size
        return size

    def tell(self) -> int:
        return self.position

    def flush(self) -> None:
        """Do nothing, as nobody can see the file before `commit`. zipfile calls this."""

    def commit(self, fsync: bool = True) -> None:
        assert self._file is not None
        try:
            self._drain([memoryview(self._pending)])
            with os_errors(f"write {self.path}"):
                if fsync:
                    os.fsync(self._file.fileno())
                os.replace(self._temporary, self._target)
                file, self._file, self.committed = self._file, None, True
                file.close()
                if fsync:
                    _sync_folder(os.path.dirname(self._target))
        finally:
            self.discard()

    def _drain(self, parts: list[memoryview]) -> None:
        assert self._file is not None
        try:
            reserve_disk(self._file.fileno(), self._file.tell(), sum(map(len, parts)))  # a third faster on ext4
            while any(parts):
                done = os.writev(self._file.fileno(), parts)
                for position, part in enumerate(parts):
                    parts[position], done = part[done:], max(done - len(part), 0)
        except OSError as error:
            self.discard()
            raise from_os_error(error, f"write {self.path}") from None

    def discard(self) -> None:
        self.after_block = []  # which may hold this file's owner
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                if os.getpid() == self._owner:  # a forked child must leave its parent's write alone
                    os.unlink(self._temporary)
            file.close()

    def __enter__(self) -> AtomicFile:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.commit() if error is None else self.discard()

    def __del__(self) -> None:
        self.discard()


def _claim_sibling(target: str) -> tuple[str, int]:
    """Create and lock the first temporary name that no live writer holds."""
    folder, name = os.path.split(target)
    for attempt in itertools.count():
        path = os.path.join(folder, f".mmrt-{xxhash.xxh32_hexdigest(os.fsencode(name))}-{attempt}.tmp")
        _remove_if_abandoned(path)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            if _lock(descriptor, path) is not False:
                return path, descriptor
            os.close(descriptor)  # another writer took it for abandoned before it was locked
    raise AssertionError("unreachable")


def _remove_if_abandoned(path: str) -> None:
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _lock(descriptor, path):
                os.unlink(path)
        finally:
            os.close(descriptor)


def _lock(descriptor: int, path: str) -> bool | None:
    """Say whether `descriptor` is now locked and still the file at `path`; None if the mount has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:
        return None


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # the file is in place by now, and some mounts cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

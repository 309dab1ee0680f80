"""A temporary file beside a path. Each is locked by its writer, so one that is not was left by a killed process.

A lone writer takes the number 0. One that needs another also leaves a mark, and only while that is there does
anybody list the folder, which may be huge or remote.
"""

from __future__ import annotations

import fcntl
import io
import itertools
import os
from contextlib import suppress

import xxhash

from mmrt._core import Descriptor


class Temporary:
    def __init__(self, target: str) -> None:
        self.file: Descriptor | None = None
        self._folder, name = os.path.split(target)
        self._prefix = f".mmrt-{xxhash.xxh32_hexdigest(os.fsencode(name))}-"
        self._mark, self._owner = self._path("several"), os.getpid()

    def claim(self, mode: int) -> Descriptor:
        """Create and lock the first name that no live writer holds."""
        self._clear()
        for number in itertools.count():
            if number:
                self._leave_mark()
            with suppress(FileExistsError):
                self.file = Descriptor(self._path(number), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
                if _lock(self.file) is not False:  # else another writer took it for abandoned before it was locked
                    if number:
                        self._leave_mark()  # again, as it may have been cleared meanwhile
                    return self.file
                self.file.close()
        raise AssertionError("unreachable")

    def remove(self) -> None:
        """Close it, and unless it was renamed, delete it. A forked child leaves its parent's alone."""
        if os.getpid() == self._owner:
            with suppress(OSError):
                if self.file is not None and not self.file.closed and has_its_name(self.file):
                    os.unlink(self.file.name)
            self._clear()
        file, self.file = self.file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def _clear(self) -> None:
        """Remove those that are abandoned."""
        _remove_if_abandoned(self._path(0))
        with suppress(OSError):
            if os.path.lexists(self._mark) and self._clear_others():
                os.unlink(self._mark)
                if not self._clear_others():  # a writer came in between
                    self._leave_mark()

    def _clear_others(self) -> bool:
        listed = {
            os.path.join(self._folder, name) for name in os.listdir(self._folder) if name.startswith(self._prefix)
        }
        others = listed - {self._path(0), self._mark}
        for path in others:
            _remove_if_abandoned(path)
        return not any(map(os.path.lexists, others))

    def _leave_mark(self) -> None:
        with suppress(OSError):
            io.FileIO(self._mark, "x").close()

    def _path(self, label: object) -> str:
        return os.path.join(self._folder, f"{self._prefix}{label}.tmp")


def has_its_name(file: Descriptor | io.FileIO) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), os.lstat(file.name))
    return False


def _remove_if_abandoned(path: str) -> None:
    with suppress(OSError):
        mode = "r+" if os.access(path, os.W_OK) else "r"  # NFS locks only a file that is open for writing
        with io.FileIO(
            path, mode, opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        ) as file:
            if _lock(file):
                os.unlink(path)


def _lock(file: Descriptor | io.FileIO) -> bool | None:
    """Say whether `file` is now locked and still has its name; None if the mount has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return has_its_name(file)

"""FileSnapshot: the state of a model's files, from which a change is noticed and a writer at work is told."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from mmrt import formats
from mmrt._core import has_holes, has_writer
from mmrt.errors import Error, FailedPreconditionError
from mmrt.formats.folders import file_behind, model_in_version
from mmrt.formats.opened import open_source

_MOST_FILES = 256  # of a version folder, that are looked at


class FileStatus(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int  # catches `cp -p`, but also moves on chmod


Statuses = dict[str, FileStatus | None]


class UnsettledError(FailedPreconditionError):
    """Unlike other failures, this one may pass with no further change to the file."""


class FileSnapshot:
    """The files behind `path` are those that its reader asks for, so a log in the same folder is not one of them.

    A URL has none, and is never known to be unchanged. With `is_version`, the path is a numbered folder.
    """

    def __init__(self, path: str, options: dict[str, Any], *, is_version: bool) -> None:
        self._path, self._is_version, self._taken = path, is_version, time.monotonic()
        self._statuses: Statuses = {}
        self._folder = self._folder_now()
        self.is_unchecked = False  # no checksum would show that it is unfinished, or that its files belong together
        self.has_model = True
        if not formats.is_url(path):
            self._main = self._main_file()
            self._statuses[self._main] = _status_of(self._main)
            self.has_model = not is_version or self._main != path
            with suppress(Error):  # the real opening reports it
                opened = open_source(self._main, "auto", options.get("offset", 0), options.get("length"), False)
                opened.on_sibling = partial(_note_sibling, self._statuses)
                opened.verify = False
                with formats.read(opened) as package:
                    is_alone = len(package.files) == 1 and len(self._folder) <= 1
                    self.is_unchecked = not (package.has_checksums and is_alone)

    def holds(self) -> bool:
        """Say whether every file is still as it was."""
        return bool(self._statuses) and not self.is_outdated()

    def is_outdated(self) -> bool:
        return bool(self._statuses) and (
            self._main_file() != self._main
            or any(_status_of(path) != status for path, status in self._statuses.items())
        )

    def folder_has_changed(self) -> bool:
        """Say whether any file in a version folder has, be it the model's or one beside it."""
        return self._folder != self._folder_now()

    def missing(self) -> list[str]:
        """Return the files that the reader looked for in vain. A SavedModel opens without its checkpoint."""
        return [path for path, status in self._statuses.items() if status is None]

    def writes(self) -> object:
        """Return what differs between two snapshots only if a file was written or replaced."""
        return {path: status and status[:-1] for path, status in self._statuses.items()}

    def until_quiet(self, seconds: float) -> float:
        """Return how much longer the files must be left alone, to have been so for `seconds`."""
        return max(seconds - self._quiet_for(), 0)

    def require_settled(self, quiet: float = 0) -> None:
        if self._any(has_writer) or self.is_outdated() or self._quiet_for() < quiet:
            raise UnsettledError(f"{self._path} is still being written")

    def require_whole_folder(self) -> None:
        """This is for before a load, which may itself write there."""
        if self.folder_has_changed():
            raise UnsettledError(f"{self._path} is still being written")

    def _quiet_for(self) -> float:
        """Return the seconds since the last change: at least as long as this has seen none, whatever the clocks say."""
        latest = max((status.changed for status in (self._statuses | self._folder).values() if status), default=0)
        return max(time.time() - latest / 1e9, time.monotonic() - self._taken)

    def has_holes(self) -> bool:
        return self._any(has_holes)

    def _any(self, test: Callable[[str], bool]) -> bool:
        for path in self._statuses:
            with suppress(Error):
                if test(path):
                    return True
        return False

    def _main_file(self) -> str:
        with suppress(Error):
            if self._is_version:
                return model_in_version(self._path)
            return self._path if os.path.isfile(self._path) else file_behind(self._path) or self._path
        return self._path

    def _folder_now(self) -> Statuses:
        """A log is left out, as it may never be finished."""
        found = os.walk(self._path) if self._is_version else ()
        paths = (
            os.path.join(parent, name) for parent, _, names in found for name in names if not name.endswith(".log")
        )
        return {path: _status_of(path) for path in islice(paths, _MOST_FILES)}


def _note_sibling(statuses: Statuses, asker: str, name: str) -> None:
    path = os.path.join(os.path.dirname(asker), name)
    statuses.setdefault(path, _status_of(path))


def _status_of(path: str) -> FileStatus | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return FileStatus(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

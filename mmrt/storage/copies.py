"""The host's copies: what cannot be mapped where it lies is copied once per host and user, and all workers map that.

A home is a folder of entries. `_entries.pxi` lists the homes, and locks and publishes, with or without the GIL.

HOME/mmrt-PURPOSE-HASH/   an entry: all that is kept of one source for one purpose
    lock                  held by whoever changes the entry. It holds the purpose and the source, one to a line
    partial               a copy in the making, or what a killed worker left of one
    VERSION               a copy, which appears by one rename and is never written again

An entry was last used when its newest file was touched. It is in use while a file in it has a shared lock.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mmrt._core import Allocation, CopyRequest, EntryLock, MMapAllocation, free_room, homes
from mmrt.errors import InvalidArgumentError
from mmrt.text import printable, size_of

STAGED = "staged"  # the purpose of a download, which serves on when its source is out of reach
PREPARED = "prepared"  # the purpose of a converted model, which workers map in place of its source
KEPT_UNUSED = 30 * 24 * 3600  # seconds

_SHARE_OF_DISK = 0.1  # that a home's copies may take, unless MMRT_STAGE_BYTES says
_JUST_USED = 2  # seconds in which a worker that has found a copy may not yet have opened it
_SMALL = 1 << 20  # bytes of a copy that is not worth a look through the whole home every time
_TRIM_EVERY = 3600  # seconds between such looks for small copies
_ENTRY = r"mmrt-([a-z]+-[0-9a-f]{16}|[0-9a-f]{32})"


class Entry(NamedTuple):
    folder: str
    purpose: str
    source: str  # a path, a URL without its secrets, or the hash of bytes that lay in memory
    files: list[str]
    nbytes: int
    written: float
    used: float

    @property
    def is_in_use(self) -> bool:
        return any(map(_is_held, self.files))

    @property
    def is_outdated(self) -> bool:
        """Say whether nobody will ask for it again, as it has long been unused or its file has changed."""
        if time.time() - self.used > KEPT_UNUSED or not self.files:
            return True
        if self.purpose == STAGED or not os.path.isabs(self.source):
            return False
        try:
            return os.stat(self.source).st_ctime > self.written
        except OSError:
            return True


def shared_file(
    purpose: str, source: str, version: str, nbytes: int, write: Callable[[str], object], *, part: int = 0
) -> MMapAllocation | None:
    """Map the host's copy of something that is made from the file `source`. Return None if no home has room for it.

    If the host has none, one worker calls `write` with the path to create, while the others wait. That takes about
    `nbytes`, and an OSError from it moves on to the next home. `purpose` is a word in lower case. `version` is a file
    name that changes whenever the result would, and a new version displaces the last. It must not outlast a reboot, as
    a mapping's `version` does not, unless `write` syncs its file. Each `part` of a source, such as the offset of a
    model in it, is an entry of its own.
    """
    return CopyRequest(purpose, source, version, nbytes, part).obtain(write)


def find_file(purpose: str, source: str, version: str, *, part: int = 0) -> MMapAllocation | None:
    """Map what `shared_file` has made, or return None. It never waits or writes."""
    return CopyRequest(purpose, source, version, 0, part).find()


def folders_for(name: str) -> Iterator[str]:
    """Yield where a private entry that its maker lays out lies, or could be made, best first."""
    for home in homes(True):
        folder = os.path.join(home, name)
        try:
            status = os.lstat(folder)
        except OSError:
            if os.access(home, os.W_OK, effective_ids=True):
                yield folder
        else:
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o22:
                yield folder


def hold(file: Allocation) -> None:
    """Keep the entry that `file` is mapped from for as long as it is."""
    if isinstance(mapping := file.root, MMapAllocation):
        with suppress(OSError):
            fcntl.flock(mapping.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)


def announce(folder: str) -> None:
    """Log a copy that this worker has made, and keep its home within bounds."""
    if entry := _read(folder):
        if logging := sys.modules.get("logging"):  # else nobody is listening, and it is slow to import
            facts = printable(entry.source), entry.purpose, size_of(entry.nbytes), printable(folder)
            logging.getLogger("mmrt").info("%s: made this host's copy (%s, %s) in %s", *facts)
        if entry.nbytes >= _SMALL or entry.purpose == STAGED or _is_due(os.path.dirname(folder)):
            _trim(os.path.dirname(folder), 0, folder)


def make_room(home: str, nbytes: int) -> None:
    """Evict what must go for `nbytes` more to fit on the disk."""
    if nbytes > free_room(home):
        _trim(home, nbytes, None)


def entries(folders: Iterable[str] | None = None) -> list[Entry]:
    """List the copies in these homes, or in all of this user's, from the least recently used."""
    found = []
    for home in dict.fromkeys(homes(False) if folders is None else folders):
        with suppress(OSError):
            found += [_read(os.path.join(home, name)) for name in os.listdir(home) if re.fullmatch(_ENTRY, name)]
    return sorted(filter(None, found), key=lambda entry: entry.used)


def limit_of(home: str) -> int:
    """Return how many bytes a home may hold. Only copies that are in use can take it past that."""
    if not (setting := os.environ.get("MMRT_STAGE_BYTES")):
        disk = os.statvfs(home)
        return int(disk.f_blocks * disk.f_frsize * _SHARE_OF_DISK)
    if not setting.isdecimal():
        raise InvalidArgumentError(f"MMRT_STAGE_BYTES must be a whole number of bytes, not {setting!r}")
    return int(setting)


def _trim(home: str, needed: int, spared: str | None) -> None:
    """Evict what is outdated, and then the least recently used, until the home is in bounds and `needed` bytes fit."""
    kept = [entry for entry in entries([home]) if entry.folder == spared or not (entry.is_outdated and _evict(entry))]
    excess = sum(entry.nbytes for entry in kept) - limit_of(home)
    shortage = needed - free_room(home) if needed else 0
    if max(excess, shortage) <= 0:
        return
    idle = [entry for entry in kept if entry.folder != spared and not _is_wanted(entry)]
    if shortage <= sum(entry.nbytes for entry in idle):  # else they would be lost, and it would still not fit
        excess = max(excess, shortage)
    for entry in idle:
        if excess > 0 and _evict(entry):
            excess -= entry.nbytes


def _is_wanted(entry: Entry) -> bool:
    return entry.is_in_use or (entry.purpose == STAGED and 0 <= time.time() - entry.used < _JUST_USED)


def _evict(entry: Entry) -> bool:
    import shutil

    lock = EntryLock(entry.folder, private=False)
    try:
        if not lock.acquire(wait=False) or ((now := _read(entry.folder)) and now.is_in_use):
            return False
        for item in list(os.scandir(entry.folder)):
            if item.name != "lock":
                shutil.rmtree(item) if item.is_dir(follow_symlinks=False) else os.unlink(item)
    except OSError:
        return False
    finally:
        lock.release()
    return True


def _is_due(home: str) -> bool:
    mark = os.path.join(home, "mmrt-trimmed")
    with suppress(OSError):
        if 0 <= time.time() - os.stat(mark).st_mtime < _TRIM_EVERY:
            return False
    with suppress(OSError):
        os.close(os.open(mark, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600))
    return True


def _read(folder: str) -> Entry | None:
    """Return None for an entry that is being changed under us, or is another user's."""
    lock = os.path.join(folder, "lock")
    try:
        if not stat.S_ISDIR(os.lstat(folder).st_mode):
            return None
        with open(lock, "rb") as file:
            purpose, _, source = os.fsdecode(file.read()).partition("\n")
        paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
        statuses = {path: os.lstat(path) for path in paths}
        used = max(status.st_mtime for status in statuses.values())
    except (OSError, ValueError):
        return None
    statuses.pop(lock, None)
    files = [path for path in statuses if not path.startswith(os.path.join(folder, "partial"))]
    nbytes = sum(min(status.st_size, status.st_blocks * 512) for status in statuses.values())
    written = max((statuses[path].st_ctime for path in files), default=0)
    return Entry(folder, purpose or STAGED, source, files, nbytes, written, used)


def _is_held(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)  # a child forked just now would keep it
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

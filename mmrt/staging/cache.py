"""StagingCache: the local copies of one source, which are one entry among the host's copies.

mmrt-HASH/HASH.json          a Record, for each user and query that the source was asked with
mmrt-HASH/IDENTITY/files/    a verified copy, which appears by one rename and is never written again
mmrt-HASH/IDENTITY/manifest  what those files were when they were verified
mmrt-HASH/partial/           a copy in the making
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from mmrt._core import EntryLock
from mmrt.storage import copies
from mmrt.storage.atomic import AtomicFile

_HASH = "[0-9a-f]{32}"
_MOST_RECORDS = 1000  # for one source, whose query may be new each time


class Record(NamedTuple):
    """What the source held when it was last fetched."""

    identity: str
    previous: str | None  # kept for the handles that still name it
    main: str  # where the main file lay
    stamps: dict[str, list[Any] | None]  # by name; None for a file that the model could have had, and has not
    time: int  # tells one fetch from the next


class Copy(NamedTuple):
    identity: str
    path: Path  # of its main file
    footer: range | None  # where a package has its footer


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _status(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _write(path: Path, content: object) -> None:
    with AtomicFile(path) as file:
        file.write(json.dumps(content).encode())


def _read_record(path: Path) -> Record | None:
    try:
        return Record(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def caches_for(directory: str | None, source: str, address: str) -> Iterator[StagingCache]:
    """Yield the places for a source's copies, best first.

    `source` has no secrets. `address` tells apart the users and queries that it is asked with.
    """
    name = f"mmrt-{_hashed(source.rstrip('/'))}"
    for folder in [os.path.join(directory, name)] if directory else copies.folders_for(name):
        yield StagingCache(Path(folder).absolute(), source, address, private=not directory)


class StagingCache:
    def __init__(self, folder: Path, source: str, address: str, *, private: bool) -> None:
        self.home, self._folder, self._has_new_copy = folder.parent, folder, False
        self._lock = EntryLock(folder, f"{copies.STAGED}\n{source}", private)
        self._record = folder / f"{_hashed(address.rstrip('/'))}.json"

    def record(self) -> Record | None:
        return _read_record(self._record)

    def records(self) -> dict[Path, Record]:
        """Return those of every user and query that are in use, from the last that was."""
        used = {path: path.stat().st_mtime for path in self._folder.glob("*.json")}
        recent = [
            path for path in sorted(used, key=lambda path: -used[path]) if time.time() - used[path] < copies.KEPT_UNUSED
        ]
        return {path: record for path in recent if (record := _read_record(path))}

    def copy(self, identity: str) -> Copy | None:
        """Return the copy, unless it is absent or damaged. A file that was touched since its check is read again."""
        home = self._folder / identity
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads((home / "manifest").read_bytes()) if re.fullmatch(_HASH, identity) else {}
            if all(
                _status(home / "files" / name) == status or _digest(home / "files" / name) == digest
                for name, (digest, status) in manifest["files"].items()
            ):
                footer = manifest["footer"] and range(*manifest["footer"])
                return Copy(identity, home / "files" / manifest["main"], footer)
        return None

    def copies(self) -> Iterator[Copy]:
        return filter(None, (self.copy(home.name) for home in self._folder.glob("*/")))

    def note_use(self) -> None:
        with suppress(OSError):
            os.utime(self._record)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait until no other thread or process is changing these copies. They are tidied afterwards."""
        self.home.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
            try:
                yield
            finally:
                self._tidy()
        finally:
            self._lock.release()
        if self._has_new_copy:
            copies.announce(str(self._folder))

    def start(self) -> Path:
        """Return an empty folder for the files of a new copy."""
        shutil.rmtree(self._folder / "partial", ignore_errors=True)
        (files := self._folder / "partial/files").mkdir(parents=True)
        return files

    def finish(self, identity: str, main: str, digests: dict[str, str], footer: range | None) -> Copy:
        """Publish what was put in the folder from `start`. An equal copy stays, as others may have it mapped."""
        partial, home = self._folder / "partial", self._folder / identity
        if existing := self.copy(identity):
            return existing
        files = {name: (digest, _status(partial / "files" / name)) for name, digest in digests.items()}
        _write(partial / "manifest", {"main": main, "files": files, "footer": footer and (footer.start, footer.stop)})
        shutil.rmtree(home, ignore_errors=True)
        partial.rename(home)
        self._has_new_copy = True
        return Copy(identity, home / "files" / main, footer)

    def remember(self, copy: Copy, main: str, stamps: dict[str, list[Any] | None]) -> None:
        last = self.record()
        previous = None if last is None else last.previous if last.identity == copy.identity else last.identity
        _write(self._record, Record(copy.identity, previous, main, stamps, time.time_ns())._asdict())

    def _size(self, identity: str) -> int:
        return sum(path.stat().st_size for path in (self._folder / identity).glob("files/**/*"))

    def _tidy(self) -> None:
        """Remove all that no recent record names, or that passes the home's limit. A mapped file stays as it is."""
        kept: set[str | None] = {"lock"}
        room = copies.limit_of(str(self.home))
        for path, record in islice(self.records().items(), _MOST_RECORDS):
            if room > 0 or path == self._record:
                room -= sum(self._size(each) for each in {record.identity, record.previous} - kept if each)
                kept |= {path.name, record.identity, record.previous}
        for path in self._folder.iterdir():
            if path.name not in kept:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()

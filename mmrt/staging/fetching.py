"""Deciding whether a source has changed, and fetching and checking a new copy of it."""

from __future__ import annotations

import json
import logging
import os
import posixpath
import random
import re
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import unquote

import xxhash

from mmrt._core import FOOTER_SIZE
from mmrt.errors import DataLossError, Error, InvalidArgumentError, NotFoundError, PermissionDeniedError, from_os_error
from mmrt.staging.cache import Copy, Record, StagingCache, caches_for
from mmrt.staging.failures import Changed, CutShort, Silent, Unreachable
from mmrt.staging.remotes import Folders, Mount, Remote, RemoteStamp, Store, renamed
from mmrt.staging.urls import without_caches, without_secrets
from mmrt.storage import copies
from mmrt.storage.atomic import AtomicFile
from mmrt.storage.package import IndexedPackage, Package

_ATTEMPTS = 3  # at a source that changes while it is read
_PAUSES = (0.2, 0.6, 1.5)  # the most seconds before each new try at a source that failed
_CONTENT_HASH = r'"?[0-9a-f]{32,}(-[0-9]+)?"?'  # an ETag like S3's, which no two files share

# Opens the model at a local path. It calls back with a file's path and each name in it, before it looks for that name.
Read = Callable[[str, Callable[[str, str], None]], Package]

_log = logging.getLogger("mmrt")


class Staged(NamedTuple):
    path: str  # the local copy of the model's main file
    identity: str  # the same on every host for the same bytes


def remote_at(source: str, folders: Folders) -> Remote:
    if "\0" in source:
        raise InvalidArgumentError(f"{without_secrets(source)!r} holds a NUL character")
    if "://" not in (source := without_caches(source)):
        return Mount(source, folders)
    if source.startswith("file:///"):
        return Mount(unquote(source.removeprefix("file://")), folders)
    if not re.match("https?://", source):
        return Store(source, folders)
    from mmrt.staging.web import Web  # asyncio is slow to import

    return Web(source, folders)


def fetch(remote: Remote, read: Read, directory: str | None, expected: str | None) -> Staged:
    """Return a copy of what `remote` holds, from `directory` or else the first of the host's homes that will do."""
    failure: Error = PermissionDeniedError(f"cannot stage {remote.shown}: no folder can be written. Set MMRT_STAGE.")
    for cache in caches_for(directory, remote.shown, remote.address):
        try:
            copy = (cache.copy(expected) if expected else None) or _latest(remote, read, cache)
        except Error:
            raise
        except OSError as error:
            failure = from_os_error(error, f"stage {remote.shown} in {cache.home}")
            if not isinstance(failure, PermissionDeniedError):
                raise failure from None
        else:
            cache.note_use()
            return Staged(str(copy.path), copy.identity)
    raise failure


def _latest(remote: Remote, read: Read, cache: StagingCache) -> Copy:
    """Ask the source, again after a failure that may pass. If it stays out of reach, return the last copy."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return _current(remote, read, cache)
        except (Unreachable, CutShort) as error:
            if not isinstance(error, Silent) and (pause := next(pauses, None)) is not None:
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # so that a fleet does not come back in step
                continue
            record = cache.record()
            if not (isinstance(error, Unreachable) and record and (copy := cache.copy(record.identity))):
                raise
            _log.warning("%s. Using the copy that was staged earlier, %s.", error, copy.identity)
            return copy


def _current(remote: Remote, read: Read, cache: StagingCache) -> Copy:
    seen, main = cache.record(), remote.locate()
    if seen and (copy := _unchanged(remote, cache, main, seen)):
        return copy
    with cache.locked():
        record = cache.record()
        if record and record != seen and (copy := _unchanged(remote, cache, main, record, awaited=True)):
            return copy
        return _fetch(remote, read, cache, main)


def _unchanged(remote: Remote, cache: StagingCache, main: str, record: Record, *, awaited: bool = False) -> Copy | None:
    """Return the record's copy if the source still holds it.

    A source that has no versions is trusted only for a download that ended while the caller was waiting for it.
    """
    if record.main != remote.place(main):
        remote.stamp(main)  # raises if a folder was taken for a file only because it could not be reached
        return None
    if not (copy := cache.copy(record.identity)):
        return None
    stamps = {name: _stamp_or_none(remote, name) for name in record.stamps}
    if not all(_agrees(stamps[name], recorded) for name, recorded in record.stamps.items()):
        return None
    if (same := _same_footer(remote, main, stamps[main], copy)) is not None:
        return copy if same else None
    return copy if awaited or all(recorded is None or recorded[1] for recorded in record.stamps.values()) else None


def _stamp_or_none(remote: Remote, name: str) -> RemoteStamp | None:
    try:
        return remote.stamp(name)
    except NotFoundError:
        return None


def _recorded(stamp: RemoteStamp | None) -> list[Any] | None:
    return None if stamp is None else [stamp.size, stamp.version]


def _agrees(stamp: RemoteStamp | None, recorded: list[Any] | None) -> bool:
    if stamp is None or recorded is None:
        return stamp is None and recorded is None
    return stamp.size == recorded[0] and recorded[1] in (None, stamp.version)


def _same_footer(remote: Remote, main: str, stamp: RemoteStamp | None, copy: Copy) -> bool | None:
    """Compare a package by its footer, which holds its content id. Return None if that cannot be done."""
    if copy.footer is None or stamp is None or stamp.size != copy.path.stat().st_size:
        return None
    if (theirs := remote.read_range(main, copy.footer.start, copy.footer.stop)) is None:
        return None
    with copy.path.open("rb") as file:
        return theirs == os.pread(file.fileno(), len(copy.footer), copy.footer.start)


def _already_here(remote: Remote, cache: StagingCache, main: str, stamp: RemoteStamp) -> Copy | None:
    """Return a copy of the same file from before it was uploaded again, or from under another query."""
    if re.fullmatch(_CONTENT_HASH, stamp.version or ""):
        for record in cache.records().values():
            if record.stamps == {main: _recorded(stamp)} and (copy := cache.copy(record.identity)):
                return copy
    return next((copy for copy in cache.copies() if _same_footer(remote, main, stamp, copy)), None)


def _fetch(remote: Remote, read: Read, cache: StagingCache, main: str) -> Copy:
    for _ in range(_ATTEMPTS):
        stamp = remote.settled_stamp(main)
        if copy := _already_here(remote, cache, main, stamp):
            cache.remember(copy, remote.place(main), {main: _recorded(stamp)})
            return copy
        download = _Download(remote, read, cache, main)
        try:
            identity, footer = download.verified(stamp)
        except Changed:
            continue
        copy = cache.finish(identity, main, download.digests, footer)
        cache.remember(copy, remote.place(main), download.stamps)
        return copy
    raise DataLossError(
        f"{remote.shown} changed while it was being fetched, {_ATTEMPTS} times. Is it still being written?"
    )


class _Download:
    """Fetches the main file, and then each file that its reader asks for."""

    def __init__(self, remote: Remote, read: Read, cache: StagingCache, main: str) -> None:
        self.remote, self.read, self.cache, self.folder, self.main = remote, read, cache, cache.start(), main
        self.stamps: dict[str, list[Any] | None] = {}
        self.digests: dict[str, str] = {}

    def verified(self, stamp: RemoteStamp) -> tuple[str, range | None]:
        """Return the model's identity, and where its footer lies if it has one."""
        path, title = str(self.folder / self.main), self.remote.title(self.main)
        try:
            self._copy(self.main, stamp)
            with renamed(f"{self.folder}/", ""), renamed(path, title), self.read(path, self._want) as package:
                if package.has_checksums:
                    package.verify(unmap=True)
                end = package.index.directory_offset if isinstance(package, IndexedPackage) else None
                identity = package.content_id or self._hash()
        except Error:
            self._check_unchanged()  # which would explain the damage
            raise
        self._check_unchanged()
        return identity, None if end is None else range(end - FOOTER_SIZE, end)

    def _hash(self) -> str:
        others = sorted(item for item in self.digests.items() if item[0] != self.main)
        return xxhash.xxh3_128_hexdigest(json.dumps([self.digests[self.main], others]).encode())

    def _check_unchanged(self) -> None:
        if not all(_agrees(_stamp_or_none(self.remote, name), recorded) for name, recorded in self.stamps.items()):
            raise Changed from None

    def _want(self, by: str, name: str) -> None:
        """Fetch the file that the local file `by` names, if the source has it."""
        asker = os.path.relpath(by, self.folder)
        wanted = posixpath.join(posixpath.dirname(asker), name)
        if not self.remote.confines(wanted, asker):
            raise InvalidArgumentError(f"{by} names {name!r}, which lies outside its folder")
        if (wanted := posixpath.normpath(wanted)) not in self.stamps:
            try:
                stamp = self.remote.settled_stamp(wanted)
            except NotFoundError:
                self.stamps[wanted] = None
            else:
                self._copy(wanted, stamp)

    def _copy(self, name: str, stamp: RemoteStamp) -> None:
        self.stamps[name], digest, path = _recorded(stamp), xxhash.xxh3_128(), self.folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:  # a reader would take it for damage
            raise from_os_error(error, f"create {path.parent}") from None
        copies.make_room(str(self.cache.home), stamp.size or 0)
        with AtomicFile(path) as file, closing(self.remote.chunks(name, stamp)) as chunks:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)
            if stamp.size not in (None, file.position):
                raise DataLossError(
                    f"{self.remote.title(name)} gave {file.position} bytes of the {stamp.size} that it promised"
                )
        path.chmod(path.stat().st_mode & 0o444)  # before the check, as it would void the pass
        self.digests[name] = digest.hexdigest()

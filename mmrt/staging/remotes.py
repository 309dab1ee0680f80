"""Where a staged model comes from: a path, or any file system that fsspec has."""

from __future__ import annotations

import logging
import os
import posixpath
import stat
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from mmrt import errors
from mmrt.extras import library
from mmrt.staging.failures import translated
from mmrt.staging.urls import address_of, links_of, scrubbed, without_secrets

CHUNK = 4 << 20
_TICK = 1.0  # seconds; HTTP and some mounts give times no finer
_TAGS = ("etag", "versionid", "generation", "md5hash", "sha", "blob_id", "crc", "ino")  # as fsspec's backends name them
_LOGGERS = ("fsspec", "fsspec.asyn", "fsspec.caching", "fsspec.http")  # which quote URLs whole
_TIMES = ("mtime", "lastmodified", "last_modified", "updated", "modify", "modificationtime", "created")


class RemoteStamp(NamedTuple):
    """What a source says of a file, short of its bytes."""

    size: int | None
    version: str | None  # changes whenever the bytes do; None if the source has no such thing
    fresh: bool = False  # written in this tick of the source's clock, so another write might leave `version` as it is


class Folders(Protocol):
    """What the formats know of how a model's files lie."""

    def main_file(self, path: str) -> str | None:
        """Return the file that a local folder or a checkpoint's prefix stands for."""

    def confines(self, name: str, folder: str | None = None, asker: str = "") -> bool:
        """Say whether a name stays in or below its folder. Given a local `folder`, its links are followed too."""


def is_fresh(modified: object, now: float | None = None) -> bool:
    """Say whether a time in whole seconds is of this very second."""
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    return isinstance(seconds, int | float) and seconds % _TICK == 0 and 0 <= (now or time.time()) - seconds < _TICK


class Remote:
    """A model's files, by their names relative to the folder of its main file."""

    def __init__(self, source: str, folders: Folders) -> None:
        self.shown = without_secrets(source)
        self.folder, self._folders = "", folders
        self.address = address_of(source)

    def close(self) -> None:
        """End any connection."""

    def locate(self) -> str:
        """Set `folder`, and return the name of the main file, which a folder or a checkpoint's prefix only implies."""
        raise NotImplementedError

    def _stamp(self, name: str) -> RemoteStamp:
        raise NotImplementedError

    def _open(self, name: str) -> IO[bytes]:
        raise NotImplementedError

    def path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def place(self, name: str) -> str:
        return without_secrets(self.path(name))

    def title(self, name: str) -> str:
        """Return what to call a file in a message."""
        return self.place(name)

    def confines(self, name: str, main: str) -> bool:
        """Say whether a file that the model names lies in or below its folder."""
        return self._folders.confines(name)

    def stamp(self, name: str) -> RemoteStamp:
        with self._failures(name):
            return self._stamp(name)

    def settled_stamp(self, name: str) -> RemoteStamp:
        """Return a stamp that any later write will change, even if that takes a wait for the source's clock."""
        if not (first := self.stamp(name)).fresh:
            return first
        time.sleep(_TICK)
        stamp = self.stamp(name)
        # Some servers give the time of the request for the time of the file.
        return RemoteStamp(stamp.size, None) if stamp.fresh and stamp.version != first.version else stamp

    def chunks(self, name: str, stamp: RemoteStamp) -> Generator[bytes, None, None]:
        with self._failures(name):
            yield from self._chunks(name, stamp)

    def _chunks(self, name: str, stamp: RemoteStamp) -> Iterator[bytes]:
        with self._open(name) as file:
            while chunk := file.read(CHUNK):
                yield chunk

    def read_range(self, name: str, start: int, end: int) -> bytes | None:
        """Return a few bytes of a file, or None if the source would send all of it."""
        with self._failures(name):
            return self._read_range(name, start, end)

    def _read_range(self, name: str, start: int, end: int) -> bytes | None:
        with self._open(name) as file:
            file.seek(start)
            return file.read(end - start)

    @contextmanager
    def _failures(self, name: str | None = None) -> Iterator[None]:
        try:
            yield
        except errors.Error:
            raise
        except Exception as error:
            raise translated(error, f"fetch {self.shown if name is None else self.title(name)}") from None


class Mount(Remote):
    """A path, which is read and never mapped."""

    def __init__(self, source: str, folders: Folders) -> None:
        self.source = source if os.path.isabs(source) else os.path.join(os.getcwd(), source)
        super().__init__(str(Path(self.source)), folders)

    def locate(self) -> str:
        path = self.source if os.path.isfile(self.source) else self._folders.main_file(self.source) or self.source
        self.folder, name = os.path.split(path)
        return name

    def confines(self, name: str, main: str) -> bool:
        return self._folders.confines(name, self.folder, self.path(main))

    def _stamp(self, name: str) -> RemoteStamp:
        status = os.stat(self.path(name))
        if not stat.S_ISREG(status.st_mode):
            raise errors.InvalidArgumentError(f"{self.title(name)} is not a regular file")
        version = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
        return RemoteStamp(status.st_size, version, is_fresh(status.st_ctime))

    def _open(self, name: str) -> IO[bytes]:
        return open(self.path(name), "rb")


class Store(Remote):
    """A file system of fsspec's that can list its folders, such as an object store."""

    def __init__(self, source: str, folders: Folders) -> None:
        super().__init__(source, folders)
        self._source, self._fsspec = source, library("fsspec", "remote", f"opening {self.shown}")
        for logger in _LOGGERS:
            logging.getLogger(logger).addFilter(_scrub_record)

    def locate(self) -> str:
        with self._failures():
            # A file system that fsspec has cached may have lost its connection, and would look unreachable for ever.
            self._fs, path = self._fsspec.core.url_to_fs(
                self._source, skip_instance_cache=True, **self._inner_options()
            )
            if self._fs.isdir(path):
                path = posixpath.join(path, self._main_in(path))
            elif not self._fs.exists(path) and self._fs.exists(f"{path}.index"):
                path += ".index"
        self._path = str(path)
        self.folder, self._name = posixpath.split(self._path.partition("?")[0])  # a query may be a secret
        return self._name

    def _inner_options(self) -> dict[str, Any]:
        """A signed URL further down a chain must reach its server unchanged, also after a redirect."""
        options = {}
        for link in links_of(self._source)[1:]:
            if (scheme := link.partition("://")[0]) in ("http", "https"):
                configured = self._fsspec.config.apply_config(self._fsspec.get_filesystem_class(scheme), {})
                client = configured.get("client_kwargs", {}) | {"requote_redirect_url": False}
                options[scheme] = {"encoded": link.isascii() and " " not in link, "client_kwargs": client}
        return options

    def path(self, name: str) -> str:
        return self._path if name == self._name else super().path(name)

    def place(self, name: str) -> str:
        return without_secrets(super().path(name))

    def _main_in(self, folder: str) -> str:
        """Lay the listing out as empty files, so that a model is chosen as it is in a local folder."""
        with tempfile.TemporaryDirectory() as outline:
            for path in self._fs.find(folder, maxdepth=2):
                name = posixpath.relpath(path, folder or ".")
                if self.confines(name, "") and not path.endswith("/"):
                    Path(outline, name).parent.mkdir(exist_ok=True)
                    Path(outline, name).touch()
            with renamed(outline, self.shown):
                return os.path.relpath(str(self._folders.main_file(outline)), outline)

    def title(self, name: str) -> str:
        return self.shown if name == self._name else f"{self.place(name)} of {self.shown}"

    def _stamp(self, name: str) -> RemoteStamp:
        self._fs.invalidate_cache()
        facts = {key.lower(): value for key, value in self._fs.info(self.path(name)).items()}
        tags, times = ([str(facts[key]) for key in keys if facts.get(key)] for keys in (_TAGS, _TIMES))
        fresh = not tags and any(is_fresh(facts.get(key)) for key in _TIMES)
        return RemoteStamp(facts.get("size"), " ".join(tags + times) or None, fresh)

    def _open(self, name: str) -> IO[bytes]:
        return self._fs.open(self.path(name), "rb")  # type: ignore[no-any-return]

    def _read_range(self, name: str, start: int, end: int) -> bytes | None:
        return bytes(self._fs.cat_file(self.path(name), start, end))


def _scrub_record(record: logging.LogRecord) -> bool:
    cause = f" {record.exc_info[1]}" if record.exc_info else ""
    record.msg, record.args, record.exc_info = scrubbed(record.getMessage() + cause), (), None
    return True


@contextmanager
def renamed(local: str, shown: str) -> Iterator[None]:
    """Make errors about a passing local file speak of its source."""
    try:
        yield
    except errors.Error as error:
        error.args = (str(error).replace(local, shown),)
        raise

"""Where a staged model comes from: a path, any file system that fsspec has, or an HTTP server."""

from __future__ import annotations

import errno
import logging
import os
import posixpath
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol
from urllib.parse import quote, unquote, urlsplit

from mmrt import errors
from mmrt.extras import library

_CHUNK = 4 << 20
_PATIENCE = 30  # seconds of silence after which a server counts as unreachable
_TICK = 1.0  # seconds; HTTP and some mounts give times no finer
_TAGS = ("etag", "versionid", "generation", "md5hash", "sha", "blob_id", "crc", "ino")  # as fsspec's backends name them
_TIMES = ("mtime", "lastmodified", "last_modified", "updated", "modify", "modificationtime", "created")
_STATUSES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}

# A colon that no port follows starts a password, even one with a bare "/" in it.
_CREDENTIALS = r"(?<=://)(?:[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^?]*?@(?![^/?#]*@)|[^/?#]*@)"
_QUERY = r"[?#].*?(?=::\w+://|$)"


class Unreachable(errors.UnknownError):
    """The source gave no answer, or one that may be different soon."""


class Stamp(NamedTuple):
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


def without_secrets(source: str) -> str:
    """Return a URL without its user, password and query. A path is returned as it is."""
    if "://" not in source:
        return source
    links = re.split(r"(::)(?=\w+://)", source)  # fsspec chains URLs
    return "".join(re.sub(_QUERY, "", re.sub(_CREDENTIALS, "", link), flags=re.DOTALL) for link in links)


def _scrubbed(text: str) -> str:
    return re.sub(r"\w+://[^\s'\"]+", lambda url: without_secrets(url[0]), text)


def _is_fresh(modified: object, now: float | None = None) -> bool:
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    return isinstance(seconds, int | float) and seconds % _TICK == 0 and 0 <= (now or time.time()) - seconds < _TICK


def remote_at(source: str, folders: Folders) -> Remote:
    if "\0" in source:
        raise errors.InvalidArgumentError(f"{without_secrets(source)!r} holds a NUL character")
    if "://" not in source:
        return Mount(source, folders)
    if source.startswith("file:///"):
        return Mount(unquote(source.removeprefix("file://")), folders)
    return (Web if re.match("https?://", source) else Store)(source, folders)


class Remote:
    """A model's files, by their names relative to the folder of its main file."""

    def __init__(self, source: str, folders: Folders) -> None:
        self.shown = without_secrets(source)
        self.folder, self._folders = "", folders
        # The same whatever the password, which must not be guessable from a hash in a file's name.
        self.address = re.sub(_CREDENTIALS, lambda found: found[0].partition(":")[0].rstrip("@") + "@", source)

    def __enter__(self) -> Remote:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def locate(self) -> str:
        """Set `folder`, and return the name of the main file, which a folder or a checkpoint's prefix only implies."""
        raise NotImplementedError

    def _stamp(self, name: str) -> Stamp:
        raise NotImplementedError

    def _open(self, name: str, stamp: Stamp) -> IO[bytes]:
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

    def stamp(self, name: str) -> Stamp:
        with self._failures(name):
            return self._stamp(name)

    def settled_stamp(self, name: str) -> Stamp:
        """Return a stamp that any later write will change, even if that takes a wait for the source's clock."""
        if not (first := self.stamp(name)).fresh:
            return first
        time.sleep(_TICK)
        stamp = self.stamp(name)
        # Some servers give the time of the request for the time of the file.
        return Stamp(stamp.size, None) if stamp.fresh and stamp.version != first.version else stamp

    def chunks(self, name: str, stamp: Stamp) -> Iterator[bytes]:
        with self._failures(name), self._open(name, stamp) as file:
            while chunk := file.read(_CHUNK):
                yield chunk

    def read_range(self, name: str, start: int, end: int) -> bytes | None:
        """Return a few bytes of a file, or None if the source would send all of it."""
        with self._failures(name):
            return self._read_range(name, start, end)

    def _read_range(self, name: str, start: int, end: int) -> bytes | None:
        with self._open(name, Stamp(None, None)) as file:
            file.seek(start)
            return file.read(end - start)

    @contextmanager
    def _failures(self, name: str | None = None) -> Iterator[None]:
        """Each backend has exceptions of its own, and they quote the URL whole."""
        try:
            yield
        except errors.Error:
            raise
        except Exception as error:
            raise _translated(error, f"fetch {self.shown if name is None else self.title(name)}") from None


def _translated(error: BaseException, action: str) -> errors.Error:
    code = getattr(error, "errno", None)
    if isinstance(error, FileNotFoundError) and code is None and error.__cause__:
        return _translated(error.__cause__, action)  # fsspec's answer to any failure of HTTP
    if isinstance(error, FileNotFoundError | PermissionError) and code is None:
        code = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EACCES
        return errors.from_os_error(OSError(code, os.strerror(code)), action)
    if isinstance(error, ImportError | ValueError):
        kind = errors.UnimplementedError if isinstance(error, ImportError) else errors.InvalidArgumentError
        # The text of an error about a malformed URL may hold any part of it.
        reason = str(error) if re.match("Protocol not known|(Please )?[Ii]nstall", str(error)) else type(error).__name__
        return kind(f"cannot {action}: {_scrubbed(reason)}")
    if type(error).__name__ == "ClientPayloadError":
        return errors.DataLossError(f"cannot {action}: the connection ended before all of the file had come")
    reason = _scrubbed(getattr(error, "strerror", None) or type(error).__name__)
    translated = errors.from_os_error(OSError(code, reason), action)
    is_tls = any("SSL" in kind.__name__ for kind in type(error).__mro__)  # its errno is OpenSSL's
    return (
        Unreachable(f"cannot {action}: {reason}") if is_tls or type(translated) is errors.UnknownError else translated
    )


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

    def _stamp(self, name: str) -> Stamp:
        status = os.stat(self.path(name))
        if not stat.S_ISREG(status.st_mode):
            raise errors.InvalidArgumentError(f"{self.title(name)} is not a regular file")
        version = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
        return Stamp(status.st_size, version, _is_fresh(status.st_ctime))

    def _open(self, name: str, stamp: Stamp) -> IO[bytes]:
        return open(self.path(name), "rb")


class Store(Remote):
    """A file system of fsspec's that can list its folders, such as an object store."""

    def __init__(self, source: str, folders: Folders) -> None:
        super().__init__(source, folders)
        self._source, self._fsspec = source, library("fsspec", "remote", f"opening {self.shown}")

    def locate(self) -> str:
        with self._failures():
            self._fs, path = self._fsspec.core.url_to_fs(self._source)
            self._fs.invalidate_cache()
            if self._fs.isdir(path):
                path = posixpath.join(path, self._main_in(path))
            elif not self._fs.exists(path) and self._fs.exists(f"{path}.index"):
                path += ".index"
        self.folder, name = posixpath.split(str(path))
        self._path = self.path(name)
        return name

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
        return self.shown if self.path(name) == self._path else f"{self.place(name)} of {self.shown}"

    def _stamp(self, name: str) -> Stamp:
        self._fs.invalidate_cache()
        facts = {key.lower(): value for key, value in self._fs.info(self.path(name)).items()}
        tags, times = ([str(facts[key]) for key in keys if facts.get(key)] for keys in (_TAGS, _TIMES))
        fresh = not tags and any(_is_fresh(facts.get(key)) for key in _TIMES)
        return Stamp(facts.get("size"), " ".join(tags + times) or None, fresh)

    def _open(self, name: str, stamp: Stamp) -> IO[bytes]:
        return self._fs.open(self.path(name), "rb")  # type: ignore[no-any-return]

    def _read_range(self, name: str, start: int, end: int) -> bytes | None:
        return bytes(self._fs.cat_file(self.path(name), start, end))


class Web(Remote):
    """An HTTP server. It cannot list a folder, but serves the files that a model names, under the same query."""

    def __init__(self, source: str, folders: Folders) -> None:
        super().__init__(source, folders)
        fsspec, aiohttp = (library(name, "remote", f"opening {self.shown}") for name in ("fsspec", "aiohttp"))
        logging.getLogger("fsspec.http").addFilter(_scrub_record)
        with self._failures():
            url = urlsplit(quote(source, safe="%/:?#[]@!$&'()*+,;="))  # a signed URL must reach the server unchanged
            url.port  # noqa: B018  # raises if a password's bare "/" has cut the host off
            self._headers: dict[str, str] = {}
            self._fs = fsspec.filesystem(
                "http",
                encoded=True,
                skip_instance_cache=True,
                raise_for_status=_Inspector(self._headers),
                timeout=aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE),
            )
        self._fs.kwargs["headers"] = {**self._fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        folder, _, self._main = url.path.rpartition("/")
        self.folder, self._query = f"{url.scheme}://{url.netloc}{folder}", url.query and f"?{url.query}"

    def locate(self) -> str:
        if self._main in ("", ".", ".."):
            raise errors.InvalidArgumentError(
                f"{self.shown} is a folder, which HTTP cannot list. Name the model's main file, such as "
                "saved_model.pb or model.safetensors.index.json, and the rest is fetched with it."
            )
        return self._name

    @property
    def _name(self) -> str:
        return posixpath.basename(unquote(self._main)).replace("\0", "").lstrip(".")[-200:] or "model"

    def path(self, name: str) -> str:
        return f"{self.folder}/{self._main if name == self._name else quote(name)}{self._query}"

    def _stamp(self, name: str) -> Stamp:
        size = self._fs.info(self.path(name))["size"]
        modified, now = (_seconds(self._headers.get(key)) for key in ("last-modified", "date"))
        return Stamp(size, self._version(), _is_fresh(modified, now))

    def _version(self) -> str | None:
        return self._headers.get("etag") or self._headers.get("last-modified")

    def _open(self, name: str, stamp: Stamp) -> IO[bytes]:
        file: IO[bytes] = self._fs.open(self.path(name), "rb", block_size=0, size=1)  # given a size, it asks for none
        if stamp.version and self._version() not in (None, stamp.version):  # as from a replica that is behind
            file.close()
            raise Changed
        return file

    def _read_range(self, name: str, start: int, end: int) -> bytes | None:
        if self._headers.get("accept-ranges") != "bytes":
            return None
        try:
            return bytes(self._fs.cat_file(self.path(name), start, end))
        except _RangeIgnored:
            return None


class Changed(errors.DataLossError):
    """The source changed while it was being read."""


class _RangeIgnored(Exception):
    pass


class _Inspector(NamedTuple):
    """Sees each response before its body is read, and keeps the headers that fsspec does not pass on."""

    headers: dict[str, str]

    async def __call__(self, response: Any) -> None:
        self.headers.clear()
        self.headers.update((key.lower(), value) for key, value in response.headers.items())
        if response.status >= 400:
            response.close()
            passing = response.status >= 500 or response.status in (408, 429)
            code = _STATUSES.get(response.status, errno.EIO if passing else errno.EINVAL)
            raise OSError(code, f"the server answered {response.status} {response.reason}")
        if "Range" in response.request_info.headers and response.status != 206:
            response.close()
            raise _RangeIgnored


def _seconds(date: str | None) -> float | None:
    try:
        return parsedate_to_datetime(date or "").timestamp()
    except ValueError:
        return None


def _scrub_record(record: logging.LogRecord) -> bool:
    cause = f" {record.exc_info[1]}" if record.exc_info else ""
    record.msg, record.args, record.exc_info = _scrubbed(record.getMessage() + cause), (), None
    return True


@contextmanager
def renamed(local: str, shown: str) -> Iterator[None]:
    """Make errors about a passing local file speak of its source."""
    try:
        yield
    except errors.Error as error:
        error.args = (str(error).replace(local, shown),)
        raise

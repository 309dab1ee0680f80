"""A model on an HTTP server, reached with the headers, proxy and client that fsspec is configured with."""

from __future__ import annotations

import asyncio
import posixpath
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from mmrt import errors
from mmrt.extras import library
from mmrt.staging.failures import Changed, from_status
from mmrt.staging.remotes import CHUNK, Folders, Remote, RemoteStamp, is_fresh

_PATIENCE = 30  # seconds of silence after which a server counts as unreachable
_VALIDATORS = ("ETag", "Last-Modified")


class Web(Remote):
    """It cannot list a folder, but serves the files that a model names, under the same query.

    Its event loop and connections end with it, so that it keeps no descriptor that the host might close.
    """

    def __init__(self, source: str, folders: Folders) -> None:
        super().__init__(source, folders)
        self._fsspec, self._aiohttp, self._yarl = (
            library(name, "remote", f"opening {self.shown}") for name in ("fsspec", "aiohttp", "yarl")
        )
        with self._failures():
            url = urlsplit(quote(source, safe="%/:?#[]@!$&'()*+,;="))  # a signed URL must reach the server unchanged
            url.port  # noqa: B018  # raises if a password's bare "/" has cut the host off
        folder, _, self._main = url.path.rpartition("/")
        self.folder, self._query = f"{url.scheme}://{url.netloc}{folder}", url.query and f"?{url.query}"
        self._validators: dict[str, str | None] = {}  # by a file's name, the header that gave its version
        self._has_ranges = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._session: Any = None

    def close(self) -> None:
        if self._loop is not None:
            try:
                if self._session is not None:
                    self._await(self._session.close())
            finally:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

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

    def _stamp(self, name: str) -> RemoteStamp:
        """Many servers refuse HEAD, as a URL signed for GET does, or answer it with no version or a length of 0."""
        size = validator = None
        with suppress(errors.Error, self._aiohttp.ServerDisconnectedError), self._request("HEAD", name) as response:
            size, validator = _size(response) or None, _validator(response)
        if not (size and validator):
            with self._request("GET", name, "bytes=0-0") as response:
                size, validator = _size(response) or size, _validator(response)
        headers, self._validators[name] = response.headers, validator
        self._has_ranges = response.status == 206 or headers.get("Accept-Ranges") == "bytes"
        fresh = is_fresh(_seconds(headers.get("Last-Modified")), _seconds(headers.get("Date")))
        return RemoteStamp(size, validator and headers[validator], fresh)

    def _chunks(self, name: str, stamp: RemoteStamp) -> Iterator[bytes]:
        with self._request("GET", name) as response:
            version = response.headers.get(self._validators[name] or "")
            if stamp.version and version and version.removeprefix("W/") != stamp.version.removeprefix("W/"):
                raise Changed  # as from a replica that is behind
            while chunk := self._await(response.content.read(CHUNK)):
                yield chunk

    def _read_range(self, name: str, start: int, end: int) -> bytes | None:
        if not self._has_ranges:
            return None
        with self._request("GET", name, f"bytes={start}-{end - 1}") as response:
            return bytes(self._await(response.read())) if response.status == 206 else None

    @contextmanager
    def _request(self, method: str, name: str, span: str | None = None) -> Iterator[Any]:
        """Give a response whose body has yet to be read."""
        response = self._await(self._send(method, self.path(name), span))
        try:
            if response.status >= 400 and not (span and response.status == 416):  # which an empty file answers
                raise from_status(response.status, response.reason or "", f"fetch {self.title(name)}")
            yield response
        finally:
            if self._loop is not None and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(response.release)

    async def _send(self, method: str, url: str, span: str | None) -> Any:
        if self._session is None:
            configured = self._fsspec.filesystem("http", asynchronous=True, skip_instance_cache=True)
            # A redirect may lead to a URL whose signature covers its exact bytes.
            configured.client_kwargs = {**configured.client_kwargs, "requote_redirect_url": False}
            self._session, self._options = await configured.set_session(), configured.kwargs
        headers = {**self._options.get("headers", {}), "Accept-Encoding": "identity"} | (
            {"Range": span} if span else {}
        )
        timeout = self._aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE)
        options = self._options | {"headers": headers, "timeout": timeout, "raise_for_status": False}
        return await self._session.request(method, self._yarl.URL(url, encoded=True), **options)

    def _await(self, work: Coroutine[Any, Any, Any]) -> Any:
        """The loop has a thread of its own, as the caller's may be running another."""
        if self._loop is None:
            loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=loop.run_forever, name="mmrt-staging", daemon=True)
            self._thread.start()
            self._loop = loop
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


def _size(response: Any) -> int | None:
    headers = response.headers
    if headers.get("Content-Encoding", "identity") not in ("identity", ""):
        return None
    is_part = response.status in (206, 416)
    size = headers.get("Content-Range", "").rpartition("/")[2] if is_part else headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _validator(response: Any) -> str | None:
    return next((key for key in _VALIDATORS if response.headers.get(key)), None)


def _seconds(date: str | None) -> float | None:
    try:
        return parsedate_to_datetime(date or "").timestamp()
    except ValueError:
        return None

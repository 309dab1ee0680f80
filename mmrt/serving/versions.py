"""A version of a model: what identifies it, and its life from loading to teardown."""

from __future__ import annotations

import logging
import sys
import time
import weakref
from _thread import start_new_thread
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from mmrt.errors import FailedPreconditionError, UnimplementedError
from mmrt.runtime.model import Model
from mmrt.runtime.session import OPENED, Session
from mmrt.serving._pins import Pinnable
from mmrt.serving.warming import warm
from mmrt.storage.package import Package
from mmrt.text import printable

log = logging.getLogger("mmrt")

_CHUNK = 16 << 20
_GRACE = 0.002, 50  # a pause, and how many of them a request has to drop its model


class Version(NamedTuple):
    number: int  # counts this process's versions from 1
    content_id: str  # the same in every process
    path: str
    metadata: dict[str, str]
    folder: int | None = None  # the number of its version folder

    def __str__(self) -> str:
        place = "" if self.folder is None else f" from folder {self.folder}"
        return f"version {self.number} ({self.content_id[:12]}){place}"


def identify(package: Package) -> str:
    """Read every byte in, check those that have checksums and have not passed, and return a hash of them all."""
    with package.guard:
        package.prefetch()
        for checks in package.checks:
            checks.require_all()
        if package.content_id is not None:
            return package.content_id
        digest = xxhash.xxh3_128()
        for view in [memoryview(file) for file in package.files]:
            for start in range(0, len(view), _CHUNK):
                digest.update(view[start : start + _CHUNK])
        return digest.hexdigest()


def describe(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error!s:.2000}")


class Loaded(Pinnable):
    """A package, and the model that is built from it."""

    def __init__(self, package: Package, number: int, content_id: str, folder: int | None) -> None:
        self.package, self._size = package, sum(file.nbytes for file in package.files)
        self._opened: list[weakref.ref[Model]] = []
        super().__init__(Version(number, content_id, package.path, package.metadata, folder), package.guard)

    def build(
        self,
        load: Callable[[Package], Any],
        check: Callable[[Any], Any] | None,
        earlier: Loaded | None,
        *,
        lacks_a_file: bool = False,
    ) -> None:
        """Each Session that `check` does not run is warmed, for the calls that its like in `earlier` was given."""
        with self.guard:
            opened: list[Session] = []
            token = OPENED.set(opened)
            try:
                self.model = load(self.package)
            finally:
                OPENED.reset(token)
            self._opened = [weakref.ref(session._model) for session in opened]
            opened.clear()  # of those that `load` did not keep
            models = self.models()
            runs = [model.counts.report()["runs"] for model in models]
            if check is not None and _is_false(check(self.model)):
                raise FailedPreconditionError(f"the check of {self.package.path} returned False")
            requests = dict(enumerate([*model.callables().values()] for model in earlier.models())) if earlier else {}
            for position, model in enumerate(models):
                if model.counts.report()["runs"] == runs[position]:
                    warm(model, requests.get(position, ()), lacks_a_file=lacks_a_file)
                if check is None:  # only now, as a run tells which modules hold its ops, and spares importing the rest
                    _require_ops(model)
            if models and not any(file in model.files for model in models for file in self.guard.files):
                for file in self.guard.files:  # only `identify` read them, as the Sessions run from a prepared copy
                    file.evict(False)

    def models(self) -> list[Model]:
        """Return what is behind each Session that `load` opened, and that is still open."""
        return [model for each in self._opened if (model := each()) is not None and not model.is_closed]

    def bytes_held(self) -> dict[str, int]:
        """Return what its Sessions hold. A model that has none holds its package's files."""
        held = [model.stats() for model in self.models()]
        if held:
            return {key: sum(each[key] for each in held) for key in ("shared_bytes", "private_bytes")}
        shared = sum(file.nbytes for file in self.guard.files)
        return {"shared_bytes": shared, "private_bytes": max(self._size - shared, 0)}

    def is_off_its_file(self) -> bool:
        """Say whether the file was written to, so that this now runs on a copy or not at all."""
        return self.guard.state in ("preserved", "changed")

    def discard(self) -> None:
        """Tear down now, or else when the last pin ends."""
        if self.retire():
            self._tear_down()

    def release(self) -> None:
        try:
            start_new_thread(self._tear_down, (True,))  # `Thread.start` would wait for the thread to run
        except RuntimeError:  # there are no threads left, or Python is exiting
            self._tear_down()

    def _tear_down(self, after_request: bool = False) -> None:
        model, self.model = self.model, None
        try:
            if callable(close := getattr(model, "close", None)):
                close()
        except Exception as error:
            log.warning("%s: closing %s failed: %s", printable(self.version.path), self.version, describe(error))
        self.package.close()
        # The request's own variable outlives its pin, and whoever drops the last reference pays for the unmapping.
        pause, pauses = _GRACE
        for _ in range(pauses if after_request and not hasattr(model, "close") else 0):
            if sys.getrefcount(model) <= 2:
                break
            time.sleep(pause)


def _require_ops(model: Model) -> None:
    if missing := model.missing_ops():
        from mmrt.ops.registry import describe_missing

        raise UnimplementedError(
            f"{model.path} needs {describe_missing(missing)} To serve only a part of the model, convert it with "
            "`outputs=`, or give Live a `check` that runs that part."
        )


def _is_false(verdict: Any) -> bool:
    """NumPy and torch have a False of their own."""
    return (verdict.item() if getattr(verdict, "shape", None) == () else verdict) is False

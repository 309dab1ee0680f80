"""Live: a model that is replaced, when its file is, under the requests that use it."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mmrt import formats
from mmrt._core import FORK_GATE, Lock
from mmrt.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from mmrt.executor._executor import RunCounts
from mmrt.runtime.session import Session
from mmrt.serving._pins import Pin, Slot, drop_pins_of_other_threads
from mmrt.serving._yielding import Yielding
from mmrt.serving.history import History, now
from mmrt.serving.snapshot import UnsettledError
from mmrt.serving.sources import Source, Sources
from mmrt.serving.versions import Loaded, Version, describe, identify, log
from mmrt.serving.watcher import Watch
from mmrt.storage.package import Package
from mmrt.text import printable

Model = TypeVar("Model")

_DEFAULT_INTERVAL = 1.0
_TICK = 0.011  # two writes within one tick of the kernel's clock leave the same timestamps
_HOLES = 10  # how many times longer a file with unwritten parts takes to settle
_CANNOT_LOAD = "cannot load a new version"
_FIRST_LOAD = 12  # how many times `settle` the first load waits for a writer

_lives: weakref.WeakSet[Live[Any]] = weakref.WeakSet()


class Live(Slot, Generic[Model]):
    """Holds the model that `load` builds from the package at `path`, and swaps it for each good new version.

    If `path` holds numbered folders, the highest that has a good model is served. `check` vets a model before it
    serves, and refuses it by raising or by returning False. `watch` is the seconds between looks at the file, or True
    for one. Several files, or one without checksums, are loaded only once none has changed for `settle` seconds.
    `options` go to `mmrt.open`.
    """

    _current: Loaded | None
    _watcher: Watch | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        load: Callable[[Package], Model] = Session,  # type: ignore[assignment]
        check: Callable[[Model], Any] | None = None,
        watch: float | bool | None = None,
        *,
        settle: float = 1.0,
        **options: Any,
    ) -> None:
        self._closed = False
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgumentError(f"Live needs a path or URL to load versions from, not a {type(path).__name__}")
        self._is_remote = formats.is_url(path)
        location = str(path) if self._is_remote else formats.absolute(path)
        super().__init__(_without_secrets(location) if self._is_remote else location)
        self._interval = _DEFAULT_INTERVAL if watch is True else _seconds("watch", watch) if watch else None
        if self._interval and self._is_remote:
            raise InvalidArgumentError(
                f"watch needs a local path, and {self.path} is a URL. Call reload() to fetch it."
            )
        self._load, self._check, self._settle, self._options = load, check, _seconds("settle", settle), options
        self._lock = Lock()  # for a whole swap
        self._switch = Lock(reentrant=True)  # for the moment at which the live version changes
        self._swapper: int | None = None  # the thread that has the lock
        self._candidate: Loaded | None = None
        self._history = History()
        self._sources = Sources(location, options)
        self._failure: dict[str, Any] | None = None  # one that is no source's, such as a rollback's
        self._counts, self._swaps, self._failed_swaps = RunCounts(), 0, 0
        self._load_first()
        _lives.add(self)
        self._watch(at_once=False)

    if TYPE_CHECKING:

        def pin(self) -> Pin[Model]: ...

    @property
    def version(self) -> Version:
        """The version that is live. A request reads its own from its pin."""
        return self._live().version

    def reload(self, *, force: bool = False) -> bool:
        """Load the file if it has changed, and return whether it went live. `status()` says why it did not.

        `force` also tries a file that failed or was rolled back, and has not changed since.
        """
        with self._swapping():
            current = self._live()
            self._choose(current, force=force)
            return self._current not in (current, None)

    def rollback(self) -> Version:
        """Go back to the previous version, and stay there until the file changes again. Raises if it cannot."""
        with self._swapping():
            current = self._live()
            if (previous := self._history.previous) is None:
                raise FailedPreconditionError(f"{self.path} has no previous version to roll back to")
            version, kept = previous
            newest = next(self._sources.newest_first())
            try:
                with Yielding(), self._trying(kept.open(self._options), version.number, version.folder) as candidate:
                    if candidate.version.content_id != version.content_id:
                        raise DataLossError(f"{version} of {self.path} was overwritten")
                    candidate.build(self._load, self._check, current)
                    with FORK_GATE:
                        self._publish(candidate, rolled_back=True)
                        newest.judged, newest.failure = False, None
                        newest.declined = current.version.content_id, newest.snapshot.writes()
            except Exception as error:
                self._failure = self._report(describe(error), f"cannot roll back to {version}")
                raise
            return version

    async def areload(self, *, force: bool = False) -> bool:
        """`reload`, in another thread."""
        return await _in_thread(lambda: self.reload(force=force))

    async def arollback(self) -> Version:
        """`rollback`, in another thread."""
        return await _in_thread(self.rollback)

    def status(self) -> dict[str, Any]:
        """Return what is live, what was, and what last failed, ready for JSON. It never waits for a reload."""
        current, history, failure = self._current, self._history, self._failure or self._sources.failure()
        return {
            "path": self.path,
            **history.report(current),
            "failure": failure and dict(failure),
            "watch": self._watcher and self._interval,
        }

    def stats(self) -> dict[str, Any]:
        """Return figures for monitoring. Runs are those of every version's Sessions, since it went live."""
        current = self._current
        version = current.version if current else None
        return {
            "version": version and (version.number if version.folder is None else version.folder),
            "content_id": version and version.content_id,
            "swaps": self._swaps,
            "failed_swaps": self._failed_swaps,
            "failing": bool(self._failure or self._sources.failure()),
            **self._counts.report(),
            **(current.bytes_held() if current else {"shared_bytes": 0, "private_bytes": 0}),
        }

    def close(self) -> None:
        """Stop watching, and let go of every version. Requests in progress keep theirs until they end."""
        self._close(wait=True)

    def __enter__(self) -> Live[Model]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._current is not None:
            self._close(wait=False)

    def __reduce__(self) -> Any:
        raise TypeError(f"a Live belongs to its process. Make another from the path {self.path!r}.")

    def __repr__(self) -> str:
        return f"<mmrt.Live {self.path!r}, {self._current.version if self._current else 'closed'}>"

    def _live(self) -> Loaded:
        if (current := self._current) is None:
            raise self._is_closed()
        return current

    def _is_closed(self) -> FailedPreconditionError:
        return FailedPreconditionError(f"the Live of {self.path} is closed")

    @contextmanager
    def _swapping(self) -> Iterator[None]:
        if self._swapper == threading.get_ident():
            raise FailedPreconditionError(f"{self.path} cannot be swapped from inside its own load, check or close")
        with self._lock:
            self._swapper = threading.get_ident()
            try:
                yield
            finally:
                self._swapper = None

    def _load_first(self) -> None:
        deadline = time.monotonic() + _FIRST_LOAD * self._settle
        errors: list[BaseException] = []
        try:
            with self._swapping():
                while self._current is None:
                    errors.clear()
                    self._choose(None, force=True, errors=errors)
                    if self._current is None:
                        unsettled = [str(error) for error in errors if isinstance(error, UnsettledError)]
                        if not unsettled:
                            raise errors[0]
                        if time.monotonic() > deadline:
                            raise FailedPreconditionError(unsettled[0])
                        time.sleep(self._settle / 10)
            for reason in map(describe, errors):
                self._report(reason, _CANNOT_LOAD)
        finally:
            errors.clear()  # whose tracebacks lead back here, and hold what failed to load

    def _choose(
        self, current: Loaded | None, *, force: bool, patient: bool = True, errors: list[BaseException] | None = None
    ) -> float | None:
        """Put the newest good source live. Unless `patient`, return the seconds to go, if one has yet to settle."""
        for source in self._sources.newest_first():
            off_file = current is not None and current.is_off_its_file()
            if force:
                source.declined = source.judged = None
            if source.judged != off_file:
                wait = source.snapshot.until_quiet(self._settle if source.snapshot.is_unchecked else _TICK)
                if wait > _TICK and not patient:
                    return wait
                time.sleep(wait)
                try:
                    self._advance(source, current)
                    source.judged = off_file and self._current is current
                except (Exception, SystemExit) as error:
                    self._refuse(source, error)
                    source.judged = None if isinstance(error, UnsettledError) else off_file
                    if errors is not None:
                        errors.append(error)
            if source.hides_older(current):
                if source.failure is None and not self._history.rolled_back:
                    self._sources.forget_older(source)
                break
        return None

    def _advance(self, source: Source, current: Loaded | None) -> None:
        """Put a source's files live, unless they already are or were declined."""
        snapshot = source.snapshot
        if current is not None or snapshot.is_unchecked:
            quiet = self._settle * (_HOLES if snapshot.has_holes() else 1) if snapshot.is_unchecked else 0
            snapshot.require_settled(quiet)
            snapshot.require_whole_folder()
        try:
            with (
                nullcontext() if current is None else Yielding(),
                self._trying(source.open(), self._history.highest + 1, source.folder) as candidate,
            ):
                self._consider(candidate, source, current)
        except (Exception, SystemExit):
            if current is not None or snapshot.is_outdated():
                snapshot.require_settled()
            raise

    def _consider(self, candidate: Loaded, source: Source, current: Loaded | None) -> None:
        package, snapshot = candidate.package, source.snapshot
        content = candidate.version.content_id, snapshot.writes()
        if content == source.declined:
            return
        is_same = current is not None and current.version.number == candidate.version.number
        if current and is_same and not (self._history.rolled_back or current.is_off_its_file()):
            self._failure = source.failure = source.declined = None
            return
        missing = snapshot.missing()
        if missing and current and current.package.has_checksums and not package.has_checksums:
            raise NotFoundError(f"{package.path} has no {missing[0]} yet. Is its upload complete?")
        try:
            candidate.build(self._load, self._check, current, lacks_a_file=bool(missing))
        except (Exception, SystemExit):
            source.declined = content
            raise
        if current is not None or snapshot.is_unchecked:
            snapshot.require_settled()
        source.declined = source.failure = None
        self._publish(candidate, rolled_back=False)

    @contextmanager
    def _trying(self, package: Package, number: int, folder: int | None) -> Iterator[Loaded]:
        """Give a verified candidate, and tear it down afterwards unless it went live."""
        try:
            content_id, current = identify(package), self._current
            if current is not None and (current.version.content_id, current.version.folder) == (content_id, folder):
                number = current.version.number
            self._candidate = Loaded(package, number, content_id, folder)
        except BaseException:
            package.close()
            raise
        try:
            yield self._candidate
        finally:
            candidate, self._candidate = self._candidate, None
            if candidate is not None:
                candidate.discard()

    def _publish(self, candidate: Loaded, *, rolled_back: bool) -> None:
        old, before = self._current, self._history
        history = before.after(old, candidate, rolled_back=rolled_back)
        for model in candidate.models():
            model.counts.parent = self._counts
        with FORK_GATE, self._switch:
            if self._closed:
                raise self._is_closed()
            # In one statement with no call, so that not even a Ctrl-C comes between them.
            self._current, self._candidate, self._history, self._failure = candidate, old, history, None
        del before  # only now, as closing the last descriptor of a deleted file is slow
        is_back = old is not None and old.version.number == candidate.version.number
        self._swaps += old is not None and not is_back
        event = "was rolled back to" if rolled_back else "is back on its file" if is_back else "is live"
        log.info("%s: %s %s", printable(self.path), candidate.version, event)

    def _refuse(self, source: Source, error: BaseException) -> None:
        """A failure that may pass by itself, or that is met at every look, is reported only when it is new."""
        is_incomplete = isinstance(error, UnsettledError) or not source.snapshot.has_model
        reason = describe(error)
        is_known = source.failure is not None and source.failure["error"] == reason
        if not (is_known and (is_incomplete or self._is_remote)):
            source.failure, self._failure = self._report(reason, _CANNOT_LOAD), None
            self._failed_swaps += not is_incomplete

    def _report(self, reason: str, action: str) -> dict[str, Any]:
        if (current := self._current) is not None:
            log.warning("%s: %s, so %s stays: %s", printable(self.path), action, current.version, reason)
        return {"error": reason, "at": now()}

    def _watch(self, *, at_once: bool) -> None:
        self._watcher = (
            Watch(self._has_changed, self._poll, self._interval, at_once=at_once) if self._interval else None
        )

    def _has_changed(self) -> bool:
        return (current := self._current) is not None and self._sources.have_changed(current)

    def _poll(self) -> float | None:
        with self._swapping():
            return None if (current := self._current) is None else self._choose(current, force=False, patient=False)

    def _close(self, *, wait: bool) -> None:
        with FORK_GATE, self._switch:
            current, watcher, before = self._current, self._watcher, self._history
            self._current, self._watcher, self._history, self._closed = None, None, before.ended(current), True
        if watcher is not None:
            watcher.stop(wait=wait)
        if current is not None:
            current.discard()

    def _after_fork(self, *, watch: bool) -> None:
        self._watcher = None
        if self._swapper == threading.get_ident():
            return
        self._lock, self._swapper = Lock(), None
        candidate, self._candidate = self._candidate, None
        if candidate is not None and candidate.retire():
            candidate.release()
        if watch and self._current is not None:
            self._watch(at_once=True)


def _seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InvalidArgumentError(f"{name} is a number of seconds, not {value!r}")
    return float(value)


def _without_secrets(url: str) -> str:
    from mmrt.staging.urls import without_secrets  # needed only for a URL

    return without_secrets(url)


async def _in_thread(function: Callable[[], Model]) -> Model:
    import asyncio  # slow to import, and there already for any caller that awaits

    return await asyncio.to_thread(function)


def _after_fork() -> None:
    drop_pins_of_other_threads()
    lives = list(_lives)
    # A child of `load` or `check` that watched would call those again, and so on without end.
    is_loading = any(live._swapper == threading.get_ident() for live in lives)
    for live in lives:
        live._after_fork(watch=not is_loading)


@atexit.register
def _stop_watching() -> None:
    """Some libraries abort if Python exits under a thread that is inside them."""
    watches = [watch for live in list(_lives) if (watch := live._watcher) is not None]
    for wait in (False, True):  # so that no load begins while another is waited for
        for watch in watches:
            watch.stop(wait=wait)


os.register_at_fork(after_in_child=_after_fork)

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
from mmrt.runtime.session import Session
from mmrt.serving._pins import Pin, Slot, drop_pins_of_other_threads
from mmrt.serving._yielding import Yielding
from mmrt.serving.history import History, now
from mmrt.serving.snapshot import FileSnapshot, UnsettledError
from mmrt.serving.versions import Loaded, Version, describe, identify, log
from mmrt.serving.watcher import Watcher
from mmrt.storage.package import Package
from mmrt.text import printable

Model = TypeVar("Model")

_DEFAULT_INTERVAL = 1.0
_TICK = 0.011  # two writes within one tick of the kernel's clock leave the same timestatuses
_HOLES = 10  # how many times longer a file with unwritten parts takes to settle
_FIRST_LOAD = 12  # how many times `settle` the first load waits for a writer

_lives: weakref.WeakSet[Live[Any]] = weakref.WeakSet()


class Live(Slot, Generic[Model]):
    """Holds the model that `load` builds from the package at `path`, and swaps it for each good new version.

    `check` warms and vets a model before it serves, and refuses it by raising or by returning False. `watch` is the
    seconds between looks at the file, or True for one. A format without checksums is loaded only once it has not
    changed for `settle` seconds. `options` go to `mmrt.open`.
    """

    _current: Loaded | None
    _watcher: Watcher | None = None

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
        self._source = str(path) if self._is_remote else formats.absolute(path)
        super().__init__(_without_secrets(self._source) if self._is_remote else self._source)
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
        self._failure: dict[str, Any] | None = None
        self._snapshot = FileSnapshot(self._source, options)
        self._judged: bool | None = None  # if the snapshot's files were judged, whether the model was then off its file
        self._declined: tuple[str, object] | None = None  # the content that failed or was rolled back, and its writes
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
            off_file = current.is_off_its_file()
            if not self._snapshot.holds():
                self._snapshot, self._judged = FileSnapshot(self._source, self._options), None
            if force:
                self._declined = None
            elif self._judged == off_file:
                return False
            swapped = False
            try:
                swapped = self._advance(current)
            except UnsettledError as error:
                self._fail(error, repeat=False)
                return False
            except (Exception, SystemExit) as error:
                self._fail(error, repeat=not self._is_remote)
            self._judged = off_file and not swapped
            return swapped

    def rollback(self) -> Version:
        """Go back to the previous version, and stay there until the file changes again. Raises if it cannot."""
        with self._swapping():
            current = self._live()
            if (previous := self._history.previous) is None:
                raise FailedPreconditionError(f"{self.path} has no previous version to roll back to")
            version, kept = previous
            snapshot = FileSnapshot(self._source, self._options)
            try:
                with self._trying(kept.open(self._options), version.number) as candidate:
                    if candidate.version.content_id != version.content_id:
                        raise DataLossError(f"{version} of {self.path} was overwritten")
                    candidate.build(self._load, self._check)
                    with FORK_GATE:
                        self._publish(candidate, rolled_back=True)
                        self._snapshot, self._judged = snapshot, False
                        self._declined = current.version.content_id, snapshot.writes()
            except Exception as error:
                self._fail(error, action=f"cannot roll back to {version}")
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
        current, history, failure = self._current, self._history, self._failure
        return {
            "path": self.path,
            **history.report(current),
            "failure": failure and dict(failure),
            "watch": self._watcher and self._interval,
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
        with self._swapping():
            while self._current is None:
                try:
                    self._advance(None)
                except UnsettledError as error:
                    if time.monotonic() > deadline:
                        raise FailedPreconditionError(str(error)) from None
                    time.sleep(self._settle / 10)
                    if not self._snapshot.holds():
                        self._snapshot = FileSnapshot(self._source, self._options)
            self._judged = False

    def _advance(self, current: Loaded | None) -> bool:
        """Put the snapshoted files live, unless they already are or were declined."""
        self._snapshot.await_quiet(_TICK)
        if current is not None:
            self._snapshot.require_settled()
        try:
            with self._trying(formats.open(self._source, **self._options), self._history.highest + 1) as candidate:
                return self._consider(candidate, current)
        except (Exception, SystemExit):
            if current is not None or self._snapshot.is_outdated():
                self._snapshot.require_settled()
            raise

    def _consider(self, candidate: Loaded, current: Loaded | None) -> bool:
        content = candidate.version.content_id, self._snapshot.writes()
        if content == self._declined:
            return False
        if (
            current
            and current.version.content_id == content[0]
            and not (self._history.rolled_back or current.is_off_its_file())
        ):
            self._failure = self._declined = None
            return False
        package = candidate.package
        if current and current.package.has_checksums and not package.has_checksums and self._snapshot.missing():
            raise NotFoundError(f"{package.path} has no {self._snapshot.missing()[0]} yet. Is its upload complete?")
        checked = package.has_checksums and len(package.files) == 1  # none says that several files belong together
        if not checked:
            self._snapshot.await_quiet(self._settle)
            self._snapshot.require_settled(self._settle * (_HOLES if self._snapshot.has_holes() else 1))
        try:
            candidate.build(self._load, self._check)
        except (Exception, SystemExit):
            self._declined = content
            raise
        if current is not None or not checked:
            self._snapshot.require_settled()
        self._declined = None
        self._publish(candidate, rolled_back=False)
        return True

    @contextmanager
    def _trying(self, package: Package, number: int) -> Iterator[Loaded]:
        """Give a verified candidate, and tear it down afterwards unless it went live."""
        try:
            content_id, current = identify(package), self._current
            if current is not None and current.version.content_id == content_id:
                number = current.version.number
            self._candidate = Loaded(package, number, content_id)
        except BaseException:
            package.close()
            raise
        try:
            with nullcontext() if current is None else Yielding():
                yield self._candidate
        finally:
            candidate, self._candidate = self._candidate, None
            if candidate is not None:
                candidate.discard()

    def _publish(self, candidate: Loaded, *, rolled_back: bool) -> None:
        old, before = self._current, self._history
        history = before.after(old, candidate, rolled_back=rolled_back)
        with FORK_GATE, self._switch:
            if self._closed:
                raise self._is_closed()
            # In one statement with no call, so that not even a Ctrl-C comes between them.
            self._current, self._candidate, self._history, self._failure = candidate, old, history, None
        del before  # only now, as closing the last descriptor of a deleted file is slow
        is_back = old is not None and old.version.number == candidate.version.number
        event = "was rolled back to" if rolled_back else "is back on its file" if is_back else "is live"
        log.info("%s: %s %s", printable(self.path), candidate.version, event)

    def _fail(self, error: BaseException, *, action: str = "cannot load a new version", repeat: bool = True) -> None:
        current, reason = self._current, describe(error)
        if current is not None and (repeat or self._failure is None or self._failure["error"] != reason):
            self._failure = {"error": reason, "at": now()}
            log.warning("%s: %s, so %s stays: %s", printable(self.path), action, current.version, reason)

    def _watch(self, *, at_once: bool) -> None:
        self._watcher = Watcher(self._poll, self._interval, at_once=at_once) if self._interval else None

    def _poll(self) -> None:
        try:
            self.reload()
        except Exception as error:
            self._fail(error, repeat=False)

    def _close(self, *, wait: bool) -> None:
        with FORK_GATE, self._switch:
            current, watcher, before = self._current, self._watcher, self._history
            self._current, self._watcher, self._history, self._closed = None, None, before.ended(current), True
        if watcher is not None:
            watcher.stop(wait=wait)
        if current is not None:
            current.discard()

    def _after_fork(self) -> None:
        self._watcher = None
        if self._swapper == threading.get_ident():
            return  # forked by `load` or `check`, which watching would call again, and so on without end
        self._lock, self._swapper = Lock(), None
        candidate, self._candidate = self._candidate, None
        if candidate is not None and candidate.retire():
            candidate.release()
        if self._current is not None:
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
    for live in list(_lives):
        live._after_fork()


@atexit.register
def _stop_watching() -> None:
    """Some libraries abort if Python exits under a thread that is inside them."""
    for live in list(_lives):
        if live._watcher is not None:
            live._watcher.stop()


os.register_at_fork(after_in_child=_after_fork)

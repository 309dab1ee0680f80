"""The one thread that looks at files for every Live in the process, and those that load what it finds.

A loader runs only while there is something to load. Another joins it only if a slow load keeps others waiting.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from mmrt._core import Lock
from mmrt.serving.versions import describe, log

_PATIENCE = 2.0  # seconds that `stop` gives a load in progress
_SLOW = 0.25  # seconds, times the number of loaders, for which the latest load must have run before another one starts
_EARLY = 0.25  # the part of its interval by which a look may come early, so that many share one waking


class Watch:
    """Calls `look`, which must be quick, every `interval` seconds. When that returns true, another thread calls `load`.

    `load` may return the seconds after which to look again. Both are methods, whose object this does not keep alive.
    A forked child watches nothing until it makes its own Watches.
    """

    def __init__(
        self,
        look: Callable[[], bool | None],
        load: Callable[[], float | None] | None,
        interval: float,
        *,
        at_once: bool,
    ) -> None:
        self._look, self._load = weakref.WeakMethod(look), None if load is None else weakref.WeakMethod(load)
        self.interval, self.due = interval, time.monotonic() + (0 if at_once else interval)
        self.is_busy = False  # its load is waiting or running
        self.loader: threading.Thread | None = None
        self._watcher = _watcher
        self._watcher.add(self)

    def stop(self, *, wait: bool = True) -> None:
        self._watcher.remove(self)
        deadline = time.monotonic() + _PATIENCE
        while wait and self.loader not in (None, threading.current_thread()) and time.monotonic() < deadline:
            time.sleep(0.001)

    def look(self) -> bool:
        self.due = time.monotonic() + self.interval
        if (look := self._look()) is None:
            self.stop(wait=False)
            return False
        try:
            return bool(look())
        except Exception as error:  # which must not end the watching of the others
            log.warning("watching failed: %s", describe(error))
            return False

    def load(self) -> None:
        load = None if self._load is None else self._load()
        if load is not None and (again := load()) is not None:
            self.due = min(self.due, time.monotonic() + again)


class _Watcher:
    def __init__(self) -> None:
        self._lock = Lock(reentrant=True)  # as the collector may drop a Live in any thread
        self._watches: set[Watch] = set()
        self._is_running = False
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._waiting: deque[Watch] = deque()
        self._loaders: list[threading.Thread] = []  # oldest first
        self._last_load = 0.0  # when it began

    def add(self, watch: Watch) -> None:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="mmrt-watcher", daemon=True).start()
                self._is_running = True
            self._watches.add(watch)
        self._wake.put(None)

    def remove(self, watch: Watch) -> None:
        self._watches.discard(watch)
        self._wake.put(None)

    def _run(self) -> None:
        while watches := self._watches_or_end():
            now = time.monotonic()
            for watch in watches:
                if not watch.is_busy and watch.due - _EARLY * watch.interval <= now and watch.look():
                    watch.is_busy = True
                    self._waiting.append(watch)
            times = [watch.due for watch in watches if not watch.is_busy]
            if self._waiting:
                self._add_loader_if_needed()
                times.append(time.monotonic() + _SLOW / 2)
            with suppress(Empty):
                pause = min(times, default=now + 60) - time.monotonic()
                self._wake.get(timeout=min(max(pause, 0), threading.TIMEOUT_MAX))

    def _watches_or_end(self) -> list[Watch]:
        with self._lock:
            while not self._wake.empty():
                self._wake.get()
            watches = list(self._watches)
            self._is_running = bool(watches)
            return watches

    def _add_loader_if_needed(self) -> None:
        with self._lock, suppress(RuntimeError):  # there are no threads left, so it is tried again soon
            if time.monotonic() - self._last_load >= _SLOW * len(self._loaders):
                loader = threading.Thread(target=self._load_all, name="mmrt-loader", daemon=True)
                loader.start()
                self._loaders.append(loader)
                self._last_load = time.monotonic()

    def _load_all(self) -> None:
        while (watch := self._next_or_end()) is not None:
            try:
                if watch in self._watches:
                    watch.load()
            except BaseException as error:
                log.warning("loading failed: %s", describe(error))
            watch.is_busy, watch.loader = False, None
            self._wake.put(None)

    def _next_or_end(self) -> Watch | None:
        """A loader that was slow leaves the rest to the one that was added for them."""
        own = threading.current_thread()
        with self._lock:
            if not self._waiting or own is not self._loaders[-1] or self is not _watcher:
                self._loaders.remove(own)
                return None
            watch = self._waiting.popleft()
            watch.loader, self._last_load = own, time.monotonic()
            return watch


def _start_afresh() -> None:
    global _watcher
    _watcher = _Watcher()


_watcher = _Watcher()
os.register_at_fork(after_in_child=_start_afresh)

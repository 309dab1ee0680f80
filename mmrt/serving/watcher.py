"""Watcher: a thread that polls on behalf of an object, and does not keep it or the process alive."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

_PATIENCE = 2.0  # seconds that `stop` gives a poll in progress


class Watcher:
    def __init__(self, poll: Callable[[], Any], interval: float, *, at_once: bool) -> None:
        self._poll, self._stopped = weakref.WeakMethod(poll), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(interval, at_once), name="mmrt-watcher", daemon=True)
        self._thread.start()

    def stop(self, *, wait: bool = True) -> None:
        self._stopped.set()
        if wait and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)

    def _run(self, interval: float, at_once: bool) -> None:
        while not self._stopped.wait(0 if at_once else interval) and (poll := self._poll()) is not None:
            poll()
            at_once, poll = False, None

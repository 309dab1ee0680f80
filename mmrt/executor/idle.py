"""The thread that gives back what idle Sessions hold. It runs only while one of them holds much."""

from __future__ import annotations

import os
import time
from _thread import start_new_thread
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import ref

from mmrt._ceiling import trim_heap
from mmrt._core import FORK_GATE, Lock

if TYPE_CHECKING:
    from mmrt.executor._executor import Runtime

_PERIOD = 1.0  # seconds. Memory that no run needed for one whole period goes back

_watched: set[ref[Runtime]] = set()
_lock = Lock(reentrant=True)  # a signal handler may run a Session
_is_running = False


def watch(runtime: Runtime) -> bool:
    """Call `runtime.release_idle` each period, until it holds little or is gone. Return False if no thread can."""
    global _is_running
    with FORK_GATE, _lock, suppress(RuntimeError):
        _watched.add(ref(runtime))
        if not _is_running:
            start_new_thread(_serve, ())
            _is_running = True
    return _is_running


def _serve() -> None:
    while True:
        time.sleep(_PERIOD)
        with FORK_GATE, _lock:
            if not _visit():
                break
    trim_heap()


def _visit() -> bool:
    global _is_running
    for reference in list(_watched):
        if (runtime := reference()) is None or not runtime.release_idle():
            _watched.discard(reference)
    _is_running = bool(_watched)
    return _is_running


def _forget_thread() -> None:
    global _is_running
    _is_running = False


os.register_at_fork(after_in_child=_forget_thread)

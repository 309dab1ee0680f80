"""The thread that gives back what idle Sessions hold. It runs only while one of them holds much."""

from __future__ import annotations

import os
import time
from _thread import allocate_lock, start_new_thread
from typing import TYPE_CHECKING
from weakref import ref

from mmrt._core import FORK_GATE
from mmrt.runtime._ceiling import trim_heap

if TYPE_CHECKING:
    from mmrt.runtime._native import Runtime

_PERIOD = 1.0  # seconds. Memory that no run needed for one whole period goes back

_watched: set[ref[Runtime]] = set()
_running = allocate_lock()  # held by the thread


def watch(runtime: Runtime) -> bool:
    """Call `runtime.release_idle` each period, until it holds little or is gone. Return False if no thread can."""
    _watched.add(ref(runtime))
    try:
        if not _running.locked():
            start_new_thread(_serve, ())
    except RuntimeError:
        return False
    return True


def _serve() -> None:
    while _watched and _running.acquire(blocking=False):
        try:
            time.sleep(_PERIOD)
            with FORK_GATE:
                _visit()
        finally:
            _running.release()


def _visit() -> None:
    for reference in list(_watched):
        _watched.discard(reference)  # first, so that a run which ends meanwhile puts it back
        if (runtime := reference()) is not None and runtime.release_idle():
            _watched.add(reference)
    if not _watched:
        trim_heap()


def _forget_thread() -> None:
    global _running
    _running = allocate_lock()


os.register_at_fork(after_in_child=_forget_thread)

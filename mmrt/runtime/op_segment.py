"""OpSegment: kernels and their state, kept for as long as their session is held."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mmrt._core import FORK_GATE, Lock
from mmrt.errors import NotFoundError

Kernel = TypeVar("Kernel")


class _Held:
    __slots__ = ("holds", "kernels")

    def __init__(self) -> None:
        self.holds = 0
        self.kernels: dict[Hashable, Any] = {}


class OpSegment:
    """Maps a session's handle and a node to that node's kernel. Any number of threads may use it."""

    def __init__(self) -> None:
        self._lock = Lock(reentrant=True)  # because the garbage collector may drop a hold at any point
        self._sessions: dict[Hashable, _Held] = {}

    def add_hold(self, handle: Hashable) -> None:
        """Keep the kernels of the session `handle` until a matching `remove_hold`."""
        fresh = _Held()
        with FORK_GATE, self._lock:
            self._sessions.setdefault(handle, fresh).holds += 1

    def remove_hold(self, handle: Hashable) -> None:
        """Drop a hold, and with the last one the session's kernels. An unknown handle is ignored."""
        with FORK_GATE, self._lock:
            session = self._sessions.get(handle)
            if session is None:
                return
            session.holds -= 1
            if session.holds:
                return
            del self._sessions[handle]
        session.kernels.clear()  # outside the lock: a kernel's finaliser may be slow, or may use this segment

    @contextmanager
    def hold(self, handle: Hashable) -> Iterator[OpSegment]:
        self.add_hold(handle)
        try:
            yield self
        finally:
            self.remove_hold(handle)

    def find_or_create(self, handle: Hashable, node: Hashable, create: Callable[[], Kernel]) -> Kernel:
        """Return the kernel of `node`, calling `create()` if there is none.

        Racing callers may each create one, and all get the first to be stored. A failure is not remembered.
        """
        with FORK_GATE, self._lock:
            session = self._sessions.get(handle)
            if session is None:
                raise NotFoundError(f"session {handle!r} is not held. Call add_hold first.")
            if node in session.kernels:
                return session.kernels[node]  # type: ignore[no-any-return]
        # Built outside the lock: a kernel's constructor may be slow, or may look up another kernel.
        kernel = create()
        with FORK_GATE, self._lock:
            if self._sessions.get(handle) is session:  # and not a new session under the same handle
                return session.kernels.setdefault(node, kernel)  # type: ignore[no-any-return]
        del kernel  # or the traceback would keep it
        raise NotFoundError(f"session {handle!r} lost its last hold while the kernel of {node!r} was being created")

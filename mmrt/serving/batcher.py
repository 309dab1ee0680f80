"""Batcher: joins the calls that arrive while a run is in progress into the next run.

A caller's thread runs only its own request, and only when nothing else is running. Every other run is on the Batcher's
thread, so that whatever interrupts one caller harms no other.
"""

from __future__ import annotations

import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from mmrt._core import Lock
from mmrt.errors import InvalidArgumentError, ResourceExhaustedError
from mmrt.executor._executor import LATENCY_BOUNDS, Histogram
from mmrt.serving.rows import Nest, joined, of_arguments, of_result
from mmrt.serving.versions import log
from mmrt.text import printable

Result = TypeVar("Result")

_LINGER = 1.0  # seconds for which the thread waits for more work before it ends
# After a joined run, the thread pauses for this share of its time, up to so many seconds. Tuned on MiniLM, 32 callers.
_PAUSE_SHARE, _LONGEST_PAUSE = 0.02, 0.0002
_MOST_FORMS = 256  # of results, that are remembered

_batchers: weakref.WeakSet[Batcher[Any]] = weakref.WeakSet()


class _Request:
    """One call's arguments and, once `wake` has been called, its result or its error."""

    __slots__ = ("args", "error", "is_wanted", "kind", "kwargs", "nest", "result", "since", "wake")

    kind: Hashable
    result: Any
    since: float
    wake: Callable[[], None]

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.nest = args, kwargs, of_arguments(args, kwargs)
        self.error: BaseException | None = None
        self.is_wanted = True

    def outcome(self) -> Any:
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None  # whose traceback leads back here


class Batcher(Generic[Result]):
    """Wraps `function`, whose arguments and results have a batch axis, and whose rows do not depend on one another.

    Call it as you would `function`, from any thread, or await `acall`. One run goes on at a time, of up to `max_batch`
    rows, and a lone request starts at once. A call raises ResourceExhaustedError if `max_queue` are waiting.
    """

    def __init__(self, function: Callable[..., Result], max_batch: int = 32, *, max_queue: int = 1024) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InvalidArgumentError(f"a Batcher needs a plain function that returns its result, not {function!r}")
        for name, value in (("max_batch", max_batch), ("max_queue", max_queue)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise InvalidArgumentError(f"{name} must be a whole number of at least 1, not {value!r}")
        self.function, self.max_batch, self.max_queue = function, int(max_batch), int(max_queue)
        self._name = printable(getattr(function, "__qualname__", type(function).__name__))
        self._caller: int | None = None  # the thread that is running its own request, or is about to
        self._server: int | None = None  # the Batcher's thread, while it has requests in hand
        self._gives_rows = False  # whether the last lone result had a row for each of its request's
        self._rows_seen: dict[Hashable, set[int]] = {}  # for each form of result, up to two batch sizes that gave it
        self._has_warned = False
        self._requests = self._errors = self._rejected = 0
        self._sizes = Histogram([*(1 << power for power in range((self.max_batch - 1).bit_length())), self.max_batch])
        self._waits = Histogram(LATENCY_BOUNDS)
        self._start_afresh()
        _batchers.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        if threading.get_ident() in (self._caller, self._server):  # from inside `function`, which would wait for itself
            return self.function(*args, **kwargs)
        try:
            for part in self._parts(request := self._admit(args, kwargs)):
                self._answer(part)
            return request.outcome()  # type: ignore[no-any-return]
        except Exception:
            self._errors += 1
            raise

    async def acall(self, /, *args: Any, **kwargs: Any) -> Result:
        """As a call, but `function` runs in another thread. A request that is cancelled before its run is dropped."""
        if threading.get_ident() in (self._caller, self._server):
            return self.function(*args, **kwargs)
        try:
            for part in self._parts(request := self._admit(args, kwargs)):
                await self._await_answer(part)
            return request.outcome()  # type: ignore[no-any-return]
        except Exception:
            self._errors += 1
            raise

    def stats(self) -> dict[str, Any]:
        """Return, ready for JSON, the numbers of requests and of runs, the runs' sizes, and the waits before them."""
        return {
            "requests": self._requests,
            "errors": self._errors,
            "rejected": self._rejected,
            "waiting": len(self._waiting),
            "batches": self._sizes.count,
            "rows": int(self._sizes.total),
            "batch_sizes": self._sizes.buckets(),
            "waits": self._waits.count,
            "wait_seconds": self._waits.total,
            "wait_latency": self._waits.buckets(),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _again, (self.function, self.max_batch, self.max_queue)

    def __repr__(self) -> str:
        return f"<mmrt.Batcher of {self._name}, up to {self.max_batch} rows>"

    def _start_afresh(self) -> None:
        self._lock = Lock(reentrant=True)  # for the queue and the thread. A signal handler may call the Batcher
        self._turn = Lock(reentrant=True)  # for a run
        self._waiting: dict[_Request, None] = {}  # oldest first
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    # What a caller's thread does.

    def _admit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Request:
        self._requests += 1
        request = _Request(args, kwargs)
        if not request.nest.batched:
            raise InvalidArgumentError(
                f"no argument of {self._name} has a batch axis. Give an array or a list, such as x[None] or [x]."
            )
        return request

    def _parts(self, request: _Request) -> Iterator[_Request]:
        """Give what must be run, in turn, to answer it: its pieces if it is too large, and if that fails, itself."""
        if request.nest.rows > self.max_batch:
            results: list[Nest] = []
            for start in range(0, request.nest.rows, self.max_batch):
                yield (piece := _Request(*request.nest.part(start, start + self.max_batch)))
                if piece.error is not None and self._gives_rows:
                    request.error, piece.error = piece.error, None
                    return
                result = of_result(piece.result, piece.nest.rows) if piece.error is None else None
                if result is None or (results and result.kind() != results[0].kind()):
                    break
                results.append(result)
            else:
                with suppress(TypeError):  # a kind of mapping that cannot be made from a dict
                    request.result = joined(results)
                    return
        yield request

    def _answer(self, request: _Request) -> None:
        own = threading.get_ident()
        if self._caller is None and self._server is None and not self._waiting:
            try:
                self._caller = own
                with self._turn:
                    self._waits.add(0)
                    return self._run_alone(request, Exception)
            finally:
                self._caller = None
        done: SimpleQueue[None] = SimpleQueue()
        try:
            self._enqueue(request, lambda: done.put(None))
            done.get()
        finally:
            request.is_wanted = False
            self._waiting.pop(request, None)

    async def _await_answer(self, request: _Request) -> None:
        import asyncio  # slow to import, and there already for any caller that awaits

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        try:
            self._enqueue(request, wake)
            await done.wait()
        finally:
            request.is_wanted = False
            self._waiting.pop(request, None)

    def _enqueue(self, request: _Request, wake: Callable[[], None]) -> None:
        request.kind = request.nest.kind() if request.nest.rows else None
        request.wake, request.since = wake, time.perf_counter()
        with self._lock:
            if len(self._waiting) >= self.max_queue:
                self._rejected += 1
                raise ResourceExhaustedError(f"{self.max_queue} requests are waiting for {self._name} already")
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="mmrt-batcher", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise ResourceExhaustedError(f"cannot start a thread to run {self._name}: {error}") from None
                self._thread = thread
            self._waiting[request] = None
            self._wake.put(None)

    # What the Batcher's thread does.

    def _serve(self) -> None:
        while self._await_work():
            with self._turn:
                self._server = threading.get_ident()
                self._serve_batch()
                self._server = None

    def _serve_batch(self) -> None:
        batch, began = self._next_batch(), time.perf_counter()
        self._run(batch)
        if len(batch) > 1:
            self._let_callers_return(len(batch), min((time.perf_counter() - began) * _PAUSE_SHARE, _LONGEST_PAUSE))

    def _let_callers_return(self, answered: int, pause: float) -> None:
        """Pause while requests keep coming, until there is one for each that was answered, or a full batch.

        Callers that were just woken would take the CPUs from the next run, and miss it with their next requests.
        """
        earlier, count = -1, len(self._waiting)
        enough = min(count + answered, self.max_batch)
        while earlier < count < enough:
            time.sleep(pause)
            earlier, count = count, len(self._waiting)

    def _await_work(self) -> bool:
        """Return False if none comes, and the thread is to end."""
        with suppress(Empty):
            while not (self._waiting and self._wake.empty()):
                self._wake.get(timeout=_LINGER)
        with self._lock:
            if not self._waiting:
                self._thread = None
                return False
            return True

    def _next_batch(self) -> list[_Request]:
        """Take the oldest request, and those of its kind that fit beside it."""
        batch: list[_Request] = []
        room, now = self.max_batch, time.perf_counter()
        for request in list(self._waiting):
            if not batch or (request.kind == batch[0].kind and request.nest.rows <= room):
                self._waiting.pop(request, None)
                self._waits.add(now - request.since)
                batch.append(request)
                room -= request.nest.rows
                if room <= 0 or request.kind is None or not self._gives_rows:
                    break
        return batch

    def _run(self, batch: list[_Request]) -> None:
        """Answer each. A batch that fails is halved, until the request that is to blame runs alone."""
        batch = [request for request in batch if request.is_wanted]
        if len(batch) == 1:
            self._run_alone(batch[0], BaseException)
        elif batch and not (self._gives_rows and self._run_together(batch)):
            self._run(batch[: len(batch) // 2])
            self._run(batch[len(batch) // 2 :])
            return
        for request in batch:
            request.wake()

    def _run_together(self, batch: list[_Request]) -> bool:
        """Give each request its rows. Return False if the run fails, or if its result may not be one of rows."""
        rows, start = sum(request.nest.rows for request in batch), 0
        try:
            self._sizes.add(rows)
            args, kwargs = joined([request.nest for request in batch])
            result = of_result(self.function(*args, **kwargs), rows)
            # An axis may be as long as the batch by chance, unless it has also followed another size.
            if result is None or self._rows_seen.get(result.form, set()) <= {rows}:
                return False
            self._note(result.form, rows)
            for request in batch:
                request.result = result.part(start, start + request.nest.rows)
                start += request.nest.rows
        except BaseException:
            return False
        return True

    # What either does, in its turn.

    def _run_alone(self, request: _Request, caught: type[BaseException]) -> None:
        """The function gets the caller's own arguments, and the caller its own result."""
        self._sizes.add(rows := request.nest.rows)
        try:
            request.result = self.function(*request.args, **request.kwargs)
            if not rows:
                return
            result = of_result(request.result, rows)
        except caught as error:
            request.error = error
            return
        self._gives_rows = result is not None
        if result is not None:
            self._note(result.form, rows)
        else:
            self._rows_seen.clear()
            self._warn_once(rows)

    def _note(self, form: Hashable, rows: int) -> None:
        if form not in self._rows_seen and len(self._rows_seen) >= _MOST_FORMS:
            self._rows_seen.clear()
        if len(seen := self._rows_seen.setdefault(form, set())) < 2:
            seen.add(rows)

    def _warn_once(self, rows: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s was given %d rows, but not every part of its result has that many, so its requests run one by one. "
                "Return only arrays or lists with a batch axis, and perhaps strings or a pin's version.",
                self._name,
                rows,
            )


def _again(function: Callable[..., Result], max_batch: int, max_queue: int) -> Batcher[Result]:
    """Pickles name this function."""
    return Batcher(function, max_batch, max_queue=max_queue)


def _after_fork() -> None:
    """The child has neither the thread nor the callers who were waiting."""
    for batcher in list(_batchers):
        batcher._start_afresh()
        if threading.get_ident() not in (batcher._caller, batcher._server):  # else `function` forked
            batcher._caller = batcher._server = None


os.register_at_fork(after_in_child=_after_fork)

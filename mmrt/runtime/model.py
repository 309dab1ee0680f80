"""Model: makes a Session's callables, from the programs that its package stores or else from its graph."""

from __future__ import annotations

import os
from _thread import RLock
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from mmrt import dtypes
from mmrt._core import FORK_GATE, Guard
from mmrt.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from mmrt.graph.node import Shape
from mmrt.runtime._native import PROGRAMS, SMALL_CONSTANTS, Callable, Feed, blame, stored_name, stored_routine
from mmrt.storage.package import IndexedPackage

if TYPE_CHECKING:
    from collections.abc import Callable as Function
    from collections.abc import Iterator, Mapping

    from mmrt.graph.node import Ref
    from mmrt.runtime._native import Routine
    from mmrt.runtime.kernels import Kernels
    from mmrt.runtime.planner import Planner
    from mmrt.runtime.prepared import Declared, Graph
    from mmrt.storage.env import Env
    from mmrt.storage.package import Package

    Arrange = Function[[Iterator[Any]], Any]


class Model:
    """While stored programs answer every call, the graph is not read, and the code that plans is not imported."""

    def __init__(self, package: Package, env: Env | None, kernels: Kernels) -> None:
        self.path, self._runtime, self._kernels = package.path, kernels.runtime, kernels
        self._lock = RLock()
        self._callables: WeakKeyDictionary[Callable, tuple[list[Ref], list[Ref]]] = WeakKeyDictionary()
        self._planner: Planner | None = None
        self._stored: IndexedPackage | None = None  # the package, for as long as its programs hold
        self._guard, self._changes_at_start = package.guard, 0
        if isinstance(package, IndexedPackage) and env is None:
            package = IndexedPackage(
                package.file, package.path, package.index, vouch=False
            )  # the caller may close theirs
            if os.environ.get("MMRT_FOLD") != "0" and package.section(PROGRAMS) is not None:
                self._stored = package
                return
        self._start_planner(package, env)

    @property
    def has_changed(self) -> bool:
        return self._kernels.changes() != self._changes_at_start

    @property
    def graph(self) -> Graph:
        with FORK_GATE, self._lock:
            return self._open_planner().graph

    def signatures(self) -> dict[str, Any]:
        stored = self._stored
        return self.graph.signatures if stored is None else stored.json_section(PROGRAMS) or {}

    def callable(self, fetches: list[Ref], feeds: Mapping[Ref, str], arrange: Arrange | None) -> Callable:
        """`feeds` says what to call each in messages. Without `arrange`, there is one fetch."""
        with FORK_GATE, self._lock, self._guard:
            routine, declared, silent = self._load(fetches, list(feeds)) or self._plan(fetches, list(feeds))
            if any(silent):
                arrange = partial(_with_nones, arrange or next, silent)
            call = Callable(
                self._runtime, routine, map(_feed, feeds.values(), declared), arrange, self.path, self._guard
            )
            self._callables[call] = fetches, list(feeds)
        return call

    def close(self) -> None:
        self._runtime.close()
        with FORK_GATE, self._lock:
            self._planner = self._stored = None
            self._guard = Guard()
            for call in list(self._callables):
                call.close()
        self._kernels.release()

    def _load(self, fetches: list[Ref], feeds: list[Ref]) -> tuple[Routine, list[Declared], list[bool]] | None:
        package = self._stored
        if package is None or (section := package.section(stored_name(self._runtime.threads, feeds, fetches))) is None:
            return None
        package.section(SMALL_CONSTANTS)
        try:
            routine, shapes = stored_routine(
                self._runtime, bytes(section.raw()), package.file, feeds, fetches, self._routine
            )
        except DataLossError as error:
            raise blame(error, self.path) from None
        return routine, [(dtypes.FLOAT32, Shape(shape)) for shape in shapes], []

    def _routine(self, fetches: list[Ref], feeds: list[Ref]) -> Routine:
        with FORK_GATE, self._lock:
            return self._plan(fetches, feeds)[0]

    def _plan(self, fetches: list[Ref], feeds: list[Ref]) -> tuple[Routine, list[Declared], list[bool]]:
        planner = self._open_planner()
        before, planned = planner.graph, planner.plan(fetches, feeds)
        if planner.graph is not before:
            self._stored = None
            for call, request in list(self._callables.items()):
                call.routine = planner.plan(*request)[0]
        return planned

    def _open_planner(self) -> Planner:
        if self._planner is not None:
            return self._planner
        if self._stored is None:
            raise FailedPreconditionError(f"the Session of {self.path} is closed")
        return self._start_planner(self._stored, None)

    def _start_planner(self, package: Package, env: Env | None) -> Planner:
        with FORK_GATE, self._guard:
            from mmrt.runtime.planner import Planner

            planner = self._planner = Planner(package, env, self._kernels)
        self._guard = planner.guard
        for target in planner.graph.startup:
            self.callable([target], {}, None)()
        self._changes_at_start = self._kernels.changes()
        return planner


def _with_nones(arrange: Arrange, silent: list[bool], results: Iterator[Any]) -> Any:
    return arrange(None if nothing else next(results) for nothing in silent)


def _feed(name: str, declared: Declared) -> Feed:
    kind, shape = declared
    dtype = kind.numpy if kind and (kind.itemsize or kind is dtypes.STRING) else None

    def convert(value: Any) -> dtypes.Array:
        array = dtypes.coerce(value, dtype, f"the feed {name!r}")
        if shape is not None and not shape.admits(array.shape):
            hint = ". Add a batch axis with x[None]." if shape.admits((1, *array.shape)) else ""
            raise InvalidArgumentError(f"the feed {name!r} has shape {list(array.shape)}, but needs {shape}{hint}")
        return array

    return Feed(dtype, shape, convert)

"""Model: a Session's graph, and the callables that are planned from it."""

from __future__ import annotations

import os
from _thread import RLock
from collections.abc import Callable as Function
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from mmrt import dtypes
from mmrt._core import FORK_GATE, Guard
from mmrt.dtypes import Array
from mmrt.errors import Error, FailedPreconditionError, InvalidArgumentError
from mmrt.graph.node import TARGET, Node, Ref, ordered
from mmrt.ops import registry
from mmrt.runtime import prepared
from mmrt.runtime._native import Callable, Feed, Routine, Runtime, blame
from mmrt.runtime.kernels import Kernels
from mmrt.runtime.lowering import LOWERINGS
from mmrt.runtime.op_segment import OpSegment
from mmrt.runtime.plan import plan
from mmrt.runtime.prepared import PLACEHOLDERS, Graph, declared
from mmrt.storage.package import IndexedPackage, Package

if TYPE_CHECKING:
    from mmrt.runtime.source import Source
    from mmrt.runtime.variables import Key
    from mmrt.storage.env import Env

Arrange = Function[[Iterator[Any]], Any]


class Model:
    """Plans from the prepared graph, and goes back to the source for a tensor that the passes removed.

    That graph takes for constants the variables that it never writes. When a fetch turns out to write one, every
    callable is planned again before that fetch can run.
    """

    def __init__(self, package: Package, env: Env | None, runtime: Runtime, segment: OpSegment, handle: str) -> None:
        self.path, self._runtime = package.path, runtime
        self._package: Package | None = None
        self._source: Source | None = None
        self._graph: Graph | None = None
        self._written: set[Key] = set()
        self._guard = package.guard
        with FORK_GATE, self._guard:
            if isinstance(package, IndexedPackage) and env is None:
                # The caller may close theirs.
                self._package = IndexedPackage(package.file, package.path, package.index, vouch=False)
                self._graph = prepared.read(package) if os.environ.get("MMRT_FOLD") != "0" else None
            if self._graph is None:
                source = self._read_source(package, env)
                self._graph = source.prepare_whole(written=self._written)
                self._guard = Guard(
                    [*package.files, *source.files.regions] if source.is_mapped or self._package is not None else ()
                )
        self._kernels = Kernels(segment, handle, runtime, self._graph.assets)
        self._lock = RLock()
        self._callables: WeakKeyDictionary[Callable, tuple[list[Ref], list[Ref]]] = WeakKeyDictionary()
        for target in self._graph.startup:
            self.callable([target], {}, None)()
        self._changes_at_start = self._kernels.changes()

    @property
    def has_changed(self) -> bool:
        return self._kernels.changes() != self._changes_at_start

    @property
    def graph(self) -> Graph:
        if (graph := self._graph) is None:
            raise FailedPreconditionError(f"the Session of {self.path} is closed")
        return graph

    def callable(self, fetches: list[Ref], feeds: Mapping[Ref, str], arrange: Arrange | None) -> Callable:
        """`feeds` says what to call each in messages. Without `arrange`, there is one fetch."""
        with FORK_GATE, self._lock, self._guard:
            routine, placeholders, silent = self._plan(fetches, list(feeds))
            if any(silent):
                arrange = partial(_with_nones, arrange or next, silent)
            call = Callable(
                self._runtime, routine, map(_feed, feeds.values(), placeholders), arrange, self.path, self._guard
            )
            self._callables[call] = fetches, list(feeds)
        return call

    def close(self) -> None:
        self._runtime.close()
        self._graph = self._source = self._package = None
        self._guard = Guard()
        with FORK_GATE, self._lock:
            for call in list(self._callables):
                call.close()
        self._kernels.release()

    def _plan(self, fetches: list[Ref], feeds: list[Ref]) -> tuple[Routine, list[Node], list[bool]]:
        """Return a routine, the placeholder of each feed, and which of the fetches have no value."""
        graph = self._graph_for(fetches, feeds)
        inputs, results = ([graph.aliases.get(ref, ref) for ref in refs] for refs in (feeds, fetches))
        silent = [
            ref not in graph.constants and (ref[1] == TARGET or _gives_nothing(graph.nodes[ref[0]])) for ref in results
        ]
        outputs, given = [ref for ref, nothing in zip(results, silent, strict=True) if not nothing], set(inputs)
        try:
            nodes = ordered(graph.nodes, [ref[0] for ref in results if ref not in given], given)
            return plan(graph, nodes, inputs, outputs, self._kernels), [graph.nodes[n] for n, _ in inputs], silent
        except Error as error:
            raise blame(error, self.path) from error.__cause__

    def _graph_for(self, fetches: list[Ref], feeds: list[Ref]) -> Graph:
        whole = self.graph
        if all(map(whole.takes, feeds)) and all(map(whole.gives, fetches)):
            return whole
        source = self._source or self._read_source(self._package, None)
        for ref in (*feeds, *fetches):
            source.check(ref)
        self._written |= source.written_by(whole)
        written = set(self._written)
        graph = source.prepare(fetches, feeds, whole, written)
        if written != self._written:
            outputs = [ref for ref in whole.outputs if ref not in whole.startup]
            self._graph, self._written = source.prepare_whole(outputs, whole, written), written
            for call, request in list(self._callables.items()):
                call.routine = self._plan(*request)[0]
        return graph

    def _read_source(self, package: Package | None, env: Env | None) -> Source:
        from mmrt.runtime.source import Source  # imports protobuf, which a prepared graph never needs

        if package is None:
            raise FailedPreconditionError(f"the Session of {self.path} is closed")
        source = self._source = Source(package, env)
        return source


def _gives_nothing(node: Node) -> bool:
    return node.op not in LOWERINGS and node.op not in PLACEHOLDERS and registry.output_count(node) == 0


def _with_nones(arrange: Arrange, silent: list[bool], results: Iterator[Any]) -> Any:
    return arrange(None if nothing else next(results) for nothing in silent)


def _feed(name: str, placeholder: Node) -> Feed:
    kind, shape = declared(placeholder)
    dtype = kind.numpy if kind and (kind.itemsize or kind is dtypes.STRING) else None

    def convert(value: Any) -> Array:
        array = dtypes.coerce(value, dtype, f"the feed {name!r}")
        if shape is not None and not shape.admits(array.shape):
            hint = ". Add a batch axis with x[None]." if shape.admits((1, *array.shape)) else ""
            raise InvalidArgumentError(f"the feed {name!r} has shape {list(array.shape)}, but needs {shape}{hint}")
        return array

    return Feed(dtype, shape, convert)

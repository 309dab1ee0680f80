"""Planner: a Session's graph, and the plans that are made from it."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import TYPE_CHECKING

from mmrt._core import Guard
from mmrt.compiler.lowering import LOWERINGS
from mmrt.dtypes import DType
from mmrt.errors import Error, InvalidArgumentError, blame
from mmrt.executor._executor import Plan
from mmrt.graph.model import PLACEHOLDERS, Graph, declared
from mmrt.graph.node import TARGET, Ref, ordered
from mmrt.ops import registry
from mmrt.runtime import plan_store
from mmrt.runtime.kernels import SessionKernels
from mmrt.runtime.plan_builder import plan
from mmrt.storage.package import IndexedPackage, Package

if TYPE_CHECKING:
    from mmrt.passes.variables import Key
    from mmrt.runtime.source import Source
    from mmrt.storage.env import Env

# A plan, the dtype and shape of each feed, and which of the fetches have no value.
Planned = tuple[Plan, list[tuple[DType | None, tuple[int, ...] | None]], list[bool]]


class Planner:
    """Plans from the prepared graph, and goes back to the source for a tensor that the passes removed.

    That graph takes for constants the variables that it never writes. When a fetch turns out to write one, `graph` is
    replaced, and whatever was planned before must be planned again. `guard` covers the files that runs read.
    """

    def __init__(self, package: Package, env: Env | None, kernels: SessionKernels) -> None:
        self.path, self._kernels, self.guard = package.path, kernels, package.guard
        self._written: set[Key] = set()
        self._origin: Package | Source = package
        indexed = package if isinstance(package, IndexedPackage) and env is None else None
        graph = plan_store.read(indexed) if indexed is not None and os.environ.get("MMRT_FOLD") != "0" else None
        self._is_stored = graph is not None
        if graph is None:
            source = self._source(env)
            graph = source.prepare_whole(written=self._written)
            reads_files = source.graph.is_mapped or indexed is not None
            self.guard = Guard([*package.files, *source.graph.other_files] if reads_files else ())
        self.graph = graph
        kernels.assets.update(graph.assets)

    def plan(self, fetches: list[str], feeds: list[str]) -> Planned:
        try:
            wanted, given = ([self.graph.names.resolve(name) for name in names] for names in (fetches, feeds))
        except Error as error:
            raise blame(error, self.path) from None
        if len(set(given)) < len(given):
            raise InvalidArgumentError(f"a tensor is fed twice in {feeds}")
        return self.plan_refs(wanted, given)

    def plan_refs(self, fetches: list[Ref], feeds: list[Ref]) -> Planned:
        with plan_store.relying_on(self.path, (Error,)) if self._is_stored else nullcontext():
            return self._plan(fetches, feeds)

    def _plan(self, fetches: list[Ref], feeds: list[Ref]) -> Planned:
        graph = self._graph_for(fetches, feeds)
        inputs, results = graph.resolved(feeds), graph.resolved(fetches)
        silent = [_has_no_value(graph, ref) for ref in results]
        outputs, given = [ref for ref, nothing in zip(results, silent, strict=True) if not nothing], set(inputs)
        try:
            nodes = ordered(graph.nodes, [ref[0] for ref in results if ref not in given], given)
            made = plan(graph, nodes, inputs, outputs, self._kernels)
        except Error as error:
            raise blame(error, self.path) from error.__cause__
        return made, [declared(graph.nodes[name]) for name, _ in inputs], silent

    def _graph_for(self, fetches: list[Ref], feeds: list[Ref]) -> Graph:
        whole = self.graph
        if all(map(whole.takes, feeds)) and all(map(whole.gives, fetches)):
            return whole
        from mmrt.passes.variables import restored

        source = self._source(None)
        for ref in (*feeds, *fetches):
            source.check(ref)
        self._written |= restored(whole.nodes.values())
        written = set(self._written)
        graph = source.prepare(fetches, feeds, whole, written)
        if written != self._written:
            outputs = [ref for ref in whole.outputs if ref not in whole.startup]
            self.graph, self._written = source.prepare_whole(outputs, whole, written), written
        return graph

    def _source(self, env: Env | None) -> Source:
        from mmrt.runtime.source import Source  # imports the passes, which a stored graph never needs

        if not isinstance(self._origin, Source):
            self._origin = Source(self._origin, env)
        return self._origin


def _has_no_value(graph: Graph, fetch: Ref) -> bool:
    if fetch in graph.constants or fetch[1] == TARGET:
        return fetch[1] == TARGET
    node = graph.nodes[fetch[0]]
    return node.op not in LOWERINGS and node.op not in PLACEHOLDERS and registry.output_count(node) == 0

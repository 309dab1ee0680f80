"""Source: a model's graph as its frontend gave it, from which graphs are prepared."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmrt import frontends
from mmrt.errors import Error, InvalidArgumentError, NotFoundError, blame
from mmrt.graph.model import Graph
from mmrt.graph.names import public_name, suggestion
from mmrt.graph.node import TARGET, Ref, ordered
from mmrt.ops import registry
from mmrt.passes.folding import Keep
from mmrt.passes.pipeline import Passes, check_port, sinks
from mmrt.passes.variables import Key, restored
from mmrt.storage.env import Env
from mmrt.storage.package import Package


class Source:
    """Large constants that folding makes go to `keep`. Without it, they are made only if the weights are private."""

    def __init__(self, package: Package, env: Env | None = None, keep: Keep | None = None) -> None:
        self.path = package.path
        with self.blaming():
            self.graph = frontends.load(package, env, keep)
        self.keep = keep or (None if self.graph.is_mapped else np.asarray)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Put the model's path before the message of any error."""
        try:
            yield
        except (Error, MemoryError) as error:
            raise blame(error, self.path) from None

    def check(self, ref: Ref) -> None:
        """Raise NotFoundError, with a suggestion, unless the graph has this tensor."""
        if ref[0] not in self.graph.nodes:
            name, known = public_name(ref[0]), map(public_name, self.graph.top_level)
            raise NotFoundError(f"{self.path} has no node named {name!r}. {suggestion(name, known)}")
        with self.blaming():
            check_port(self.graph.nodes[ref[0]], ref[1])

    def prune_to(self, outputs: list[str]) -> list[Ref]:
        """Return the tensors that `outputs` name, and drop the signatures that give any other."""
        if not outputs:
            raise InvalidArgumentError("outputs is empty, which would leave no graph")
        graph = self.graph
        refs = dict.fromkeys(ref for name in outputs for ref in self._named(name))
        for ref in refs:
            self.check(ref)
        fetches = [(name, TARGET if registry.output_count(graph.nodes[name]) == 0 else port) for name, port in refs]
        for name, sides in list(graph.signatures.items()):
            tensors = {key: set(graph.names.behind([value])) for key, value in sides["outputs"].items()}
            kept = {key: sides["outputs"][key] for key in tensors if tensors[key] and tensors[key] <= set(fetches)}
            if len(kept) == len(tensors) or not kept.keys().isdisjoint(outputs):
                sides["outputs"] = kept  # one that was asked for by some of its keys stays, with those alone
            else:
                del graph.signatures[name]
        return fetches

    def _named(self, name: str) -> list[Ref]:
        """Return the tensor of this name or, if there is none, those that the signatures give under it as a key."""
        names = self.graph.names
        keyed = [sides["outputs"][name] for sides in self.graph.signatures.values() if name in sides["outputs"]]
        with self.blaming():
            return (not names.has(name, self.graph.nodes) and names.behind(keyed)) or [names.resolve(name)]

    def missing_ops(self, prepared: Graph, is_pruned: bool = False) -> dict[str, str]:
        """Return each op that mmrt lacks, with a node that uses it. If no outputs were named, every node counts."""
        nodes = self.graph.nodes
        roots = [name for name, _ in prepared.outputs] if is_pruned or self.graph.outputs else nodes
        with self.blaming():
            return registry.unrunnable(ordered(nodes, roots))

    def prepare(self, fetches: list[Ref], feeds: Collection[Ref], earlier: Graph | None, written: set[Key]) -> Graph:
        """Return what `fetches` need when `feeds` are given. Variables that it may write are added to `written`."""
        return self._prepare(
            earlier, written, fetches=fetches, feeds={ref: self.graph.assumed_shape(ref) for ref in feeds}
        )

    def prepare_whole(
        self, outputs: list[Ref] | None = None, earlier: Graph | None = None, written: set[Key] | None = None
    ) -> Graph:
        """Return the graph for `outputs`: by default those that the model declares, or else all that nothing reads."""
        source, chosen = self.graph, outputs is not None
        with self.blaming():
            if outputs is None:
                outputs = source.outputs() if source.outputs else sinks(source.nodes, among=source.top_level)
            feedable = source.names.behind(x for sides in source.signatures.values() for x in sides["inputs"].values())
        fetches, written = [*outputs, *source.startup], set() if written is None else written
        inputs = [] if chosen else source.inputs
        graph = self._prepare(earlier, written, fetches=fetches, feedable=feedable, inputs=inputs, optional=not chosen)
        graph.names, graph.signatures = source.names, source.signatures
        graph.interface = source.interface(outputs if chosen else None) if source.interface else None
        graph.assets, graph.startup = source.assets, source.startup
        return graph

    def _prepare(self, earlier: Graph | None, written: set[Key], **request: Any) -> Graph:
        with self.blaming():
            while True:
                graph = Passes(self.graph.nodes, self.graph.files, self.keep, earlier, written).prepare(**request)
                if (remaining := restored(graph.nodes.values())) <= written:
                    return graph
                written |= remaining

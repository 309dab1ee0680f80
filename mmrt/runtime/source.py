"""A model's graph as its author wrote it, and the files that its constants may read."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmrt._core import Allocation, Guard
from mmrt.errors import Error, NotFoundError, UnimplementedError, blame
from mmrt.formats import memmapped
from mmrt.formats.graphdef import graph_of, serving_of
from mmrt.frontends.tensorflow.restoring import Serving
from mmrt.graph.functions import Library
from mmrt.graph.graphdef import decode_nodes
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref, ordered
from mmrt.ops import registry
from mmrt.passes.folding import Keep
from mmrt.passes.inlining import inline
from mmrt.passes.pipeline import Passes, check_port, sinks
from mmrt.passes.variables import Key, restored
from mmrt.storage.env import Env
from mmrt.storage.filesystem import FileSystem, MemmappedFileSystem, Path
from mmrt.storage.package import IndexedPackage, Package


class _Regions(FileSystem):
    """Asks the caller's `env`. Without one, or for a scheme that it lacks, only the package's own regions exist."""

    def __init__(self, package: Package, env: Env | None) -> None:
        self.env = env
        self.regions: set[Allocation] = set()  # the roots of those that `env` gave
        self.own = MemmappedFileSystem()
        if package.format in ("mmrt", memmapped.FORMAT):
            checks = package.index_checks if isinstance(package, IndexedPackage) else None
            self.own.initialize_from_allocation(package.file, package.path, checks)

    def new_read_only_memory_region_from_file(self, name: Path) -> Allocation:
        is_own = self.own.initialized and self.own.is_memmapped_package_filename(name)
        if self.env is not None:
            try:
                region = self.env.new_read_only_memory_region_from_file(name)
                self.regions.update(Guard((region,)).files)
                return region
            except UnimplementedError:
                if not is_own:
                    raise
        if not is_own:
            raise NotFoundError(f"{name!r} is outside the package. A graph reads other files only through `env=`.")
        return self.own.new_read_only_memory_region_from_file(name)


class Source:
    """`nodes` is the graph with its calls expanded, and with a SavedModel's variables and assets in place.

    Large constants that folding makes are handed to `keep`. Without it, they are made only from a graph whose weights
    are private already.
    """

    def __init__(self, package: Package, env: Env | None = None, keep: Keep | None = None) -> None:
        self.path, message = package.path, graph_of(package)
        self.library = Library(message, self.path)
        self.files = _Regions(package, env)
        self.serving: Serving | None = None
        with self._blaming():
            self.top_level = decode_nodes(message, self.path)
            self.nodes = inline(self.top_level, self.library)
            if (described := serving_of(package)) is not None:
                self.serving = Serving(self.nodes, described, package, self.files, keep)
        self.is_mapped = self.serving is not None or any(node.op == "ImmutableConst" for node in self.nodes.values())
        self.keep = keep or (None if self.is_mapped else np.asarray)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError) as error:
            raise (error if str(error).startswith(self.path) else blame(error, self.path)) from None

    def check(self, ref: Ref) -> None:
        """Raise NotFoundError, with a suggestion, unless the graph has this tensor."""
        if ref[0] not in self.nodes:
            from difflib import get_close_matches

            close = get_close_matches(ref[0], list(self.top_level)[-2000:], 1)
            hint = f"Did you mean {close[0]!r}?" if close else "`mmrt inspect` lists its inputs and outputs."
            raise NotFoundError(f"{self.path} has no node named {ref[0]!r}. {hint}")
        with self._blaming():
            check_port(self.nodes[ref[0]], ref[1])

    def needed_by(self, outputs: list[Ref] | None) -> list[Node]:
        with self._blaming():
            return ordered(self.nodes, self.nodes if outputs is None else [name for name, _ in outputs])

    def missing_ops(self, outputs: list[Ref] | None) -> dict[str, str]:
        return registry.unrunnable(self.needed_by(outputs))

    def prepare(self, fetches: list[Ref], feeds: Collection[Ref], earlier: Graph | None, written: set[Key]) -> Graph:
        """Return what `fetches` need when `feeds` are given. Variables that it may write are added to `written`."""
        return self._prepare(earlier, written, fetches=fetches, feeds=feeds)

    def prepare_whole(
        self, outputs: list[Ref] | None = None, earlier: Graph | None = None, written: set[Key] | None = None
    ) -> Graph:
        """Return the graph for `outputs`: by default a SavedModel's signatures, or else all that nothing reads."""
        serving, chosen = self.serving, outputs is not None
        if outputs is None:
            with self._blaming():
                outputs = serving.outputs() if serving else [r for r in sinks(self.nodes) if r[0] in self.top_level]
        written = set() if written is None else written
        if serving is None:
            return self._prepare(earlier, written, fetches=outputs, optional=not chosen)
        fetches = [*outputs, *serving.startup]
        graph = self._prepare(earlier, written, fetches=fetches, feedable=serving.inputs(), optional=not chosen)
        graph.signatures, graph.assets, graph.startup = serving.signatures, serving.assets, serving.startup
        return graph

    @staticmethod
    def written_by(graph: Graph) -> set[Key]:
        return restored(graph.nodes.values())

    def _prepare(self, earlier: Graph | None, written: set[Key], **request: Any) -> Graph:
        with self._blaming():
            while True:
                graph = Passes(self.nodes, self.files, self.keep, earlier, written).prepare(**request)
                if (remaining := self.written_by(graph)) <= written:
                    return graph
                written |= remaining

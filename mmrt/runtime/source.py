"""A model's graph as its author wrote it, and the files that its constants may read."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from mmrt._core import Allocation
from mmrt.errors import Error, NotFoundError, UnimplementedError
from mmrt.formats import memmapped
from mmrt.formats.graphdef import graph_of
from mmrt.graph.graphdef import decode_nodes
from mmrt.graph.node import Ref
from mmrt.runtime import passes
from mmrt.runtime._native import blame
from mmrt.runtime.prepared import Graph
from mmrt.storage.env import Env
from mmrt.storage.filesystem import FileSystem, MemmappedFileSystem, Path
from mmrt.storage.package import Package


class _Regions(FileSystem):
    """Asks the caller's `env`. Without one, or for a scheme that it lacks, only the package's own regions exist."""

    def __init__(self, package: Package, env: Env | None) -> None:
        self.env = env
        self.own = MemmappedFileSystem()
        if package.format in ("mmrt", memmapped.FORMAT):
            self.own.initialize_from_allocation(package.file, package.path)

    def new_read_only_memory_region_from_file(self, name: Path) -> Allocation:
        is_own = self.own.initialized and self.own.is_memmapped_package_filename(name)
        if self.env is not None:
            try:
                return self.env.new_read_only_memory_region_from_file(name)
            except UnimplementedError:
                if not is_own:
                    raise
        if not is_own:
            raise NotFoundError(f"{name!r} is outside the package. A graph reads other files only through `env=`.")
        return self.own.new_read_only_memory_region_from_file(name)


class Source:
    def __init__(self, package: Package, env: Env | None = None) -> None:
        self.path = package.path
        self.nodes = decode_nodes(graph_of(package), package.path)
        self.files = _Regions(package, env)
        self.is_mapped = any(node.op == "ImmutableConst" for node in self.nodes.values())

    def check(self, ref: Ref) -> None:
        """Raise NotFoundError, with a suggestion, unless the graph has this tensor."""
        if ref[0] not in self.nodes:
            from difflib import get_close_matches

            close = get_close_matches(ref[0], list(self.nodes)[-2000:], 1)
            hint = f"Did you mean {close[0]!r}?" if close else "`mmrt inspect` lists its inputs and outputs."
            raise NotFoundError(f"{self.path} has no node named {ref[0]!r}. {hint}")
        try:
            passes.check_port(self.nodes[ref[0]], ref[1])
        except Error as error:
            raise blame(error, self.path) from None

    def prepare(
        self,
        fetches: Iterable[Ref] | None = None,
        feeds: Collection[Ref] = (),
        earlier: Graph | None = None,
        *,
        copy_weights: bool = False,
    ) -> Graph:
        copying = copy_weights or not self.is_mapped
        try:
            return passes.prepare(
                self.nodes, self.files, copy_weights=copying, fetches=fetches, feeds=feeds, earlier=earlier
            )
        except Error as error:
            raise blame(error, self.path) from None

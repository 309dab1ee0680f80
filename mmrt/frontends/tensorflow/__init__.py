"""TensorFlow's graphs: frozen, in a memmapped package, or with a checkpoint as in a SavedModel."""

from __future__ import annotations

from functools import cache, partial

from mmrt._core import Allocation, Guard
from mmrt.errors import NotFoundError, UnimplementedError
from mmrt.formats.tensorflow import memmapped
from mmrt.formats.tensorflow.graphdef import graph_of, serving_of
from mmrt.frontends import SourceGraph
from mmrt.frontends.tensorflow.decode import Library, decode_nodes
from mmrt.frontends.tensorflow.restoring import Serving
from mmrt.frontends.tensorflow.storing import store
from mmrt.graph.names import Names
from mmrt.passes.folding import Keep
from mmrt.passes.inlining import inline
from mmrt.storage.env import Env
from mmrt.storage.filesystem import FileSystem, MemmappedFileSystem, Path
from mmrt.storage.package import NARROW_VERSION, WIDENED, IndexedPackage, Package


def load(package: Package, env: Env | None, keep: Keep | None) -> SourceGraph:
    message, files = graph_of(package), _Regions(package, env)
    library, top_level = Library(message), decode_nodes(message)
    nodes = inline(top_level, library)
    source = SourceGraph(nodes, top_level, Names(), store, functions=library, files=files, other_files=files.regions)
    if (described := serving_of(package)) is None:
        source.is_mapped = any(node.op == "ImmutableConst" for node in nodes.values())
    else:
        serving = Serving(nodes, top_level, described, package, files, keep)
        source.outputs, source.store = serving.outputs, partial(store, serving=serving)
        source.signatures, source.assets, source.startup = serving.signatures, serving.assets, serving.startup
    return source


class _Regions(FileSystem):
    """Asks the caller's `env`. Without one, or for a scheme that it lacks, only the package's own regions exist."""

    def __init__(self, package: Package, env: Env | None) -> None:
        self.env, self.widened = env, None
        self.regions: set[Allocation] = set()  # the roots of those that `env` gave
        self.own = MemmappedFileSystem()
        if package.format in ("mmrt", memmapped.FORMAT):
            checks = package.index_checks if isinstance(package, IndexedPackage) else None
            self.own.initialize_from_allocation(package.file, package.path, checks)
        if isinstance(package, IndexedPackage) and package.index.version >= NARROW_VERSION:
            self.widened = cache(package.duplicate().__getitem__)

    def new_read_only_memory_region_from_file(self, name: Path) -> Allocation:
        if self.widened and isinstance(name, str) and name.startswith(WIDENED):
            return self.widened(name.removeprefix(WIDENED)).raw()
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

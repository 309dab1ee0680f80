"""One folder for each graph format. Its `load(package, env, keep)` returns a SourceGraph, which is all that is seen."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol

from mmrt._core import Allocation
from mmrt.dtypes import Array
from mmrt.errors import FailedPreconditionError
from mmrt.graph.function import Function
from mmrt.graph.interface import Interface
from mmrt.graph.names import Names
from mmrt.graph.node import Node, Ref, Shape
from mmrt.passes.folding import Keep
from mmrt.storage.env import Env
from mmrt.storage.filesystem import FileSystem
from mmrt.storage.package import GRAPH, ONNX_GRAPH, IndexedPackage, Package
from mmrt.storage.writer import Writer

# By the section in which a package keeps such a graph.
FRONTENDS = {GRAPH: "mmrt.frontends.tensorflow", ONNX_GRAPH: "mmrt.frontends.onnx"}

Offsets = Iterable[tuple[Array, int]]  # arrays of the nodes, each with where a new package holds it
Written = Iterable[tuple[str, list[str]]]  # the op of each node, and the names that it gives in the main graph


class Tally(Protocol):
    """The part of `convert`'s report that a frontend fills in, and the size from which it should map a constant."""

    min_bytes: int
    mapped_tensors: int
    mapped_bytes: int
    inline: dict[str, tuple[int, int]]


@dataclass
class SourceGraph:
    """A model as its author wrote it, in mmrt's ops.

    `store(package, source, outputs, writer, tally)` writes the weights into a new package, and the graph in its own
    format, so that the frontend can load that package too. It may leave out what `outputs`, if given, do not need.
    """

    nodes: dict[str, Node]  # with calls expanded. A weight is a Const whose value may be a view of the file
    top_level: Mapping[str, Node]  # before they were expanded
    names: Names
    store: Callable[[Package, SourceGraph, list[Ref] | None, Writer, Tally], Offsets]
    outputs: Callable[[], list[Ref]] | None = None  # if the model declares none, they are all that nothing reads
    inputs: list[Ref] = field(
        default_factory=list
    )  # those that the model declares, in order, whether or not it reads them
    assumed_shape: Callable[[Ref], Shape | None] = lambda ref: None  # of a tensor, by its nodes, so a feed must have it
    signatures: dict[str, Any] = field(default_factory=dict)  # in the form `storage.forms.SIGNATURES`
    interface: Callable[[list[Ref] | None], Interface] | None = None  # that it declares, whole or for some outputs
    as_written: Callable[[], Written] | None = None  # if the author's ops are not those of `top_level`
    functions: Mapping[str, Function] = field(default_factory=dict)
    assets: dict[str, Array] = field(default_factory=dict)  # the files that ops may read, by name
    startup: list[Ref] = field(default_factory=list)  # what each Session runs once
    is_mapped: bool = True  # whether the weights lie in files, and not in private memory
    files: FileSystem = field(default_factory=FileSystem)  # where ImmutableConst nodes find their regions
    other_files: set[Allocation] = field(default_factory=set)  # those outside the package that they have read so far


def has_graph(package: Package) -> bool:
    return any(map(package.has_graph, FRONTENDS))


def load(package: Package, env: Env | None, keep: Keep | None) -> SourceGraph:
    """Files outside the package are reached only through `env`. Weights that must be copied are handed to `keep`."""
    for section in filter(package.has_graph, FRONTENDS):
        return import_module(FRONTENDS[section]).load(package, env, keep)  # type: ignore[no-any-return]
    advice = "Read it with mmrt.open or mmrt.load."
    if isinstance(package, IndexedPackage):  # which does not record what it was converted from
        advice += " If an earlier mmrt converted it from ONNX, that kept only the weights: convert the model again."
    raise FailedPreconditionError(f"{package.path} holds weights but no graph. {advice}")

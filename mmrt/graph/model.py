"""The prepared graph, from which every Session plans."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from mmrt.dtypes import Array, DType
from mmrt.graph.names import Names
from mmrt.graph.node import TARGET, Node, Ref, Shape, tensor_name
from mmrt.graph.types import TensorType
from mmrt.storage.package import is_mapped

if TYPE_CHECKING:
    from mmrt.graph.interface import Interface

PLACEHOLDERS = frozenset(("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"))


class Graph:
    """Nodes after the passes, with the constants that they read.

    `aliases` leads from a tensor of the source graph to the one that took its place. `layouts` holds, for some
    constants, copies in a kernel's own layout. `outputs` are the tensors that the graph was prepared for.
    Its `names`, `signatures`, `interface`, `assets` and `startup` are those that its frontend gave.
    """

    def __init__(
        self,
        nodes: dict[str, Node],
        constants: dict[Ref, Array],
        aliases: dict[Ref, Ref],
        layouts: dict[Ref, dict[str, Array]],
        outputs: list[Ref],
        types: dict[Ref, TensorType],
    ) -> None:
        self.nodes = nodes
        self.constants = constants
        self.aliases = aliases
        self.layouts = layouts
        self.outputs = outputs
        self.types = types  # of each node's inputs and first output, and of what is fetched
        self.views: dict[Ref, Array] = {}  # of some constants that folding copied, the strided view that it copied
        self.history: dict[Ref, Node | Array] = {}  # the node that each was folded from, back to the model's own
        self.names = Names()
        self.signatures: dict[str, Any] = {}
        self.interface: Interface | None = None
        self.assets: dict[str, Array] = {}
        self.startup: list[Ref] = []

    def resolved(self, refs: Iterable[Ref]) -> list[Ref]:
        """Return what each of these tensors of the source graph has become."""
        return [self.aliases.get(ref, ref) for ref in refs]

    def inputs(self) -> dict[Ref, TensorType]:
        """Return the dtype and shape of each tensor of the source graph that has a placeholder here."""
        found = {name: declared(node) for name, node in self.nodes.items() if node.op in PLACEHOLDERS}
        fed = {name: ref for ref, (name, _) in self.aliases.items() if name in found and name == fed_name(ref)}
        return {fed.get(name, (name, 0)): each for name, each in found.items()}

    def results(self) -> list[Ref]:
        """Return the outputs that have a value.

        Unless the model has a table of names, and so declares them, constants and unread inputs count only if there
        is no other.
        """
        if self.names.table is not None:
            return self.outputs
        found = [ref for ref in self.outputs if ref[1] != TARGET and ref not in self.startup]
        return [ref for ref in found if self._is_computed(ref)] or found

    def _is_computed(self, output: Ref) -> bool:
        node = self.nodes.get(self.aliases.get(output, output)[0])
        return node is not None and (node.op not in PLACEHOLDERS or output in self.aliases)

    def private_constants(self) -> dict[str, int]:
        return {self.names.of(ref): array.nbytes for ref, array in self.constants.items() if not is_mapped(array)}

    def takes(self, feed: Ref) -> bool:
        """Say whether a tensor can be fed without preparing the graph again."""
        node = self.nodes.get(feed[0])
        return fed_name(feed) in self.nodes or (node is not None and node.op in PLACEHOLDERS and feed[1] == 0)

    def gives(self, fetch: Ref) -> bool:
        """Say whether a tensor can be fetched without preparing the graph again."""
        if fetch in self.aliases or fetch in self.constants:
            return True
        node = self.nodes.get(fetch[0])
        if node is None or (node.op != "Exit" and any(self.nodes[name].op == "_Loop" for name in node.controls)):
            return False
        return fetch[1] <= 0 or fetch in self.outputs


def fed_name(ref: Ref) -> str:
    """Name the placeholder that stands in for a fed tensor."""
    return f"{tensor_name(ref)}#fed"


def declared(placeholder: Node) -> TensorType:
    dtype, shape = placeholder.attrs.get("dtype"), placeholder.attrs.get("shape")
    return dtype if isinstance(dtype, DType) else None, shape if isinstance(shape, Shape) else None

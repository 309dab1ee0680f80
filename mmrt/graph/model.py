"""The prepared graph, from which every Session plans."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmrt.dtypes import Array, DType
from mmrt.graph.node import TARGET, Node, Ref, Shape, parse_tensor_name, tensor_name
from mmrt.storage.package import is_mapped

Declared = tuple[DType | None, Shape | None]

PLACEHOLDERS = frozenset(("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"))

_FED = "#fed"  # no name that TensorFlow allows has a #


class Graph:
    """Nodes after the passes, with the constants that they read.

    `aliases` leads from a tensor of the source graph to the one that took its place. `layouts` holds, for some
    constants, copies in a kernel's own layout. `outputs` are the tensors that the graph was prepared for.
    A SavedModel also has `signatures`, its `assets` by name, and the `startup` nodes that each Session runs once.
    """

    __slots__ = ("aliases", "assets", "constants", "layouts", "nodes", "outputs", "signatures", "startup")

    def __init__(
        self,
        nodes: dict[str, Node],
        constants: dict[Ref, Array],
        aliases: dict[Ref, Ref],
        layouts: dict[Ref, dict[str, Array]],
        outputs: list[Ref],
    ) -> None:
        self.nodes = nodes
        self.constants = constants
        self.aliases = aliases
        self.layouts = layouts
        self.outputs = outputs
        self.signatures: dict[str, Any] = {}
        self.assets: dict[str, Array] = {}
        self.startup: list[Ref] = []

    def inputs(self) -> dict[str, Declared]:
        placeholders = [node for node in self.nodes.values() if node.op in PLACEHOLDERS]
        return {
            node.name.removesuffix(_FED) if _FED in node.name else f"{node.name}:0": declared(node)
            for node in placeholders
        }

    def results(self) -> list[str]:
        """Return the names of the outputs that have a value, other than inputs that nothing reads."""
        found = [ref for ref in self.outputs if ref[1] != TARGET and ref not in self.startup]
        computed = [ref for ref in found if (node := self.nodes.get(self.aliases.get(ref, ref)[0])) and (
            node.op not in PLACEHOLDERS or ref in self.aliases)]  # fmt: skip
        return [tensor_name(ref) for ref in computed or found]

    def private_constants(self) -> dict[str, int]:
        return {tensor_name(ref): array.nbytes for ref, array in self.constants.items() if not is_mapped(array)}

    def takes(self, feed: Ref) -> bool:
        node = self.nodes.get(feed[0])
        return fed_name(feed) in self.nodes or (node is not None and node.op in PLACEHOLDERS and feed[1] == 0)

    def gives(self, fetch: Ref) -> bool:
        if fetch in self.aliases or fetch in self.constants:
            return True
        node = self.nodes.get(fetch[0])
        if node is None or (node.op != "Exit" and any(self.nodes[name].op == "_Loop" for name in node.controls)):
            return False
        return fetch[1] <= 0 or fetch in self.outputs


def fed_name(ref: Ref) -> str:
    """Name the placeholder that stands in for a fed tensor."""
    return tensor_name(ref) + _FED


def declared(placeholder: Node) -> Declared:
    dtype, shape = placeholder.attrs.get("dtype"), placeholder.attrs.get("shape")
    return dtype if isinstance(dtype, DType) else None, shape if isinstance(shape, Shape) else None


def tensors_of(described: Mapping[str, Any]) -> list[Ref]:
    """Return the graph's tensors behind one input or output of a signature."""
    return [parse_tensor_name(part["tensor"]) for part in described.get("parts", [described]) if part["tensor"]]

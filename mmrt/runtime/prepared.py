"""The prepared graph, from which every Session plans, and its stored form.

The stored form is a cache: a package without it, or with another version of it, gives the same answers.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._core import Allocation, Tensor
from mmrt.dtypes import Array, DType
from mmrt.errors import DataLossError
from mmrt.graph.node import TARGET, Node, Opaque, Ref, Shape, tensor_name
from mmrt.limits import MAX_TENSORS
from mmrt.ops import registry
from mmrt.runtime._native import SMALL_CONSTANTS
from mmrt.storage.forms import SIGNATURES, conforms
from mmrt.storage.package import IndexedPackage, is_mapped

Declared = tuple[DType | None, Shape | None]

PLACEHOLDERS = frozenset(("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"))

_FED = "#fed"  # no name that TensorFlow allows has a #

# The number changes whenever the table, the passes or a layout changes meaning.
TABLE = "plan.3"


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


def read(package: IndexedPackage) -> Graph | None:
    """Return the prepared graph that `package` stores, if it has one that this version can use."""
    section = package.section(TABLE)
    if section is None:
        return None
    package.section(SMALL_CONSTANTS)  # checked too, as shapes and axes are among them
    file = package.file
    with relying_on(package.path):
        table = json.loads(bytes(section.raw()))
        kinds = [(op, {key: _attr(value, file) for key, value in attrs.items()}) for op, attrs in table["kinds"]]
        refs: list[Ref] = [(name, port) for name, port in table["tensors"]]
        nodes = {
            name: Node(name, kinds[kind][0], tuple([refs[i] for i in inputs]), kinds[kind][1], tuple(controls))
            for name, kind, inputs, controls in table["nodes"]
        }
        graph = Graph(
            nodes,
            {refs[i]: _array(stored, file) for i, stored in table["constants"]},
            {refs[i]: refs[to] for i, to in table["aliases"]},
            {refs[i]: {key: _array(one, file) for key, one in stored.items()} for i, stored in table["layouts"]},
            [refs[i] for i in table["outputs"]],
        )
        names = chain(nodes, [each[0] for each in (*kinds, *refs)], *[node.controls for node in nodes.values()])
        ports = [port for _, port in refs if type(port) is int and TARGET <= port < MAX_TENSORS]
        if not {*map(type, names)} <= {str} or len(ports) < len(refs):
            raise TypeError("a name or a port is not one")
        if not conforms([table["signatures"], table["families"]], [SIGNATURES, {str: (str, type(None))}]):
            raise TypeError("its signatures or families are of the wrong form")
        registry.HINTS.update(table["families"])
        graph.signatures, graph.startup = table["signatures"], [refs[i] for i in table["startup"]]
        graph.assets = {name: _array(stored, file) for name, stored in table["assets"].items()}
        return graph


@contextmanager
def relying_on(path: str, own: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """The passes leave a graph in order, but a stored one may hold anything. Errors of the kinds `own` pass."""
    try:
        yield
    except own:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DataLossError(f"{path} is damaged: its prepared graph is not valid ({error})") from error


def _array(stored: list[Any], file: Allocation) -> Array:
    code, shape, place = stored
    dtype = dtypes.BY_CODE[code]
    if dtype.itemsize:
        return Tensor(file, dtype, shape, place).numpy()
    strings = np.array([text.encode("latin-1") for text in place], object).reshape(shape)
    strings.flags.writeable = False
    return strings


def _attr(stored: Any, file: Allocation) -> Any:
    if type(stored) is list:
        return tuple([_attr(item, file) for item in stored])
    if type(stored) is not dict:
        return stored
    ((kind, value),) = stored.items()
    if kind == "dtype":
        return dtypes.BY_CODE[value]
    if kind == "array":
        return _array(value, file)
    return Shape(map(int, value)) if kind == "shape" else Opaque(value)

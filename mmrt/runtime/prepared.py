"""The prepared graph, from which every Session plans, and its stored form.

The stored form is a cache: a package without it, or with another version of it, gives the same answers.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._core import Allocation
from mmrt.dtypes import Array
from mmrt.errors import DataLossError
from mmrt.graph.node import Node, Opaque, Ref, Shape
from mmrt.storage.package import IndexedPackage

PLACEHOLDERS = frozenset(("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"))

# The number changes whenever the table, the passes or a layout changes meaning.
TABLE, SMALL_CONSTANTS = "plan.1", "plan.1.constants"


class Graph:
    """Nodes after the passes, with the constants that they read.

    `aliases` leads from a tensor of the source graph to the one that took its place. `layouts` holds, for some
    constants, copies in a kernel's own layout. `outputs` are the tensors that the graph was prepared for.
    """

    __slots__ = ("aliases", "constants", "layouts", "nodes", "outputs")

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


def read(package: IndexedPackage) -> Graph | None:
    """Return the prepared graph that `package` stores, if it has one that this version can use."""
    section = package.section(TABLE)
    if section is None:
        return None
    package.section(SMALL_CONSTANTS)  # checked too, as shapes and axes are among them
    file = package.file
    try:
        table = json.loads(bytes(section.raw()))
        kinds = [(op, {key: _attr(value, file) for key, value in attrs.items()}) for op, attrs in table["kinds"]]
        refs: list[Ref] = [(name, port) for name, port in table["tensors"]]
        nodes = {
            name: Node(name, kinds[kind][0], tuple([refs[i] for i in inputs]), kinds[kind][1], tuple(controls))
            for name, kind, inputs, controls in table["nodes"]
        }
        return Graph(
            nodes,
            {refs[i]: _array(stored, file) for i, stored in table["constants"]},
            {refs[i]: refs[to] for i, to in table["aliases"]},
            {refs[i]: {key: _array(one, file) for key, one in stored.items()} for i, stored in table["layouts"]},
            [refs[i] for i in table["outputs"]],
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DataLossError(f"{package.path} is damaged: its prepared graph is not valid ({error})") from None


def _array(stored: list[Any], file: Allocation) -> Array:
    code, shape, place = stored
    dtype = dtypes.BY_CODE[code]
    if dtype.itemsize:
        return np.ndarray(shape, dtype.numpy, file, place)  # type: ignore[arg-type]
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

"""Reading the prepared graph that a package stores.

The stored form is a cache: a package without it, or with another version of it, gives the same answers.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from mmrt import dtypes
from mmrt.errors import DataLossError
from mmrt.graph.model import Graph
from mmrt.graph.names import Names
from mmrt.graph.node import TARGET, Node, Ref, Shape
from mmrt.limits import MAX_TENSORS
from mmrt.ops import registry
from mmrt.runtime.program_store import MALFORMED, PREPARED, SMALL_CONSTANTS
from mmrt.runtime.stored_values import stored_array, stored_attrs
from mmrt.storage.forms import SIGNATURES, conforms
from mmrt.storage.package import IndexedPackage, Package


def read(package: Package) -> Graph | None:
    """Return the prepared graph that `package` stores, if it has one that this version can use."""
    if not isinstance(package, IndexedPackage) or (section := package.section(PREPARED)) is None:
        return None
    package.section(SMALL_CONSTANTS)  # checked too, as shapes and axes are among them
    file = package.file
    with relying_on(package.path):
        table = json.loads(str(section.raw(), "utf-8"))  # its long lists are popped, to free them early
        kinds = [(op, stored_attrs(attrs, file)) for op, attrs in table.pop("kinds")]
        refs: list[Ref] = [(name, port) for name, port in table.pop("tensors")]
        types = [(dtypes.BY_CODE.get(code), None if shape is None else Shape(shape)) for code, shape in table["types"]]
        nodes = {
            name: Node(name, kinds[kind][0], tuple([refs[i] for i in inputs]), kinds[kind][1], tuple(controls))
            for name, kind, inputs, controls in table.pop("nodes")
        }
        graph = Graph(
            nodes,
            {refs[i]: stored_array(stored, file) for i, stored in table.pop("constants")},
            {refs[i]: refs[to] for i, to in table["aliases"]},
            {refs[i]: {key: stored_array(one, file) for key, one in stored.items()} for i, stored in table["layouts"]},
            [refs[i] for i in table["outputs"]],
            dict(zip(refs, map(types.__getitem__, table["tensor_types"]), strict=True)),
        )
        names = chain(nodes, [each[0] for each in (*kinds, *refs)], *[node.controls for node in nodes.values()])
        ports = [port for _, port in refs if type(port) is int and TARGET <= port < MAX_TENSORS]
        if not {*map(type, names)} <= {str} or len(ports) < len(refs):
            raise TypeError("a name or a port is not one")
        if not conforms([table["signatures"], table["families"]], [SIGNATURES, {str: (str, type(None))}]):
            raise TypeError("its signatures or families are of the wrong form")
        registry.HINTS.update(table["families"])
        graph.signatures, graph.startup = table["signatures"], [refs[i] for i in table["startup"]]
        if table["names"] is not None:
            graph.names = Names({name: refs[i] for name, i in table["names"].items()})
        graph.assets = {name: stored_array(stored, file) for name, stored in table["assets"].items()}
        return graph


@contextmanager
def relying_on(path: str, own: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """The passes leave a graph in order, but a stored one may hold anything. Errors of the kinds `own` pass."""
    try:
        yield
    except own:
        raise
    except MALFORMED as error:
        raise DataLossError(f"{path} is damaged: its prepared graph is not valid ({error})") from error

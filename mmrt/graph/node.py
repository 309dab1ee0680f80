"""Nodes, and their order."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any

from mmrt.errors import InvalidArgumentError

Ref = tuple[str, int]  # a node's name and one of its outputs
TARGET = -1  # the "output" of a node that is run only for its effect
WRITTEN_AS = "#op"  # an attribute of a node that mmrt made in place of the author's: the op that the author wrote

PASS_THROUGH = frozenset(
    ("Identity", "IdentityN", "RefIdentity", "StopGradient", "Snapshot", "PreventGradient", "_Each")
)
PASSED_ON = frozenset(("_Pass", "NextIteration", "Exit"))  # the executor passes their input on


class Shape(tuple[int, ...]):
    """A shape attribute. A size of -1 is unknown; a shape of unknown rank is None instead."""

    __slots__ = ()

    def admits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self) and all(want in (-1, size) for want, size in zip(self, shape, strict=True))

    def __str__(self) -> str:
        return f"[{', '.join('?' if size < 0 else str(size) for size in self)}]"


class Opaque(str):
    """An attribute that mmrt cannot represent, as a description of it. Only running its node is an error."""

    __slots__ = ()


class FunctionName(Opaque):
    """An attribute that names a function. Only the ops that call one can use it."""

    name: str

    def __new__(cls, name: str) -> FunctionName:
        described = super().__new__(cls, f"the function {name!r}")
        described.name = name
        return described


class Node:
    """One op of a graph. Never changed once made, so graphs and plans share nodes freely."""

    __slots__ = ("attrs", "controls", "inputs", "name", "op")

    def __init__(
        self, name: str, op: str, inputs: tuple[Ref, ...], attrs: Mapping[str, Any], controls: tuple[str, ...] = ()
    ) -> None:
        self.name = name
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.controls = controls

    def __repr__(self) -> str:
        if WRITTEN_AS in self.attrs:
            written = "|".join(part.partition("#")[0] for part in self.name.split("|"))
            return f"node {written!r} ({self.attrs[WRITTEN_AS]})"
        return f"node {self.name!r} ({self.op})"


def tensor_name(ref: Ref) -> str:
    """Describe a tensor by its node. The name that users know it by comes from `Names`."""
    return ref[0] if ref[1] == TARGET else f"{ref[0]}:{ref[1]}"


def origin(nodes: Mapping[str, Node], ref: Ref) -> Ref:
    """Follow a tensor back through identities."""
    for _ in nodes:  # a bound, in case they form a cycle
        node = nodes[ref[0]]
        if node.op not in PASS_THROUGH or ref[1] >= len(node.inputs):
            break
        ref = node.inputs[ref[1]]
    return ref


def is_back_edge(node: Node) -> bool:
    return node.op in ("NextIteration", "RefNextIteration")


def ordered(nodes: Mapping[str, Node], roots: Iterable[str], given: Container[Ref] = ()) -> list[Node]:
    """Return what `roots` need, each node after its inputs, stopping at `given` and at names not in `nodes`.

    The order is depth first, which keeps a chain of ops together and so lets it fuse. A NextIteration comes after
    the nodes that read it, as they read it in the next round of their loop.
    """
    order: list[Node] = []
    finished: dict[str, bool] = {}
    starts = list(roots)
    for start in starts:
        stack: list[str | Node] = [start]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                finished[item.name] = True
                order.append(item)
            elif (state := finished.get(item)) is None:
                if (node := nodes.get(item)) is None:
                    continue
                if stack and is_back_edge(node):
                    starts.append(item)
                    continue
                finished[item] = False
                stack.append(node)
                stack += [ref[0] for ref in reversed(node.inputs) if ref not in given]
                stack += node.controls
            elif not state and not is_back_edge(nodes[item]):
                raise InvalidArgumentError(f"the graph has a cycle through {nodes[item]}")
    return order

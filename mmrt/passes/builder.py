"""Draft: the prepared graph while the passes build it, and what each tensor of the source has become."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry

Waits = frozenset[str]

NOTHING: Waits = frozenset()
NEVER = "#never"  # the guard of a branch that is known not to be taken
TOKEN: Ref = ("#token", 0)  # a constant for nodes that pass on no value, only the fact that they ran

_MOST_WAITS = 8


class Draft:
    """Whatever reads a tensor of the source must also wait for the nodes in `waits`, which are of two kinds.

    An *effect* is a node that has one, or comes after one. A *guard* says when a node runs: it is a `_Branch`, or the
    `_Loop` that the node is in. A node lists all its guards within that loop among its controls. So a Switch, an Enter
    or an Identity needs no node of its own, and a constant stays a constant wherever it is passed.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.constants: dict[Ref, Array] = {TOKEN: registry.TOKEN}
        self.aliases: dict[Ref, Ref] = {}
        self.waits: dict[Ref | str, Waits] = {}  # by tensor where a node's outputs differ, and else by node
        self.guards = {NEVER}

    def resolve(self, ref: Ref) -> Ref:
        return self.aliases.get(ref, ref)

    def waits_of(self, ref: Ref) -> Waits:
        return self.waits[ref] if ref in self.waits else self.waits.get(ref[0], NOTHING)

    def inherited(self, inputs: Iterable[Ref], controls: Iterable[str]) -> Waits:
        return NOTHING.union(*map(self.waits_of, inputs), *(self.waits.get(name, NOTHING) for name in controls))

    def add(
        self, name: str, op: str, inputs: Iterable[Ref], attrs: Mapping[str, Any], waits: Waits, effect: bool = False
    ) -> Ref:
        """Add a node, which from now on stands for the effects that it waits for."""
        inputs, guards = tuple(inputs), waits & self.guards
        controls = sorted(guards | (waits - {producer for producer, _ in inputs}))
        self.nodes[name] = Node(name, op, inputs, attrs, tuple(controls))
        self.waits[name] = guards | {name} if effect or len(guards) < len(waits) else guards
        return name, 0

    def forward(self, name: str, refs: Iterable[Ref], waits: Waits) -> None:
        """Let `refs` stand for the outputs of the node `name`, which is dropped."""
        if len(waits) > _MOST_WAITS and len(waits - self.guards) > _MOST_WAITS:  # or a long chain would gather them all
            waits = self.waits_of(self.add(f"{name}#joined", "NoOp", (), {}, waits))
        self.waits[name] = waits
        for port, ref in enumerate(refs):
            if ref != (name, port):
                self.aliases.setdefault((name, port), ref)

    def settled(self, name: str, ref: Ref, waits: Waits) -> Ref:
        """Return a tensor that holds `ref` after `waits`, and None if a guard among them fails."""
        if waits == (self.waits[ref[0]] if ref[0] in self.nodes else NOTHING):
            return ref
        return self.add(name, "_Pass", (ref,), {}, waits)

"""GraphBuilder: the prepared graph while the passes build it, and what each tensor of the source graph has become.

Every tensor has *control dependencies*, or `deps`: the nodes that a reader must follow, apart from its inputs. An
*effect* is a node that changes state, or comes after one that does. A *predicate* says when a node runs: it is a
`_Branch`, or the `_Loop` that the node is in. A node lists all its predicates within that loop among its controls. So a
Switch, an Enter or an Identity needs no node of its own, and a constant stays a constant wherever it is passed.

For `y = Mul(x, Identity(w))`, where `w` is a constant and the Identity `i` lies on the branch `b`:

    builder.forward("i", [("w", 0)], frozenset({"b"}))  # no node: i:0 is w:0, but only where b is taken
    inputs = [builder.resolve(ref) for ref in y.inputs]  # x:0 and w:0, so the Mul sees a constant
    deps = builder.inherited(y.inputs, y.controls)  # {"b"}
    builder.add("y", "Mul", inputs, y.attrs, deps)  # a node with the control b, which its readers inherit
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.passes.canonicalise import canonical
from mmrt.passes.inference import Dtypes, Shapes

Deps = frozenset[str]

NO_DEPS: Deps = frozenset()
NEVER = "#never"  # the predicate of a branch that is known not to be taken
TOKEN: Ref = ("#token", 0)  # a constant for nodes that pass on no value, only the fact that they ran

_MOST_EFFECTS = 8  # past this, one NoOp stands for them all, or a long chain of identities would gather every one


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.constants: dict[Ref, Array] = {TOKEN: registry.TOKEN}
        self.folded: dict[Ref, Node] = {}  # of the constants that were computed from others
        self.aliases: dict[Ref, Ref] = {}  # from a tensor of the source graph to the one that took its place
        self.deps: dict[Ref | str, Deps] = {}  # by tensor where a node's outputs differ, and else by node
        self.predicates = {NEVER}
        self.dtypes, self.shapes = Dtypes(self.nodes, self.constants), Shapes(self.nodes, self.constants)

    def resolve(self, ref: Ref) -> Ref:
        return self.aliases.get(ref, ref)

    def integers(self, value: Any) -> Ref:
        """Return a constant of a few integers, such as axes or sizes, which is named after its value."""
        return self._named_by_value(np.array(value, np.int64))

    def number(self, value: float) -> Ref:
        """As `integers`, for a scalar of float32."""
        return self._named_by_value(np.array(value, np.float32))

    def _named_by_value(self, array: Array) -> Ref:
        array.flags.writeable = False
        self.constants.setdefault(ref := (f"#{array.tolist()}", 0), array)
        return ref

    def deps_of(self, ref: Ref) -> Deps:
        return self.deps[ref] if ref in self.deps else self.deps.get(ref[0], NO_DEPS)

    def inherited(self, inputs: Iterable[Ref], controls: Iterable[str]) -> Deps:
        """Return the control dependencies of a node that has these inputs and controls in the source graph."""
        return NO_DEPS.union(*map(self.deps_of, inputs), *(self.deps.get(name, NO_DEPS) for name in controls))

    def add(
        self, name: str, op: str, inputs: Iterable[Ref], attrs: Mapping[str, Any], deps: Deps, effect: bool = False
    ) -> Ref:
        """Add a node, and return its first output. From now on it stands for the effects among `deps`."""
        inputs, predicates = tuple(inputs), deps & self.predicates
        controls = sorted(predicates | (deps - {producer for producer, _ in inputs}))
        self.nodes[name] = canonical(Node(name, op, inputs, attrs, tuple(controls)), self.constants)
        self.shapes.add(self.nodes[name])
        is_effect = effect or len(predicates) < len(deps)
        self.deps[name] = predicates | {name} if is_effect else predicates
        return name, 0

    def rewrite(self, name: str, op: str, inputs: Iterable[Ref], attrs: Mapping[str, Any]) -> None:
        """Let a node give the same results in another way. It must not follow an effect."""
        self.nodes[name] = Node(name, op, tuple(inputs), attrs, self.nodes.pop(name).controls)
        self.shapes.add(self.nodes[name])

    def forward(self, name: str, refs: Iterable[Ref], deps: Deps) -> None:
        """Let `refs` stand for the outputs of the node `name`, which is dropped."""
        if len(deps) > _MOST_EFFECTS and len(deps - self.predicates) > _MOST_EFFECTS:
            deps = self.deps_of(self.add(f"{name}#joined", "NoOp", (), {}, deps))
        self.deps[name] = deps
        for port, ref in enumerate(refs):
            if ref != (name, port):
                self.aliases.setdefault((name, port), ref)

    def after(self, name: str, ref: Ref, deps: Deps) -> Ref:
        """Return a tensor that holds `ref` once `deps` have run, and None if a predicate among them fails."""
        if deps == (self.deps[ref[0]] if ref[0] in self.nodes else NO_DEPS):
            return ref
        return self.add(name, "_Pass", (ref,), {}, deps)

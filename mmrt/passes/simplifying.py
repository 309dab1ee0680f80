"""The pass that drops work which a graph does not need: what its shapes tell, what it has done before, and no-ops.

Exporters read sizes off tensors, wrap them in branches, and repeat that in every layer. Shapes are known only from
constants and from the shapes that feeds declare, which each run checks.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from mmrt.graph.model import PLACEHOLDERS
from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.ops import registry
from mmrt.passes.builder import NO_DEPS, Deps, GraphBuilder
from mmrt.passes.elements import FOLLOWED_DTYPES
from mmrt.passes.folding import Folding
from mmrt.passes.identities import simpler
from mmrt.passes.sizes import is_known

_SHARED_BYTES = 256  # up to which constants with the same value become one


class Simplifier:
    def __init__(self, builder: GraphBuilder, folding: Folding) -> None:
        self.builder, self.folding = builder, folding
        self.constants: dict[Hashable, Ref] = {}  # the first with each value
        self.computed: dict[tuple[Hashable, Deps], str] = {}  # the first node that gives each result

    def sharing_constants(self, node: Node) -> Node:
        """Return `node`, reading the first of any small constants that are equal."""
        return Node(node.name, node.op, tuple(map(self._first_equal, node.inputs)), node.attrs)

    def _first_equal(self, ref: Ref) -> Ref:
        array = self.builder.constants.get(ref)
        if array is None or array.nbytes > _SHARED_BYTES or array.dtype.hasobject:
            return ref
        return self.constants.setdefault((array.dtype, array.shape, array.tobytes()), ref)

    def simplify(self, name: str, deps: Deps) -> bool:
        """Replace the builder's newest node by a simpler one, or by nothing. Say whether it is gone.

        One that follows an effect is left, as its readers wait for that through it.
        """
        builder, node = self.builder, self.builder.nodes[name]
        is_free = deps <= builder.predicates and (name, 0) not in builder.aliases
        if not (self.folding.enabled and is_free and registry.can_fold(node.op)) or node.op in PLACEHOLDERS:
            return False
        if self._fold(node, deps):
            return True
        found = self._size_at_origin(node, deps) or simpler(builder, node)
        if isinstance(found, tuple):
            return self._replace(node, [found], deps)
        if found is not None:
            attrs = {WRITTEN_AS: node.attrs.get(WRITTEN_AS, node.op), **found.attrs}
            builder.rewrite(name, found.op, map(self._first_equal, found.inputs), attrs)
        return self._reuse(builder.nodes[name], deps)

    def _fold(self, node: Node, deps: Deps) -> bool:
        """Make a constant of a result whose elements all follow from shapes."""
        builder, ref = self.builder, (node.name, 0)
        elements = builder.shapes.elements(ref)
        if elements is None or not all(map(is_known, elements)):
            return False
        dtype = builder.dtypes.of(ref)
        if dtype is None or dtype.numpy not in FOLLOWED_DTYPES:
            return False
        value = np.array(elements, np.int64).astype(dtype.numpy).reshape(builder.shapes.sizes(ref))
        value.flags.writeable = False
        del builder.nodes[node.name]
        self.folding.take(node, [value], deps)
        return True

    def _size_at_origin(self, node: Node, deps: Deps) -> Node | None:
        """Read one size from the first tensor that has it, so that all nodes which read that size are alike.

        Every other tensor with that size is made from that one, so a run needs nothing that it did not.
        """
        builder, ref = self.builder, (node.name, 0)
        elements = builder.shapes.elements(ref)
        if node.op == "Shape" or elements is None or len(elements) != 1 or elements[0] not in builder.shapes.origins:
            return None
        (name, axis), dtype = builder.shapes.origins[elements[0]], builder.dtypes.of(ref)
        if dtype is None or dtype.numpy.kind != "i" or name not in builder.nodes or not builder.deps[name] <= deps:
            return None
        if (shape := f"{name}#shape_{dtype.name}") not in builder.nodes:
            builder.add(shape, "Shape", [(name, 0)], {"out_type": dtype}, builder.deps[name])
        index = builder.integers([axis] if builder.shapes.sizes(ref) else axis)
        return Node(node.name, "onnx.Gather", ((shape, 0), index), {"axis": 0})

    def _reuse(self, node: Node, deps: Deps) -> bool:
        """Read an earlier node in place of this one, if it gives the same and runs whenever this one would."""
        count = registry.output_count(node)
        if not (count and node.inputs and (key := _key(node))):
            return False
        first = self.computed.get((key, NO_DEPS)) or self.computed.setdefault((key, deps), node.name)
        return first != node.name and self._replace(node, [(first, port) for port in range(count)], deps)

    def _replace(self, node: Node, refs: list[Ref], deps: Deps) -> bool:
        del self.builder.nodes[node.name]
        self.builder.forward(node.name, refs, deps)
        return True


def _key(node: Node) -> Hashable:
    """Return what two nodes share only if they do the same to the same tensors, or None."""
    key = node.op, node.inputs, tuple([item for item in node.attrs.items() if item[0] != WRITTEN_AS])
    try:
        hash(key)
    except TypeError:  # an attribute is an array
        return None
    return key

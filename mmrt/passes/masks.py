"""The pass that restates a float32 Select's condition as ones and zeros, so that both can run natively."""

from __future__ import annotations

from mmrt import dtypes
from mmrt.graph.node import Node, Ref, tensor_name
from mmrt.ops import registry
from mmrt.passes.builder import Deps, GraphBuilder
from mmrt.passes.folding import Folding

_FLOAT = {"T": dtypes.FLOAT32}
_CAST = {"SrcT": dtypes.BY_NAME["bool"], "DstT": dtypes.FLOAT32}
_COMPARISONS = frozenset(("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"))
_LOGIC = {"LogicalAnd": "Minimum", "LogicalOr": "Maximum"}
_NOT_MIRRORED = frozenset(("Unpack", "SplitV", "PadV2"))  # they have several outputs, or fill with another bool
_DEEPEST = 16  # ops that a condition is followed back through, before it is cast instead


class Masks:
    """Follows a condition back through logic and movement, to comparisons of floats or else to a Cast."""

    def __init__(self, builder: GraphBuilder, folding: Folding) -> None:
        self.builder, self.folding = builder, folding
        self.made: dict[tuple[Ref, Deps], Ref] = {}

    def add_select(self, node: Node, deps: Deps) -> None:
        """Put a node that reads a mask in the place of `node`, if that is a Select of float32."""
        if node.op not in ("Select", "SelectV2") or not node.inputs or not self.builder.dtypes.is_float32(node):
            return
        condition, *sides = node.inputs
        rest = deps - ({condition[0]} - self.builder.predicates)  # the mask waits for all that the condition did
        self.builder.add(node.name, node.op, (self.mask(condition, deps, 0), *sides), node.attrs, rest, rest != deps)

    def mask(self, ref: Ref, deps: Deps, depth: int) -> Ref:
        key = ref, deps & self.builder.predicates
        if key not in self.made:
            name, producer = f"{tensor_name(ref)}#mask{len(self.made)}", self.builder.nodes.get(ref[0])
            if not (producer and depth < _DEEPEST and self.mirror(name, producer, depth + 1)):
                cast = Node(name, "Cast", (ref,), _CAST)
                if not self.folding.fold(cast, key[1]):
                    self.builder.add(name, cast.op, cast.inputs, cast.attrs, key[1])
            self.made[key] = self.builder.resolve((name, 0))
        return self.made[key]

    def mirror(self, name: str, node: Node, depth: int) -> bool:
        """Add a node that does on floats what `node` does on bools, if there is such an op."""
        deps, inputs = frozenset(node.controls), list(node.inputs)
        if node.op in _COMPARISONS and self.builder.dtypes.is_float32(node):
            if not node.attrs.get("incompatible_shape_error", True):
                return False
            op, attrs = "_Mask", {**_FLOAT, "test": node.op}
        elif node.op == "IsNan" and self.builder.dtypes.is_float32(node):
            op, attrs, inputs = "_Mask", {**_FLOAT, "test": "NotEqual"}, inputs * 2
        elif node.op == "LogicalNot":
            op, attrs, inputs = "Sub", dict(_FLOAT), [self.builder.number(1), self.mask(inputs[0], deps, depth)]
        elif node.op in _LOGIC:
            op, attrs, inputs = _LOGIC[node.op], dict(_FLOAT), [self.mask(ref, deps, depth) for ref in inputs]
        elif inputs and registry.view_inputs(node.op) == slice(1) and node.op not in _NOT_MIRRORED:
            op, attrs, inputs[0] = node.op, {**node.attrs, **_FLOAT}, self.mask(inputs[0], deps, depth)
        else:
            return False
        self.builder.add(name, op, inputs, attrs, deps)
        return True

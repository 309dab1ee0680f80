"""Type inference: the dtype of every tensor, and its rank and sizes where they can be known.

It never fails, and looks at each node once. What it cannot tell, or what a malformed node gives, is unknown.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

from mmrt import dtypes
from mmrt.dtypes import Array, DType
from mmrt.errors import Error
from mmrt.graph.node import PASS_THROUGH, Node, Ref, Shape
from mmrt.graph.types import TensorType
from mmrt.ops import registry
from mmrt.passes import shapes

# An op of these families, or of ONNX's, that does not say what it gives has the dtype of its first input,
# unless it is listed below.
_LIKE_FIRST_INPUT = frozenset(
    """assign basic blocks colour control creation elementwise fused indexing linalg matrices movement nn patches
    ranking recurrence reductions resize scatter segments sliding solvers special updates warp""".split()  # noqa: SIM905
)
_LIKE_OTHER_INPUT = {
    **dict.fromkeys(("Concat", "Split", "Fill", "Select", "SelectV2", "ScatterNd", "_TransposedConvolution"), 1),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"), 1),
    **dict.fromkeys(("OneHot", "DynamicStitch", "ParallelDynamicStitch"), -1),
}


class Dtypes:
    """The dtypes of a graph's tensors, each worked out when it is first asked for. The graph may grow meanwhile.

    A tensor has the dtype that its node's attributes give it, or else that of the input which it is made from.
    """

    def __init__(self, nodes: Mapping[str, Node], constants: Mapping[Ref, Array]) -> None:
        self._nodes, self._constants = nodes, constants
        self._known: dict[Ref, DType | None] = {}

    def of(self, ref: Ref) -> DType | None:
        alike: list[Ref] = []
        found: Ref | DType | None = ref
        while isinstance(found, tuple) and found not in self._known:
            alike.append(found)
            self._known[found] = None  # which a cycle comes back to
            found = self._own_or_input(found)
        dtype = self._known[found] if isinstance(found, tuple) else found
        self._known.update(dict.fromkeys(alike, dtype))
        return dtype

    def declare(self, ref: Ref, dtype: DType) -> None:
        self._known[ref] = dtype

    def is_float32(self, node: Node) -> bool:
        """Say whether a node works on float32, whatever it gives. It need not be in the graph yet."""
        position = _LIKE_OTHER_INPUT.get(node.op, 0)
        if "T" in node.attrs or not node.inputs[position:]:
            return node.attrs.get("T") is dtypes.FLOAT32
        return self.of(node.inputs[position]) is dtypes.FLOAT32

    def _own_or_input(self, ref: Ref) -> Ref | DType | None:
        """Return a tensor's dtype, or another tensor that has the same."""
        with suppress(Error, LookupError):
            if ref in self._constants:
                return dtypes.lookup(self._constants[ref].dtype)
            node = self._nodes[ref[0]]
            if (declared := registry.output_dtype(node, ref[1])) is not None:
                return declared
            if node.op in PASS_THROUGH or node.op == "XlaOptimizationBarrier":
                return node.inputs[ref[1]]
            if node.op == "Merge":
                return shapes.live_sides(node, self._nodes)[0]
            definition = registry.find(node.op)
            follows_input = definition and (definition.family in _LIKE_FIRST_INPUT or node.op.startswith(registry.ONNX))
            if definition and follows_input and _gives_type_t(definition, node):
                return node.inputs[_LIKE_OTHER_INPUT.get(node.op, 0)]
        return None


def _gives_type_t(definition: registry.OpDef, node: Node) -> bool:
    """Say whether the attributes that would have named an op's results' dtypes are those that follow its inputs."""
    kinds = {output.rpartition(":")[2].partition("*")[0] for output in definition.returns.split()}
    return kinds - dtypes.BY_NAME.keys() - node.attrs.keys() <= {"T", "U", "Tidx"}


def infer_types(
    nodes: Mapping[str, Node], constants: Mapping[Ref, Array], results: Iterable[Ref]
) -> dict[Ref, TensorType]:
    """Return the types of `results`, and of every node's inputs and first output. `nodes` are in order."""
    known_dtypes, known_shapes = Dtypes(nodes, constants), shapes.Shapes(nodes, constants)
    tensors = dict.fromkeys(ref for name, node in nodes.items() for ref in (*node.inputs, (name, 0)))
    shared = cache(lambda dtype, sizes: (dtype, None if sizes is None else Shape(sizes)))
    return {ref: shared(known_dtypes.of(ref), known_shapes.of(ref)) for ref in (*tensors, *results)}

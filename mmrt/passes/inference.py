"""Type inference: the dtype of every tensor, and its rank and sizes where they can be known.

It never fails, and looks at each node once. What it cannot tell, or what a malformed node gives, is unknown.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

from mmrt import dtypes
from mmrt._core import MAX_RANK
from mmrt.dtypes import Array, DType
from mmrt.errors import Error
from mmrt.graph.node import PASS_THROUGH, Node, Ref, Shape
from mmrt.graph.types import TensorType
from mmrt.ops import registry
from mmrt.passes.elements import ELEMENT_RULES, FOLLOWED_DTYPES
from mmrt.passes.shapes import MOST_ELEMENTS, Operand, shape_rule
from mmrt.passes.sizes import LARGEST, OPEN, Numbers, Symbol, is_known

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
# Other shape rules speak only of the first output.
_OUTPUTS_ALIKE = frozenset(("Split", "SplitV", "Unpack", "onnx.Split", "TopKV2"))
_FAILURES = (Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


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
                return live_sides(node, self._nodes)[0]
            definition = registry.find(node.op)
            follows_input = definition and (definition.family in _LIKE_FIRST_INPUT or node.op.startswith(registry.ONNX))
            if definition and follows_input and _gives_type_t(definition, node):
                return node.inputs[_LIKE_OTHER_INPUT.get(node.op, 0)]
        return None


def _gives_type_t(definition: registry.OpDef, node: Node) -> bool:
    """Say whether the attributes that would have named an op's results' dtypes are those that follow its inputs."""
    kinds = {output.rpartition(":")[2].partition("*")[0] for output in definition.returns.split()}
    return kinds - dtypes.BY_NAME.keys() - node.attrs.keys() <= {"T", "U", "Tidx"}


class Shapes:
    """The shapes of a graph's tensors. `nodes` are in order. What a loop carries may change its shape, so has none."""

    def __init__(self, nodes: Mapping[str, Node], constants: Mapping[Ref, Array]) -> None:
        self._nodes, self._constants = nodes, constants
        self._results: dict[str, Operand] = {}
        self.origins: dict[Symbol, tuple[str, int]] = {}  # the node and axis from which others have each size
        self._parts: dict[Ref, Operand] = {}
        for node in nodes.values():
            self.add(node)

    def add(self, node: Node) -> None:
        """Take in a node that has been added to the graph since."""
        self._results.pop(node.name, None)
        with suppress(*_FAILURES):
            inputs = [*map(self._operand, live_sides(node, self._nodes) if node.op == "Merge" else node.inputs)]
            shape = self._named(node.name, _bounded(shape_rule(node.op)(node.attrs, *inputs), 0, MAX_RANK))
            self._results[node.name] = Operand(shape)
            if node.op == "_Recurrence":  # its last states
                _, batch, directions, units = shape
                self._parts |= {(node.name, port): Operand([directions, batch, units]) for port in (1, 2)}
                if node.attrs.get("keeps_memories"):
                    self._parts[node.name, 2] = Operand(shape)
            if node.op in ELEMENT_RULES and len(shape) <= 1 and math.prod(shape) <= MOST_ELEMENTS:
                elements = ELEMENT_RULES[node.op](node.attrs, *inputs)
                if len(elements) == math.prod(shape):
                    self._results[node.name] = Operand(shape, _bounded(elements, -LARGEST, MOST_ELEMENTS))

    def declare(self, name: str, shape: Shape | None) -> None:
        """Let a node's first output have this shape, whatever its rule says."""
        self._results[name] = Operand(None if shape is None else self._named(name, _bounded(shape, 0, MAX_RANK)))

    def of(self, ref: Ref) -> tuple[int, ...] | None:
        """Return a tensor's sizes, with -1 for each that is unknown, or None if its rank is."""
        sizes = self._operand(ref).sizes
        return None if sizes is None else tuple([size if is_known(size) else -1 for size in sizes])

    def sizes(self, ref: Ref) -> Numbers | None:
        """As `of`, with a Symbol for each size that is unknown."""
        return self._operand(ref).sizes

    def elements(self, ref: Ref) -> Numbers | None:
        """Return the elements of a short tensor of integers or bools, if anything is known of them."""
        return self._operand(ref).followed

    def _named(self, name: str, sizes: Numbers) -> Numbers:
        """Give a new Symbol to each size of a node's first output that has none."""
        named = list(sizes)
        for axis, size in enumerate(sizes):
            if size is OPEN:
                named[axis] = Symbol()
                self.origins[named[axis]] = name, axis
        return named

    def _operand(self, ref: Ref) -> Operand:
        if (array := self._constants.get(ref)) is not None:
            is_followed = array.size <= MOST_ELEMENTS and array.dtype in FOLLOWED_DTYPES
            return Operand(array.shape, [*map(int, array.reshape(-1).tolist())] if is_followed else None, array)
        if ref in self._parts:
            return self._parts[ref]
        name, port = ref
        has_rule = name in self._results and (port == 0 or self._nodes[name].op in _OUTPUTS_ALIKE)
        if has_rule and self._nodes[name].op in ("SplitV", "onnx.Split"):
            return self._part(ref)
        return self._results[name] if has_rule else Operand()

    def _part(self, ref: Ref) -> Operand:
        """Return what is known of one result of a split into parts that may differ in size."""
        if ref not in self._parts:
            node, shape, size = self._nodes[ref[0]], self._results[ref[0]].shape, OPEN
            axis = self._operand(node.inputs[2]).axis_in(len(shape)) if node.op == "SplitV" else node.attrs["axis"]
            if node.op == "SplitV" and (given := self._constants.get(node.inputs[1])) is not None:
                size = given.item(ref[1]) if 0 <= ref[1] < given.size else OPEN
            shape[axis] = size if is_known(size) and size >= 0 else Symbol()
            self._parts[ref] = Operand(shape)
        return self._parts[ref]


def live_sides(merge: Node, nodes: Mapping[str, Node]) -> list[Ref]:
    """Return the inputs of a Merge, less those that stand for a branch that is never taken."""
    return [ref for ref in merge.inputs if not (side := nodes.get(ref[0])) or side.op != "_Pass" or side.inputs]


def _bounded(numbers: Numbers, least: int, most: int) -> Numbers:
    if len(numbers) > most:
        raise ValueError("there are too many")
    return [n if type(n) is Symbol or (is_known(n) and least <= n < LARGEST) else OPEN for n in numbers]


def infer_types(
    nodes: Mapping[str, Node], constants: Mapping[Ref, Array], results: Iterable[Ref]
) -> dict[Ref, TensorType]:
    """Return the types of `results`, and of every node's inputs and first output. `nodes` are in order."""
    known_dtypes, known_shapes = Dtypes(nodes, constants), Shapes(nodes, constants)
    tensors = dict.fromkeys(ref for name, node in nodes.items() for ref in (*node.inputs, (name, 0)))
    shared = cache(lambda dtype, sizes: (dtype, None if sizes is None else Shape(sizes)))
    return {ref: shared(known_dtypes.of(ref), known_shapes.of(ref)) for ref in (*tensors, *results)}

"""Products of which only some columns are picked. Relative attention scores every distance, but reads few of them."""

from __future__ import annotations

from typing import Any

from mmrt import dtypes
from mmrt.graph.node import Node, Ref, tensor_name
from mmrt.ops.common import axis_of, integers
from mmrt.passes.builder import NO_DEPS, GraphBuilder
from mmrt.passes.identities.common import Simpler, added, instead, maker, rule, sizes_of

_MOST_ANCESTORS = 256  # nodes that are looked through for the origin of some indices
_FEWEST_COLUMNS = 64  # of a product that is worth narrowing


def _follows_from_shapes(builder: GraphBuilder, ref: Ref) -> bool:
    """Say whether a tensor is computed from shapes and constants alone, and so only once for each program."""
    waiting, seen = [ref], {ref}
    while waiting and len(seen) <= _MOST_ANCESTORS:
        node = builder.nodes[waiting.pop()[0]]
        if not node.inputs:
            return False
        if node.op != "Shape":
            found = {each for each in node.inputs if each not in builder.constants} - seen
            waiting += found
            seen |= found
    return not waiting


def _span(builder: GraphBuilder, indices: Ref, size: int) -> tuple[Ref, Ref, Ref]:
    """Return the start and the end of the part of an axis that `indices` read, and them counted from that start.

    It is all of the axis's `size` if any index is negative or too large. Every layer shares these nodes.
    """

    def shared(role: str, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        name = f"{tensor_name(indices)}#{role}{size}"
        return (name, 0) if name in builder.nodes else builder.add(name, op, inputs, attrs, NO_DEPS)

    zero, one, whole = (builder.integers([number]) for number in (0, 1, size))
    every_axis = builder.integers(range(len(sizes_of(builder, indices))))
    least, most = (shared(op, op, indices, every_axis) for op in ("Min", "Max"))
    tests = shared("from_front", "GreaterEqual", least, zero), shared("inside", "Less", most, whole)
    narrows = shared("narrows", "LogicalAnd", *tests)
    start = shared("start", "SelectV2", narrows, least, zero)
    end = shared("end", "SelectV2", narrows, shared("after", "AddV2", most, one), whole)
    return start, end, shared("shifted", "Sub", indices, start)


def _sliced(builder: GraphBuilder, owner: Node, x: Ref, axis: int, start: Ref, end: Ref) -> Ref:
    """Slice `x`, ahead of any transposes and of repeats along other axes, so that those move less."""
    move = maker(builder, x, "Transpose", "Tile")
    if move and move.op == "Transpose" and move.inputs[1] in builder.constants:
        axis = integers(builder.constants[move.inputs[1]])[axis]
    elif not (move and move.op == "Tile" and sizes_of(builder, move.inputs[0])[axis] == sizes_of(builder, x)[axis]):
        return added(builder, owner, "onnx.Slice", x, start, end, builder.integers([axis]), builder.integers([1]))
    return added(builder, owner, move.op, _sliced(builder, owner, move.inputs[0], axis, start, end), move.inputs[1])


@rule("onnx.GatherElements")
def _gather_elements(builder: GraphBuilder, node: Node) -> Simpler:
    product, expansion = maker(builder, node.inputs[0], "_MatMul"), maker(builder, node.inputs[1], "onnx.Expand")
    indices = expansion.inputs[0] if expansion else node.inputs[1]
    if not product or builder.deps[node.name] or not builder.constants.keys().isdisjoint([indices, product.inputs[1]]):
        return None
    (a, b), sizes = product.inputs, sizes_of(builder, node.inputs[0])
    picks_columns = axis_of(node.attrs["axis"], len(sizes)) == len(sizes) - 1 and len(sizes_of(builder, b)) > 1
    if not (picks_columns and sizes[-1] >= _FEWEST_COLUMNS and _follows_from_shapes(builder, indices)):
        return None
    if builder.dtypes.of(indices) is not dtypes.BY_NAME["int64"] or not sizes_of(builder, indices):
        return None
    start, end, shifted = _span(builder, indices, sizes[-1])
    columns = _sliced(builder, node, b, -2 if product.attrs["transpose_b"] else -1, start, end)
    if expansion:
        shifted = added(builder, node, expansion.op, shifted, expansion.inputs[1])
    return instead(node, node.op, added(builder, node, product.op, a, columns, **product.attrs), shifted, **node.attrs)

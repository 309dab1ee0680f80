"""Casts, arithmetic and selections that change nothing, or that are one simpler op."""

from __future__ import annotations

from mmrt.dtypes import DType
from mmrt.graph.node import Node
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.identities.common import (
    Rule,
    Simpler,
    fits_into,
    if_same_shape,
    instead,
    maker,
    rule,
    sizes_of,
)


@rule("Cast")
def _cast(builder: GraphBuilder, node: Node) -> Simpler:
    """A cast to a tensor's own dtype does nothing, and nor does one back from a dtype that holds all its values."""
    (x,) = node.inputs
    target: DType = node.attrs["DstT"]
    if builder.dtypes.of(x) is target:
        return x
    before, middle = builder.nodes[x[0]], builder.dtypes.of(x)
    if before.op != "Cast" or builder.dtypes.of(before.inputs[0]) is not target or middle is None:
        return None
    is_exact = (
        middle.numpy.kind == target.numpy.kind and middle.numpy.kind in "iuf" and middle.itemsize > target.itemsize
    )
    return before.inputs[0] if is_exact or target.name == "bool" else None


def _with_neutral(number: int, either_side: bool, on_floats: bool = True) -> Rule:
    def simplify(builder: GraphBuilder, node: Node) -> Simpler:
        a, b = node.inputs
        for x, other in ((a, b), (b, a))[: 1 + either_side]:
            operand, dtype = builder.constants.get(other), builder.dtypes.of(x)
            if operand is None or operand.size != 1 or dtype is None or dtype.numpy != operand.dtype:
                continue
            if operand.dtype.kind in "iubf"[: 3 + on_floats] and operand.item() == number:
                return if_same_shape(builder, node, x) if operand.ndim else x
        return None

    return simplify


rule("Mul LogicalAnd")(_with_neutral(1, either_side=True))
rule("Div RealDiv Pow")(_with_neutral(1, either_side=False))
rule("Add AddV2 LogicalOr")(_with_neutral(0, either_side=True, on_floats=False))  # -0 + 0 is not -0
rule("Sub")(_with_neutral(0, either_side=False, on_floats=False))


@rule("SelectV2")
def _select(builder: GraphBuilder, node: Node) -> Simpler:
    if test := maker(builder, node.inputs[0], "IsNan"):
        return instead(node, "_UnlessNan", *node.inputs[:0:-1]) if test.inputs == node.inputs[2:] else None
    condition, a, b = builder.constants[node.inputs[0]], *node.inputs[1:]
    chosen, other = (a, b) if condition.all() else (b, a)
    fits = all(fits_into(own, sizes_of(builder, chosen)) for own in (condition.shape, sizes_of(builder, other)))
    return chosen if fits and condition.all() == condition.any() else None


@rule("onnx.UnlessTraining")
def _inference(builder: GraphBuilder, node: Node) -> Simpler:
    return None if builder.constants[node.inputs[2]].any() else node.inputs[0]

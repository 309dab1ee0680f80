"""The pass that runs quantised ops on the native float32 steps, with their integers held as `widening.py` says.

Float32 has every integer up to 2**24. So a product of integers is exact, in any order and on any instruction set, as
long as no partial sum can pass that. The weights tell whether one can. If so, the op is left to its definition.
"""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import FLOAT32
from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.ops.common import EXACT_IN_FLOAT32, LARGEST_FACTOR, integer_range
from mmrt.passes.builder import Deps
from mmrt.passes.widening import Widening

_AS_NUMPY = {"transpose_a": False, "transpose_b": False, "batched": True, "vectors": True}
_PRODUCTS = ("onnx.IntegerMatMul", "onnx.IntegerConvolution")
_OPS = frozenset(("onnx.QuantizeLinear", "onnx.DequantizeLinear", *_PRODUCTS))


def split_quantised(widening: Widening, node: Node, deps: Deps) -> bool:
    """Replace the builder's newest node, if it is a quantised op that can be native. Say whether it is gone."""
    if node.op not in _OPS:
        return False
    steps = _Steps(widening, node, deps)
    if node.op in _PRODUCTS:
        results = steps.product()
    elif steps.has_one_scale():
        results = steps.quantise() if node.op == "onnx.QuantizeLinear" else steps.dequantise()
    else:
        results = []
    return widening.replace(node, results, deps)


class _Steps:
    def __init__(self, widening: Widening, node: Node, deps: Deps) -> None:
        self.widening, self.builder, self.node, self.deps = widening, widening.builder, node, deps
        self.attrs = widening.lasting({WRITTEN_AS: node.attrs.get(WRITTEN_AS, node.op)})

    def add(self, op: str, *inputs: Ref) -> Ref:
        return self.widening.add(f"{self.node.name}#{op}", op, list(inputs), self.attrs, self.deps)

    def held(self, holder: Ref) -> list[Ref]:
        dtype = self.builder.dtypes.of((self.node.name, 0))
        return [self.widening.held(self.node.name, holder, dtype, self.deps)] if dtype else []

    def number(self, value: float) -> Ref:
        array = np.array(value, np.float32)
        array.flags.writeable = False
        self.builder.constants.setdefault(ref := (f"#float32({value})", 0), array)
        return ref

    def has_one_scale(self) -> bool:
        terms = self.node.inputs[1:]
        is_scalar = all(self.builder.shapes.of(ref) == () for ref in terms)
        return is_scalar and self.builder.dtypes.of(terms[0]) is FLOAT32

    def operands(self) -> list[Ref]:
        return [self.widening.wide(ref, self.deps) for ref in self.node.inputs]

    def quantise(self) -> list[Ref]:
        if (bounds := integer_range(self.node.attrs["dtype"].name)) is None:
            return []
        (x, scale, zero), (low, high) = self.operands(), map(self.number, bounds)
        level = self.add(
            "AddV2", zero, self.add("Round", self.add("Div", x, scale))
        )  # a zero point is worked out first
        return self.held(self.add("Minimum", self.add("Maximum", level, low), high))

    def dequantise(self) -> list[Ref]:
        x, scale, zero = self.operands()
        return [self.add("Mul", self.add("Sub", x, zero), scale)]

    def product(self) -> list[Ref]:
        node = self.node
        if any(map(self.widening.must_stay_narrow, node.inputs[1:])):
            return []
        left, right, zero = self.operands()
        right = self.add("Sub", right, zero)
        if self.largest_sum(right) > EXACT_IN_FLOAT32:
            return []
        op, fixed = ("_MatMul", _AS_NUMPY) if node.op == "onnx.IntegerMatMul" else ("_Convolution", {})
        attrs = self.widening.lasting({**fixed, **node.attrs})
        return self.held(self.widening.add(f"{node.name}#float32", op, [left, right], attrs, self.deps))

    def largest_sum(self, right: Ref) -> float:
        """Return a bound on every partial sum of a product.

        The left factors of one sum lie within 255 of each other, and on both sides of 0 or at it. So a sum is at its
        largest where all the positive weights, or all the negative ones, meet a factor of 255.
        """
        is_matrix, weights = self.node.op == "onnx.IntegerMatMul", self.builder.constants.get(right)
        if weights is None or weights.ndim < 2 or not weights.size:
            sizes = self.builder.shapes.of(right) if is_matrix else None
            depth = sizes[-2:][0] if sizes else -1
            return np.inf if depth < 0 else depth * LARGEST_FACTOR**2
        summed = -2 if is_matrix else tuple(range(weights.ndim - 1))
        total, size = weights.sum(summed, np.float64), np.abs(weights).sum(summed, np.float64)
        return float((size + np.abs(total)).max() / 2 * LARGEST_FACTOR)

"""GELU, however its products and sums are ordered. They are multiplied out, and compared with its formula."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress

from mmrt import dtypes
from mmrt.graph.node import Node, Ref
from mmrt.ops.common import TANH_GELU_CUBIC, TANH_GELU_SLOPE
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.identities.common import ADDS, DIVISIONS, Simpler, instead, maker, number_of, rule

Polynomial = dict[tuple[int, int], float]  # the coefficient of each power of the input and of the curve

_ARITHMETIC = ("Mul", "Neg", "Pow", "Square", *ADDS, *DIVISIONS)
_DEEPEST = 5  # ops between the result and the curve, or between the curve and the input
_TOLERANCE = 1e-6  # of a coefficient, which is a product of a few numbers in float32

# For each curve, its argument and the result.
_HALF_SUM: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_FORMULAS: dict[str, tuple[Polynomial, Polynomial]] = {
    "Erf": ({(1, 0): math.sqrt(0.5)}, _HALF_SUM),
    "Erfc": ({(1, 0): -math.sqrt(0.5)}, {(1, 1): 0.5}),
    "Tanh": ({(1, 0): TANH_GELU_SLOPE, (3, 0): TANH_GELU_SLOPE * TANH_GELU_CUBIC}, _HALF_SUM),
}


def _terms(builder: GraphBuilder, refs: tuple[Ref, ...]) -> list[Ref]:
    """Return `refs` and the tensors that a little arithmetic makes them from, the nearest first."""
    found = level = list(refs)
    for _ in range(_DEEPEST):
        level = [ref for each in level if (node := maker(builder, each, *_ARITHMETIC)) for ref in node.inputs]
        found = found + level
    return [ref for ref in dict.fromkeys(found) if ref not in builder.constants]


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), first in a.items():
        for (k, m), second in b.items():
            product[i + k, j + m] += first * second
    return product


def _expanded(builder: GraphBuilder, ref: Ref, variables: dict[Ref, Polynomial], depth: int = 0) -> Polynomial:
    """Raises a LookupError if the tensor is no polynomial in the `variables`."""
    if ref in variables:
        return variables[ref]
    if (number := number_of(builder, ref)) is not None:
        return {(0, 0): number}
    if depth > _DEEPEST or not (node := maker(builder, ref, *_ARITHMETIC)):
        raise LookupError("it is not arithmetic")
    a = _expanded(builder, node.inputs[0], variables, depth + 1)
    if node.op in ("Neg", "Square"):
        return _times(a, a if node.op == "Square" else {(0, 0): -1})
    number = number_of(builder, node.inputs[1])
    if node.op == "Pow" and number in (2, 3):
        return _times(a, a if number == 2 else _times(a, a))
    if node.op in DIVISIONS and number:
        return _times(a, {(0, 0): 1 / number})
    if node.op not in ("Mul", *ADDS):
        raise LookupError("it is not a polynomial")
    b = _expanded(builder, node.inputs[1], variables, depth + 1)
    return _times(a, b) if node.op == "Mul" else {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}


def _is_close(a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[powers], b[powers], rel_tol=_TOLERANCE) for powers in a)


@rule("Mul")
def _gelu(builder: GraphBuilder, node: Node) -> Simpler:
    curves = [curve for ref in _terms(builder, node.inputs) if (curve := maker(builder, ref, *_FORMULAS))]
    for curve in curves[:1] if builder.dtypes.is_float32(node) else ():
        argument, result = _FORMULAS[curve.op]
        for x in _terms(builder, curve.inputs):
            variables = {x: {(1, 0): 1.0}, (curve.name, 0): {(0, 1): 1.0}}
            with suppress(LookupError):
                found = [_expanded(builder, ref, variables) for ref in (curve.inputs[0], (node.name, 0))]
                if _is_close(found[0], argument) and _is_close(found[1], result):
                    return instead(node, "_Gelu", x, T=dtypes.FLOAT32, uses_tanh=curve.op == "Tanh")
    return None

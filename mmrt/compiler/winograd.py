"""Winograd's transform of 3x3 filters, and which convolutions it cannot harm.

Direct sums keep some things exactly: a count, a zero, and the sign of a sum of positive terms. The transform keeps none
of them. So it is used only if the graph does not depend on them and the filters do not set out to give them. The
executor also looks at each patch of the data.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref

_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}  # as in winograd.h; the last is at infinity

_LARGEST_WEIGHT = 1e6  # this and the least gain keep the points of a patch that passes its check from overflowing
_LEAST_GAIN = 1e-6
_DEAD = 1e-12  # of the largest weight: training leaves unused channels at or near zero
_MOST_ZEROS = 0.25  # of one filter. Weights that were rounded to 8 bits have fewer, and a masked filter has more
_GRID = 1 << 12  # steps up to a filter's largest weight. Whole numbers lie on them, and even bfloat16 weights do not

# Ops that jump, or give NaN or infinity, at some finite input. A division does so only by its divisor.
_ABRUPT = frozenset(
    """Less LessEqual Greater GreaterEqual Equal NotEqual _Mask Sign Floor Ceil Round Rint Cast Bucketize FloorDiv
    FloorMod Mod TruncateDiv TruncateMod Sqrt Rsqrt Log Log1p Xlogy Xlog1py Pow Reciprocal Inv Acos Acosh Asin Atanh
    Atan2""".split()  # noqa: SIM905
)
_CONVOLUTIONS = ("_Convolution", "_NarrowProduct")
_DIVISIONS = frozenset(("Div", "RealDiv", "DivNoNan", "Xdivy"))
# Ops after which a small error is only that: they mix it with other terms, cannot be negative, or read only a shape.
_FORGIVING = frozenset(
    """_Convolution _TransposedConvolution _MatMul Einsum Square SquaredDifference Exp Sigmoid Softmax Softplus Shape
    ShapeN Size _NarrowProduct""".split()  # noqa: SIM905
)


def sensitive_filters(nodes: Mapping[str, Node]) -> set[Ref]:
    """Return the filters of each convolution whose result reaches a comparison, a root or the like.

    `nodes` are in order.
    """
    sensitive: set[str] = set()
    for node in reversed(list(nodes.values())):
        is_abrupt = node.op in _ABRUPT or node.attrs.get("activations") == "quantised"
        if is_abrupt or (node.name in sensitive and node.op not in _FORGIVING):
            sensitive.update(name for name, _ in node.inputs)
        elif node.op in _DIVISIONS:
            sensitive.update(name for name, _ in node.inputs[1:])
    convolutions = [node for node in nodes.values() if node.op in _CONVOLUTIONS and node.name in sensitive]
    return {ref for node in convolutions for ref in node.inputs[1:]}


def looks_learned(weights: Array) -> bool:
    """Say whether each filter in use has both signs, few zeros, and weights that are not whole numbers in some unit.

    Box filters, masks, differences and one-hot filters fail, as do weights that are huge or not finite.
    """
    sizes = np.abs(weights)
    largest = sizes.max()
    if not 0 < largest < _LARGEST_WEIGHT:
        return False
    inputs, outputs = (sizes.max(others) > _DEAD * largest for others in ((0, 1, 3), (0, 1, 2)))
    filters = weights[:, :, inputs][..., outputs].reshape(-1, outputs.sum())
    low, high = filters.min(0), filters.max(0)
    steps = np.ldexp(filters, -np.frexp(np.maximum(-low, high))[1]) * _GRID
    is_whole = (steps == np.rint(steps)).all(0)
    return bool(((low < 0) & (high > 0) & ((filters == 0).mean(0) <= _MOST_ZEROS) & ~is_whole).all())


def gains(weights: Array) -> Array:
    """Return how strongly the filters weigh each input channel, where the strongest has 1."""
    means = np.abs(weights).mean((0, 1, 3), np.float64)
    return np.maximum(means / means.max(), _LEAST_GAIN).astype(np.float32)  # type: ignore[no-any-return]


def at_points(weights: Array, size: int) -> Array:
    """Return 3x3 filters at each point of the transform for `size` x `size` outputs, as [point, depth, count]."""
    points = _POINTS[size]
    rows = [[p**i / math.prod(p - q for q in points if q != p) for i in range(3)] for p in points] + [[0, 0, 1]]
    taps = weights.reshape(9, *weights.shape[2:]).astype(np.float64)
    return np.concatenate([np.tensordot(np.kron([row], rows), taps, 1).astype(np.float32) for row in rows])

"""The parts that every attention op is made of. Heads lie as [batch, head, position, feature].

Masks are worked out in float32, from lengths and shapes, so that they are native and do not divide a partition.
"""

from __future__ import annotations

from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx.building import FLOAT32, Value, cast, constant, emit, size_along, swapped, transposed
from mmrt.frontends.onnx.rules.creation import LAST
from mmrt.frontends.onnx.rules.movement import concat, slice_
from mmrt.frontends.onnx.rules.products import mat_mul
from mmrt.frontends.onnx.rules.reductions import reduced
from mmrt.ops.registry import require

LOWEST = -3.4028234663852886e38  # of float32
POSITIONS = 2  # the axis


def known_rank(x: Value, what: str) -> int:
    """For an input whose meaning depends on its rank."""
    if x.rank is None:
        raise UnimplementedError(f"the rank of {what} is not known before a run")
    return x.rank


def reshaped(x: Value, *sizes: int | Value) -> Value:
    """A size of 0 is the input's own, and one of -1 is what is left. A Value is a scalar."""
    if all(isinstance(size, int) for size in sizes):
        return emit("onnx.Reshape", x, constant(sizes))
    return emit("onnx.Reshape", x, emit("Pack", *(constant(n) if isinstance(n, int) else n for n in sizes)))


def part(x: Value, axis: int, start: int | Value = 0, end: int | Value = LAST, step: int = 1) -> Value:
    first, last = (constant([n]) if isinstance(n, int) else reshaped(n, 1) for n in (start, end))
    return slice_(x, first, last, constant([axis]), constant([step]))


def with_axes(x: Value, *axes: int) -> Value:
    return emit("onnx.Unsqueeze", x, constant(axes))


def split_heads(x: Value, heads: int) -> Value:
    """From [batch, position, features of all heads]."""
    require(heads > 0, f"it has {heads} heads")
    require(x.rank in (3, None), f"it needs a tensor of rank 3, not {x.rank}")
    checked = emit("Transpose", x, constant([0, 1, 2])) if x.rank is None else x
    return transposed(reshaped(checked, 0, 0, heads, -1), (0, 2, 1, 3))


def joined_heads(x: Value) -> Value:
    return reshaped(transposed(x, (0, 2, 1, 3)), 0, 0, -1)


def count_to(limit: Value) -> Value:
    return emit("onnx.Range", constant(0), limit, constant(1))


def positions_of(x: Value) -> Value:
    """Number the positions of some heads, in float32."""
    return cast(count_to(size_along(x, POSITIONS)), FLOAT32)


def where_less(a: Value, b: Value, chosen: float, other: Value | float = 0) -> Value:
    return emit("SelectV2", emit("Less", a, b), a.like(chosen), a.like(other))


def rotated(x: Value, cos: Value, sin: Value, is_interleaved: int, is_whole: bool = False) -> Value:
    """Turn pairs of features by angles whose cosines and sines broadcast to [batch, head, position, pair].

    The features of a pair are neighbours, or else lie in the two halves. Unless `is_whole`, some may be left over.
    """
    pairs = size_along(cos, -1)
    turning = x if is_whole else part(x, -1, 0, pairs * 2)
    if is_interleaved:
        a, b = part(turning, -1, 0, step=2), part(turning, -1, 1, step=2)
        turned = reshaped(emit("Pack", a * cos - b * sin, a * sin + b * cos, axis=-1), 0, 0, 0, -1)
    else:
        a, b = part(turning, -1, 0, pairs), part(turning, -1, pairs)
        turned = concat(a * cos - b * sin, a * sin + b * cos, axis=-1)
    return turned if is_whole else concat(turned, part(x, -1, pairs * 2), axis=-1)


def _by_group(a: Value, b: Value, heads: int, groups: int) -> Value:
    """Multiply the heads of `a` by those of `b`, of which there is one for each group. A group is one tall matrix."""
    if heads == groups:
        return mat_mul(a, b)
    require(groups > 0 and heads % groups == 0, f"{heads} heads do not make {groups} equal groups")
    return reshaped(mat_mul(reshaped(a, 0, groups, -1, 0), b), 0, heads, -1, 0)


def scores_of(q: Value, k: Value, heads: int, groups: int, scale: float = 0, softcap: float = 0) -> Value:
    """Return [batch, head, query, key]. A `scale` of 0 is one over the root of the features' count."""
    factor = q.like(scale) if scale else emit("Rsqrt", cast(size_along(q, -1), q.dtype))
    scores = _by_group(q, swapped(k, -2), heads, groups) * factor
    return emit("Tanh", scores / softcap) * softcap if softcap else scores


def weights_of(scores: Value, sink: Value | None = None) -> Value:
    """A `sink` is one more score for each row, which takes its share of the softmax and has no value."""
    if sink is None:
        return emit("Softmax", scores)
    last = constant([-1])
    largest = emit("Maximum", reduced("Max", scores, last), sink)
    powers = emit("Exp", scores - largest)
    return powers / (reduced("Sum", powers, last) + emit("Exp", sink - largest))


def attended(weights: Value, v: Value, heads: int, groups: int) -> Value:
    """Return [batch, query, features of all heads]."""
    return joined_heads(_by_group(weights, v, heads, groups))

"""The parts that every attention op is made of. Heads lie as [batch, head, position, feature].

Masks are worked out in float32, from lengths and shapes, so that they are native and do not divide a partition.
"""

from __future__ import annotations

from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx.building import FLOAT32, Value, cast, constant, emit, size_along, swapped, transposed, widened
from mmrt.frontends.onnx.rules.creation import LAST
from mmrt.frontends.onnx.rules.movement import concat, pad, slice_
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


def where_less(a: Value, b: Value, chosen: Value | float, other: Value | float = 0) -> Value:
    """A number has the dtype of the other side, or else is float32."""
    like = next((side for side in (chosen, other) if isinstance(side, Value)), None) or constant(0, FLOAT32)
    return emit("SelectV2", emit("Less", a, b), like.like(chosen), like.like(other))


def _padded(x: Value, before: int, after: int | Value) -> Value:
    """With zeros, along the features."""
    return pad(x, emit("Pack", constant(before), constant(0).like(after)), None, constant([-1]), mode="constant")


def _for_neighbours(first: Value, second: Value) -> Value:
    return reshaped(emit("Pack", first, second, axis=-1), 0, 0, 0, -1)


def rotated(heads: Value, cos: Value, sin: Value, is_interleaved: int, is_whole: bool) -> Value:
    """Turn pairs of features by the angles whose cosines and sines are given, as [batch, position, pair].

    The features of a pair are neighbours, or else lie in the two halves. Unless `is_whole`, some may be left over.
    """
    pairs, (cos, sin) = size_along(cos, -1), (with_axes(widened(each), 1) for each in (cos, sin))
    x = widened(heads) if is_whole else part(widened(heads), -1, 0, pairs * 2)
    if is_interleaved:  # two shifted views bring each feature its partner, where picking every other one would be slow
        wider, is_second = _padded(x, 1, 1), emit("FloorMod", count_to(pairs * 2), constant(2))
        partners = where_less(constant(0), is_second, part(wider, -1, 0, -2), part(wider, -1, 2))
        y = x * _for_neighbours(cos, cos) + partners * _for_neighbours(-sin, sin)
    else:
        a, b = part(x, -1, 0, pairs), part(x, -1, pairs)
        y = concat(a * cos - b * sin, a * sin + b * cos, axis=-1)
    if not is_whole:  # joining what is left over would not be native when that is nothing
        width = size_along(heads, -1)
        y = where_less(count_to(width), pairs * 2, _padded(y, 0, width - pairs * 2), widened(heads))
    return cast(y, heads.dtype)


def by_group(a: Value, b: Value, heads: int | Value, groups: int | Value) -> Value:
    """Multiply the heads of `a` by those of `b`, of which there is one for each group. A group is one tall matrix."""
    if heads == groups:
        return mat_mul(a, b)
    rows, depth = size_along(a, POSITIONS), size_along(a, -1)
    grouped = reshaped(a, 0, groups, -1, rows, depth)  # which fails unless the groups are equal
    return reshaped(mat_mul(reshaped(grouped, 0, 0, -1, depth), b), 0, heads, rows, 0)


def scores_of(q: Value, k: Value, heads: int | Value, groups: int | Value, scale: float | None) -> Value:
    """Return [batch, head, query, key]. By default the scale is one over the root of the features' count."""
    factor = emit("Rsqrt", cast(size_along(q, -1), q.dtype)) if scale is None else q.like(scale)
    return by_group(q, swapped(k, -2), heads, groups) * factor


def capped(scores: Value, softcap: float) -> Value:
    return emit("Tanh", scores / softcap) * softcap if softcap > 0 else scores


def weights_of(scores: Value, sink: Value | None = None) -> Value:
    """A `sink` is one more score for each row, which takes its share of the softmax and has no value."""
    if sink is None:
        return emit("Softmax", scores)
    last = constant([-1])
    largest = emit("Maximum", reduced("Max", scores, last), sink)
    powers = emit("Exp", scores - largest)
    return powers / (reduced("Sum", powers, last) + emit("Exp", sink - largest))

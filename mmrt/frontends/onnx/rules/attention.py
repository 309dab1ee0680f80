"""The standard's attention ops. Their functions would copy the keys and values of each group for each of its heads."""

from __future__ import annotations

import math

from mmrt.frontends.onnx.attending import (
    POSITIONS,
    by_group,
    capped,
    joined_heads,
    positions_of,
    rotated,
    scores_of,
    split_heads,
    where_less,
    with_axes,
)
from mmrt.frontends.onnx.building import BOOL, FLOAT32, FLOAT64, Value, cast, constant, emit, size_along, widened
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.indexing import gather
from mmrt.frontends.onnx.rules.movement import concat, pad
from mmrt.frontends.onnx.rules.reductions import reduced
from mmrt.ops.registry import require


def _has_heads(x: Value, heads: int) -> bool:
    """Say whether an input is already split. Where its rank is unknown, a count of heads says that it is not."""
    return not heads if x.rank is None else x.rank == 4


def _as_terms(mask: Value, scores: Value) -> Value:
    """Return what a mask adds to the scores. It leaves out the keys that it is too short for."""
    hidden = scores.like(-math.inf)
    terms = emit("SelectV2", mask, scores.like(0), hidden) if mask.dtype is BOOL else cast(mask, scores.dtype)
    lacking = size_along(scores, -1) - size_along(mask, -1)
    return pad(terms, emit("Pack", constant(0), lacking), hidden, constant([-1]), mode="constant")


@rule("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softmax_precision: int = 0,
) -> list[Value]:
    """Return the result, all the keys and values, and one stage of the scores. A query that sees no key gives 0."""
    require(bool(past_key) == bool(past_value), "it needs both a past key and a past value, or neither")
    require(0 <= qk_matmul_output_mode <= 3, f"qk_matmul_output_mode is {qk_matmul_output_mode}")
    heads: int | Value = q_num_heads
    groups: int | Value = kv_num_heads
    if has_heads := _has_heads(query, q_num_heads):
        q, k, v, heads, groups = query, key, value, size_along(query, 1), size_along(key, 1)
    else:
        q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    queries = with_axes(positions_of(q), 1)
    ends = key_counts and with_axes(cast(key_counts, FLOAT32), 1, 2, 3)
    if past_key and past_value:
        k, v = concat(past_key, k, axis=POSITIONS), concat(past_value, v, axis=POSITIONS)
        queries += cast(size_along(past_key, POSITIONS), FLOAT32)
    elif ends:
        queries += ends - cast(size_along(q, POSITIONS), FLOAT32)

    raw = scores_of(widened(q), widened(k), heads, groups, scale)
    scores, keys = capped(raw, softcap), positions_of(k)
    terms = [] if mask is None else [_as_terms(mask, scores)]
    if is_causal or right_window_size >= 0:
        terms.append(where_less(queries + (0 if is_causal else right_window_size), keys, -math.inf))
    if left_window_size >= 0:
        terms.append(where_less(keys, queries - left_window_size, -math.inf))
    if ends:
        terms.append(where_less(keys, ends, 0, -math.inf))
    terms = [cast(term, scores.dtype) for term in terms]
    bias = sum(terms[1:], terms[0]) if terms else None
    biased = scores if bias is None else scores + bias

    is_double = softmax_precision and dtype_of(softmax_precision) is FLOAT64
    weights = cast(emit("Softmax", cast(biased, FLOAT64) if is_double else biased), scores.dtype)
    if bias and (mask or ends or left_window_size >= 0):
        sees_none = emit("Equal", reduced("Max", bias, constant([-1])), bias.like(-math.inf))
        weights = emit("SelectV2", sees_none, weights.like(0), weights)
    y = cast(by_group(weights, cast(v, weights.dtype), heads, groups), q.dtype)
    stage = (raw, scores, biased, weights)[qk_matmul_output_mode]
    return [y if has_heads else joined_heads(y), k, v, cast(stage, q.dtype)]


@rule("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Value:
    """The tables have a row for each position that `positions` can name, or else for each of the input's own."""
    if positions is not None:
        cos, sin = gather(cos, positions, axis=0), gather(sin, positions, axis=0)
    if _has_heads(x, num_heads):
        return rotated(x, cos, sin, interleaved, not rotary_embedding_dim)
    return joined_heads(rotated(split_heads(x, num_heads), cos, sin, interleaved, not rotary_embedding_dim))

"""The attention ops of ONNX Runtime's own domain, as its CPU provider computes them."""

from __future__ import annotations

from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.frontends.onnx.attending import (
    LOWEST,
    POSITIONS,
    by_group,
    capped,
    count_to,
    joined_heads,
    known_rank,
    part,
    positions_of,
    reshaped,
    rotated,
    scores_of,
    split_heads,
    weights_of,
    where_less,
    with_axes,
)
from mmrt.frontends.onnx.building import (
    FLOAT32,
    INT64,
    Value,
    cast,
    constant,
    emit,
    emit_all,
    scalar,
    size_along,
    transposed,
    widened,
)
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.indexing import gather
from mmrt.frontends.onnx.rules.movement import concat
from mmrt.frontends.onnx.rules.normalising import rms_norm
from mmrt.frontends.onnx.rules.products import mat_mul
from mmrt.frontends.onnx.rules.quantised import mat_mul_integer_to_float
from mmrt.ops.registry import require

_FILTER = -10000.0  # what a mask adds to a score by default


def _refuse(**settings: object) -> None:
    """Refuse the first of these attributes and inputs that is set."""
    for name, setting in settings.items():
        if setting:
            kind = "input" if isinstance(setting, Value) else "attribute"
            raise UnimplementedError(f"its {kind} {name} is not handled")


def _padding(given: Value, k: Value, filter_value: float) -> Value:
    """Return what a mask adds to the scores.

    One of rank 2 or 3 has a 0 for each key that is left out. A vector has where the keys of each entry of the batch
    end, and then, if it is twice as long, where they start.
    """
    mask, rank = cast(given, FLOAT32), known_rank(given, "its mask")
    if rank > 3:
        raise UnimplementedError(f"a mask of rank {rank} is not handled")
    if rank > 1:
        return with_axes(where_less(mask.like(0), mask, 0, filter_value), *range(1, 5 - rank))
    batch, keys = size_along(k, 0), positions_of(k)
    has_starts = cast(emit("Equal", size_along(mask, 0), batch * 2), FLOAT32)
    ends, starts = part(mask, 0, 0, batch), part(mask, 0, size_along(mask, 0) - batch) * has_starts
    ends, starts = with_axes(ends, 1, 2, 3), with_axes(starts, 1, 2, 3)
    return where_less(keys, starts, filter_value, where_less(keys, ends, 0, filter_value))


def _multi_head(
    q: Value,
    k: Value,
    v: Value,
    pasts: list[Value],
    mask: Value | None,
    bias: Value | None,
    heads: int,
    is_causal: int,
    scale: float,
    filter_value: float,
) -> list[Value]:
    """Return the result, all the keys, all the values, and the scores."""
    queries = positions_of(q)
    if pasts:
        queries += cast(size_along(pasts[0], POSITIONS), FLOAT32)
        k, v = (concat(past, new, axis=POSITIONS) for past, new in zip(pasts, (k, v), strict=True))
    added = None if mask is None else _padding(mask, k, filter_value)
    if is_causal:
        added = where_less(with_axes(queries, 1), positions_of(k), LOWEST, added or 0)
    scores = scores_of(widened(q), widened(k), heads, heads, scale or None)
    for term in filter(None, (bias, added)):
        scores += cast(term, scores.dtype)
    y = joined_heads(by_group(weights_of(scores), widened(v), heads, heads))
    return [cast(y, q.dtype), k, v, cast(scores, q.dtype)]


def _projected(
    qkv: Value,
    sizes: tuple[int, ...],
    past: Value | None,
    mask: Value | None,
    bias: Value | None,
    heads: int,
    is_causal: int,
    scale: float,
    filter_value: float,
) -> list[Value]:
    """Attend to queries, keys and values that lie side by side. The past, like the present, stacks keys on values."""
    if sizes:
        parts = emit_all("SplitV", qkv, constant(sizes), constant(-1), num_split=3)
    else:
        parts = emit_all("Split", constant(-1), qkv, num_split=3)
    q, k, v = (split_heads(each, heads) for each in parts)
    pasts = [] if past is None else emit_all("Unpack", past, num=2)
    y, keys, values, _ = _multi_head(q, k, v, pasts, mask, bias, heads, is_causal, scale, filter_value)
    return [y, emit("Pack", keys, values)]


@rule("com.microsoft::Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    rotary_embedding_dim: int = 0,  # which only counts with `do_rotary`
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    qkv = mat_mul(x, weights) if bias is None else mat_mul(x, weights) + bias
    return _projected(
        qkv, qkv_hidden_sizes, past, mask, attention_bias, num_heads, unidirectional, scale, mask_filter_value
    )


@rule("com.microsoft::QAttention")
def q_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    qkv = mat_mul_integer_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _projected(qkv, (), past, mask, None, num_heads, unidirectional, scale, mask_filter_value)


def _interleaved_heads(packed: Value, count: int) -> list[Value]:
    """Take apart [batch, position, head, count, feature]."""
    return emit_all("Unpack", transposed(packed, (3, 0, 2, 1, 4)), num=count)


@rule("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """Keys and values of rank 4 are already split into heads, and have their bias."""
    has_heads = key is not None and key.rank == 4
    if key is None:
        q, k, v = _interleaved_heads(query, 3)
    elif value is None:
        q, (k, v) = split_heads(query, num_heads), _interleaved_heads(key, 2)
    else:
        q = split_heads(query, num_heads)
        k, v = (x if has_heads else split_heads(x, num_heads) for x in (key, value))
    if bias is not None:
        width = size_along(q, -1) * num_heads
        q += reshaped(part(bias, 0, 0, width), num_heads, 1, -1)
        if not has_heads:
            k += reshaped(part(bias, 0, width, width * 2), num_heads, 1, -1)
            v += reshaped(part(bias, 0, width * 2), num_heads, 1, -1)
    pasts = [past for past in (past_key, past_value) if past]
    require(len(pasts) != 1, "it needs both a past key and a past value, or neither")
    return _multi_head(q, k, v, pasts, mask, attention_bias, num_heads, unidirectional, scale, mask_filter_value)


def _counted_on(ids: Value, length: Value) -> Value:
    """Return positions as [batch or 1, length]. A single one is the first of them."""
    is_single = cast(emit("Equal", emit("Size", ids, out_type=INT64), constant(1)), INT64)
    return reshaped(ids, -1, size_along(ids, -1)) + count_to(length) * is_single


@rule("com.microsoft::RotaryEmbedding")
def rotary_embedding(
    x: Value,
    ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim:
        cos, sin = (part(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    if has_heads := known_rank(x, "its input") == 4:
        heads = x
    elif num_heads:
        heads = split_heads(x, num_heads)
    else:
        heads = transposed(reshaped(x, 0, 0, -1, size_along(cos, 1) * 2), (0, 2, 1, 3))
    turns = _counted_on(ids, size_along(heads, POSITIONS))
    y = rotated(heads, gather(cos, turns, axis=0), gather(sin, turns, axis=0), interleaved, not rotary_embedding_dim)
    return y if has_heads else joined_heads(y)


@rule("com.microsoft::GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Value | None]:
    """Each entry of the batch has its own length, and is padded on the right, in the caches as in the queries."""
    _refuse(k_scale=k_scale, v_scale=v_scale, k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    _refuse(kv_cache_bit_width=kv_cache_bit_width, sliding_window_cache=sliding_window_cache)
    if key is None or value is None:
        counts = constant([num_heads, kv_num_heads, kv_num_heads])
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = emit_all("SplitV", packed, counts, constant(1), num_split=3)
    else:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if q_norm_weight:
        q = rms_norm(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
    if k_norm_weight:
        k = rms_norm(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]

    length, total = size_along(q, POSITIONS), cast(scalar(total), INT64)
    ends = reshaped(cast(last_positions, INT64), -1, 1) + 1
    counts = emit("Minimum", ends, length) if query_lengths is None else reshaped(cast(query_lengths, INT64), -1, 1)
    starts = ends - counts
    positions = emit("Minimum", starts + count_to(length), ends - 1)  # padding repeats the last one
    if do_rotary:
        if not (cos and sin):
            raise InvalidArgumentError("do_rotary needs cos_cache and sin_cache")
        turns = positions if ids is None else _counted_on(ids, length)
        is_whole = bool(past_key and past_key.shape and cos.shape and past_key.shape[-1] == 2 * cos.shape[-1])
        cos, sin = gather(cos, turns, axis=0), gather(sin, turns, axis=0)
        q, k = (rotated(x, cos, sin, rotary_interleaved, is_whole) for x in (q, k))
    keys = emit("onnx.AppendToCache", k, starts, counts, total, past_key)
    values = emit("onnx.AppendToCache", v, starts, counts, total, past_value)

    k, v = (widened(part(cache, POSITIONS, 0, total)) for cache in (keys, values))
    scores = capped(scores_of(widened(q), k, num_heads, kv_num_heads, scale or None), softcap)
    if attention_bias is not None:
        scores += widened(part(attention_bias, -1, 0, total))
    newest, each = with_axes(cast(positions if causal else ends - 1, FLOAT32), 1, 3), positions_of(k)
    masked = where_less(newest, each, LOWEST, scores)
    if local_window_size > 0:
        masked = where_less(each + (local_window_size - 1), newest, LOWEST, masked)
    sink = reshaped(widened(head_sink), -1, 1, 1) if head_sink else scores.like(0) if smooth_softmax == 1 else None
    weights = weights_of(masked, sink)
    shown = {1: scores, 2: weights}.get(qk_output)
    y = joined_heads(by_group(weights, v, num_heads, kv_num_heads))
    return [cast(y, q.dtype), keys, values, shown and cast(shown, q.dtype)]

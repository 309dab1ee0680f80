"""Attention, and the compound ops of ONNX Runtime's own domain."""

import numpy as np

from tests.support.onnx_cases import case


def small(d, *shape, dtype="f4"):
    """Numbers that keep a softmax soft."""
    return np.asarray(d.array(*shape) / 6, dtype)


def maybe(d, x):
    return x if d.chance() else None


@case("com.microsoft::Gelu com.microsoft::BiasGelu com.microsoft::FastGelu com.microsoft::QuickGelu", since=13)
def _(d, op):
    shape = d.shape(1)
    bias = [d.array(shape[-1])] * ("Bias" in op or ("Fast" in op and d.chance()))
    return d[op](d.data(*shape), *bias, **({"alpha": 0.8} if "Quick" in op and d.chance() else {}))


@case("com.microsoft::FusedMatMul", since=13)
def _(d, op):
    (m, k, n), batch = d.shape(3, 3), d.shape(0, 2)
    attrs, inputs = {"alpha": d.pick(1.0, 0.3)}, []
    for side, (rows, columns) in {"A": (m, k), "B": (k, n)}.items():
        attrs[f"trans{side}"], attrs[f"transBatch{side}"] = flip, flip_batch = (
            d.between(0, 1),
            d.between(0, bool(batch)),
        )
        rows, columns = (columns, rows) if flip else (rows, columns)
        inputs.append(d.input(d.array(*([rows, *batch] if flip_batch else [*batch, rows]), columns), "open"))
    return d[op](*inputs, **attrs)


@case("com.microsoft::FusedGemm", since=13)
def _(d, op):
    m, k, n = d.shape(3, 3)
    terms = {"Relu": "", "Tanh": "", "LeakyRelu": "alpha", "HardSigmoid": "alpha beta", "ThresholdedRelu": "alpha"}
    activation = d.pick(*terms)
    attrs = {f"activation_{name}": d.pick(0.2, 0.6) for name in terms[activation].split()}
    return d[op](d.data(m, k), d.array(n, k), d.array(n), transB=1, beta=0.5, activation=activation, **attrs)


@case("com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization", since=13)
def _(d, op):
    shape, dtype = [*d.shape(2, 2), d.between(4, 20)], d.pick("f4", "f4", "f2")
    optional = [maybe(d, d.array(shape[-1], dtype=dtype)) for _ in range(1 if "Simplified" in op else 2)]
    skip = d.array(*d.pick(shape, shape[1:], [1, *shape[1:]]), dtype=dtype)
    scale = d.array(shape[-1], dtype=dtype)
    return d[op](d.data(*shape, dtype=dtype), skip, scale, *optional, epsilon=d.pick(1e-12, 0.1), outputs=4)[::3]


def lengths(d, batch, most):
    return d.rng.integers(1, most + 1, batch).astype("i4")


@case("com.microsoft::EmbedLayerNormalization com.microsoft::QEmbedLayerNormalization", since=13)
def _(d, op):
    batch, length = d.shape(2, 2)
    ids, segment_ids, position_ids = (d.rng.integers(0, 7, (batch, length)).astype("i4") for _ in range(3))
    mask = maybe(d, (np.arange(length) < lengths(d, batch, length)[:, None]).astype("i4"))
    shapes = (7, 8), (7, 8), (7, 8), (8,), (8,)
    if "QEmbed" in op:
        tables, zeros = [d.rng.integers(0, 256, shape, "u1") for shape in shapes], d.rng.integers(0, 256, 5, "u1")
        return d[op](d.input(ids), segment_ids, *tables, mask, *d.rng.random(5, "f"), *zeros, outputs=2)
    tables = [d.array(*shape) for shape in shapes]
    if d.chance():
        segment_ids = tables[2] = None
    return d[op](d.input(ids, "open"), segment_ids, *tables, mask, maybe(d, position_ids), outputs=3)


def key_mask(d, batch, length, total):
    """In each of its forms. Every query may see the first key, unless it is padded on the left."""
    ends = lengths(d, batch, total)
    rows = (np.arange(total) < ends[:, None]).astype("i4")
    square = (d.rng.random((batch, length, total)) < 0.7).astype("i4") | (np.arange(total) == 0)
    return d.pick(None, ends, np.concatenate([ends, ends // 2]), rows, rows[:, ::-1].copy(), square)


def attention_attrs(d, heads):
    attrs = {"num_heads": heads, "unidirectional": d.between(0, 1), "mask_filter_value": d.pick(-3.0, -3.4e38)}
    return attrs | ({"scale": 0.3} if d.chance() else {})


@case("com.microsoft::Attention com.microsoft::QAttention", since=13)
def _(d, op):
    (batch, length, heads, size), before = d.shape(4, 4), d.pick(None, 0, 3)
    total, width, attrs = length + (before or 0), heads * size, attention_attrs(d, heads)
    past, mask = None if before is None else small(d, 2, batch, heads, before, size), key_mask(d, batch, length, total)
    count = 1 if past is None else 2
    if "QAtt" in op:
        x, w = d.rng.integers(0, 256, (batch, length, 6), "u1"), d.rng.integers(-63, 64, (6, 3 * width), "i1")
        inputs = w, small(d, 3 * width), np.float32(0.005), np.float32(0.01), mask, np.uint8(120), np.int8(2), past
        return d[op](d.input(x, "open"), *inputs, outputs=count, **attrs)
    columns = 3 * width
    if past is None and d.chance():
        attrs["qkv_hidden_sizes"], columns = [width, width, 2 * width], 4 * width
    bias = maybe(d, small(d, d.pick(1, batch), d.pick(1, heads), length, total))
    inputs = small(d, 6, columns), small(d, columns), mask, past, None if before is not None else bias
    return d[op](d.input(small(d, batch, length, 6), "open"), *inputs, outputs=count, **attrs)


@case("com.microsoft::MultiHeadAttention", since=13)
def _(d, op):
    (batch, length, heads, size), before = d.shape(4, 4), d.pick(None, None, 0, 3)
    attrs, width = attention_attrs(d, heads), heads * size
    new = length if before is not None or attrs["unidirectional"] else d.between(1, 6)
    has_heads, total = before is None and d.chance(0.3), new + (before or 0)
    k, v = (small(d, *((batch, heads, new, size) if has_heads else (batch, new, width))) for _ in range(2))
    pasts = [] if before is None else [small(d, batch, heads, before, size) for _ in range(2)]
    mask, bias = key_mask(d, batch, length, total), maybe(d, small(d, d.pick(1, batch), heads, length, total))
    mask = None if mask is not None and mask.shape == (2 * batch,) else mask
    inputs = k, v, maybe(d, small(d, 3 * width)), mask, bias, *pasts
    return d[op](d.input(small(d, batch, length, width), "open"), *inputs, outputs=3 if pasts else 1, **attrs)


def angles(d, pairs, dtype="f4"):
    turns = d.array(12, pairs)
    return np.cos(turns).astype(dtype), np.sin(turns).astype(dtype)


@case("com.microsoft::RotaryEmbedding", since=13)
def _(d, op):
    (batch, length, heads), pairs, attrs = d.shape(3, 3), d.between(1, 4), {"interleaved": d.between(0, 1)}
    size = 2 * pairs
    if d.chance():
        attrs |= {"rotary_embedding_dim": size, "num_heads": heads}
        size += d.pick(0, 2, 6)
    x = d.array(*d.pick((batch, length, heads * size), (batch, heads, length, size)))
    ids = d.pick(np.array([d.between(0, 6)]), d.rng.integers(0, 12, (batch, length)))
    return d[op](d.input(x, "open"), ids, *angles(d, pairs), **attrs)


@case("com.microsoft::GroupQueryAttention", since=13)
def _(d, op):
    """A prompt, a token for each entry of a ragged batch, or some more tokens for one entry."""
    groups, size, dtype = d.between(1, 3), d.pick(16, 32), d.pick("f4", "f4", "f2")
    heads, (batch, length, before) = groups * d.between(1, 3), d.pick((2, 4, 0), (3, 1, 5), (1, 3, 4))
    total = before + length
    ends = lengths(d, batch, total) if length == 1 else np.full(batch, total, "i4")
    ends[0] = total
    attrs = {"num_heads": heads, "kv_num_heads": groups}
    options = {"scale": 0.2, "softcap": 1.5, "local_window_size": 2, "smooth_softmax": 1, "rotary_interleaved": 1}
    attrs |= {name: value for name, value in options.items() if d.chance(0.3)} | {"do_rotary": d.between(0, 1)}
    qkv = [small(d, batch, length, count * size, dtype=dtype) for count in (heads, groups, groups)]
    q, k, v = (np.concatenate(qkv, -1), None, None) if d.chance(0.3) else qkv
    pasts = [d.input(small(d, batch, groups, before, size, dtype=dtype), "open") for _ in range(2)]
    tables = angles(d, d.pick(8, size // 2), dtype) if attrs["do_rotary"] else (None, None)
    ids = maybe(d, d.rng.integers(0, 12, (batch, length))) if before else None
    bias, sink = maybe(d, small(d, batch, 1, length, total, dtype=dtype)), maybe(d, small(d, heads, dtype=dtype))
    inputs = k, v, *pasts, ends - 1, np.array(total, "i4"), *tables, ids, bias, sink
    return d[op](d.input(q, "open"), *inputs, outputs=3, **attrs)


@case("RotaryEmbedding", since=23)
def _(d, op):
    (batch, length, heads), pairs, attrs = d.shape(3, 3), d.between(1, 4), {"interleaved": d.between(0, 1)}
    size, shape = 2 * pairs, (batch, length)
    if d.chance():
        attrs["rotary_embedding_dim"] = size
        size += d.pick(0, 2, 6)
    if d.chance():
        x, attrs["num_heads"] = d.data(batch, length, heads * size), heads
    else:
        x = d.data(batch, heads, length, size)
    ids = d.rng.integers(0, 12, shape)
    tables = angles(d, pairs)
    return d[op](x, *d.pick([*tables, ids], [table[ids] for table in tables]), **attrs)


@case("Attention", since=23)
def _(d, op):
    (batch, length, new, size), groups, before = d.shape(4, 4), d.between(1, 3), d.pick(None, 2)
    heads, total, attrs = groups * d.between(1, 3), new + (before or 0), {"is_causal": d.between(0, new == length)}
    attrs |= {name: value for name, value in {"scale": 0.3, "softcap": 1.5}.items() if d.chance(0.3)}
    qkv = [small(d, batch, count, rows, size) for count, rows in ((heads, length), (groups, new), (groups, new))]
    if d.chance():
        qkv = [x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in qkv]
        attrs |= {"q_num_heads": heads, "kv_num_heads": groups}
    terms = small(d, *d.pick((), (1, heads), (batch, 1)), length, total)
    pasts = [] if before is None else [small(d, batch, groups, before, size) for _ in range(2)]
    mask = d.pick(None, terms, (terms > 0) | (np.arange(total) == 0))
    return d[op](*(d.input(x, "open") for x in qkv), mask, *pasts, outputs=3 if pasts else 1, **attrs)

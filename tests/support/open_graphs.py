"""Graphs whose sizes are open, and which work out shapes as they run, as exported transformers do."""

import numpy as np

from benchmarks.builder import Builder

WIDTH, HEADS, WORDS = 16, 2, 50


def _size(g, x, axis):
    return g.GatherV2(g.Shape(x), axis, 0)


def decoder(layers=1):
    """Return a language model that is fed its past, and the names of its scores and each layer's present."""
    g, rng = Builder(), np.random.default_rng(0)
    weights = lambda *shape: rng.standard_normal(shape, "f") / 4  # noqa: E731
    ids, mask = g.input("ids", [-1, -1], np.int64), g.input("mask", [-1, -1], np.int64)
    pasts = [g.input(f"past{layer}", [-1, HEADS, -1, WIDTH // HEADS]) for layer in range(layers)]
    batch, length, before = _size(g, ids, 0), _size(g, ids, 1), _size(g, pasts[0], 2)
    positions = g.Range(before, total := g.AddV2(before, length), 1)
    x = g.AddV2(g.GatherV2(weights(WORDS, WIDTH), ids, 0), g.GatherV2(weights(600, WIDTH), positions, 0))
    is_earlier = g.LessEqual(g.Range(0, total, 1), g.ExpandDims(positions, 1))
    is_seen = g.LogicalAnd(is_earlier, g.Cast(g.Reshape(mask, g.Pack(batch, 1, 1, total)), DstT=np.bool_))

    def heads(y):
        y = g.Reshape(g.BatchMatMulV2(y, weights(WIDTH, WIDTH)), g.Pack(batch, length, HEADS, -1))
        return g.Transpose(y, [0, 2, 1, 3])

    presents = []
    for past in pasts:
        presents.append(present := g.ConcatV2(past, heads(x), 2))
        scores = g.SelectV2(is_seen, g.BatchMatMulV2(heads(x), present, adj_y=True), -1e9)
        mixed = g.Transpose(g.BatchMatMulV2(g.Softmax(scores), present), [0, 2, 1, 3])
        x = g.AddV2(g.BatchMatMulV2(g.Reshape(mixed, g.Pack(batch, length, WIDTH)), weights(WIDTH, WIDTH)), x)
    return g, [g.BatchMatMulV2(x, weights(WIDTH, WORDS)), *presents]


def decoder_feeds(rng, batch, length, past, layers=1):
    return {
        "ids": rng.integers(WORDS, size=(batch, length)),
        "mask": (rng.random((batch, past + length)) < 0.8).astype(np.int64),
        **{f"past{layer}": rng.standard_normal((batch, HEADS, past, WIDTH // HEADS), "f") for layer in range(layers)},
    }


def reshuffled(c):
    """Return a Case's builder and the end of a random chain of ops on `x`, each of which gives [?, ?, 6]."""
    g = c.g

    def count(y):
        """A positive integer that follows from the shape of `y`."""
        a, b = _size(g, y, 0), _size(g, y, 1)
        return c.pick(
            lambda: g.Minimum(a, b),
            lambda: g.AddV2(g.FloorMod(g.Maximum(a, b), 3), 1),
            lambda: g.SelectV2(g.Greater(a, b), 2, 1),
            lambda: g.Div(g.AddV2(b, 3), 4),
            lambda: g.Cast(g.Ceil(g.Sqrt(g.Cast(a, DstT=np.float32))), DstT=np.int32),
            lambda: g.Sub(g.Rank(y), g.Cast(g.Equal(a, 1), DstT=np.int32)),
        )()

    steps = [
        lambda y: g.Transpose(y, [1, 0, 2]),
        lambda y: g.Reshape(y, g.Pack(_size(g, y, 1), -1, 6)),
        lambda y: g.Reshape(y, g.Pack(1, g.Prod(g.Slice(g.Shape(y), [0], [2]), 0), 6)),
        lambda y: g.StridedSlice(y, [0, 0], g.Pack(count(y), count(y)), [1, c.pick(1, 2)]),
        lambda y: g.ConcatV2(y, g.Tanh(y), c.pick(0, 1)),
        lambda y: g.Pad(y, g.Reshape(g.Pack(0, count(y), 1, 0, 0, 0), [3, 2])),
        lambda y: g.Tile(y, g.Pack(g.Minimum(count(y), 2), 1, 1)),
        lambda y: g.Sub(y, g.Mean(y, c.pick(0, 1, 2), keep_dims=True)),
        lambda y: g.RealDiv(y, g.Cast(count(y), DstT=np.float32)),
        lambda y: g.AddV2(y, g.ExpandDims(g.Cast(g.Range(0, _size(g, y, 1), 1), DstT=np.float32), 1)),
        lambda y: g.Mul(y, g.Fill(g.Shape(y), 0.5)),
        lambda y: g.BatchMatMulV2(g.Softmax(g.BatchMatMulV2(y, y, adj_y=True)), y),
        lambda y: g.Cumsum(y, 1),
        lambda y: g.Squeeze(
            g.AvgPool(g.ExpandDims(y, 0), ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME"), squeeze_dims=[0]
        ),
    ]
    y = g.input("x", [-1, -1, 6])
    for _ in range(4):
        y = c.pick(*steps)(y)
    return g, y

"""Seeded graphs of float32 ops on ragged shapes. Each generator fills a Case and returns the tensors to fetch."""

import numpy as np

from benchmarks.builder import Builder
from tests.support import by_definition

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 130)


class Case:
    def __init__(self, seed, declared=False):
        self.rng, self.g, self.feeds, self.declared = np.random.default_rng(seed), Builder(), {}, declared

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def size(self, most=130):
        return self.pick(*(size for size in SIZES if size <= most))

    def feed(self, *shape, declared=False):
        name = self.g.input(f"in{len(self.feeds)}", shape if declared or self.declared else None)
        self.feeds[name] = np.asarray(self.rng.standard_normal(shape, np.float32))
        return name

    def operand(self, *shape, scale=1.0):
        """A constant, or less often a feed."""
        return (
            self.g.const(np.asarray(self.rng.standard_normal(shape) * scale, "f"))
            if self.chance(0.7)
            else self.feed(*shape)
        )

    def shape_of(self, tensor):
        return by_definition(self.g, [tensor], self.feeds)[0].shape

    def broadcastable(self, shape):
        return self.operand(*[size if self.chance(0.6) else 1 for size in shape][self.rng.integers(len(shape) + 1) :])

    def ending(self, y):
        """Some of what follows a product or a window in real models."""
        g, shape = self.g, self.shape_of(y)
        steps = [
            lambda y: g.AddV2(y, self.operand(shape[-1])),
            lambda y: g.Mul(self.operand(*self.pick((), shape[-1:])), y),
            lambda y: g.AddV2(y, self.broadcastable(shape)),
            lambda y: g.AddV2(self.operand(*shape), y),
            self.pick(g.Relu, g.Relu6, g.Softmax, lambda y: g.Mul(y, g.Sigmoid(y)), lambda y: _by_numbers(self, y)),
        ]
        results = [y]
        for step in steps:
            results += [step(results[-1])] if self.chance() else []
        return [results[-1], *([self.pick(*results)] if self.chance(0.2) else [])]


def mat_mul(c):
    m, k, n = (
        c.pick(c.size(), c.size(), 401),
        c.pick(c.size(), c.size(), 300, 900),
        c.pick(c.size(), c.size(), 257, 528),
    )
    ta, tb = c.chance(0.2), c.chance(0.3)
    a, b = c.feed(*((k, m) if ta else (m, k))), c.operand(*((n, k) if tb else (k, n)), scale=k**-0.5)
    return c.ending(c.g.MatMul(a, b, transpose_a=ta, transpose_b=tb))


def batch_mat_mul(c):
    batch, (m, k, n) = [c.size(5) for _ in range(c.pick(1, 2, 3))], (c.size(65) for _ in range(3))
    ta, tb = c.chance(0.3), c.chance()
    left, right = ([size if c.chance(0.8) else 1 for size in batch][c.pick(0, 0, 1) :] for _ in range(2))
    a, b = c.feed(*left, *((k, m) if ta else (m, k))), c.operand(*right, *((n, k) if tb else (k, n)), scale=k**-0.5)
    return c.ending(c.g.BatchMatMulV2(a, b, adj_x=ta, adj_y=tb))


def einsum(c):
    equation = c.pick(
        "abc,cde->abde", "aecd,abcd->acbe", "acbe,aecd->abcd", "abcd,cde->abe", "...c,ec->...e", "a,b->ba"
    )
    sizes = {label: c.size(17) for label in "abcde"}
    left, right = equation.replace("...", "ab").split("->")[0].split(",")
    return c.ending(c.g.Einsum(c.feed(*map(sizes.get, left)), c.operand(*map(sizes.get, right)), equation=equation))


def _sliding(c, channels, taps, dilates=True, explicit=True):
    """Return an input and the attributes of a window over it."""
    dilations = [c.pick(1, 1, 1, 2, 3) if dilates else 1 for _ in taps]
    sizes = [(n - 1) * d + c.size(33) for n, d in zip(taps, dilations, strict=True)]
    strides = c.pick([1, 1], [1, 1], [2, 2], [c.size(4), c.size(4)])
    first = c.chance(0.15)

    def arranged(batch, spatial, depth):
        return [batch, depth, *spatial] if first else [batch, *spatial, depth]

    x = c.feed(*arranged(c.size(3), sizes, channels))
    attrs = {
        "strides": arranged(1, strides, 1),
        "padding": c.pick("SAME", "VALID"),
        "data_format": "NCHW" if first else "NHWC",
    }
    pads = arranged([0, 0], [[c.rng.integers(n), c.rng.integers(n)] for n in taps], [0, 0])
    if explicit and c.chance(0.2):
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": np.ravel(pads).tolist()}
    elif c.chance(0.3):
        x = c.g.Pad(x, (np.array(pads) * c.pick(1, 2)).astype(np.int32))
    return x, attrs | ({"dilations": arranged(1, dilations, 1)} if dilates else {"ksize": arranged(1, taps, 1)})


def convolution(c):
    taps, groups = c.pick([1, 1], [3, 3], [3, 3], [c.size(5), c.size(7)]), c.pick(1, 1, 1, 2, 3)
    depth, count = c.size(130 // groups), c.size(100) * groups
    if c.chance(0.1):  # depthwise
        depth, count = 1, (groups := c.size())
    x, attrs = _sliding(c, depth * groups, taps)
    return c.ending(c.g.Conv2D(x, c.operand(*taps, depth, count, scale=(depth * np.prod(taps)) ** -0.5), **attrs))


def few_channels(c):
    taps, depth = [c.size(3), c.pick(3, 4, 5, 20, 39)], c.size(9)
    x, attrs = _sliding(c, depth, taps, dilates=False)
    del attrs["ksize"]
    return c.ending(c.g.Conv2D(x, c.operand(*taps, depth, c.size(8), scale=0.2), **attrs))


def convolution_3d(c):
    taps, depth = [c.size(3) for _ in range(3)], c.size(9)
    x, w = c.feed(c.size(2), *(n + c.size(7) for n in taps), depth), c.operand(*taps, depth, c.size(33), scale=0.2)
    return c.ending(c.g.Conv3D(x, w, strides=[1, c.size(2), c.size(2), c.size(2), 1], padding=c.pick("SAME", "VALID")))


def transposed(c):
    rank = c.pick(2, 2, 2, 3)
    taps, strides = ([c.size(most) for _ in range(rank)] for most in (5, 3))
    sizes, padding = [n + c.size(16 if rank == 2 else 4) for n in taps], c.pick("SAME", "VALID")
    given = [-(-(n - (k - 1) * (padding == "VALID")) // s) for n, k, s in zip(sizes, taps, strides, strict=True)]
    batch, depth, count = c.size(2), c.size(33), c.size(33)
    op = c.g.Conv2DBackpropInput if rank == 2 else c.g.Conv3DBackpropInputV2
    w, x = c.operand(*taps, count, depth, scale=0.2), c.feed(batch, *given, depth)
    return c.ending(op([batch, *sizes, count], w, x, strides=[1, *strides, 1], padding=padding))


def selection(c):
    """Conditions on whole numbers, which rounding cannot tip and which are often equal."""
    g, shape, floats = c.g, [c.size(17) for _ in range(c.pick(1, 2, 3))], {"T": np.float32}

    def test():
        a, b = c.feed(*shape), c.feed(*shape[c.pick(0, 1) :])
        c.feeds |= {name: np.where(c.feeds[name] > 2, np.float32("nan"), c.feeds[name].round()) for name in (a, b)}
        return c.pick(g.Less, g.LessEqual, g.Greater, g.GreaterEqual, g.Equal, g.NotEqual)(a, b, **floats)

    condition = c.pick(g.LogicalAnd, g.LogicalOr)(test(), test()) if c.chance(0.3) else test()
    condition = g.LogicalNot(condition) if c.chance(0.3) else condition
    condition = g.ReverseV2(condition, [0]) if c.chance(0.3) else condition
    if c.chance():
        return c.ending(g.SelectV2(condition, c.broadcastable(shape), c.feed(*shape), **floats))
    rows = g.const(c.rng.random(shape[: c.pick(0, 1)]) < 0.5)
    return c.ending(g.Select(c.pick(condition, rows), c.feed(*shape), c.operand(*shape), **floats))


def depthwise(c):
    taps, channels = c.pick([3, 3], [3, 3], [5, 5], [7, 7], [c.size(5), c.size(9)]), c.size()
    x, attrs = _sliding(c, channels, taps)
    return c.ending(c.g.DepthwiseConv2dNative(x, c.operand(*taps, channels, c.pick(1, 1, 1, 2, 3), scale=0.3), **attrs))


def pooling(c):
    op = c.pick("MaxPool", "AvgPool")
    x, attrs = _sliding(c, c.size(), [c.size(5), c.size(5)], dilates=False, explicit=op == "MaxPool")
    return c.ending(getattr(c.g, op)(x, **attrs))


def pooling_3d(c):
    taps, strides = ([1, c.size(3), c.size(3), c.size(3), 1] for _ in range(2))
    x = c.feed(c.size(2), *(n + c.size(7) for n in taps[1:-1]), c.size(33))
    return c.ending(
        c.pick(c.g.MaxPool3D, c.g.AvgPool3D)(x, ksize=taps, strides=strides, padding=c.pick("SAME", "VALID"))
    )


def winograd(c):
    depth, count = c.pick(16, 17, 32, 70, 130), c.pick(16, 24, 33, 64, 150)
    height, width = c.size(33) + 2, c.pick(7, 8, 13, 16, 30, 37)
    x = c.feed(c.size(3), height, width, depth, declared=True)
    x = c.g.Pad(x, [[0, 0], [2, 0], [1, 3], [0, 0]]) if c.chance(0.2) else x
    w = c.g.const(c.rng.standard_normal((3, 3, depth, count), "f") / depth)
    dilations = [1, c.size(min(3, (height - 1) // 2)), c.size(3), 1] if c.chance(0.4) else [1] * 4
    return c.ending(c.g.Conv2D(x, w, strides=[1] * 4, dilations=dilations, padding=c.pick("SAME", "VALID")))


def bottleneck(c):
    """A convolution, a window and a pointwise convolution in a row, as in a MobileNet, and perhaps a concatenation."""
    depth, wide, taps, stride = c.size(17), c.pick(c.size(), 200), c.pick(1, 3, 3, 5), c.size(3)
    y = x = c.feed(c.size(2), c.pick(c.size(65), 60), c.size(65), depth)
    same = {"padding": "SAME", "strides": [1] * 4}
    y = c.ending(c.g.Conv2D(y, c.operand(*c.pick([1, 1], [1, 1], [3, 2]), depth, wide, scale=0.3), **same))[0]
    y = c.g.Pad(y, [[0, 0], [c.pick(1, 7), c.pick(0, 7)], [0, 1], [0, 0]]) if c.chance(0.2) else y
    moving = same | {"strides": [1, stride, stride, 1]}
    if c.chance(0.7):
        moving["dilations"] = [1, c.pick(1, 1, 2), 1, 1]
        y = c.g.DepthwiseConv2dNative(y, c.operand(taps, taps, wide, 1, scale=0.3), **moving)
    else:
        y = c.pick(c.g.MaxPool, c.g.AvgPool)(y, ksize=[1, taps, taps, 1], **moving)
    y, *also = c.ending(y)
    y = c.ending(c.g.Conv2D(y, c.operand(1, 1, wide, c.size(), scale=wide**-0.5), **same))[0] if c.chance(0.7) else y
    if c.shape_of(y)[:3] == c.shape_of(x)[:3]:
        y = c.g.ConcatV2(c.g.Relu(x), y, x, 3)
    return [y, *also]


def residual_stage(c):
    """A residual block, and then pointwise convolutions with a stride, which mostly read only some of its pixels."""
    depth, wide, plain = c.size(17), c.size(33), {"padding": "SAME", "strides": [1] * 4}

    def convolve(x, taps, depth, count, **attrs):
        weights = c.g.const(c.rng.standard_normal((*taps, depth, count), "f") / depth)
        return c.g.Conv2D(x, weights, **plain | attrs)

    x = c.g.Relu(convolve(c.feed(c.size(2), c.size(17), c.size(17), 3), [1, 1], 3, wide))
    y = inner = c.g.Relu(convolve(x, c.pick([3, 3], [2, 5], [1, 1]), wide, depth))
    y = c.g.Relu(c.g.AddV2(c.ending(convolve(y, [1, 1], depth, wide))[0], x))
    strides = [1, c.size(3), c.pick(2, 3), 1]
    others = strides if c.chance(0.8) else [1, 2, 1, 1]
    results = [
        convolve(y, [1, 1], wide, 8, strides=each, padding=c.pick("SAME", "VALID")) for each in (strides, others)
    ]
    return results + [c.pick(y, inner)] * c.chance(0.2)


def attention(c):
    """Products for each head, whose result is transposed back."""
    batch, heads, tokens, width = c.size(3), c.size(5), c.pick(c.size(65), 190, 301), c.size(33)
    q, k, v = (c.g.Transpose(c.feed(batch, tokens, heads, width), [0, 2, 1, 3]) for _ in range(3))
    mixed = c.g.BatchMatMulV2(c.g.Softmax(c.g.Mul(c.g.BatchMatMulV2(q, k, adj_y=True), 0.2)), v)
    return c.ending(c.g.Reshape(c.g.Transpose(mixed, [0, 2, 1, 3]), [batch, tokens, heads * width]))


def feed_forward(c):
    """Two products over many rows, with a wide result between them."""
    rows, width, wide = c.pick(500, 1100), c.size(33), c.pick(130, 257, 900)
    hidden, *also = c.ending(c.g.MatMul(c.feed(rows, width), c.operand(width, wide, scale=width**-0.5)))
    return c.ending(c.g.MatMul(hidden, c.operand(wide, c.size(), scale=wide**-0.5))) + also


def layer_norm(c):
    g, shape = c.g, [*(c.size(17) for _ in range(c.pick(0, 1, 2))), c.pick(c.size(), 384, 2500) + 2]
    x, axis = c.feed(*shape), [c.pick(-1, len(shape) - 1)]
    mean = g.Mean(x, axis, keep_dims=True)
    variance = g.AddV2(g.Mean(g.SquaredDifference(x, g.StopGradient(mean)), axis, keep_dims=True), 1e-3)
    gain, bias = c.operand(shape[-1]), c.operand(shape[-1])
    if c.chance():
        return [g.AddV2(g.Mul(g.RealDiv(g.Sub(x, mean), g.Sqrt(variance)), gain), bias)]
    factor = g.Mul(g.Rsqrt(variance), gain)
    return [g.AddV2(g.Mul(x, factor), g.Sub(bias, g.Mul(mean, factor)))]


def group_norm(c):
    g, (groups, each) = c.g, (c.size(8), c.size(17))
    x = c.feed(c.size(2), c.size(17), c.pick(c.size(), 16, 40) + 1, groups, each)
    centred = g.Sub(x, g.Mean(x, [1, 2, 4], keep_dims=True))
    factor = g.Rsqrt(g.AddV2(g.Mean(g.Square(centred), [1, 2, 4], keep_dims=True), 1e-3))
    return [g.AddV2(g.Mul(g.Mul(factor, c.operand(groups, each)), centred), c.operand(1, groups, each))]


def _by_numbers(c, x):
    for _ in range(c.pick(2, 3, 5)):
        op = c.pick(c.g.AddV2, c.g.Mul, c.g.Maximum, c.g.Minimum)
        x = op(*c.pick(list, reversed)([x, c.pick(-1.5, -0.25, 0.5, 2.0)]))
    return x


def _any_step(c, x, pool):
    g, shape = c.g, c.shape_of(x)
    rank, axis = len(shape), int(c.rng.integers(max(len(shape), 1)))
    binary = c.pick(g.AddV2, g.Sub, g.Mul, g.Maximum, g.Minimum)
    alike = c.pick(*(name for name, other in pool.items() if other == shape))
    anything = [
        lambda: c.pick(g.Tanh, g.Sigmoid, g.Relu, g.Neg, g.Abs, g.Erf, g.Elu, g.Softplus, g.Softsign, g.Selu)(x),
        lambda: binary(x, alike),
        lambda: g.Mul(*c.pick(list, reversed)([g.Sigmoid(x), c.pick(x, alike, c.broadcastable(shape))])),
        lambda: _by_numbers(c, x),
        lambda: binary(*c.pick(list, reversed)([x, c.broadcastable(shape)])),
        lambda: g.ExpandDims(x, axis) if rank < 5 else g.Squeeze(x),
        lambda: g.Reshape(x, np.array(c.pick([-1], shape[::-1], [-1, *shape[-1:]], [*shape[:1], -1]), np.int32)),
    ]
    if not rank:
        return c.pick(*anything)()
    axes = np.flatnonzero(c.rng.random(rank) < 0.4).astype(np.int32)
    bounds = [c.pick([0, n, 1], [0, n, 2], [n // 2, n, 1], [n - 1, -n - 1, -1]) for n in shape]
    growing = [
        lambda: g.ConcatV2(x, alike, x, axis),
        lambda: g.Pack(alike, x, axis=c.pick(axis, rank)),
        lambda: g.PadV2(x, c.rng.integers(0, 3, (rank, 2), np.int32), c.pick(0.0, 1.5)),
        lambda: g.MirrorPad(x, c.rng.integers(0, 2, (rank, 2), np.int32), mode="SYMMETRIC"),
        lambda: g.Tile(x, c.rng.integers(1, 3, rank, np.int32)),
    ]
    return c.pick(
        *anything,
        *(growing if np.prod(shape) < 20_000 and rank < 5 else []),
        lambda: c.pick(g.Softmax, g.LogSoftmax)(x),
        lambda: c.pick(g.Mean, g.Max, g.Min)(x, axes, keep_dims=c.chance()),
        lambda: binary(x, c.pick(g.Mean, g.Max, g.Sum)(x, [c.pick(axis, -1)], keep_dims=True)),
        lambda: g.Transpose(x, c.rng.permutation(rank).astype(np.int32)),
        lambda: g.StridedSlice(x, *np.array(bounds, np.int32).T.copy()),
        lambda: f"{g.Unpack(x, num=shape[axis], axis=axis)}:{shape[axis] // 2}",
        lambda: g.BatchMatMulV2(x, c.operand(shape[-1], c.size(33), scale=shape[-1] ** -0.5)) if rank > 1 else x,
    )()


def anything(c):
    """Chains and diamonds of elementwise ops, reductions, views and products, with several tensors fetched."""
    shape = (*(c.size(c.pick(5, 17)) for _ in range(c.pick(0, 1, 2, 3))), c.size())
    pool = {c.feed(*shape): shape}
    for _ in range(c.rng.integers(2, 14)):
        made = _any_step(c, list(pool)[-1] if c.chance(0.8) else c.pick(*pool), pool)
        pool[made] = c.shape_of(made)
    return [*(name for name in pool if c.chance(0.15)), made]


def recurrent(c):
    op = c.pick("BlockLSTM", "BlockLSTMV2", "LSTMBlockCell", "GRUBlockCell")
    steps, batch, depth, units = c.size(9), c.pick(c.size(9), c.size(9), 50), c.size(33), c.size()

    def weights(*shape):
        return c.g.const((c.rng.standard_normal(shape) * shape[0] ** -0.5).astype("f"))

    if op == "GRUBlockCell":
        terms = weights(depth + units, 2 * units), weights(depth + units, units), weights(2 * units), weights(units)
        cell, ports = c.g.GRUBlockCell(c.feed(batch, depth), c.feed(batch, units), *terms, T=np.float32), range(4)
    else:
        is_cell = op == "LSTMBlockCell"
        x = [c.feed(batch, depth)] if is_cell else [np.int64(c.pick(steps, steps // 2)), c.feed(steps, batch, depth)]
        terms = weights(depth + units, 4 * units), weights(units), weights(units), weights(units), weights(4 * units)
        attrs = {"use_peephole": c.chance(), "T": np.float32} | c.pick({}, {"cell_clip": 0.5}, {"cell_clip": -1.0})
        cell = getattr(c.g, op)(*x, c.operand(batch, units), c.feed(batch, units), *terms, **attrs)
        ports = range(7) if is_cell else (1, 6)
    return [f"{cell.partition(':')[0]}:{port}" for port in ports]


def placed(c):
    """A scatter to a box, and a reversal of whole sequences."""
    shape = [c.size(9) for _ in range(c.pick(2, 3, 4))]
    box = [sorted(c.rng.choice(size + 1, 2, replace=False)) for size in shape[: c.rng.integers(1, len(shape) + 1)]]
    indices = np.stack(np.meshgrid(*(np.arange(*ends) for ends in box), indexing="ij"), -1)
    indices = indices.reshape(-1, len(box)) if c.chance() else indices
    y = c.g.TensorScatterUpdate(c.feed(*shape), indices, c.g.Neg(c.feed(*indices.shape[:-1], *shape[len(box) :])))
    return c.ending(c.g.ReverseSequence(y, np.full(shape[0], shape[1]), seq_dim=1) if c.chance() else y)


GENERATORS = (
    mat_mul,
    batch_mat_mul,
    einsum,
    convolution,
    few_channels,
    convolution_3d,
    transposed,
    selection,
    depthwise,
    pooling,
    winograd,
    bottleneck,
    residual_stage,
    attention,
    feed_forward,
    layer_norm,
    group_norm,
    anything,
    pooling_3d,
    recurrent,
    placed,
)

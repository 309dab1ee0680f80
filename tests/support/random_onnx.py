"""Random ONNX graphs with open sizes. ONNX Runtime says what shapes each new node gives, and whether it is valid."""

import random
from typing import NamedTuple

import numpy as np

from tests.support.onnx_models import Graph, their_session

EXAMPLES = ({"n": 2, "h": 7, "w": 11}, {"n": 3, "h": 18, "w": 14})  # between which each open size differs
LARGEST = 70_000  # elements of a tensor
LONGEST = 1_000  # of an axis, as attention and masks square it
END = 2**63 - 1
ROUNDING = 5e-6  # by which two runtimes' values may differ near a threshold
STEPS = []


class Tensor(NamedTuple):
    """A float32 tensor. A size is a number if it is fixed, and otherwise a tuple of what it is in each example."""

    name: str
    sizes: tuple

    @property
    def rank(self):
        return len(self.sizes)


def step(weight):
    """Decorate a function that adds nodes to `RandomGraph` r, reading Tensor x, and returns their result's name."""

    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


class RandomGraph:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.g, self.declared = Graph(self.pick(18, 19, 21)), {}
        self.jumps = []  # each a tensor, and a function that says how far its elements are from a threshold
        channels = self.pick(1, 3, 4, 8, 16, 20, 32)
        sizes = self.pick(["n", channels, "h", "w"], ["n", channels, "h", "w"], ["n", "h", channels], ["n", "h", "w"])
        fixed = {name: self.pick(1, 2, 4, 6, 8) for name in "nhw" if self.chance(0.3)}
        sizes = [fixed.get(size, size) for size in sizes]
        for own in (sizes, self.pick(sizes, sizes[::-1], sizes[-2:], sizes[:2])):
            self.declared[self.g.input(np.float32(0), None if self.chance(0.05) else own)] = own
        self.tensors = [self.described(name) for name in reversed(self.declared)]
        for _ in range(self.pick(4, 8, 14, 24)):
            self.grow()
        made = [x.name for x in self.tensors[2:]] or [self.g.Neg(self.tensors[0].name)]
        self.outputs = list(dict.fromkeys([made[-1], *self.random.choices(made, k=self.pick(0, 1, 3))]))

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self, x):
        return self.random.randrange(-x.rank, x.rank)

    def weights(self, *shape, terms=1):
        return np.asarray(self.rng.standard_normal(shape, "f") / np.float32(terms**0.5))

    def feeds(self, *sizes):
        """`sizes` has the open sizes of each input in turn, or of them all."""
        pairs = zip(self.declared.items(), sizes * 2, strict=False)
        return {name: self.weights(*(own.get(size, size) for size in shape)) for (name, shape), own in pairs}

    def described(self, name):
        session = their_session(self.g.model(name).SerializeToString())
        arrays = [session.run(None, self.feeds(example))[0] for example in EXAMPLES]
        assert all(0 < array.size <= LARGEST and array.ndim <= 5 and abs(array).max() < 100 for array in arrays)
        assert all(size <= LONGEST for array in arrays for size in array.shape)
        along_axes = zip(*(array.shape for array in arrays), strict=True)
        return Tensor(name, tuple(sizes[0] if len(set(sizes)) == 1 else sizes for sizes in along_axes))

    def grow(self):
        """Add the first step that suits the tensor that it is tried on."""
        for _ in range(20):
            nodes, initialisers, jumps = len(self.g.nodes), len(self.g.initialisers), len(self.jumps)
            x = self.tensors[-1] if self.chance(0.7) else self.pick(*self.tensors)
            try:
                return self.tensors.append(self.described(self.pick(*STEPS)(self, self.g, x)))
            except Exception:  # ONNX Runtime's errors have no other base
                del self.g.nodes[nodes:], self.g.initialisers[initialisers:], self.jumps[jumps:]

    def compared(self, op, name, threshold):
        self.jumps.append((name, lambda values: values - threshold))
        return self.g[op](name, np.float32(threshold))

    def is_near_a_jump(self, feeds):
        """Say whether rounding alone could turn a comparison or a quantisation, and so change an answer a lot."""
        return any(
            (abs(distance(their_session(self.g.model(name).SerializeToString()).run(None, feeds)[0])) < ROUNDING).any()
            for name, distance in self.jumps
        )

    def partner(self, x):
        """Return a tensor that broadcasts with `x`."""
        if self.chance(0.3):
            sizes = [size if isinstance(size, int) and self.chance(0.6) else 1 for size in x.sizes]
            return self.g.constant(self.weights(*sizes[self.random.randint(0, x.rank) :]))
        fits = [
            y.name
            for y in self.tensors
            if y != x and all(a == b or 1 in (a, b) for a, b in zip(x.sizes[::-1], y.sizes[::-1], strict=False))
        ]
        return self.pick(*fits or [x.name])

    def size(self, x, axis):
        """Return one size of `x` as a vector, read off any tensor that has it, in one of the ways that exporters do."""
        g, size = self.g, x.sizes[axis]
        if isinstance(size, int) and self.chance(0.5):
            return g.constant([size])
        name, at = self.pick(*[(y.name, at) for y in (x, *self.tensors) for at in range(y.rank) if y.sizes[at] == size])
        return self.pick(
            lambda: g.Unsqueeze(g.Gather(g.Shape(name), np.int64(at)), [0]),
            lambda: g.Shape(name, start=at, end=at + 1),
            lambda: g.Cast(g.Slice(g.Cast(g.Shape(name), to=6), [at], [at + 1]), to=7),
        )()

    def window(self, x):
        rank = x.rank - 2
        assert rank in (1, 2) and isinstance(x.sizes[1], int)
        kernel = [self.pick(1, 2, 3, 3, 5) for _ in range(rank)] if self.chance(0.3) else [self.pick(1, 3)] * rank
        pads = [self.random.randrange(k) for k in kernel * 2] if self.chance(0.3) else [k // 2 for k in kernel * 2]
        return {"kernel_shape": kernel, "pads": pads, "strides": [self.pick(1, 1, 2)] * rank}


@step(6)
def convolution(r, g, x):
    window, channels = r.window(x), x.sizes[1]
    group = r.pick(1, 1, channels, 2 - channels % 2)
    count, depth = r.pick(channels, group * r.pick(1, 2, 8, 16)), channels // group
    terms, bias = depth * np.prod(window["kernel_shape"]), r.pick(None, r.weights(count))
    if r.chance(0.15):
        filters = r.weights(channels, count // group, *window["kernel_shape"], terms=terms)
        return g.ConvTranspose(x.name, filters, bias, group=group, **window)
    filters = r.weights(count, depth, *window["kernel_shape"], terms=terms)
    return g.Conv(x.name, filters, bias, group=group, dilations=[r.pick(1, 1, 1, 2)] * (x.rank - 2), **window)


@step(2)
def pool(r, g, x):
    if r.chance(0.3):
        return g[r.pick("GlobalAveragePool", "GlobalMaxPool")](x.name)
    if r.chance(0.5):
        return g.MaxPool(x.name, ceil_mode=r.pick(0, 1), **r.window(x))
    return g.AveragePool(x.name, count_include_pad=r.pick(0, 1), **r.window(x))


@step(2)
def resize(r, g, x):
    assert x.rank == 4
    how = r.pick(
        {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        {"mode": "linear", "coordinate_transformation_mode": r.pick("half_pixel", "align_corners")},
    )
    if r.chance(0.5):
        return g.Resize(x.name, None, np.float32([1, 1, *[r.pick(2, 2, 0.5)] * 2]), **how)
    like = r.pick(*[y for y in r.tensors if y.rank == 4])
    sizes = g.Concat(g.Shape(x.name, end=2), r.size(like, 2), r.size(like, 3), axis=0)
    return g.Resize(x.name, None, None, sizes, **how)


@step(4)
def transpose(r, g, x):
    assert x.rank > 1
    return g.Transpose(x.name, perm=r.random.sample(range(x.rank), x.rank))


@step(5)
def reshape(r, g, x):
    sizes, at = [r.size(x, axis) for axis in range(x.rank)], r.random.randrange(x.rank)
    match r.pick("merge", "merge", "split", "split", "shuffle", "like"):
        case "merge":
            sizes[at : at + 2] = [g.Mul(*sizes[at : at + 2])]
        case "split":
            factor = r.pick(*[n for n in (1, 2, 3, 4) if x.sizes[at] % n == 0][-2:])
            sizes[at : at + 1] = r.random.sample([g.constant([factor]), g.Div(sizes[at], [factor])], 2)
        case "shuffle":
            r.random.shuffle(sizes)
        case "like":
            return g.Reshape(x.name, g.Shape(r.pick(*[y for y in r.tensors if y.sizes != x.sizes]).name))
    for special in (-1, 0):
        if r.chance(0.4):
            sizes[r.random.randrange(len(sizes)) if special else 0] = g.constant([special])
    return g.Reshape(x.name, g.Concat(*sizes, axis=0))


@step(2)
def change_rank(r, g, x):
    return r.pick(
        lambda: g.Unsqueeze(x.name, [r.axis(x)]),
        lambda: g.Squeeze(x.name, [x.sizes.index(1)]),
        lambda: g.Flatten(x.name, axis=r.axis(x)),
    )()


@step(4)
def part(r, g, x):
    axis = r.axis(x)
    start, end, stride = r.pick(
        (0, END, 1), (1, END, 1), (0, -1, 1), (0, 2, 1), (1, END, 2), (-1, -END, -1), (-2, 9, 1)
    )
    return r.pick(
        lambda: g.Slice(x.name, [start], [end], [axis], [stride]),
        lambda: g.Slice(x.name, [start], [end], [axis], [stride]),
        lambda: g.Slice(x.name, [0], g.Div(g.Add(r.size(x, axis), [1]), [2]), [axis]),
        lambda: g.Slice(x.name, [0], r.size(r.pick(*r.tensors), 0), [axis]),
        lambda: g.Gather(x.name, np.array(r.pick(0, -1, 1, [0], [1, 0], [0, 2], [[0, 1], [1, 2]])), axis=axis),
        lambda: r.pick(*g.Split(x.name, axis=axis, num_outputs=2, outputs=2)),
    )()


@step(3)
def concatenation(r, g, x):
    axis = r.random.randrange(x.rank)
    others = [y.name for y in r.tensors if y.sizes[:axis] + y.sizes[axis + 1 :] == x.sizes[:axis] + x.sizes[axis + 1 :]]
    return g.Concat(*r.random.sample([x.name, *r.random.choices(others, k=r.pick(1, 2))], 2), axis=axis)


@step(2)
def enlargement(r, g, x):
    return r.pick(
        lambda: g.Expand(x.name, g.Shape(r.partner(x))),
        lambda: g.Tile(x.name, [r.pick(1, 1, 2) for _ in x.sizes]),
        lambda: g.Pad(x.name, [r.pick(0, 0, 1) for _ in x.sizes * 2], mode=r.pick("constant", "reflect", "edge")),
        lambda: g.Pad(x.name, [r.pick(0, 1, 2, -1), r.pick(0, 1)], np.float32(r.pick(0, 1.5)), [r.axis(x)]),
        lambda: g.Pad(x.name, g.Concat([0], g.Mod(g.Neg(r.size(x, -1)), [4]), axis=0), None, [-1]),
        lambda: g.DepthToSpace(x.name, blocksize=2, mode=r.pick("DCR", "CRD")),
    )()


@step(7)
def arithmetic(r, g, x):
    if r.chance(0.25):
        return g[r.pick("Mul", "Div", "Add")](x.name, np.full([1] * r.pick(0, 0, 1, 4), r.pick(1, 0.5, 0.3, -2), "f"))
    return g[r.pick("Add", "Add", "Mul", "Sub", "Max", "Min")](*r.random.sample([x.name, r.partner(x)], 2))


@step(4)
def activation(r, g, x):
    return r.pick(
        lambda: g[r.pick("Relu", "Relu", "Sigmoid", "Tanh", "HardSwish", "Erf", "LeakyRelu", "Neg", "Abs")](x.name),
        lambda: g[r.pick("Softmax", "LogSoftmax")](x.name, axis=r.axis(x)),
        lambda: g.Clip(x.name, np.float32(-0.5), np.float32(1)),
        lambda: g.PRelu(x.name, r.weights(x.sizes[1], *[1] * (x.rank - 2))),
        lambda: g.Cast(g.Cast(x.name, to=11), to=1),
    )()


@step(2)
def norm(r, g, x):
    def each(axis, count):
        return [abs(r.weights(x.sizes[axis])) for _ in range(count)]

    def never_empty():
        """ONNX Runtime crashes on the norm of an empty image."""
        return g.Pad(x.name, [0] * (x.rank + 2) + [1] * (x.rank - 2))

    return r.pick(
        lambda: g.LayerNormalization(x.name, *each(-1, 2), epsilon=0.1),
        lambda: g.InstanceNormalization(never_empty(), *each(1, 2), epsilon=0.1),
        lambda: g.BatchNormalization(x.name, *each(1, 4), epsilon=0.1),
    )()


@step(3)
def reduction(r, g, x):
    if r.chance(0.15):
        return g.CumSum(x.name, np.int64(r.axis(x)), reverse=r.pick(0, 1))
    axes = r.random.sample(range(-x.rank, 0), r.pick(1, 1, 2))
    return g["Reduce" + r.pick("Sum", "Mean", "Max", "Min", "L2")](x.name, axes, keepdims=r.pick(0, 1, 1))


@step(5)
def product(r, g, x):
    count, last_two = r.pick(1, 4, 9, 16, 24), [*range(x.rank - 2), x.rank - 1, x.rank - 2]

    def attention():
        keys = g.Transpose(g.Mul(r.partner(x), np.float32(0.5)), perm=last_two)
        return g.MatMul(g.Softmax(g.MatMul(g.Mul(x.name, np.float32(0.25)), keys)), x.name)

    return r.pick(
        lambda: g.MatMul(x.name, r.weights(x.sizes[-1], count, terms=x.sizes[-1])),
        lambda: g.Add(g.MatMul(x.name, r.weights(x.sizes[-1], count, terms=x.sizes[-1])), r.weights(count)),
        lambda: g.MatMul(r.weights(count, x.sizes[-2], terms=x.sizes[-2]), x.name),
        lambda: g.Gemm(x.name, r.weights(count, x.sizes[-1]), r.weights(count), transB=1, alpha=0.5),
        lambda: g.MatMul(x.name, r.pick(*[y.name for y in r.tensors if y.sizes[-2:][:1] == x.sizes[-1:]])),
        lambda: g.MatMul(x.name, g.Transpose(r.partner(x), perm=last_two)),
        attention,
    )()


@step(3)
def mask(r, g, x):
    def positions(axis):
        return g.Range(np.int64(0), g.Squeeze(r.size(x, axis)), np.int64(1))

    condition = r.pick(
        lambda: r.compared("Greater", r.partner(x), 0.3137),
        lambda: g.And(r.compared("Less", x.name, 0.7171), g.Not(r.compared("Less", r.partner(x), -0.4159))),
        lambda: g.LessOrEqual(positions(-1), g.Unsqueeze(positions(-2), [1])),
        lambda: g.Cast(g.Trilu(g.ConstantOfShape(g.Shape(x.name, start=-2), value=np.ones(1, "f"))), to=9),
    )()
    if r.chance(0.3):
        return g.Mul(x.name, g.Cast(condition, to=1))
    return g.Where(condition, *r.random.sample([x.name, r.partner(x)], 2))


@step(1)
def arithmetic_on_sizes(r, g, x):
    size = r.size(x, r.axis(x))
    return r.pick(
        lambda: g.Div(x.name, g.Sqrt(g.Cast(g.Add(size, [1]), to=1))),
        lambda: g.Add(x.name, g.Cast(g.Div(g.Sub([3], size), [2]), to=1)),
        lambda: g.Add(x.name, g.Cast(g.Where(g.Equal(size, r.size(r.pick(*r.tensors), 0)), [2], size), to=1)),
    )()


@step(1)
def quantisation(r, g, x):
    scale, zero = np.float32(0.27319), r.pick(np.uint8(128), np.uint8(0), np.int8(-3))
    r.jumps.append((x.name, lambda values: values % scale - scale / 2))
    y = g.DequantizeLinear(g.QuantizeLinear(x.name, scale, zero), np.float32(0.25), zero)
    if r.chance(0.5):
        return y
    weights = r.rng.integers(-9, 9, (x.sizes[-1], 8), np.int8)
    return g.MatMul(y, g.DequantizeLinear(weights, abs(r.weights(8)) / 16, np.zeros(8, np.int8), axis=1))


@step(2)
def indexing(r, g, x):
    axis = r.random.randrange(x.rank)
    places = g.Range(np.int64(0), g.Squeeze(r.size(x, axis)), np.int64(r.pick(1, 2)))
    return r.pick(
        lambda: g.Gather(x.name, g.Neg(places), axis=axis),
        lambda: g.TopK(x.name, g.Min(r.size(x, axis), [2]), axis=axis, largest=r.pick(0, 1), outputs=2)[0],
        lambda: g.GatherElements(x.name, g.ArgMax(x.name, axis=axis), axis=axis),
        lambda: g.GatherND(x.name, g.Transpose(g.NonZero(r.compared("Greater", x.name, 0.3137)))),
        lambda: g.ScatterND(x.name, [[r.pick(0, 1)]], g.Neg(g.Slice(x.name, [0], [1]))),
    )()


@step(1)
def recurrence(r, g, x):
    (op, gates), directions, units = r.pick(("LSTM", 4), ("GRU", 3)), r.pick(1, 2), r.pick(3, 16)
    weights = [r.weights(directions, gates * units, size, terms=size) for size in (x.sizes[2], units)]
    padded = g.Pad(x.name, [0, 0, 0, 1, 1, 0])  # ONNX Runtime cannot take an empty sequence or batch
    direction = "bidirectional" if directions == 2 else r.pick("forward", "reverse")
    return r.pick(*g[op](padded, *weights, hidden_size=units, direction=direction, outputs=2))


def moved_to(inner, g, first):
    inner.nodes, g.nodes[first:] = g.nodes[first:], []
    return inner


@step(2)
def loop(r, g, x):
    """The variable may change its shape from one round to the next."""
    count = r.pick(lambda: np.int64(r.pick(1, 2)), lambda: g.Squeeze(g.Min(r.size(x, 0), [3])))()
    inner, first = Graph(), len(g.nodes)
    _, going, variable = (inner.input(like, None, g.name()) for like in (np.int64(0), True, np.float32(0)))
    result = r.pick(arithmetic, convolution, product, part, concatenation, transpose)(r, g, x._replace(name=variable))
    results = [g.Identity(going), g.Tanh(result), g.ReduceSum(result, keepdims=0)]
    return r.pick(*g.Loop(count, np.True_, x.name, body=moved_to(inner, g, first).graph(results), outputs=2))


@step(2)
def branch(r, g, x):
    """The branches read tensors and weights of the graph around them."""

    def body():
        first = len(g.nodes)
        result = g.Identity(r.pick(*STEPS)(r, g, x) if r.chance(0.8) else x.name)
        return moved_to(Graph(), g, first).graph(result)

    condition = r.pick(
        lambda: g.Greater(r.size(x, r.axis(x)), [r.pick(1, 2, 4)]),
        lambda: g.Cast(g.ReduceMax(g.Cast(r.compared("Greater", x.name, 1.7171), to=1), keepdims=0), to=9),
    )()
    return g.If(condition, then_branch=body(), else_branch=body())

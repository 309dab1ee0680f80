"""Branches, loops, sequences, optionals, strings, recurrent layers and signals."""

import numpy as np

from tests.support.onnx_cases import case
from tests.support.onnx_models import Graph

WORDS = np.array(["", "a", "The", "the cat", " a  b ", "a,b,,c", "CAT", "dog,"], object)


def inner(d):
    return Graph(d.opset, prefix=f"{d.name()}_")


def parameter(g, array, rank_only=True):
    return g.input(array, "open" if rank_only else None)


@case("If")
def _(d, op):
    x, weights = d.data(2, 3), d.constant(d.array(3, 3))

    def side(depth):
        g = inner(d)
        if depth and d.chance():
            condition = g.Less(g.ReduceSum(x, keepdims=0), np.float32(0))
            return g.graph(g.If(condition, then_branch=side(depth - 1), else_branch=side(depth - 1), outputs=2))
        first = d.pick(lambda: g.MatMul(x, weights), lambda: g.Add(x, d.array(3)), lambda: g.Identity(x))()
        return g.graph([first, g.Identity(d.array(*(d.shape() if d.opset >= 11 else [2])))])

    if d.opset >= 11 and d.chance():
        condition = d.Equal(d.Gather(d.Shape(x), d.constant(0)), d.constant(d.between(1, 2)))
    else:
        condition = d.place(np.full(d.pick((), (1,), (1, 1)), d.chance()))
    first, second = d.If(condition, then_branch=side(2), else_branch=side(2), outputs=2)
    return [d.Relu(first), d.Transpose(second)]


@case("Loop", since=9)
def _(d, op):
    g, x, weights, rounds = inner(d), d.data(2, 3), d.constant(d.array(3, 3) / 4), d.between(0, 5)
    number, going = parameter(g, np.int64(0)), parameter(g, np.True_)
    state, growing = parameter(g, d.array(2, 3)), parameter(g, d.array(1), rank_only=False)
    following = g.Tanh(g.Add(g.MatMul(state, weights), x))
    grown = g.Concat(growing, growing, axis=0) if d.chance() else g.Flatten(growing, axis=0)
    is_counted = d.chance()
    going = g.Less(number, np.int64(3)) if d.chance() or not is_counted else g.Identity(going)
    body = g.graph([going, following, grown, g.Neg(following), g.Identity(number)])
    count, condition = np.int64(rounds) if is_counted else None, np.bool_(rounds > 0 or is_counted)
    return d.Loop(count, condition, d.array(2, 3), d.array(2), body=body, outputs=4)[: 4 if rounds else 2]


@case("Scan", since=8)
def _(d, op):
    g, length, attrs = inner(d), d.between(1, 4), {}
    total, a, b = (parameter(g, d.array(2, 3)) for _ in range(3))
    total = g.Add(total, g.Mul(a, b))
    body = g.graph([total, g.Relu(total), g.Neg(a)])
    if d.opset == 8:
        lengths = d.rng.integers(1, length + 1, 2) if d.chance() else None
        inputs = [lengths, d.array(2, 2, 3), d.array(2, length, 2, 3), d.array(2, length, 2, 3)]
        return d.Scan(*inputs, body=body, num_scan_inputs=2, directions=[d.between(0, 1), 0], outputs=3)
    axes = attrs["scan_input_axes"] = [d.axis(3), d.axis(3)]
    attrs["scan_output_axes"] = [d.axis(3), d.axis(3)]
    attrs |= {f"scan_{side}_directions": [d.between(0, 1), d.between(0, 1)] for side in ("input", "output")}
    scanned = [np.moveaxis(d.array(length, 2, 3), 0, axis).copy() for axis in axes]
    return d.Scan(d.array(2, 3), *scanned, body=body, num_scan_inputs=2, outputs=3, **attrs)


def sequence(d, count):
    return d.SequenceConstruct(*(d.data(d.between(1, 3), 2) for _ in range(count)))


@case("SequenceAt SequenceErase SequenceInsert SequenceLength SequenceConstruct", since=11)
def _(d, op):
    made, position = sequence(d, count := d.between(1, 4)), d.pick(np.int32, np.int64)(d.between(-count, count - 1))
    maybe = d.pick(position, None)
    inputs = {"SequenceAt": [position], "SequenceErase": [maybe], "SequenceInsert": [d.array(2), maybe]}.get(op, [])
    return [made] if op == "SequenceConstruct" else [d[op](made, *inputs), made]


@case("SequenceEmpty", since=11)
def _(d, op):
    empty = d.SequenceEmpty(dtype=7)
    return [d.SequenceInsert(empty, d.data(2, dtype="i8")), d.SequenceLength(empty)]


@case("SplitToSequence", since=11)
def _(d, op):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    sizes = d.pick(None, np.int64(d.between(1, 3)), np.array([1, shape[axis] - 1]))
    return d.SplitToSequence(d.data(*shape), sizes, axis=axis, keepdims=1 if sizes is not None else d.between(0, 1))


@case("ConcatFromSequence", since=11)
def _(d, op):
    shape, new_axis = d.shape(1), d.between(0, 1)
    made = d.SequenceConstruct(*(d.data(*shape) for _ in range(d.between(1, 3))))
    return d.ConcatFromSequence(made, axis=d.axis(len(shape) + new_axis), new_axis=new_axis)


@case("SequenceMap", since=17)
def _(d, op):
    g = inner(d)
    body = g.graph(g.Add(parameter(g, d.array(1, 2)), parameter(g, d.array(2))))
    body.output[0].type.CopyFrom(body.input[0].type)
    return d.SequenceMap(sequence(d, d.between(1, 3)), d.data(2), body=body)


@case("Optional OptionalHasElement OptionalGetElement", since=15)
def _(d, op):
    from onnx import helper

    if op != "OptionalGetElement" and d.chance():
        made = d.Optional(type=helper.make_tensor_type_proto(1, [2]))
    else:
        made = d.Optional(sequence(d, 2) if d.chance() else d.data(2))
    return made if op == "Optional" else d[op](made)


def strings(d, *shape):
    return d.fed(d.rng.choice(WORDS, shape))


@case("StringConcat", since=20)
def _(d, op):
    """With the ops of other families that take strings."""
    a, b = strings(d, 2, 3), d.place(d.rng.choice(WORDS, 3))
    joined = d.StringConcat(a, b)
    picked = d.Where(d.Equal(a, b), joined, d.Gather(b, np.array([1, 0, -1])))
    moved = d.Transpose(d.Concat(picked, d.Expand(b, np.array([2, 1])), axis=0))
    return [joined, d.Slice(d.Tile(moved, np.array([1, 2])), np.array([1]), np.array([3]))]


@case("StringSplit", since=20)
def _(d, op):
    attrs = d.pick({}, {"delimiter": ","}, {"delimiter": " "}) | d.pick({}, {"maxsplit": d.between(0, 2)})
    return d.StringSplit(strings(d, *d.shape(1, 2)), outputs=2, **attrs)


@case("RegexFullMatch", since=20)
def _(d, op):
    return d.RegexFullMatch(strings(d, *d.shape(1, 2)), pattern=d.pick("[a-z]+", "(?i)the.*", "a,.*|CAT"))


@case("StringNormalizer", since=10)
def _(d, op):
    attrs = {"case_change_action": d.pick("NONE", "LOWER", "UPPER"), "is_case_sensitive": d.between(0, 1)}
    attrs |= d.pick({}, {"stopwords": ["the", "a", "Cat"]})
    return d.StringNormalizer(d.input(d.rng.choice(WORDS, (*d.pick((), (1,)), d.between(1, 4)))), locale="C", **attrs)


@case("TfIdfVectorizer", since=9)
def _(d, op):
    pool = [*(0, 1, 2), *(0, 1, 1, 1, 2, 0), *(0, 1, 2, 1, 1, 1)]
    x, shortest = d.rng.integers(0, 4, (*d.pick((), (2,)), d.between(1, 12))), d.between(1, 3)
    attrs = {"pool_int64s": pool, "ngram_counts": [0, 3, 9], "ngram_indexes": d.rng.permutation(8).tolist()}
    attrs |= {"min_gram_length": shortest, "max_gram_length": d.between(shortest, 3), "max_skip_count": d.between(0, 3)}
    attrs |= d.pick({}, {"weights": d.rng.random(8).tolist()})
    if d.chance():
        x, attrs["pool_strings"] = WORDS[x + 1], WORDS[np.array(attrs.pop("pool_int64s")) + 1].tolist()
    return d.TfIdfVectorizer(d.fed(x), mode=d.pick("TF", "IDF", "TFIDF"), **attrs)


def recurrent_attributes(d, op, directions):
    attrs = {"direction": "bidirectional" if directions == 2 else d.pick("forward", "reverse")}
    attrs |= d.pick({}, {}, {"clip": 0.7})
    attrs |= {"LSTM": {"input_forget": int(d.chance(0.2))}, "GRU": {"linear_before_reset": d.between(0, 1)}}.get(op, {})
    if d.chance(0.4):
        count = {"LSTM": 3, "GRU": 2, "RNN": 1}[op] * directions
        gentle = ("Sigmoid", "Tanh", "HardSigmoid", "Softsign", "ScaledTanh")
        options = gentle if op != "RNN" else (*gentle, "Relu", "Affine", "LeakyRelu", "Elu", "Softplus")
        attrs["activations"] = [d.pick(*options) for _ in range(count)]
        attrs |= {name: d.rng.uniform(0.2, 0.6, count).tolist() for name in ("activation_alpha", "activation_beta")}
    return attrs


@case("LSTM GRU RNN")
def _(d, op):
    steps, batch, depth, units = d.between(1, 5), d.pick(1, 2, 3, 11), d.between(1, 6), d.pick(1, 3, 8, 16, 21, 70)
    directions, width = d.between(1, 2), {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * units

    def maybe(*shape):
        return d.array(directions, *shape) / 4 if d.chance() else None

    lengths = d.rng.integers(int(op == "RNN"), steps + 1, batch, np.int32) if d.chance() else None
    weights = [d.array(directions, width, size) / np.float32(3 * size**0.5) for size in (depth, units)]
    inputs = [d.data(steps, batch, depth), *weights, maybe(2 * width), lengths, maybe(batch, units)]
    inputs += [maybe(batch, units), maybe(3 * units)] if op == "LSTM" else []
    return d[op](*inputs, hidden_size=units, outputs=2 + (op == "LSTM"), **recurrent_attributes(d, op, directions))


@case("com.microsoft::DynamicQuantizeLSTM", since=13)
def _(d, op):
    """Few steps and units, as a state that lies between two levels may be rounded either way."""
    steps, batch, depth, units, directions = (d.between(1, most) for most in (3, 2, 4, 3, 2))
    dtype, columns = d.pick(np.int8, np.uint8), d.pick((), (4 * units,))
    weights = [d.constant(d.rng.integers(0, 64, (directions, size, 4 * units), dtype)) for size in (depth, units)]
    scale = d.constant(d.rng.uniform(0.005, 0.02, (directions, *columns)).astype("f"))
    zero = d.constant(np.full((directions, *columns), 32 * (dtype is np.uint8), dtype))
    bias, hidden = d.array(directions, 8 * units) / 4, d.array(directions, batch, units) / 4
    inputs = [d.data(steps, batch, depth), *weights, bias, None, hidden, None, None, scale, zero, scale, zero]
    return d[op](*inputs, hidden_size=units, direction=("forward", "bidirectional")[directions - 1], outputs=3)


@case("DFT", since=17)
def _(d, op):
    shape, onesided = [size + 1 for size in d.shape(2, 3)], d.between(0, 1)
    axis, length = d.between(1, len(shape) - 1), d.pick(None, np.int64(d.between(2, 9)))
    x = d.data(*shape, 1 if onesided else d.between(1, 2))
    attrs = {"onesided": onesided, "inverse": 0 if onesided else d.between(0, 1)}
    return d.DFT(x, length, np.int64(axis), **attrs) if d.opset >= 20 else d.DFT(x, length, axis=axis, **attrs)


@case("STFT", since=17)
def _(d, op):
    length, onesided = d.pick(4, 7, 16), d.between(0, 1)
    window, size = d.pick((d.array(length), None), (None, np.int64(length)), (d.array(length), np.int64(length)))
    signal = d.data(d.between(1, 2), d.between(length, 40), 1)
    return d.STFT(signal, np.int64(d.between(1, 9)), window, size, onesided=onesided)


@case("HannWindow HammingWindow BlackmanWindow", since=17)
def _(d, op):
    return d[op](np.int64(d.between(2, 20)), periodic=d.between(0, 1))


@case("MelWeightMatrix", since=17)
def _(d, op):
    sizes = np.int64(d.between(1, 20)), np.int64(d.pick(16, 64, 400)), np.int64(16000)
    return d.MelWeightMatrix(*sizes, np.float32(d.pick(0, 20, 300)), np.float32(d.pick(4000, 7600)))

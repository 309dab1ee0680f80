"""Transposes sink and cancel: NCHW graphs run channels-last, and every tensor keeps its value."""

import os

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.runtime import plan_store
from tests.support import assert_close, by_definition
from tests.support.programs import steps_of
from tests.support.random_graphs import Case

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "150"))
LAST, FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
SAME = {"strides": [1] * 4, "padding": "SAME"}


def ints(values):
    return np.array(values, np.int32)


def prepared(g, tmp_path, outputs):
    mmrt.convert(g.save(tmp_path / "g.pb"), path := tmp_path / "g.mmrt", outputs=outputs)
    return plan_store.read(mmrt.open(path)), mmrt.Session(path, threads=1)


def count(graph, op):
    return sum(node.op == op for node in graph.nodes.values())


def regrouped(c, x, shape):
    """Split an axis, merge two or add one, with sizes that are constants or come from the tensor's own shape."""
    g, axis = c.g, int(c.rng.integers(len(shape)))
    sizes = [g.StridedSlice(g.Shape(x), [i], [i + 1], [1], shrink_axis_mask=1) for i in range(len(shape))]
    sizes = sizes if c.chance() else list(shape)
    if c.chance(0.2):
        sizes.insert(c.pick(axis, axis + 1), 1)
    elif shape[axis] % 2 == 0 and len(shape) < 6 and c.chance(0.7):
        sizes[axis : axis + 1] = 2, c.pick(-1, shape[axis] // 2)
    else:
        sizes[axis : axis + 2] = [-1]
    return g.Reshape(x, g.Pack(*sizes))


def sliced(c, x, shape):
    given = int(c.rng.integers(1, len(shape) + 1))
    ellipsis = c.pick(0, 1 << c.rng.integers(given))
    masks = {name: int(c.rng.integers(1 << given)) & ~ellipsis for name in ("begin_mask", "end_mask")}
    shrunk = c.pick(0, 1 << c.rng.integers(given)) & ~ellipsis
    bounds = [0] * given, c.rng.integers(1, 5, given), c.rng.integers(1, 3, given)
    return c.g.StridedSlice(x, *map(ints, bounds), **masks, ellipsis_mask=int(ellipsis), shrink_axis_mask=int(shrunk))


def on_images(c, x, shape):
    g, first = c.g, {"data_format": "NCHW"}
    filters = c.operand(2, 2, shape[1], c.pick(1, 4, shape[1]), scale=0.3)
    sizes = ints([shape[0], 2, *shape[2:]])
    return c.pick(
        lambda: g.Conv2D(x, filters, **SAME, **first),
        lambda: g.Transpose(g.Conv2D(g.Transpose(x, LAST), filters, **SAME), FIRST),
        lambda: g.Conv2DBackpropInput(sizes, c.operand(2, 2, 2, shape[1], scale=0.3), x, **SAME, **first),
        lambda: g.MaxPool(x, ksize=[1, 1, 2, 2], **SAME, **first),
        lambda: g.BiasAdd(x, c.operand(shape[1]), **first),
        lambda: g.DepthToSpace(x, block_size=2, **first) if shape[1] % 4 == 0 else x,
    )()


def any_step(c, x, pool):
    g, shape = c.g, pool[x]
    rank = len(shape)
    if rank == 4 and c.chance(0.3):
        return on_images(c, x, shape)
    if rank < 2:
        return g.ExpandDims(x, 0)
    axis, alike = int(c.rng.integers(rank)), c.pick(*(name for name in pool if pool[name] == shape))
    either_end, axes = c.pick(axis, axis - rank), ints(np.flatnonzero(c.rng.random(rank) < 0.4))
    widths = c.rng.integers(0, 2, (rank, 2), np.int32)
    growing = [
        lambda: g.ConcatV2(x, alike, c.operand(*shape), either_end),
        lambda: g.Concat(either_end, alike, x),
        lambda: g.Pack(alike, x, axis=c.pick(axis, rank, -1)),
        lambda: g.ExpandDims(x, c.pick(axis, rank, -1)),
        lambda: g.PadV2(x, widths, 1.5),
        lambda: g.MirrorPad(x, widths, mode="SYMMETRIC"),
        lambda: g.Tile(x, widths[:, 0] + 1),
        lambda: g.BroadcastTo(x, ints([2 if size == 1 else size for size in shape])),
        lambda: g.GatherV2(x, c.rng.integers(0, shape[axis], c.pick((), (3,), (2, 2)), np.int32), either_end),
    ]
    return c.pick(
        *(growing if np.prod(shape) < 1000 and rank < 6 else []),
        *[lambda: g.Transpose(x, ints(c.rng.permutation(rank)))] * 5,
        *[lambda: regrouped(c, x, shape)] * 4,
        lambda: sliced(c, x, shape),
        lambda: g.Slice(x, ints(np.array(shape) // 2), [-1] * rank),
        lambda: c.pick(g.Tanh, g.Softmax, g.LRN, g.OnesLike)(x),
        lambda: c.pick(g.Sub, g.AddN)(x, alike),
        lambda: g.Sub(*c.pick(list, reversed)([x, c.broadcastable(shape)])),
        lambda: g.AddV2(x, c.operand(*c.pick([1], [2]), *[1] * rank)) if rank < 6 else x,
        lambda: g.SelectV2(g.const(c.rng.random(shape[axis:]) < 0.5), x, alike),
        lambda: g.Mul(x, g.Mean(x, axes, keep_dims=True)),
        lambda: c.pick(g.Sum, g.Max)(x, axes, keep_dims=c.chance()),
        lambda: g.Cumsum(x, either_end),
        lambda: g.ReverseV2(x, axes),
        lambda: g.Roll(x, 1, either_end),
        lambda: g.Squeeze(x, squeeze_dims=[axis] if shape[axis] == 1 else []),
        lambda: f"{g.Unpack(x, num=shape[axis], axis=either_end)}:{shape[axis] // 2}",
        lambda: f"{g.Split(either_end, x, num_split=shape[axis])}:{shape[axis] // 2}",
        lambda: f"{g.SplitV(x, [1, -1], either_end, num_split=2)}:{int(c.chance() and shape[axis] > 1)}",
        lambda: g.Mul(x, g.Cast(g.GatherV2(g.Shape(x), axis, 0), DstT=np.float32)),
    )()


def test_every_tensor_of_a_random_graph_keeps_its_value(tmp_path):
    for seed in range(SEEDS):
        c = Case(seed, declared=True)
        shape = tuple(c.pick(1, 2, 3, 4, 6) for _ in range(c.pick(3, 4, 4, 4)))
        x = c.g.input("x", [c.pick(size, size, -1) for size in shape] if c.chance(0.9) else None)
        c.feeds[x], pool = c.rng.standard_normal(shape, "f"), {x: shape}
        for _ in range(c.rng.integers(3, 12)):
            made = any_step(c, list(pool)[-1] if c.chance(0.85) else c.pick(*pool), pool)
            pool[made] = c.shape_of(made)
        with mmrt.Session(c.g.save(tmp_path / f"{seed}.pb"), threads=1) as session:
            inner = c.pick(*pool)
            fed = c.feeds | {inner: c.rng.standard_normal(pool[inner], "f")}
            for fetches, feeds in ([made], c.feeds), ([inner, c.pick(*pool)], c.feeds), ([made], fed):
                for got, want in zip(session.run(fetches, feeds), by_definition(c.g, fetches, feeds), strict=True):
                    assert_close(got, want, 1e-4, f"seed {seed}")


def network(data_format, wrapped=False):
    """Residual blocks, a strided stage, squeeze-and-excite, a channel shuffle and a classifier, in either format."""
    g, rng, first = Builder(), np.random.default_rng(0), data_format == "NCHW"
    channels, spatial = (1, [2, 3]) if first else (3, [1, 2])

    def convolve(x, taps, depth, count, stride=1):
        w, bias = rng.standard_normal((taps, taps, depth, count), "f") / depth, rng.standard_normal(count, "f")
        pads = [0, 0, *[taps // 2] * 4, 0, 0]
        attrs = {"strides": [1, stride, stride, 1], "padding": "EXPLICIT", "explicit_paddings": pads}
        if first and wrapped:
            y = g.Transpose(g.Conv2D(g.Transpose(x, LAST), w, **attrs), FIRST)
        elif first:
            attrs |= {"strides": [1, 1, stride, stride], "explicit_paddings": [0, 0, *pads[:-2]]}
            y = g.Conv2D(x, w, **attrs, data_format="NCHW")
        else:
            y = g.Conv2D(x, w, **attrs)
        return g.AddV2(y, bias.reshape(-1, 1, 1) if first else bias)

    x = g.input("x", [-1, 16, 16, 3])
    x = g.Relu(convolve(g.Transpose(x, FIRST) if first else x, 3, 3, 32))
    x = g.Relu(g.AddV2(x, convolve(g.Relu(convolve(x, 3, 32, 16)), 1, 16, 32)))
    x = g.Relu(convolve(x, 1, 32, 32, stride=2))
    x = g.Mul(x, g.Sigmoid(convolve(g.Relu(convolve(g.Mean(x, spatial, keep_dims=True), 1, 32, 8)), 1, 8, 32)))
    halves = g.Split(channels, x, num_split=2)
    x = g.ConcatV2(halves, g.Relu(convolve(f"{halves}:1", 3, 16, 16)), channels)
    if first:
        x = g.Reshape(g.Transpose(g.Reshape(x, [-1, 2, 16, 8, 8]), [0, 2, 1, 3, 4]), [-1, 32, 8, 8])
    else:
        x = g.Reshape(g.Transpose(g.Reshape(x, [-1, 8, 8, 2, 16]), [0, 1, 2, 4, 3]), [-1, 8, 8, 32])
    x = g.Reshape(g.Mean(g.Relu(convolve(x, 1, 32, 48)), spatial, keep_dims=True), [-1, 48])
    g.MatMul(x, rng.standard_normal((48, 10), "f"), name="y")
    return g


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_channels_first_network_takes_the_same_steps_as_a_channels_last_one(tmp_path, wrapped):
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 16, 16, 3), "f")}
    _, last = prepared(g := network("NHWC"), tmp_path, ["y"])
    graph, first = prepared(network("NCHW", wrapped), tmp_path, ["y"])
    assert count(graph, "Transpose") == 1  # the shuffle
    assert any(name.endswith("#thinned") for name in graph.nodes)
    assert steps_of(first, "y", feeds) == steps_of(last, "y", feeds)
    assert_close(first.run("y", feeds), by_definition(g, ["y"], feeds)[0])


def test_a_fed_cache_is_not_transposed_to_suit_a_new_key(tmp_path):
    g = Builder()
    key = g.Transpose(g.input("key", [1, -1, 4, 8]), [0, 2, 1, 3])
    g.ConcatV2(g.input("past", [1, 4, -1, 8]), g.Mul(key, 0.5), 2, name="y")
    graph, _ = prepared(g, tmp_path, ["y"])
    assert count(graph, "Transpose") == 1 and graph.nodes["y"].inputs[0] == ("past", 0)


@pytest.mark.parametrize("taken", [False, True])
def test_transposes_that_cancel_on_a_branch_still_say_whether_it_ran(start, taken):
    g, x = Builder(), np.arange(6, dtype="f").reshape(2, 3)
    switch = g.Switch(g.input("x", [2, 3]), g.input("p", [], bool))
    merged = g.Merge(g.Transpose(g.Transpose(switch, [1, 0]), [1, 0]), g.Neg(f"{switch}:1"))
    y, side = start(g).run([merged, f"{merged}:1"], {"x": x, "p": taken})
    assert side == taken and y.tolist() == (-x if taken else x).tolist()


def test_a_transpose_that_waits_for_a_check_keeps_it(start):
    g = Builder()
    check = g.Assert(g.input("p", [], bool))
    g.Transpose(g.Transpose(g.input("x", [2, 3]), g.const([1, 0]), f"^{check}"), [1, 0], name="y")
    with pytest.raises(errors.InvalidArgumentError, match="assertion failed"):
        start(g).run("y", {"x": np.ones((2, 3), "f"), "p": False})


def test_transposes_that_would_cancel_refuse_a_feed_of_the_wrong_rank(start):
    g = Builder()
    g.Transpose(g.Transpose(g.input("x", None), [1, 0]), [1, 0], name="y")
    with pytest.raises(errors.InvalidArgumentError, match="permutation"):
        start(g).run("y", {"x": np.ones(3, "f")})

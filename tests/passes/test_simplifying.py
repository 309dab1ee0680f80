"""What follows from shapes is folded, what is repeated is shared, and no-ops go, while every tensor keeps its value."""

import os

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from tests.passes.test_transposes import count, ints, prepared
from tests.support import assert_matches, by_definition
from tests.support.programs import steps_of
from tests.support.random_graphs import Case

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "150"))


def size(g, x, axis):
    if axis < 0:
        return g.StridedSlice(g.Shape(x), [axis], [0], [1], shrink_axis_mask=1)
    return g.GatherV2(g.Shape(x), axis, 0)


def ops_of(graph):
    return sorted(node.op for node in graph.nodes.values() if node.op != "Placeholder")


def reshaped(c, x, shape, alike):
    """Each size is a constant, or is read from a tensor of the same shape. They are then regrouped."""
    g = c.g
    sizes = [c.pick(n, size(g, x, axis), size(g, alike, axis - len(shape))) for axis, n in enumerate(shape)]
    at = int(c.rng.integers(len(sizes)))
    if c.chance(0.3):
        sizes[at : at + 2] = [g.Mul(*sizes[at : at + 2]) if at + 1 < len(sizes) else sizes[at]]
    elif c.chance(0.3) and len(sizes) < 5:
        sizes.insert(at, 1)
    elif c.chance(0.3):
        sizes.append(sizes.pop(at))
    if c.chance(0.4):
        sizes[c.rng.integers(len(sizes))] = -1
    return g.Reshape(x, g.Pack(*sizes))


def any_step(c, x, pool):
    g, shape = c.g, pool[x]
    if not shape:
        return g.ExpandDims(x, 0)
    axis, alike = int(c.rng.integers(len(shape))), c.pick(*(name for name in pool if pool[name] == shape))
    extent, ones = size(g, x, axis), np.ones(c.pick((), (1,), (1,) * (len(shape) + 1)), "f")
    number = c.pick(g.Size(x), g.Rank(x), extent, c.pick(g.AddV2, g.Sub, g.Mul)(extent, c.pick(0, 1, 2, extent)))
    picked = c.pick(shape[axis] - 1, [0], list(range(0, shape[axis], 2)), [shape[axis] - 1, 0, 0])
    as_float = {"DstT": np.float32}
    return c.pick(
        *[lambda: reshaped(c, x, shape, alike)] * 5,
        lambda: g.Tanh(x),
        lambda: g.AddV2(x, alike),
        lambda: g.Sub(x, c.broadcastable(shape)),
        lambda: c.pick(g.Mul, g.RealDiv, g.Pow)(x, ones),
        lambda: g.Mul(ones, x),
        lambda: g.Cast(g.Cast(x, DstT=c.pick(np.float64, np.float32)), **as_float),
        lambda: g.AddV2(x, g.Cast(g.Cast(number, DstT=np.int64), **as_float)),
        lambda: g.SelectV2(c.pick(g.Equal, g.Less)(extent, c.pick(-1, 0, 2, number)), x, c.broadcastable(shape)),
        lambda: g.SelectV2(g.const(np.full(ones.shape, c.chance())), x, alike),
        lambda: g.AddV2(x, g.Fill(g.Shape(alike), 2.0)),
        lambda: g.BroadcastTo(x, g.Shape(alike)),
        lambda: g.Tile(x, ints([c.pick(1, 1, 2) for _ in shape])),
        lambda: g.Pad(x, ints([[0, c.pick(0, 0, 1)] for _ in shape])),
        lambda: g.GatherV2(x, ints(picked), axis),
        lambda: g.GatherV2(x, g.Range(0, extent, c.pick(1, 2)), axis),
        lambda: g.ConcatV2(x, alike, axis),
        lambda: g.Squeeze(x, squeeze_dims=[axis]) if shape[axis] == 1 else g.ExpandDims(x, axis),
    )()


def test_every_tensor_of_a_random_graph_keeps_its_value(tmp_path):
    for seed in range(SEEDS):
        c, pool = Case(seed, declared=True), {}
        shape = tuple(c.pick(1, 2, 3, 4) for _ in range(c.pick(1, 2, 3, 3)))
        for name in "xy":
            c.g.input(name, [c.pick(n, -1) for n in shape] if c.chance(0.9) else None)
            c.feeds[name], pool[name] = c.rng.standard_normal(shape, "f"), shape
        for _ in range(c.rng.integers(3, 10)):
            made = any_step(c, list(pool)[-1] if c.chance(0.8) else c.pick(*pool), pool)
            pool[made] = c.shape_of(made)
        with mmrt.Session(c.g.save(tmp_path / f"{seed}.pb"), threads=1) as session:
            inner, anything = c.pick(*pool), c.pick(*c.g.graph.node).name
            fed = c.feeds | {inner: c.rng.standard_normal(pool[inner], "f")}
            for fetches, feeds in ([made], c.feeds), ([inner, anything], c.feeds), ([made], fed):
                for got, want in zip(session.run(fetches, feeds), by_definition(c.g, fetches, feeds), strict=True):
                    assert_matches(got, want.astype(got.dtype), f"seed {seed}")


def test_heads_are_split_and_joined_with_no_arithmetic_on_shapes(tmp_path):
    g = Builder()
    x = g.input("x", [-1, -1, 32])
    for _ in range(3):
        heads = g.Softmax(g.Reshape(x, g.Pack(size(g, x, 0), size(g, x, 1), -1, 8)))
        scale = g.Rsqrt(g.Cast(size(g, heads, -1), DstT=np.float32))
        x = g.Reshape(g.Mul(heads, scale), g.Pack(size(g, heads, 0), size(g, heads, 1), 32))
    graph, _ = prepared(g, tmp_path, [g.Tanh(x)])
    assert ops_of(graph) == ["Mul"] * 3 + ["Softmax"] * 3 + ["Tanh"] + ["onnx.Reshape"] * 2


def test_a_branch_on_a_declared_size_is_chosen_before_any_run(tmp_path):
    g = Builder()
    x = g.input("x", [-1, 3])
    switch = g.Switch(x, g.Equal(size(g, g.Tanh(x), 1), 3))
    g.Merge(g.Neg(switch), g.Abs(f"{switch}:1"), name="y")
    graph, session = prepared(g, tmp_path, ["y"])
    assert ops_of(graph) == ["Abs"]
    with pytest.raises(errors.InvalidArgumentError, match="has shape"):
        session.run("y", {"x": np.ones((2, 4), "f")})


def test_a_fed_tensor_need_not_have_the_shape_of_what_it_replaces(start):
    g = Builder()
    g.Shape(g.Tanh(g.input("x", [2, 3]), name="inner"), name="y")
    session = start(g)
    assert session.run("y", {"x": np.ones((2, 3), "f")}).tolist() == [2, 3]
    assert session.run("y", {"inner": np.ones(5, "f")}).tolist() == [5]


def test_equal_work_is_done_once_but_random_numbers_are_not_shared(tmp_path):
    g = Builder()
    x = g.input("x", [-1])
    twice = [g.AddV2(g.Mul(x, 2.0), g.RandomUniform(g.Shape(x), dtype=np.float32)) for _ in range(2)]
    graph, session = prepared(g, tmp_path, [g.Sub(*twice, name="y")])
    assert (count(graph, "Mul"), count(graph, "Shape"), count(graph, "RandomUniform")) == (1, 1, 2)
    assert session.run("y", {"x": np.ones(8, "f")}).any()


def test_a_size_is_never_read_from_a_tensor_that_a_fetch_does_not_need(start):
    g = Builder()
    x = g.input("x", [-1, 4])
    size(g, g.AddV2(x, g.input("other", [4])), 0)
    g.Fill(g.Pack(size(g, g.Tanh(x), 0)), 1.0, name="y")
    assert start(g).run("y", {"x": np.ones((3, 4), "f")}).tolist() == [1, 1, 1]


@pytest.mark.parametrize("taken", [False, True])
def test_work_on_one_branch_is_not_taken_for_the_other(start, taken):
    g = Builder()
    switch = g.Switch(x := g.input("x", [2]), g.input("p", [], bool))
    sides = [g.Neg(x, f"^{g.Identity(f'{switch}:{side}')}") for side in (0, 1)]
    merged = g.Merge(*sides)
    y, side = start(g).run([merged, f"{merged}:1"], {"x": np.float32([1, 2]), "p": taken})
    assert side == taken and y.tolist() == [-1, -2]


def test_a_reshape_that_may_not_fit_still_checks(start):
    g = Builder()
    x = g.input("x", [-1, 4])
    g.Reshape(g.Reshape(x, [-1, 8]), g.Shape(x), name="y")
    with pytest.raises(errors.InvalidArgumentError, match="cannot reshape"):
        start(g).run("y", {"x": np.ones((3, 4), "f")})


def dense(g, x, rng):
    return g.AddV2(g.BatchMatMulV2(x, rng.standard_normal((32, 32), "f") / 6), rng.standard_normal(32, "f"))


@pytest.mark.parametrize("batch", [-1, 1])
def test_attention_as_torch_exports_it_takes_no_step_for_its_scales_or_its_keys(tmp_path, batch):
    g, rng = Builder(), np.random.default_rng(0)
    x = g.input("x", [batch, -1, 32])
    count, length = size(g, x, 0), size(g, x, 1)
    q, k, v = (g.Transpose(g.Reshape(dense(g, x, rng), g.Pack(count, length, -1, 16)), [0, 2, 1, 3]) for _ in "qkv")
    k = g.Reshape(g.Transpose(g.Reshape(k, g.Pack(-1, length, 16)), [0, 2, 1]), g.Pack(count, 2, 16, length))
    weights = g.Softmax(g.AddV2(g.BatchMatMulV2(g.Mul(q, 0.5), g.Mul(k, 0.5)), g.input("mask", [-1, -1])))
    g.BatchMatMulV2(g.SelectV2(g.IsNan(weights), 0.0, weights), v, name="y")
    _, session = prepared(g, tmp_path, ["y"])
    feeds = {"x": rng.standard_normal((abs(2 * batch - 1), 5, 32), "f"), "mask": np.zeros((5, 5), "f")}
    feeds["mask"][2] = -np.inf
    assert all(step.startswith("gemm") for step in steps_of(session, "y", feeds))
    assert_matches(got := session.run("y", feeds), by_definition(g, ["y"], feeds)[0].astype("f"))
    assert not got[:, :, 2].any()


def test_transposed_and_sliced_weights_are_not_stored_again(tmp_path):
    g, weights = Builder(), np.random.default_rng(0).standard_normal((512, 256), "f")
    x, w = g.input("x", [-1, 256]), g.const(weights)
    g.MatMul(g.MatMul(x, g.Transpose(w, [1, 0])), w, name="y")
    g.MatMul(x, g.Slice(w, [256, 0], [-1, -1]), name="z")
    report = mmrt.convert(g.save(tmp_path / "g.pb"), path := tmp_path / "g.mmrt")
    assert report.prepared_bytes < weights.nbytes / 16 and report.layout_bytes == 2.5 * weights.nbytes
    feeds = {"x": weights[:3]}
    for got, want in zip(mmrt.Session(path).run(["y", "z"], feeds), by_definition(g, ["y", "z"], feeds), strict=True):
        assert_matches(got, want.astype("f"))

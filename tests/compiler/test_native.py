"""The native steps against the ops' NumPy definitions, on every instruction set that this CPU has."""

import os
from itertools import pairwise

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt.executor._executor import instruction_sets
from tests.support import assert_close, by_definition
from tests.support.programs import against_a_wall, steps_of
from tests.support.random_graphs import GENERATORS, Case, anything

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "40"))


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("MMRT_ISA", request.param)
    return request.param


@pytest.mark.parametrize("generate", GENERATORS)
def test_random_graphs_run_natively_and_match_their_definitions(generate, tmp_path, monkeypatch):
    for seed in range(SEEDS * (5 if generate is anything else 1)):
        case = Case(seed)
        fetches = generate(case)
        wanted = by_definition(case.g, fetches, case.feeds)
        feeds = {name: against_a_wall(value) for name, value in case.feeds.items()}
        path = case.g.save(tmp_path / f"{seed}.pb")
        if seed % 2:  # with packed weights
            mmrt.convert(path, path := path.with_suffix(".mmrt"))
        for isa in instruction_sets():
            monkeypatch.setenv("MMRT_ISA", isa)
            with mmrt.Session(path, threads=1 + seed % 3) as session:
                steps = steps_of(session, fetches, feeds)
                assert session.instruction_set == isa and "NumPy" not in str(steps), seed
                for got, want in zip(session.run(fetches, feeds), wanted, strict=True):
                    assert got.dtype == np.float32
                    assert_close(got, want, 1e-4, f"seed {seed} on {isa}: {steps}")
        path.unlink()


EDGES = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.7, 89, -87, -104, 1e30, -1e30, 1e-30, 3e38]
UNARY = "Exp Log Tanh Sigmoid Erf Erfc Softplus Elu Selu Sqrt Rsqrt Reciprocal Relu Relu6 LeakyRelu Abs Neg Square"
UNARY += " Round Sin Cos"


@pytest.mark.parametrize("op", UNARY.split())
def test_functions_are_accurate_in_relative_terms_and_at_the_edges(op, isa, tmp_path):
    magnitudes = np.concatenate([np.logspace(-20, 2, 3000), np.linspace(0, 12, 3000)])
    x = np.concatenate([magnitudes, -magnitudes, EDGES]).astype(np.float32)
    g = Builder()
    y = getattr(g, op)(g.input("x", None))
    with np.errstate(over="ignore"):
        want = by_definition(g, [y], {"x": x})[0].astype(np.float32)
    got = mmrt.Session(g.save(tmp_path / "g.pb")).run(y, {"x": x})
    np.testing.assert_allclose(got, want, rtol=1e-5 if op == "Erfc" else 1e-6, atol=2e-38)


def test_nan_and_infinity_pass_through_fused_steps(isa, tmp_path):
    g = Builder()
    x = g.input("x", None)
    image = g.Reshape(x, [1, 3, 2, 1])
    fetches = [
        g.Relu6(g.MatMul(x, np.ones((2, 20), np.float32))),
        g.Maximum(1.0, x),
        g.Minimum(x, 1.0),
        g.Softmax(x),
        g.Max(x, [1]),
        g.MaxPool(image, ksize=[1, 2, 2, 1], strides=[1] * 4, padding="SAME"),
        g.Pow(x, 1.5),
    ]
    feeds = {"x": np.array([[np.nan, 1], [2, -np.inf], [np.inf, 3]], np.float32)}
    results = mmrt.Session(g.save(tmp_path / "g.pb")).run(fetches, feeds)
    for got, want in zip(results, by_definition(g, fetches, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("columns", [1, 3, 8, 16, 37, 2500])
def test_softmax_is_accurate_and_keeps_each_nan_to_its_row(columns, isa, start, rng):
    x = (rng.standard_normal((21, columns)) * np.logspace(-2, 2, 21)[:, None]).astype(np.float32)
    x[1, 0], x[2, -1], x[3, -1], x[4, 0], x[5], x[6] = np.nan, np.nan, np.inf, -np.inf, -np.inf, -3e38
    g = Builder()
    plain, inner = g.Softmax(g.input("x", None)), g.Softmax(g.input("y", None))
    guarded = g.SelectV2(g.IsNan(inner), 0.25, inner)
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(1, keepdims=True), dtype=np.float64)
    want, session = powers / powers.sum(1, keepdims=True), start(g)
    assert steps_of(session, guarded, {"y": x}) == [f"softmax 21x{columns}"]
    np.testing.assert_allclose(session.run(plain, {"x": x}), want, rtol=3e-6, atol=2e-38)
    np.testing.assert_allclose(session.run(guarded, {"y": x}), np.nan_to_num(want, nan=0.25), rtol=3e-6, atol=2e-38)


def test_softmax_spreads_a_repeated_score_over_its_row(start, rng):
    g = Builder()
    y = g.Softmax(g.BroadcastTo(g.Tanh(g.input("x", None)), [3, 20]))
    assert_close(start(g).run(y, {"x": rng.random((3, 1), "f")}), np.full((3, 20), 0.05, np.float32))


@pytest.mark.parametrize("rows", [1, 2, 12, 330])
def test_a_large_dense_layer_and_its_norm_match_their_definitions(rows, isa, tmp_path, rng):
    g = Builder()
    hidden = g.Tanh(g.MatMul(g.input("x", [rows, 300]), rng.standard_normal((300, 900), "f") / 20))
    summed = g.MatMul(hidden, rng.standard_normal((900, 300), "f"))
    y = g.Sub(summed, g.Mean(summed, [1], keep_dims=True))
    mmrt.convert(g.save(tmp_path / "g.pb"), tmp_path / "g.mmrt")
    feeds = {"x": rng.standard_normal((rows, 300), "f")}
    session = mmrt.Session(tmp_path / "g.mmrt", threads=2)
    assert len(steps_of(session, y, feeds)) == (2 if rows >= 300 else 3)
    assert_close(session.run(y, feeds), by_definition(g, [y], feeds)[0], 1e-4)


def test_a_convolution_takes_its_padding_batch_norm_residual_and_activation(start, rng):
    g = Builder()
    x = g.input("x", [1, 8, 8, 16])
    y = g.DepthwiseConv2dNative(
        g.Pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), rng.random((3, 3, 16, 1), "f"), strides=[1] * 4, padding="VALID"
    )
    y = g.BiasAdd(g.Conv2D(y, rng.random((1, 1, 16, 16), "f"), strides=[1] * 4, padding="SAME"), rng.random(16, "f"))
    y = g.FusedBatchNormV3(y, *rng.random((4, 16), "f"), is_training=False, T=np.float32)
    y = g.Relu6(g.AddV2(y, x))
    session, feeds = start(g, threads=1), {"x": rng.standard_normal((1, 8, 8, 16), "f") / 50}
    assert steps_of(session, y, feeds) == ["depthwise 3x3 to 1x8x8x16 > gemm 64x16x16"]
    assert_close(session.run(y, feeds), by_definition(g, [y], feeds)[0])


def test_pixels_that_a_stride_skips_are_not_computed_but_can_still_be_fetched(start, rng):
    g, same = Builder(), {"strides": [1] * 4, "padding": "SAME"}
    x = g.Conv2D(g.input("x", [1, 8, 8, 4]), rng.random((1, 1, 4, 8), "f"), **same)
    block = g.Relu(g.AddV2(g.Conv2D(x, rng.random((3, 3, 8, 8), "f"), **same), x))
    y = g.Conv2D(block, rng.random((1, 1, 8, 2), "f"), strides=[1, 2, 2, 1], padding="VALID")
    session, feeds = start(g), {"x": rng.standard_normal((1, 8, 8, 4), "f")}
    assert any(step.startswith("gemm 16x72x8") for step in steps_of(session, y, feeds))
    for got, want in zip(session.run([y, block], feeds), by_definition(g, [y, block], feeds), strict=True):
        assert_close(got, want)


def test_weights_too_large_for_the_cache_are_prefetched_without_changing_the_answer(tmp_path, rng):
    g, sizes = Builder(), (300, 64, 8000, 1000)
    first, second, third = (rng.standard_normal(shape, "f") / 20 for shape in pairwise(sizes))
    y = g.MatMul(g.Mean(g.MatMul(g.MatMul(g.input("x", [90, 300]), first), second), [0], keep_dims=True), third)
    mmrt.convert(g.save(tmp_path / "g.pb"), tmp_path / "g.mmrt")
    x = rng.standard_normal((90, 300), "f")
    assert_close(mmrt.Session(tmp_path / "g.mmrt", 2).run(y, {"x": x}), (x @ first @ second).mean(0)[None] @ third)


def test_attention_takes_no_memory_for_its_scores(start, rng):
    g = Builder()
    x = g.input("x", None)
    scores = g.Softmax(g.BatchMatMulV2(x, x, adj_y=True))
    y = g.BatchMatMulV2(scores, g.MatMul(g.Reshape(x, [-1, 8]), rng.random((8, 8), "f")))
    call, value = start(g).make_callable(y, ["x"]), rng.standard_normal((1, 1000, 8), "f")
    assert_close(call(value), by_definition(g, [y], {"x": value})[0])
    (program,) = call.plan.calls[0].kernel.programs.values()
    assert program.arena_bytes < 3 * value.nbytes


@pytest.mark.parametrize("mask_shape", [(2, 1, 101, 101), (2, 1, 1, 101), (101, 101), (1, 3, 101, 101)])
def test_attention_adds_its_mask_in_registers(mask_shape, isa, start, rng):
    g = Builder()
    heads = g.Transpose(g.input("x", None), [0, 2, 1, 3])
    scores = g.AddV2(g.BatchMatMulV2(heads, heads, adj_y=True), g.input("mask", None))
    y = g.BatchMatMulV2(g.Softmax(scores), heads)
    shapes = {"x": (2, 101, 3, 36), "mask": mask_shape}
    feeds = {name: against_a_wall(rng.standard_normal(shape, "f") / 3) for name, shape in shapes.items()}
    session = start(g)
    assert_close(session.run(y, feeds), by_definition(g, [y], feeds)[0])
    assert "add" not in str(steps_of(session, [y], feeds))


def test_only_the_ops_without_a_native_step_run_in_numpy(start, rng):
    g = Builder()
    y = g.Relu(g.Mean(g.Atan(g.Tanh(g.input("x", None)), name="angle"), [0], name="long"))
    session, x = start(g), rng.random((100_000, 2), "f")
    kinds = [step.split(" (")[0] for step in steps_of(session, y, {"x": x})]
    assert kinds == ["tanh 6250x32", "NumPy: node 'angle'", "NumPy: node 'long'", "max 1x2"]
    assert_close(session.run(y, {"x": x}), np.arctan(np.tanh(x)).mean(0, float), 1e-6)


def test_a_layer_waits_whole_for_a_mask_that_is_looked_up_by_position(start, rng):
    g = Builder()
    x = g.input("x", [-1, 8])
    positions = g.Range(0, g.GatherV2(g.Shape(x), 0, 0), 1)
    mask = g.GatherV2(g.input("mask", [-1, 8]), positions, 0, name="lookup")
    y = g.AddV2(g.MatMul(x, rng.random((8, 8), "f")), mask)
    session, feeds = start(g), {"x": rng.random((5, 8), "f"), "mask": rng.random((7, 8), "f")}
    assert [step.split(" (")[0] for step in steps_of(session, y, feeds)] == ["NumPy: node 'lookup'", "gemm 5x8x8"]
    assert_close(session.run(y, feeds), by_definition(g, [y], feeds)[0])


def test_buffers_are_reused_by_liveness(start):
    g = Builder()
    y = g.input("x", None)
    for _ in range(30):
        y = g.MatMul(y, np.eye(32, dtype=np.float32))
    call = start(g).make_callable(y, ["x"])
    call(x := np.ones((100, 32), np.float32))
    (program,) = call.plan.calls[0].kernel.programs.values()
    assert program.arena_bytes == 2 * x.nbytes


@pytest.mark.parametrize(
    "view",
    [
        lambda g, x: g.Slice(x, [0, 1, 0, 0], [1, 1, -1, -1]),
        lambda g, x: g.ReverseV2(x, [1]),
        lambda g, x: g.BroadcastTo(g.Slice(x, [0, 1, 0, 0], [1, 1, -1, -1]), [1, 6, 5, 4]),
    ],
    ids=["one row", "reversed", "broadcast"],
)
def test_a_window_before_a_convolution_reads_views_with_any_row_stride(view):
    g, same, rng = Builder(), {"strides": [1] * 4, "padding": "SAME"}, np.random.default_rng(0)
    pooled = g.MaxPool(view(g, g.input("x", None)), ksize=[1, 1, 2, 1], **same)
    y = g.Conv2D(pooled, rng.standard_normal((1, 1, 4, 4), np.float32), **same)
    feeds = {"x": rng.standard_normal((1, 3, 5, 4), np.float32)}
    got = mmrt.Session(g.graph.SerializeToString(), 1).run(y, feeds)
    np.testing.assert_allclose(got, by_definition(g, [y], feeds)[0], atol=1e-5)

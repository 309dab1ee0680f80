"""A shortcut in arithmetic may change rounding. It keeps zeros, counts and quotients, and spreads no NaN."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import dtypes
from mmrt.compiler import winograd
from mmrt.executor._executor import instruction_sets
from tests.support import by_definition

SAME = {"strides": [1] * 4, "padding": "SAME"}
NO_DATA = [np.nan, np.inf, -np.inf, 1e20, -3e38]


@pytest.fixture(params=instruction_sets())
def run(request, tmp_path, monkeypatch):
    """Convert a graph, and return its result for the feed "x" with the labels of its steps."""
    monkeypatch.setenv("MMRT_ISA", request.param)

    def run(g, y, x, converted=True, threads=2, **options):
        path = g.save(tmp_path / "g.pb")
        if converted:
            mmrt.convert(path, path := tmp_path / "g.mmrt", **options)
        with mmrt.Session(path, threads) as session:
            call = session.make_callable(y, ["x"])
            timings = call.profile(x)
            assert all(native for *_, native in timings)
            return call(x), " ".join(label for label, *_ in timings)

    return run


def convolution(x, w, **attrs):
    g = Builder()
    return g, g.Conv2D(g.input("x", x.shape), w, **SAME | attrs)


def assert_like_direct_sums(got, x, w, build=convolution):
    """Each output is as close as the size of its own terms allows, which is exactly where they are all zero."""
    (g, y), (sizes, total) = build(x, w), build(x, np.abs(w))
    want, scale = by_definition(g, [y], {"x": x})[0], by_definition(sizes, [total], {"x": np.abs(x)})[0]
    plain = scale < 1e37  # the rest is not finite, or may overflow in float32
    assert (np.abs(got[plain] - want[plain]) <= 5e-5 * scale[plain]).all()
    assert not np.isfinite(got[~np.isfinite(want)]).any()
    assert np.array_equal(np.isnan(got[np.isinf(want)]), np.zeros(np.isinf(want).sum(), bool))


@pytest.mark.parametrize("seed", range(12))
def test_winograd_keeps_zeros_and_no_data_within_the_filters_reach(run, seed):
    rng = np.random.default_rng(seed)
    depth, count, side = rng.choice([16, 21, 48]), rng.choice([16, 37, 80]), rng.choice([7, 9, 14, 27])
    x, w = rng.standard_normal((2, side + 2, side, depth), "f"), rng.standard_normal((3, 3, depth, count), "f")
    if seed % 3 == 0:
        x *= rng.random((*x.shape[:3], 1)) < 0.1
    elif seed % 3 == 1:
        x[rng.random(x.shape) < 0.02 / depth] = NO_DATA[seed % len(NO_DATA)]
    else:
        x *= 10.0 ** rng.integers(-8, 8, (*x.shape[:3], 1))
    got, steps = run(*convolution(x, w), x, threads=1 + seed % 2)
    assert "winograd" in steps
    assert_like_direct_sums(got, x, w)


@pytest.mark.parametrize("numbers", ["int16", "int8", "float16", "bfloat16"])
@pytest.mark.parametrize(("depth", "count"), [(20, 810), (100, 150), (300, 50)])
def test_winograd_transforms_narrow_filters_as_it_runs(run, rng, numbers, depth, count, tmp_path):
    x, w = rng.standard_normal((2, 25, 26, depth), "f"), rng.standard_normal((3, 3, depth, count), "f")
    x[0, 3:9, 4:], x[1, 20, 7, 1] = 0, np.nan  # whose patches are convolved directly
    g, is_rounded = Builder(), "int" in numbers
    filters = (
        g.const(w, "w")
        if is_rounded
        else g.Cast(g.const(w.astype(dtypes.BY_NAME[numbers].numpy), "w"), DstT=np.float32)
    )
    y = g.Conv2D(g.input("x", [-1, -1, -1, depth]), filters, **SAME)
    got, steps = run(g, y, x, precision=numbers if is_rounded else "float32")
    assert f"{numbers} weights winograd" in steps
    assert_like_direct_sums(got, x, np.float32(mmrt.load(tmp_path / "g.mmrt")["w"]))
    np.testing.assert_array_equal(mmrt.Session(tmp_path / "g.mmrt", 1).run(y, {"x": x[1:]}), got[1:])


def test_winograd_weighs_each_channel_as_the_filters_do(run, rng):
    x, w = rng.standard_normal((1, 16, 16, 16), "f"), rng.standard_normal((3, 3, 16, 16), "f")
    x[..., 0], w[:, :, 0] = x[..., 0] * 1e5, w[:, :, 0] / 1e5
    x[0, 5, 6, 1] = 1e5
    got, steps = run(*convolution(x, w), x)
    assert "winograd" in steps
    assert_like_direct_sums(got, x, w)


def test_directly_convolved_patches_get_their_bias_residual_and_activation(run, rng):
    x, w = rng.standard_normal((1, 13, 13, 24), "f"), rng.standard_normal((3, 3, 24, 24), "f") / 9
    x[0, 2:9, 3:] = 0
    g, y = convolution(x, w)
    y = g.Tanh(g.Relu(g.AddV2(g.BiasAdd(y, rng.standard_normal(24, "f")), "x")))
    got, steps = run(g, y, x)
    assert "winograd" in steps
    np.testing.assert_allclose(got, by_definition(g, [y], {"x": x})[0], atol=2e-5)


@pytest.mark.parametrize("kind", ["ones", "whole numbers", "one column of ones"])
def test_a_convolution_that_counts_is_exact(run, rng, kind):
    x = rng.integers(0, 2, (1, 20, 20, 16)).astype("f")
    w = rng.integers(-90, 90, (3, 3, 16, 16)).astype("f") if kind == "whole numbers" else np.ones((3, 3, 16, 16), "f")
    if kind == "one column of ones":
        w[..., 1:] = rng.standard_normal((3, 3, 16, 15))
    g, y = convolution(x, w)
    assert np.array_equal(run(g, y, x)[0][..., 0], by_definition(g, [y], {"x": x})[0][..., 0])


def test_only_filters_that_look_learned_are_transformed(rng):
    w = rng.standard_normal((3, 3, 16, 16), "f")
    with_dead_channels = w * (np.arange(16) % 2) * (np.arange(16) % 3 > 0)[:, None]
    masked = w * (np.arange(9).reshape(3, 3, 1, 1) < 5)
    assert all(map(winograd.looks_learned, [w, w * 1e-6, with_dead_channels, w.astype("f2").astype("f")]))
    assert not any(map(winograd.looks_learned, [abs(w), masked, w * 1e9, w * 0, w * np.nan, np.sign(w)]))


@pytest.mark.parametrize(
    ("after", "is_transformed"),
    [
        (lambda g, y: g.Sqrt(g.Relu(y)), False),
        (lambda g, y: g.RealDiv(1.0, g.AddV2(y, 1e-8)), False),
        (lambda g, y: g.SelectV2(g.Greater(y, 0.0, T=np.float32), y, 1.0, T=np.float32), False),
        (lambda g, y: g.RealDiv(y, 3.0), True),
        (lambda g, y: g.Mul(y, g.Rsqrt(g.AddV2(g.Mean(g.Square(y), [1, 2], keep_dims=True), 1e-3))), True),
    ],
    ids=["root", "divisor", "comparison", "dividend", "norm"],
)
def test_a_convolution_before_an_abrupt_op_is_direct(run, rng, after, is_transformed):
    x = rng.standard_normal((1, 16, 16, 16), "f")
    g, y = convolution(x, rng.standard_normal((3, 3, 16, 16), "f"))
    assert ("winograd" in run(g, after(g, y), x)[1]) == is_transformed


@pytest.mark.parametrize("seed", range(10))
def test_few_channels_keep_no_data_within_the_filters_reach(run, seed):
    rng = np.random.default_rng(seed)
    depth, count = rng.choice([1, 3, 70]), rng.choice([1, 2, 3, 4])
    x, w = rng.standard_normal((2, 9, 50, depth), "f"), rng.standard_normal((3, rng.choice([3, 5]), depth, count), "f")
    w[1, 1], w[0, 0] = 0.0, -0.0  # true zeros, under which a NaN does count
    x[rng.random(x.shape) < 0.02 / depth] = NO_DATA[seed % len(NO_DATA)]
    assert_like_direct_sums(run(*convolution(x, w), x)[0], x, w)


@pytest.mark.parametrize("converted", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_a_transposed_convolution_keeps_no_data_within_the_filters_reach(run, seed, converted):
    rng = np.random.default_rng(seed)
    depth, count, taps, stride = rng.choice([2, 16, 300]), rng.choice([1, 5, 24]), rng.choice([1, 3, 5]), 2 + seed % 2
    x, w = rng.standard_normal((1, 9, 11, depth), "f"), rng.standard_normal((taps, taps, count, depth), "f")
    w[0, 0, 0] = -0.0
    x[rng.random(x.shape) < 0.05 / depth] = NO_DATA[seed % len(NO_DATA)]

    def build(x, w):
        g, sizes = Builder(), [1, 9 * stride, 11 * stride, count]
        return g, g.Conv2DBackpropInput(sizes, w, g.input("x", x.shape), **SAME | {"strides": [1, stride, stride, 1]})

    assert_like_direct_sums(run(*build(x, w), x, converted)[0], x, w, build)


@pytest.mark.parametrize("shape", [(1, 41, 1, 1), (1, 1, 1, 41), (2, 47, 55, 3), (1, 7, 7, 40), (3, 110, 41, 97)])
@pytest.mark.parametrize("axes", [[1, 2], [3], [1, 2, 3]])
def test_the_mean_of_a_mask_is_its_count_over_its_size(run, rng, shape, axes):
    g = Builder()
    y = g.Mean(g.input("x", shape), axes)
    for x in (np.ones(shape, "f"), rng.integers(0, 2, shape).astype("f")):
        assert np.array_equal(run(g, y, x, False)[0], x.mean(tuple(axes), float).astype("f"))


def test_average_pooling_of_a_flat_image_is_flat(run):
    g, x = Builder(), np.full((1, 45, 45, 3), 200, "f")
    y = g.AvgPool(g.input("x", x.shape), ksize=[1, 41, 7, 1], **SAME)
    assert np.array_equal(run(g, y, x)[0], x)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("op", "window"), [("AvgPool", [7, 41]), ("AvgPool3D", [7, 41, 3])])
def test_average_pooling_of_a_mask_is_its_count_over_its_size(run, rng, op, window, padding):
    g, x = Builder(), rng.integers(0, 2, (2, *(n + 3 for n in window), 3)).astype("f")
    y = getattr(g, op)(g.input("x", x.shape), ksize=[1, *window, 1], strides=[1] * x.ndim, padding=padding)
    assert np.array_equal(run(g, y, x)[0], by_definition(g, [y], {"x": x})[0].astype("f"))


@pytest.mark.parametrize("divisor", [3, 41, 127.5, 255, 0.1, -8, 2.0**-120])
def test_a_division_by_a_constant_gives_the_true_quotient(run, divisor):
    g, x = Builder(), np.arange(256, dtype="f").reshape(16, 16)
    y = g.RealDiv(g.MatMul(g.input("x", x.shape), np.eye(16, dtype="f")), float(divisor))
    assert np.array_equal(run(g, y, x)[0], x / np.float32(divisor))

"""NaN, -0 and mistaken shapes give what they give in TensorFlow, whatever the passes have rewritten."""

import ml_dtypes
import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.ops._sorting import quickselect, quicksort

NAN, INF, LOWEST = np.nan, np.inf, np.finfo("f").min
TRIPLES = np.float32([[NAN, 1, 2], [2, NAN, 1], [1, 2, NAN], [NAN, NAN, NAN], [-INF, -INF, -INF], [INF, NAN, 1]])
EVERY_PIXEL, EVERY_OTHER = [1, 1, 1, 1], [1, 2, 2, 1]


@pytest.mark.parametrize(
    ("k", "expected"),
    [(1, [7]), (3, [NAN, 7, 5]), (8, [NAN, 7, 1, NAN, 5, 2, NAN, 3])],
)
def test_top_k_leaves_nan_where_tensorflow_does(run, k, expected):
    x = np.float32([NAN, 1, 7, NAN, 5, 2, NAN, 3])
    np.testing.assert_array_equal(run("TopKV2", x, k), np.float32(expected))


def test_sorting_orders_numbers_and_loses_no_element_to_nan(rng):
    for size in (1, 2, 16, 17, 300, 5000):
        for keys in (rng.standard_normal(size), rng.integers(0, 3, size) * 1.0, abs(np.arange(size) - size / 2)):
            rank = int(rng.integers(size))
            assert keys[quicksort(keys)].tolist() == sorted(keys)
            assert keys[quickselect(keys, rank)] == sorted(keys)[rank]
            keys[rng.random(size) < 0.3] = NAN
            assert sorted(quicksort(keys)) == list(range(size))
            assert 0 <= quickselect(keys, rank) < size


@pytest.mark.parametrize(
    ("op", "expected"),
    [("TensorScatterMax", [NAN, 2, 2, NAN, -INF, INF]), ("TensorScatterMin", [NAN, 1, 1, NAN, -INF, 1])],
)
def test_a_scatter_passes_over_an_update_that_is_nan(run, op, expected):
    got = run(op, TRIPLES[:, 0], np.arange(6).repeat(2)[:, None], TRIPLES[:, 1:].ravel())
    np.testing.assert_array_equal(got, np.float32(expected))


@pytest.mark.parametrize(
    ("width", "expected"), [(3, [2, 2, 2, LOWEST, LOWEST, INF]), (1, [LOWEST, 2, 1, LOWEST, LOWEST, INF])]
)
def test_a_max_pool_passes_over_nan_but_a_reduction_does_not(run, width, expected):
    x, attrs = TRIPLES.reshape(6, 1, 3, 1).repeat(2, 3), {"strides": [1, 1, 3, 1], "padding": "VALID"}
    assert run("MaxPool", x, ksize=[1, 1, width, 1], **attrs)[:, 0, 0, 1].tolist() == expected
    np.testing.assert_array_equal(run("Max", x, [2]), x.max(2))


def test_a_dilation_passes_over_nan(run):
    attrs = {"strides": EVERY_PIXEL, "rates": EVERY_PIXEL, "padding": "VALID"}
    got = run("Dilation2D", TRIPLES.reshape(6, 1, 3, 1), np.zeros((1, 3, 1), "f"), **attrs)
    assert got.ravel().tolist() == [2, 2, 2, LOWEST, LOWEST, INF]


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 4), (np.float16, 5), (ml_dtypes.bfloat16, 5)])
def test_unique_sets_the_two_zeros_apart_only_in_16_bits(run, dtype, count):
    assert len(run("Unique", np.array([0.0, -0.0, NAN, NAN, 1, -0.0], dtype))) == count


@pytest.mark.parametrize(("mean", "variance", "epsilon"), [(200.3, 0, 1e-12), (0.3, 1.7, 1e-3), (1e36, 0, 1e-9)])
def test_a_batch_norm_gives_its_offset_at_its_mean(start, mean, variance, epsilon):
    g, terms = Builder(), np.float32([[1.1, 0.7], [0, 0.25], [mean, mean], [variance, variance]])
    x = g.Conv2D(g.input("x", [1, 3, 3, 1]), np.ones((1, 1, 1, 2), "f"), strides=EVERY_PIXEL, padding="SAME")
    y = g.FusedBatchNormV3(x, *terms, is_training=False, epsilon=epsilon, T=np.float32)
    assert (start(g).run(y, {"x": np.full((1, 3, 3, 1), mean, "f")}) == terms[1]).all()


def test_a_batch_norm_with_no_spread_at_all_gives_infinities(start):
    g, terms = Builder(), np.float32([[1], [1], [2], [0]])
    y = g.FusedBatchNormV3(g.input("x", None), *terms, is_training=False, epsilon=0.0, T=np.float32)
    got = start(g).run(y, {"x": np.float32([1, 2, 3, INF, NAN]).reshape(1, 1, 5, 1)})
    np.testing.assert_array_equal(got.ravel(), [-INF, NAN, INF, INF, NAN])


@pytest.fixture(params=["frozen", "converted"])
def strided_sum(request, tmp_path):
    """Every other pixel of a + b, after a VALID 3x3 mean of b. The pass moves the stride above both."""
    g, one = Builder(), np.ones((1, 1, 1, 1), "f")
    a, b = (g.input(name, [1, -1, -1, 1]) for name in "ab")
    a = g.Conv2D(a, one, strides=EVERY_PIXEL, padding="SAME")
    b = g.Conv2D(b, np.full((3, 3, 1, 1), 1 / 9, "f"), strides=EVERY_PIXEL, padding="VALID")
    g.Conv2D(g.Relu(g.AddV2(a, b)), one, strides=EVERY_OTHER, padding="SAME", name="y")
    path = g.save(tmp_path / "g.pb")
    if request.param == "converted":
        mmrt.convert(path, tmp_path / "g.mmrt")
        path = tmp_path / "g.mmrt"
    session = mmrt.Session(path)
    return lambda a, b: session.run("y", {"a": np.ones((1, a, a, 1), "f"), "b": np.ones((1, b, b, 1), "f")})


def test_a_moved_stride_refuses_just_the_shapes_that_tensorflow_does(strided_sum):
    for a in range(1, 9):
        for b in (1, *range(3, 11)):
            if b > 1 and (a == b - 2 or 1 in (a, b - 2)):
                side = -(-max(a, b - 2) // 2)
                np.testing.assert_allclose(strided_sum(a, b), np.full((1, side, side, 1), 2, "f"), 1e-6, strict=True)
            else:
                with pytest.raises(errors.InvalidArgumentError, match=r"cannot be broadcast|does not fit"):
                    strided_sum(a, b)


def test_a_moved_stride_passes_nan_on(start):
    g, one = Builder(), np.ones((1, 1, 1, 1), "f")
    x = g.Conv2D(g.input("x", [1, 2, 2, 1]), one, strides=EVERY_PIXEL, padding="SAME")
    y = g.Conv2D(g.AddV2(x, 1.0), one, strides=EVERY_OTHER, padding="SAME")
    assert np.isnan(start(g).run([y, x], {"x": np.full((1, 2, 2, 1), NAN, "f")})[0]).all()


def test_the_mean_of_equal_pixels_is_their_value(run):
    for count in (3, 7, 41, 47):
        x = np.full((1, 2 * count, 7, 1), 200, "f")
        assert run("ResizeArea", x, [2, 1]).ravel().tolist() == [200, 200]

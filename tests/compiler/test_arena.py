"""A program's arena is little more than what is live at once."""

from itertools import pairwise

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.support import assert_close, by_definition
from tests.support.programs import steps_of


@pytest.mark.parametrize("width", [20, 50])
def test_a_convolution_writes_straight_into_the_next_ones_padded_image(width, tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    window = {"padding": "SAME", "strides": [1, 1, 1, 1]}
    hidden = g.Relu(g.Conv2D(g.input("x", [-1, 9, width, 8]), rng.standard_normal((1, 1, 8, 32), "f"), **window))
    y = g.Conv2D(hidden, rng.standard_normal((5, 5, 32, 16), "f"), **window)
    feeds = {"x": rng.standard_normal((2, 9, width, 8), "f")}
    mmrt.convert(g.save(tmp_path / "g.pb"), tmp_path / "g.mmrt")
    with mmrt.Session(tmp_path / "g.mmrt") as session:
        assert_close(session.run(y, feeds), by_definition(g, [y], feeds)[0])
        assert f"x{width * 32}'" not in str(steps_of(session, [y], feeds))  # no copy of the image's rows


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_of_layers_takes_only_its_two_widest_neighbours(seed, tmp_path):
    rng, g = np.random.default_rng(seed), Builder()
    widths, y = (32 * rng.integers(1, 9, 12)).tolist(), g.input("x", None)
    for depth, count in pairwise([32, *widths, 32]):
        y = g.MatMul(y, np.eye(depth, count, dtype="f"))
    call, x = mmrt.Session(g.save(tmp_path / "g.pb")).make_callable(y, ["x"]), rng.random((10, 32), "f")
    np.testing.assert_array_equal(call(x), x)
    (program,) = call.plan.calls[0].kernel.programs.values()
    assert program.arena_bytes == 10 * x.itemsize * max(map(sum, pairwise(widths)))


@pytest.mark.parametrize(("reduces_the_sums", "copies"), [(False, 1), (True, 2)])
def test_post_ops_overwrite_a_products_sums_unless_a_later_reduction_reads_them(reduces_the_sums, copies, tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    sums = g.MatMul(g.input("x", [-1, 32]), rng.standard_normal((32, 512), "f"))
    hidden = g.Tanh(sums)
    y = g.MatMul(hidden, rng.standard_normal((512, 16), "f"))
    for rows in [sums, hidden] if reduces_the_sums else [hidden]:
        y = g.Mul(g.Max(rows, np.int32([1]), keep_dims=True), y)
    call, x = mmrt.Session(g.save(tmp_path / "g.pb")).make_callable(y, ["x"]), rng.standard_normal((600, 32), "f")
    assert_close(call(x), by_definition(g, [y], {"x": x})[0])
    (program,) = call.plan.calls[0].kernel.programs.values()
    assert program.arena_bytes // (600 * 512 * x.itemsize) == copies


def test_small_scales_split_no_gap_that_a_wide_layer_needs(tmp_path):
    rng, g = np.random.default_rng(0), Builder()

    def scaled_product(x, depth, count):
        scale = g.Max(g.Max(x, np.int32([1])), np.int32([0]))
        return g.Mul(g.MatMul(x, rng.standard_normal((depth, count), "f") / depth), scale)

    y = g.input("x", None)
    for _ in range(4):
        y = g.AddV2(y, scaled_product(scaled_product(g.Tanh(y), 64, 256), 256, 64))
    call, x = mmrt.Session(g.save(tmp_path / "g.pb")).make_callable(y, ["x"]), rng.random((32, 64), "f")
    assert_close(call(x), by_definition(g, [y], {"x": x})[0])
    (program,) = call.plan.calls[0].kernel.programs.values()
    assert program.arena_bytes < 1.02 * (1 + 1 + 4) * x.nbytes  # the residual, and the wide layer's input and result

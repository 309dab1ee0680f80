"""16-bit floats are computed in float32 on the native steps, and round only where a graph asks for it or can tell."""

import ml_dtypes
import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.executor._executor import instruction_sets
from tests.passes.test_transposes import count, prepared
from tests.support import assert_close

HALVES = pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])


def up(g, x):
    return g.Cast(x, DstT=np.float32)


@HALVES
def test_only_the_edges_of_a_network_convert(half, tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x, *weights = (rng.standard_normal((8, 8)).astype(half) for _ in range(4))
    y, want = g.input("x", [-1, 8], half), x.astype(float)
    for w in weights:
        y = g.Relu(g.Reshape(g.MatMul(y, w), g.Shape(y)))
        y = g.ConcatV2(g.Slice(y, [0, 4], [-1, 4]), g.Slice(y, [0, 0], [-1, 4]), 1)
        want = np.roll(np.maximum(want @ w.astype(float), 0), 4, 1)
    graph, session = prepared(g, tmp_path, [y])
    assert (count(graph, "Cast"), count(graph, "_Narrow")) == (1, 1)
    got = session.run(y, {"x": x})
    assert got.dtype == half
    assert_close(got.astype(float), want, float(ml_dtypes.finfo(half).eps))


@HALVES
@pytest.mark.parametrize("isa", instruction_sets())
def test_a_cast_down_rounds_exactly_as_numpy_does(half, isa, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_ISA", isa)
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(half).astype("f")
        ties = every[:-1] / 2 + every[1:] / 2
        x = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65520, 3.4e38]], dtype="f")
        want = x.astype(half).astype("f")
    g = Builder()
    y = up(g, g.Cast(g.input("x", [-1]), DstT=half))
    graph, session = prepared(g, tmp_path, [y])
    assert count(graph, "Cast") == 0
    got = session.run(y, {"x": x})
    np.testing.assert_array_equal(got, want)
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_what_jumps_sees_rounded_numbers(tmp_path):
    g = Builder()
    x = g.input("x", [2], np.float16)
    nearly = g.Sub(x, np.float16(1e-4))
    fetches = [g.Equal(nearly, x), g.Floor(nearly), g.Cast(nearly, DstT=np.int32)]
    got = prepared(g, tmp_path, fetches)[1].run(fetches, {"x": np.float16([3, 100])})
    assert [each.tolist() for each in got] == [[True, True], [3, 100], [3, 100]]


def test_a_tensor_in_the_middle_can_be_fetched_and_fed(tmp_path):
    g = Builder()
    middle = g.Square(g.input("x", [1], np.float16))
    y = g.AddV2(middle, middle)
    session = prepared(g, tmp_path, [y])[1]
    assert session.run(middle, {"x": [3]}).dtype == np.float16
    assert session.run(y, {middle: [5]}).tolist() == [10]


def test_each_side_of_a_branch_widens_for_itself(tmp_path):
    g = Builder()
    x = g.input("x", [1], np.float16)
    switch = g.Switch(g.Square(x), g.input("p", [], bool)).partition(":")[0]
    y = g.Merge(g.AddV2(f"{switch}:0", x), g.Mul(f"{switch}:1", x))
    session = prepared(g, tmp_path, [y])[1]
    assert [session.run(y, {"x": [3], "p": p}).item() for p in (False, True)] == [12, 27]


def test_a_mistake_names_the_authors_node(tmp_path):
    g = Builder()
    y = g.MatMul(g.input("x", None, np.float16), np.ones((3, 3), np.float16), name="dense")
    with pytest.raises(errors.InvalidArgumentError, match=r"node 'dense' \(MatMul\)"):
        prepared(g, tmp_path, [y])[1].run(y, {"x": np.ones((2, 2))})


def test_a_package_takes_no_tensor_narrower_than_a_byte(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="narrower than a byte"):
        mmrt.save(tmp_path / "w.mmrt", {"w": np.zeros(3, ml_dtypes.int4)})

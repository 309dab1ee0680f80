"""Quantised ONNX models sum exactly, run natively on mapped weights, and have every element type of the standard."""

import ml_dtypes
import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.executor._executor import instruction_sets
from mmrt.runtime import plan_store
from tests.support import assert_close
from tests.support.onnx_models import Graph, our_answers

SUB_BYTE = ("int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")


def answers(g, outputs, folder):
    return our_answers(g.save(outputs, folder / "model.onnx"), g.feeds)


def ops_in(folder):
    return [node.op for node in plan_store.read(mmrt.open(folder / "model.mmrt")).nodes.values()]


def extremes(rng, shape, dtype):
    """The first of the outermost axis has only the greatest number, and the second only the least."""
    info = np.iinfo(dtype)
    x = rng.choice([info.min, info.max, info.max], shape).astype(dtype)
    x[0], x[1] = info.max, info.min
    return x


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("depth", [257, 513, 4099])  # the most that float32 can always sum is 258
def test_extreme_operands_give_the_exact_sum(isa, depth, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_ISA", isa)
    rng, g, outputs, wanted = np.random.default_rng(depth), Graph(), [], []
    for left, right, zero in (("u1", "i1", 0), ("u1", "u1", 0), ("i1", "i1", 127), ("u1", "i1", 127)):
        a, b = extremes(rng, (5, depth), left), extremes(rng, (19, depth), right)
        zeros = np.array(zero, left), np.array(zero, right)
        sums = (a.astype(int) - zero) @ (b.astype(int) - zero).T
        outputs += [g.MatMulInteger(g.input(a), weights, *zeros) for weights in (b.T, g.input(b.T))]
        outputs.append(g.ConvInteger(g.input(a[..., None, None]), b[..., None, None], *zeros))
        wanted += [sums, sums, sums[..., None, None]]
    for got, want in zip(answers(g, outputs, tmp_path), wanted, strict=True):
        assert got.dtype == np.int32 and np.array_equal(got, want)


@pytest.mark.parametrize("isa", instruction_sets(with_vnni=True))
def test_weights_at_the_edge_of_7_bits_give_the_exact_sum(isa, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_ISA", isa)
    g, a, sizes = Graph(), np.full((7, 512), 255, "u1"), (64, -64, 65, -65)
    outputs = [g.MatMulInteger(g.input(a), np.full((512, 32), size, "i1")) for size in sizes]
    assert [set(got.ravel()) for got in answers(g, outputs, tmp_path)] == [{255 * 512 * size} for size in sizes]
    assert ops_in(tmp_path).count("_NarrowProduct") == len(sizes)


def test_a_3x3_convolution_of_integers_takes_no_shortcut(tmp_path):
    rng, g = np.random.default_rng(0), Graph()
    x, w = rng.integers(0, 256, (1, 32, 18, 18), "u1"), rng.integers(-127, 128, (32, 32, 3, 3), "i1")
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(int), (3, 3), (2, 3))
    (got,) = answers(g, g.ConvInteger(g.input(x), w), tmp_path)
    assert "_NarrowProduct" in ops_in(tmp_path)
    assert np.array_equal(got, np.einsum("ncyxij,fcij->nfyx", windows, w.astype(int)))


def test_dynamically_quantised_layers_are_one_program_on_stored_weights(tmp_path):
    rng, g = np.random.default_rng(0), Graph()
    y = g.input(rng.standard_normal((4, 512), "f"), "open")
    for _ in range(2):
        q, scale, zero = g.DynamicQuantizeLinear(y, outputs=3)
        sums = g.MatMulInteger(q, rng.integers(-127, 128, (512, 512), "i1"), zero, np.int8(0))
        y = g.Mul(g.Cast(sums, to=1), g.Mul(scale, np.float32(0.01)))
    answers(g, y, tmp_path)
    ops = ops_in(tmp_path)
    assert ops.count("_NarrowProduct") == 2 and not {"Cast", "_Narrow", "onnx.QuantizeLinear"} & set(ops)


@pytest.mark.parametrize("name", SUB_BYTE)
def test_narrow_tensors_are_weights_feeds_and_results(name, tmp_path):
    from onnx import helper

    dtype, g = np.dtype(getattr(ml_dtypes, name)), Graph(28)
    bits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(dtype).bits
    w = (np.arange(3 * 701) % (1 << bits)).astype("u1").view(dtype).reshape(3, 701)
    narrowed = g.Cast(g.input(w.astype("f")), to=helper.np_dtype_to_tensor_dtype(dtype))
    outputs = [g.Cast(g.constant(w, "w"), to=1), g.Cast(g.input(w), to=1), "w", narrowed]
    got = answers(g, outputs, tmp_path)
    assert [x.dtype for x in got] == ["f", "f", dtype, dtype]
    assert all(np.array_equal(x.astype("f"), w.astype("f")) for x in got)
    assert mmrt.load(tmp_path / "model.mmrt")["w"].nbytes == -(-w.size * bits // 8)


@pytest.mark.parametrize(
    ("saturate", "round_mode", "want"),
    [
        (1, "up", [2.0**-127, 1, 2, 2, 2.0**127, np.nan]),
        (1, "down", [2.0**-127, 1, 1, 1, 2.0**127, np.nan]),
        (0, "nearest", [np.nan, 1, 1, 2, np.nan, np.nan]),
    ],
)
def test_a_cast_to_a_power_of_two_follows_its_attributes(saturate, round_mode, want, tmp_path):
    g = Graph(24)
    y = g.Cast(g.input(np.float32([0, 1, 1.4, 1.5, np.inf, np.nan])), to=24, saturate=saturate, round_mode=round_mode)
    np.testing.assert_array_equal(answers(g, y, tmp_path)[0].astype(float), want)


@pytest.mark.parametrize("is_inner", [0, 1])
def test_bias_softmax_repeats_its_bias(is_inner, tmp_path):
    """ONNX Runtime has this op only for GPUs."""
    rng, g = np.random.default_rng(0), Graph()
    x, bias = rng.standard_normal((2, 3, 5), "f"), rng.standard_normal((2, 1, 5) if is_inner else (3, 5), "f")
    y = g["com.microsoft::BiasSoftmax"](g.input(x), bias, axis=2, is_inner_broadcast=is_inner)
    powers = np.exp(x + bias)
    assert_close(answers(g, y, tmp_path)[0], powers / powers.sum(-1, keepdims=True))


def test_mistakes_are_named(tmp_path):
    g = Graph()
    with pytest.raises(errors.InvalidArgumentError, match="b'seven' is not a number"):
        answers(g, g.Cast(g.input(np.array(["1", "seven"], object)), to=1), tmp_path)
    g = Graph()
    with pytest.raises(errors.InvalidArgumentError, match=r"shape \[2\] do not suit axis 1 of \[2, 3\]"):
        answers(g, g.QuantizeLinear(g.input(np.ones((2, 3), "f")), np.float32([1, 2])), tmp_path)
    g = Graph()
    y = g["com.microsoft::Attention"](g.input(np.ones((1, 2, 4), "f")), np.ones((4, 12), "f"), num_heads=1, do_rotary=1)
    with pytest.raises(errors.UnimplementedError, match="do_rotary"):
        answers(g, y, tmp_path)

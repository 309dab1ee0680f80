"""ONNX's ops on images: which run natively, what they refuse, and those that ONNX Runtime cannot run on a CPU."""

import io
import math

import numpy as np
import pytest

import mmrt
from mmrt.compiler.partition import Partition
from mmrt.errors import InvalidArgumentError
from mmrt.executor._executor import instruction_sets
from tests.support import assert_close
from tests.support.onnx_cases import CASES, Draw, images  # noqa: F401  (it adds its cases)
from tests.support.onnx_models import Graph, assert_as_onnx_runtime, assert_same_answers, our_answers, their_session
from tests.support.programs import against_a_wall, steps_of


def converted(g, outputs, folder):
    mmrt.convert(g.save(outputs, folder / "model.onnx"), folder / "model.mmrt")
    return folder / "model.mmrt"


def is_native_case(node):
    attrs = {each.name: each.ints or each.s for each in node.attribute}
    spreads_gaps = node.op_type == "ConvTranspose" and {"strides", "dilations"} <= attrs.keys()
    return not spreads_gaps and len(node.output) == 1 and b"tf_crop_and_resize" not in attrs.values()


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "AveragePool", "MaxPool", "Resize", "InstanceNormalization"])
def test_every_instruction_set_runs_it_natively(op, tmp_path, monkeypatch):
    make, opsets = CASES[op]
    for seed in range(12):
        d = Draw(seed, opsets)
        d.place = d.constant
        y = make(d, op)
        if not is_native_case(d.nodes[0]) or any(x.dtype != np.float32 for x in d.feeds.values()):
            continue
        path, feeds = converted(d, y, tmp_path), {name: against_a_wall(x) for name, x in d.feeds.items()}
        want = their_session(tmp_path / "model.onnx").run(None, d.feeds)
        for isa in instruction_sets():
            monkeypatch.setenv("MMRT_ISA", isa)
            with mmrt.Session(path, threads=2) as session:
                assert_same_answers(session.run(None, feeds), want, f"seed {seed} on {isa}")
                assert f"({op})" not in str(steps_of(session, [y], feeds)), seed


def test_a_pyramid_stays_channels_last_and_needs_no_lowering_for_a_new_size(tmp_path, monkeypatch, rng):
    g = Graph()
    x = g.input(np.zeros((1, 3, 8, 8), "f"), [1, 3, "height", "width"])
    fine = g.Conv(x, rng.standard_normal((20, 3, 1, 1), "f"))
    coarse = g.MaxPool(fine, kernel_shape=[2, 2], strides=[2, 2])
    doubled = g.Resize(coarse, None, np.array([1, 1, 2, 2], "f"), mode="linear")
    y = g.GlobalAveragePool(g.Relu(g.Add(g.Add(doubled, fine), g.Resize(coarse, None, None, g.Shape(fine)))))
    session, theirs = mmrt.Session(converted(g, y, tmp_path), 1), their_session(tmp_path / "model.onnx")
    monkeypatch.setattr(Partition, "_lower", None)
    for size in [(6, 10), (32, 18)]:
        feeds = {x: rng.standard_normal((1, 3, *size), "f")}
        assert_same_answers(session.run(None, feeds), theirs.run(None, feeds))
        steps = steps_of(session, [y], feeds)
        assert [step.split()[0] for step in steps].count("copy") == 1 and "NumPy" not in str(steps)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "Resize"])
def test_nan_reaches_no_further_than_a_filter_or_its_group(op, tmp_path, rng):
    g, x = Graph(), rng.standard_normal((1, 32, 9, 9), "f")
    x[0, 5, 4, 4] = np.nan
    if op == "Resize":
        y = g.Resize(g.input(x), None, np.array([1, 1, 3, 3], "f"), mode="linear")
    else:
        y = g[op](g.input(x), rng.standard_normal((32, 4, 3, 3), "f"), group=8, strides=[2, 2])
    (got,) = our_answers(g.save(y, tmp_path / "model.onnx"), g.feeds)
    assert np.isnan(got).sum() == {"Conv": 4 * 2 * 2, "ConvTranspose": 4 * 3 * 3, "Resize": 5 * 5}[op]


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_window_far_larger_than_its_image_costs_no_more_than_one_that_fits(dtype, tmp_path, rng):
    g, x = Graph(), rng.standard_normal((1, 3, 7, 7)).astype(dtype)
    y = g.AveragePool(g.input(x), kernel_shape=[10**6] * 2, strides=[10**6] * 2, ceil_mode=1, count_include_pad=1)
    assert_close(our_answers(g.save(y, tmp_path / "model.onnx"), g.feeds)[0], x.mean((2, 3), keepdims=True), 1e-3)


@pytest.mark.parametrize("attrs", [{}, {"count_include_pad": 0}, {"count_include_pad": 1}])
def test_a_pool_keeps_one_window_that_hangs_over_by_less_than_a_stride(attrs, tmp_path, rng):
    g = Graph(12)
    x = g.input(rng.standard_normal((1, 4, 2, 6), "f"), "open")
    y = g["AveragePool" if attrs else "MaxPool"](x, kernel_shape=[3, 2], strides=[3, 2], **attrs)
    assert_as_onnx_runtime(g, y, tmp_path)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_maximum_of_masked_pixels_is_minus_infinity(dtype, tmp_path):
    g = Graph()
    y = g.MaxPool(g.input(np.full((1, 2, 5, 5), -np.inf, dtype)), kernel_shape=[3, 3], pads=[1] * 4)
    assert (our_answers(g.save(y, tmp_path / "model.onnx"), g.feeds)[0] == -np.inf).all()


def group_norm(x, scale, bias, groups):
    split = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    normal = (split - split.mean((1, 3), keepdims=True)) / np.sqrt(split.var((1, 3), keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * scale + bias


def test_the_fused_ops_of_diffusion_models(tmp_path, rng):
    shapes = (2, 5, 4, 6), (2, 6), (6,), (6,), (7, 1, 1, 6)
    g, (x, skip, scale, bias, w) = Graph(), (rng.standard_normal(shape, "f") for shape in shapes)
    fed, tokens = g.input(x), g.input(x[0])
    outputs = [
        g["com.microsoft::GroupNorm"](fed, scale, bias, groups=3, activation=1),
        g["com.microsoft::GroupNorm"](
            g.input(x.transpose(0, 3, 1, 2)), scale, bias, groups=2, activation=0, channels_last=0
        ),
        *g["com.microsoft::SkipGroupNorm"](fed, scale, bias, skip, bias, groups=3, activation=0, outputs=2),
        g["com.microsoft::BiasSplitGelu"](tokens, bias),
        g["com.microsoft::BiasAdd"](tokens, bias, x[1]),
        g["com.microsoft::NhwcConv"](fed, w),
    ]
    normal, total, (left, right) = (
        group_norm(x, scale, bias, 3),
        x + skip[:, None, None] + bias,
        np.split(x[0] + bias, 2, -1),
    )
    wanted = [
        normal / (1 + np.exp(-normal)),
        group_norm(x, scale, bias, 2).transpose(0, 3, 1, 2),
        group_norm(total, scale, bias, 3),
        total,
        left * right * (1 + np.vectorize(math.erf)(right / math.sqrt(2))) / 2,
        x[0] + bias + x[1],
        x @ w[:, 0, 0].T,
    ]
    for got, want in zip(our_answers(g.save(outputs, tmp_path / "model.onnx"), g.feeds), wanted, strict=True):
        assert_close(got, want.astype("f"), 1e-5)


def test_an_image_file_is_decoded_or_gives_no_pixels(tmp_path, rng):
    pixels, file, g = rng.integers(0, 256, (40, 50, 3), "u1"), io.BytesIO(), Graph()
    pytest.importorskip("PIL.Image").fromarray(pixels).save(file, "PNG")
    data = np.frombuffer(file.getvalue(), "u1")
    y = g.ImageDecoder(x := g.input(data, "open"), pixel_format="BGR")
    session = mmrt.Session(converted(g, y, tmp_path))
    assert np.array_equal(session.run(y, {x: data}), pixels[..., ::-1])
    assert session.run(y, {x: data[9:]}).shape == (0, 0, 3)
    with pytest.raises(InvalidArgumentError, match="damaged image"):
        session.run(y, {x: data[:200]})


ONES = np.ones((1, 4, 5, 5), "f")
MISTAKES = {
    "4 channels, but the filter takes 3": lambda g, x: g.Conv(x, np.ones((2, 3, 1, 1), "f")),
    "not 2 groups": lambda g, x: g.Conv(x, np.ones((2, 4, 1, 1), "f"), group=2),
    "kernel_shape": lambda g, x: g.Conv(x, np.ones((2, 4, 1, 1), "f"), kernel_shape=[3, 3]),
    "does not fit": lambda g, x: g.MaxPool(x, kernel_shape=[9, 9]),
    "strides": lambda g, x: g.AveragePool(x, kernel_shape=[2, 2], strides=[0, 1]),
    "leaves nothing": lambda g, x: g.ConvTranspose(x, np.ones((4, 2, 1, 1), "f"), pads=[3] * 4),
    "must be positive": lambda g, x: g.Resize(x, None, np.array([1, 1, -2, np.nan], "f")),
    "3 scales or sizes for 4 axes": lambda g, x: g.Resize(x, None, np.ones(3, "f")),
    "index 100 is not in": lambda g, x: g.MaxUnpool(x, np.full(ONES.shape, 100), kernel_shape=[1, 1]),
    "index 1 is not in": lambda g, x: g.RoiAlign(x, np.ones((1, 4), "f"), np.array([1])),
    "does not suit": lambda g, x: g.GridSample(x, np.ones((1, 2, 2, 3), "f")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, tmp_path):
    g = Graph()
    path = g.save(MISTAKES[message](g, g.input(ONES, "open")), tmp_path / "model.onnx")
    with pytest.raises(InvalidArgumentError, match=message):
        our_answers(path, g.feeds)

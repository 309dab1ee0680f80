"""Norms and GELU become one op however they are spelled, and what only looks like them keeps its own answer."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt.executor._executor import instruction_sets
from tests.support import assert_close, by_definition
from tests.support.programs import steps_of

RNG = np.random.default_rng(0)


def checked_steps(g, y, x, folder, monkeypatch):
    """Compare each instruction set's answer with the definitions', and return the steps as one text."""
    (want,) = by_definition(g, [y], {"x": x})
    for isa in instruction_sets():
        monkeypatch.setenv("MMRT_ISA", isa)
        with mmrt.Session(g.save(folder / f"{isa}.pb")) as session:
            assert_close(session.run(y, {"x": x}), want, 2e-6, isa)
            steps = str(steps_of(session, [y], {"x": x}))
    assert "NumPy" not in steps
    return steps


def cubic(g, x, factor=0.044715):
    return g.Mul(0.7978845608, g.AddV2(x, g.Mul(factor, g.Pow(x, 3.0))))


GELUS = [
    ("gelu", lambda g, x: g.Mul(g.Mul(x, g.AddV2(g.Erf(g.RealDiv(x, 2**0.5)), 1.0)), 0.5)),
    ("gelu", lambda g, x: g.Mul(g.Mul(0.5, x), g.AddV2(1.0, g.Erf(g.Mul(x, 0.5**0.5))))),
    ("gelu", lambda g, x: g.Mul(g.Mul(0.5, x), g.Erfc(g.Mul(g.Neg(x), 0.5**0.5)))),
    ("tanh_gelu", lambda g, x: g.Mul(g.Mul(0.5, x), g.AddV2(1.0, g.Tanh(cubic(g, x))))),
    ("", lambda g, x: g.Mul(g.Mul(0.5, x), g.AddV2(1.0, g.Tanh(cubic(g, x, 0.045))))),
    ("", lambda g, x: g.Mul(g.Mul(0.5, x), g.AddV2(1.0, g.Erf(g.Mul(x, 0.707))))),
    ("", lambda g, x: g.Mul(g.Mul(0.5, g.Abs(x)), g.AddV2(1.0, g.Erf(g.Mul(x, 0.5**0.5))))),
]


@pytest.mark.parametrize(("op", "spelling"), GELUS)
def test_gelu_is_one_instruction(op, spelling, tmp_path, monkeypatch):
    g = Builder()
    y = spelling(g, g.Mul(g.input("x", None), 2.0))
    steps = checked_steps(g, y, np.linspace(-4, 4, 1001, dtype="f"), tmp_path, monkeypatch)
    assert f"mul {op} 1x1001" in steps if op else "gelu" not in steps


@pytest.mark.parametrize("spelling", [GELUS[0][1], GELUS[3][1]])
def test_gelu_is_exact_far_from_zero(spelling, tmp_path):
    g = Builder()
    y = spelling(g, g.input("x", None))
    got = mmrt.Session(g.save(tmp_path / "g.pb")).run(y, {"x": np.float32([0, 8, -8, 1e30, -1e30, np.inf, np.nan])})
    np.testing.assert_array_equal(got, np.float32([0, 8, 0, 1e30, 0, np.inf, np.nan]))


def mean(g, x, axes):
    return g.Mean(x, axes, keep_dims=True)


def torch_norm(g, x, axes, other_axes=None):
    centred = g.Sub(x, mean(g, x, axes))
    return g.RealDiv(centred, g.Sqrt(g.AddV2(mean(g, g.Pow(centred, 2.0), other_axes or axes), 1e-5)))


def rms_norm(g, x, axes):
    return g.Mul(g.Reciprocal(g.Sqrt(g.AddV2(mean(g, g.Mul(x, x), axes), 1e-6))), x)


def rms_norm_by_quotient(g, x, axes):
    return g.Mul(x, g.RealDiv(1.0, g.Sqrt(g.AddV2(mean(g, g.Pow(x, 2.0), axes), 1e-6))))


def tensorflow_norm(g, x, axes):
    centre = mean(g, x, axes)
    factor = g.Mul(g.Rsqrt(g.AddV2(mean(g, g.SquaredDifference(x, centre), axes), 1e-3)), 1.5)
    return g.AddV2(g.Mul(x, factor), g.Sub(0.25, g.Mul(centre, factor)))


def keras_norm(g, x, axes):
    centre = mean(g, x, axes)
    variance = g.Maximum(g.Sub(mean(g, g.Square(x), axes), g.Square(centre)), 0.0)
    factor = g.Mul(g.Rsqrt(g.AddV2(variance, 1e-3)), 1.5)
    return g.AddV2(g.Mul(x, factor), g.AddV2(g.Mul(g.Neg(centre), factor), 0.25))


@pytest.mark.parametrize("spelling", [torch_norm, rms_norm, rms_norm_by_quotient, tensorflow_norm, keras_norm])
@pytest.mark.parametrize(
    ("shape", "axes", "is_one_instruction"),
    [
        ((19, 83), [-1], True),
        ((3, 1), [1], True),
        ((11, 5, 7), [1, 2], True),
        ((2, 9000), [1], False),
        ((2, 5, 6, 20), [1, 2], False),
        ((2, 5, 6, 4, 3), [1, 2, 4], False),
        ((4, 5, 6), [0, 2], False),
    ],
)
def test_a_norm_keeps_its_answer_along_any_axes(spelling, shape, axes, is_one_instruction, tmp_path, monkeypatch):
    g = Builder()
    y = spelling(g, g.input("x", None), axes)
    steps = checked_steps(g, y, RNG.standard_normal(shape, "f") + 0.5, tmp_path, monkeypatch)
    assert ("_norm" in steps) == is_one_instruction


def test_a_mean_along_other_axes_is_kept(tmp_path, monkeypatch):
    g = Builder()
    y = torch_norm(g, g.input("x", None), [0], [1])
    assert "layer_norm" not in checked_steps(g, y, RNG.standard_normal((9, 9), "f"), tmp_path, monkeypatch)


@pytest.mark.parametrize("declared", [[-1, 6, 5, 12], [-1, -1, -1, 12]])
@pytest.mark.parametrize("groups", [1, 4])
def test_a_group_norm_leaves_an_image_channels_last(declared, groups, tmp_path, monkeypatch):
    g = Builder()
    filters = RNG.standard_normal((1, 1, 12, 12), "f")

    def convolved(image):
        return g.Conv2D(image, filters, strides=[1] * 4, padding="VALID", data_format="NCHW")

    x = convolved(g.Transpose(g.input("x", declared), [0, 3, 1, 2]))
    rows = g.Reshape(x, g.Pack(g.GatherV2(g.Shape(x), 0, 0), groups, -1))
    normalised = g.AddV2(g.Mul(torch_norm(g, rows, [2]), np.ones((groups, 1), "f")), np.zeros((groups, 1), "f"))
    y = g.Transpose(convolved(g.Reshape(normalised, g.Shape(x))), [0, 2, 3, 1])
    steps = checked_steps(g, y, RNG.standard_normal((2, 6, 5, 12), "f"), tmp_path, monkeypatch)
    assert "'copy" not in steps.replace("'copy 2x12", "").replace("'copy 8x3", "")  # only the statistics are copied

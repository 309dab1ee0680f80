"""Where TensorFlow and NumPy part ways. tests/external compares every op with TensorFlow itself."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors

IMAGE = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
HALVING = {"strides": [1, 2, 2, 1], "padding": "SAME"}


@pytest.fixture(params=["0", "1"], ids=["unfolded", "folded"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_FOLD", request.param)

    def run(op, inputs, attrs):
        g = Builder()
        y = getattr(g, op)(*inputs, **attrs)
        return mmrt.Session(g.save(tmp_path / "g.pb")).run(y)

    return run


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("Div", [[7, -7], 2], {}, np.int32([3, -3])),
        ("FloorDiv", [[7, -7], 2], {}, np.int32([3, -4])),
        ("Mod", [[7, -7], 2], {}, np.int32([1, -1])),
        ("RealDiv", [[1.0, 0.0], 0.0], {}, np.float32([np.inf, np.nan])),
        ("Mean", [[-3, -4], 0], {}, np.int32(-3)),
        ("Sum", [np.int8([100, 100]), 0], {}, np.int8(-56)),
        ("Sum", [np.ones(5000, np.float16), 0], {}, np.float16(5000)),
        ("Max", [np.zeros((0, 2), np.float32), 0], {}, np.float32([-np.inf, -np.inf])),
        ("Cast", [[-1.7, 2.9]], {"DstT": np.int32}, np.int32([-1, 2])),
        ("Reshape", [np.zeros((0, 6), np.float32), [0, -1, 2]], {}, np.zeros((0, 3, 2), np.float32)),
        ("Select", [[True, False], [[1, 2], [3, 4]], [[0, 0], [0, 0]]], {}, np.int32([[1, 2], [0, 0]])),
        ("OneHot", [[1, -1, 5], 2, 1.0, 0.0], {}, np.float32([[0, 1], [0, 0], [0, 0]])),
        (
            "StridedSlice",
            [IMAGE, [0, -1], [0, 0], [1, 1]],
            {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2},
            IMAGE[:, -1],
        ),
        ("AvgPool", [IMAGE], {"ksize": [1, 2, 2, 1], **HALVING}, np.float32([2, 3.5, 6.5, 8]).reshape(1, 2, 2, 1)),
        ("MaxPool", [-IMAGE - 1], {"ksize": [1, 2, 2, 1], **HALVING}, -np.float32([1, 3, 7, 9]).reshape(1, 2, 2, 1)),
        ("Conv2D", [IMAGE, np.ones((2, 2, 1, 1), "f")], HALVING, np.float32([8, 7, 13, 8]).reshape(1, 2, 2, 1)),
    ],
)
def test_an_op_gives_tensorflows_value_and_dtype(run, op, inputs, attrs, expected):
    np.testing.assert_array_equal(run(op, inputs, attrs), expected, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "cause"),
    [
        ("GatherV2", [[1.0, 2.0], [-1], 0], {}, r"index -1 is not in \[0, 2\)"),
        ("FloorDiv", [1, 0], {}, "division by zero"),
        ("Slice", [[1.0, 2.0], [1], [2]], {}, "do not fit"),
        ("Reshape", [[1.0, 2.0], [3]], {}, "cannot reshape"),
        ("BiasAdd", [[[1.0, 2.0]], [1.0]], {}, "do not match"),
        ("AddV2", [[1.0, 2.0], [1.0, 2.0, 3.0]], {}, "broadcast"),
        ("Conv2D", [IMAGE, np.ones((1, 1, 2, 1), "f")], HALVING, "1 channels"),
    ],
)
def test_what_numpy_would_let_pass_is_an_error_that_names_the_node(run, op, inputs, attrs, cause):
    with pytest.raises(errors.InvalidArgumentError, match=rf"\({op}\): .*{cause}"):
        run(op, inputs, attrs)

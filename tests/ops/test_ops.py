"""Where TensorFlow and NumPy part ways. tests/external compares every op with TensorFlow itself."""

import numpy as np
import pytest

from mmrt import errors

IMAGE = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
WORDS = np.array([b"a\0", b""], object)
HALVING = {"strides": [1, 2, 2, 1], "padding": "SAME"}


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
        ("Cast", [[1.0009]], {"DstT": np.float16, "Truncate": True}, np.float16([1])),
        ("Cast", [np.complex64([1j, 1])], {"DstT": bool}, np.array([False, True])),
        ("ArgMax", [[np.nan, 1.0, 3.0, np.nan], 0], {}, np.int64(2)),
        ("TopK", [[1.0, np.nan, 3.0, 2.0]], {"k": 2}, np.float32([np.nan, 3])),
        ("TopKV2", [[5, 4, 3, 2, 1, 0], 4], {"sorted": False}, np.int32([2, 4, 3, 5])),
        ("Unique", [[3.0, np.nan, 1.0, 3.0, np.nan]], {}, np.float32([3, np.nan, 1, np.nan])),
        ("PadV2", [WORDS, [[0, 1]], WORDS[0, ...]], {}, WORDS[[0, 1, 0]]),
        ("Pack", [WORDS[0, ...], WORDS[1, ...]], {}, WORDS),
        ("ScatterNd", [[[1], [1]], [2, 3], [3]], {}, np.int32([0, 5, 0])),
        ("GatherNd", [[1, 2], [[-1], [1]]], {"bad_indices_policy": "IGNORE"}, np.int32([0, 2])),
        ("SegmentMax", [[-1, -2], [0, 2]], {}, np.int32([-1, 0, -2])),
        ("UnsortedSegmentSum", [[1, 2, 4], [1, -1, 1], 2], {}, np.int32([0, 5])),
        ("Bincount", [[1, 2**31 - 1, 1], 2, np.int32([])], {}, np.int32([0, 2])),
        ("Lgamma", [[0.0, -1.0, 2.0, np.inf]], {}, np.float32([np.inf, np.inf, 0, np.inf])),
        ("Digamma", [[0.0, -1.0, np.inf]], {}, np.float32([-np.inf, np.nan, np.inf])),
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
        ("Conv2D", [IMAGE[:0], np.ones((2, 2, 1, 3), "f")], HALVING, np.zeros((0, 2, 2, 3), "f")),
        ("Erf", [np.float64([np.inf, -np.inf])], {}, np.float64([1, -1])),
        ("Conv2D", [IMAGE, np.ones((2, 2, 1, 1), "f")], HALVING, np.float32([8, 7, 13, 8]).reshape(1, 2, 2, 1)),
    ],
)
def test_an_op_gives_tensorflows_value_and_dtype(run, op, inputs, attrs, expected):
    np.testing.assert_array_equal(run(op, *inputs, **attrs), expected, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "cause"),
    [
        ("GatherV2", [[1.0, 2.0], [-1], 0], {}, r"index -1 is not in \[0, 2\)"),
        ("GatherV2", [[1.0, 2.0], [0] * 99 + [-2], 0], {}, r"index -2 is not in \[0, 2\)"),
        ("GatherNd", [[[1.0, 2.0]], [[0, -1]]], {}, r"index -1 is not in \[0, 2\)"),
        ("TensorScatterUpdate", [[1, 2], [[-1]], [0]], {}, "index -1"),
        ("TensorScatterAdd", [[[1, 2]], [[0]], [0]], {}, "the updates have shape"),
        ("DynamicStitch", [[0, -1], [1, 2]], {}, "index -1"),
        ("UnsortedSegmentSum", [[1, 2], [0, 2], 2], {}, "index 2"),
        ("SegmentSum", [[1, 2, 3], [1, 0, 1]], {}, "not sorted"),
        ("InvertPermutation", [[1, 1]], {}, "repeats"),
        ("ReverseSequence", [[[1, 2]], [3]], {"seq_dim": 1}, "index 3"),
        ("MatrixDiagPartV3", [[[1, 2]], 2, 0], {}, "no diagonals"),
        ("RFFT", [[1.0, 2.0], [4]], {}, "too short"),
        ("Reshape", [[1.0, 2.0], [-2, -1]], {}, "cannot reshape"),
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
        run(op, *inputs, **attrs)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("DepthToSpace", [IMAGE], {"block_size": 2, "data_format": "NCHW_VECT_C"}),
        ("Cast", [WORDS], {"SrcT": object, "DstT": np.float32}),
        ("Einsum", [[1.0]], {"equation": "a->aa"}),
        ("StatelessRandomUniformV2", [[2], np.uint64([1]), np.uint64([1, 2]), 2], {}),
    ],
)
def test_what_is_not_handled_is_refused(run, op, inputs, attrs):
    with pytest.raises(errors.UnimplementedError, match="not handled"):
        run(op, *inputs, **attrs)


def test_a_stateless_op_gives_tensorflows_numbers(run):
    key = run("StatelessRandomGetKeyCounter", [1, 2])
    drawn = run("StatelessRandomUniformV2", [2], np.uint64([1]), np.uint64([1, 2]), 1)
    assert key.tolist() == [10413732777507651514] and drawn.tolist() == [0.41215360164642334, 0.036630868911743164]


@pytest.mark.parametrize("size", [1000, 100_000])
@pytest.mark.parametrize(
    ("op", "mean", "deviation", "bound"),
    [("RandomUniform", 0.5, 12**-0.5, 1), ("RandomStandardNormal", 0, 1, 6), ("TruncatedNormal", 0, 0.8796, 2)],
)
def test_an_op_without_a_seed_has_its_distribution_and_never_repeats(run, op, mean, deviation, bound, size):
    first, second = (run(op, [size], dtype=np.float32) for _ in range(2))
    assert (first != second).any() and abs(first).max() < bound
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=7 * deviation / size**0.5)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward", "filters"),
    [
        ("Conv2D", "Conv2DBackpropInput", (3, 2, 2, 6)),
        ("DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput", (3, 2, 4, 1)),
        ("Conv3D", "Conv3DBackpropInputV2", (2, 3, 2, 4, 5)),
    ],
)
def test_a_transposed_convolution_is_the_adjoint(run, rng, forward, backward, filters, channels_first):
    """This covers the groups, dilations and layouts for which TensorFlow has no CPU kernel."""
    axes = "DHW"[5 - len(filters) :]

    def arranged(batch, spatial, channels):
        return [batch, channels, *spatial[: len(axes)]] if channels_first else [batch, *spatial[: len(axes)], channels]

    attrs = {"strides": arranged(1, (2, 1, 3), 1), "dilations": arranged(1, (1, 2, 2), 1), "padding": "SAME"}
    attrs["data_format"] = "".join(arranged("N", axes, "C"))
    x, w = rng.standard_normal(arranged(2, (7, 6, 5), 4)), rng.standard_normal(filters)
    y = run(forward, x, w, **attrs)
    probe = rng.standard_normal(y.shape)
    assert np.vdot(run(backward, list(x.shape), w, probe, **attrs), x) == pytest.approx(np.vdot(probe, y))


@pytest.mark.parametrize(
    ("op", "more", "attrs"),
    [
        ("DepthToSpace", [], {"block_size": 2}),
        ("SpaceToDepth", [], {"block_size": 2}),
        ("AvgPool", [], {"ksize": [1, 3, 2, 1], **HALVING}),
        ("MaxPool", [], {"ksize": [1, 3, 2, 1], **HALVING}),
        ("Conv2D", [np.arange(24.0).reshape(3, 2, 2, 2)], HALVING),
    ],
)
def test_channels_first_gives_the_same_result_transposed(run, rng, op, more, attrs):
    x, order = rng.standard_normal((2, 4, 6, 4)), (0, 3, 1, 2)
    moved = {key: [value[axis] for axis in order] if isinstance(value, list) else value for key, value in attrs.items()}
    got = run(op, x.transpose(order), *more, **moved | {"data_format": "NCHW"})
    np.testing.assert_allclose(got, run(op, x, *more, **attrs).transpose(order), atol=1e-12)

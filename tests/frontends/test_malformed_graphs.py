"""Graphs that TensorFlow would never write: each gives an error that names the cause, and harms nothing."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from tests.support.control_flow import counting_to, loop_v1

ONE = np.ones(1, "f")
IMAGE = np.ones((1, 2, 2, 1), "f")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g, x: g.Pad(x, np.ones((4, 2))), "given for a few sizes or axes"),
        (lambda g, x: g.Reshape(x, np.full(200_000, 3)), r"int64\[200000\] was given for a few sizes"),
        (lambda g, x: g.StridedSlice(x, *[np.ones(200_000, "i")] * 3), "given for a few sizes or axes"),
        (lambda g, x: g.Const(value=np.ones(9, "f"), dtype=np.int32), "is int32, but holds float32"),
        (lambda g, x: g.Conv2D(x, IMAGE, strides=np.ones(4, "i"), padding="SAME"), "tensor for its attribute strides"),
        (lambda g, x: g.Mean(x, 0, keep_dims="false"), "must be true or false"),
        (lambda g, x: g.FusedBatchNorm(x, *[ONE] * 4, is_training=False, data_format=1, T=np.float32), "data_format"),
        (lambda g, x: g.StatelessTruncatedNormal([9], [1, 2], dtype=np.complex64), "draws floats"),
        (lambda g, x: g.UnsortedSegmentJoin(np.array([b"a"], object), [0], np.int64(2**50)), "allocate"),
        (lambda g, x: g.DecodePaddedRaw(np.full(2**18, b"", object), 2**31 - 1, out_type=np.int8), "allocate"),
    ],
)
def test_a_wrong_input_or_attribute_is_refused_at_once(start, build, cause):
    g = Builder()
    y = build(g, g.input("x", IMAGE.shape))
    with pytest.raises(errors.Error, match=f"node '{y}'.*{cause}"):
        start(g).run(y, {"x": IMAGE})


@pytest.mark.parametrize(("op", "count"), [("Sin", 2), ("BitwiseOr", 3)])
def test_a_surplus_input_is_never_written_to(start, op, count):
    g, feeds = Builder(), {name: np.full(2, 1 + i, "f" if op == "Sin" else "i") for i, name in enumerate("abc"[:count])}
    y = getattr(g, op)(*(g.input(name, [2], x.dtype) for name, x in feeds.items()))
    with pytest.raises(errors.InvalidArgumentError, match=f"has {count} inputs, but takes {count - 1}"):
        start(g).run(y, feeds)
    assert [x[0] for x in feeds.values()] == [1, 2, 3][:count]


def test_a_native_op_that_lacks_an_input_is_refused(start):
    g = Builder()
    y = g.Sigmoid(g.AddV2(g.input("x", [2]), name="sum"))
    with pytest.raises(errors.InvalidArgumentError, match="node 'sum'"):
        start(g).run(y, {"x": [1.0, 2.0]})


def test_shapes_that_are_only_declared_cost_a_conversion_nothing(tmp_path):
    wide, windows = Builder(), Builder()
    pooled = wide.AvgPool(wide.input("x", [3, 8, 1, 2**27]), ksize=[1, 3, 1, 1], strides=[1] * 4, padding="SAME")
    wide.Mul(2.0, pooled)
    x, w = windows.input("x", [1, 4000, 4000, 2]), windows.input("w", [2000, 2000, 1, 2])
    windows.Conv2D(x, w, strides=[1] * 4, padding="VALID")
    for g in (wide, windows):
        assert mmrt.convert(g.save(tmp_path / "g.pb"), tmp_path / "g.mmrt").file_bytes < 100_000


def test_a_result_that_cannot_be_copied_out_is_an_error_of_ours(start):
    g = Builder()
    y = g.BroadcastTo(g.input("x", [], np.int32), [10**8, 10**8], T=np.int32)
    with pytest.raises(errors.ResourceExhaustedError, match="allocate"):
        start(g).run(y, {"x": 1})


def test_only_a_merge_may_read_the_next_round(start):
    g = Builder()
    (end,) = loop_v1(g, [0], counting_to(g, 3), lambda i: [g.AddV2(i, 1)])
    step = next(node.name for node in g.graph.node if node.op == "NextIteration")
    next(node for node in g.graph.node if node.op == "Less").input[0] = step
    with pytest.raises(errors.InvalidArgumentError, match=r"\(Less\): it reads .*NextIteration.*only a loop's Merge"):
        start(g).run(end)


def test_a_window_that_gives_nothing_takes_no_time_for_its_size(run):
    huge = [1, 2**31, 2**31, 1]
    assert run("AvgPool", IMAGE, ksize=huge, strides=huge, padding="VALID").shape == (1, 0, 0, 1)


def test_a_graph_cannot_print_terminal_controls(run, capsys):
    run("Print", 1.0, np.array(b"a", object), message="\x1b[2J\té\n")
    assert capsys.readouterr().err == '\\x1b[2J\té\n["a"]\n'


@pytest.mark.parametrize("op", ["ResizeArea", "ResizeBicubic", "ResizeBilinear"])
def test_an_image_without_channels_is_resized_without_a_write(run, op):
    assert run(op, np.ones((9, 3, 3, 0), "f"), [9, 9]).shape == (9, 9, 9, 0)

"""Every variant of convolution, pooling and matrix product is one op in the prepared graph, and runs natively."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.ops.registry import CANONICAL_OPS
from mmrt.passes.canonicalise import VARIANTS
from mmrt.runtime import plan_store
from tests.support import assert_close, by_definition
from tests.support.programs import steps_of

RNG = np.random.default_rng(14)
X = RNG.standard_normal((2, 12, 12, 16), "f")
FILTERS, MATRIX = RNG.standard_normal((3, 3, 16, 24), "f") / 12, RNG.standard_normal((16, 24), "f")
BIAS, TERMS = RNG.standard_normal(24, "f"), RNG.random((4, 24), "f") + 0.5
SAME = {"strides": [1] * 4, "padding": "SAME"}
HALVES = [1, 2, 2, 1]


def fused(g, op, ops, x, weights, *operands, **attrs):
    name = getattr(g, op)(x, weights, *operands, num_args=len(operands), name="y", **attrs)
    g.graph.node[-1].attr["fused_ops"].list.s.extend(each.encode() for each in ops.split())
    return name


def rows(g, x):
    return g.Reshape(x, [-1, 16])


# How to build each, the steps that it comes to, and the layout that is stored for its weights.
CASES = {
    "Conv": (lambda g, x: g.Conv(x, FILTERS, **SAME, name="y"), ["winograd"], "winograd 4"),
    "Conv in groups": (lambda g, x: g.Conv(x, FILTERS[:, :, :8], **SAME, groups=2, name="y"), None, None),
    "Conv with two batch axes": (
        lambda g, x: g.Conv(g.Reshape(x, [2, 2, 6, 12, 16]), FILTERS, **SAME, batch_dims=2, name="y"),
        ["winograd"],
        "winograd 4",
    ),
    "_FusedConv2D": (
        lambda g, x: fused(g, "_FusedConv2D", "BiasAdd Relu", x, FILTERS[:1, :1], BIAS, **SAME),
        ["gemm"],
        "panels 16x24",
    ),
    "_FusedConv2D with a batch norm": (
        lambda g, x: fused(g, "_FusedConv2D", "FusedBatchNorm Relu6", x, FILTERS, *TERMS, **SAME),
        ["winograd"],
        "winograd 4",
    ),
    "FusedPadConv2D": (
        lambda g, x: g.FusedPadConv2D(x, [[0, 0], [1, 2], [2, 1], [0, 0]], FILTERS, mode="REFLECT", **SAME, name="y"),
        None,
        "winograd 4",
    ),
    "_FusedMatMul": (
        lambda g, x: fused(g, "_FusedMatMul", "BiasAdd Tanh", rows(g, x), MATRIX.T.copy(), BIAS, transpose_b=True),
        ["gemm"],
        "panels 16x24 transposed",
    ),
    "BatchMatMulV3": (lambda g, x: g.BatchMatMulV3(x, MATRIX, Tout=np.float32, name="y"), ["gemm"], "panels 16x24"),
    "SparseMatMul": (lambda g, x: g.SparseMatMul(rows(g, x), MATRIX, name="y"), ["gemm"], "panels 16x24"),
    "MaxPoolV2": (lambda g, x: g.MaxPoolV2(x, HALVES, HALVES, padding="VALID", name="y"), ["max"], None),
}


@pytest.mark.parametrize(("build", "steps", "layout"), CASES.values(), ids=CASES)
def test_a_variant_runs_natively_on_stored_layouts(tmp_path, build, steps, layout):
    g = Builder()
    y = build(g, g.input("x", X.shape))
    mmrt.convert(g.save(tmp_path / "g.pb"), path := tmp_path / "g.mmrt")
    graph = plan_store.read(mmrt.open(path))
    ops = {node.op for node in graph.nodes.values()}
    assert ops & CANONICAL_OPS and not ops & VARIANTS
    assert layout is None or [layout in stored for stored in graph.layouts.values()] == [True]
    for session in map(mmrt.Session, (path, tmp_path / "g.pb")):
        assert "NumPy" not in str(steps_of(session, y, {"x": X}))
        assert_close(session.run(y, {"x": X}), by_definition(g, [y], {"x": X})[0])
    assert steps is None or [step.split()[0] for step in steps_of(mmrt.Session(path), y, {"x": X})] == steps


@pytest.mark.parametrize("case", CASES)
def test_a_variant_can_be_fed(start, case):
    g = Builder()
    z = g.Neg(CASES[case][0](g, g.input("x", X.shape)))
    assert start(g).run(z, {"y": [1.0, 2.0]}).tolist() == [-1, -2]


def test_the_inputs_that_a_canonical_op_absorbs_can_be_fed_and_fetched(start):
    g = Builder()
    y = g.MaxPoolV2(g.input("x", X.shape), size := g.const(HALVES), HALVES, padding="VALID")
    session, feeds = start(g), {"x": X, size: np.int32([1, 3, 1, 1])}
    assert session.run(size).tolist() == HALVES
    np.testing.assert_array_equal(session.run(y, feeds), by_definition(g, [y], feeds)[0])


@pytest.mark.parametrize("case", [case for case in CASES if "batch axes" not in case and "MatMul" not in case])
def test_an_error_names_the_node_and_the_op_that_the_author_wrote(start, case):
    g = Builder()
    y = CASES[case][0](g, g.input("x", None))
    with pytest.raises(errors.InvalidArgumentError, match=rf"node 'y' \({case.split()[0]}\): .*rank"):
        start(g).run(y, {"x": X[0]})


def test_an_error_in_a_fused_op_names_it_whichever_part_fails(start):
    g = Builder()
    y = fused(g, "_FusedMatMul", "BiasAdd Relu", g.input("x", None), MATRIX, BIAS[:5])
    for x, cause in ((X[0, 0, :, :3], "cannot multiply"), (X[0, 0], "do not match the channels")):
        with pytest.raises(errors.InvalidArgumentError, match=rf"node 'y' \(_FusedMatMul\): .*{cause}"):
            start(g).run(y, {"x": x})


@pytest.mark.parametrize("case", CASES)
def test_an_attribute_that_is_not_handled_is_refused(start, case):
    g = Builder()
    y = CASES[case][0](g, g.input("x", X.shape))
    g.graph.node[-1].attr["ceil_mode"].i = 1
    with pytest.raises(errors.UnimplementedError, match=rf"node 'y' \({case.split()[0]}\): .*ceil_mode"):
        start(g).run(y, {"x": X})


def test_a_convolution_keeps_its_strides_whatever_was_fetched_before(start):
    """An empty batch runs the definitions, and only the first call can move the stride."""
    g = Builder()
    inner = g.Conv2D(g.input("x", None), FILTERS, **SAME)
    y = g.Conv2D(inner, np.ones((1, 1, 24, 2), "f"), strides=HALVES, padding="VALID")
    session = start(g)
    assert session.run(y, {"x": X[:0]}).shape == session.run([y, inner], {"x": X[:0]})[0].shape == (0, 6, 6, 2)

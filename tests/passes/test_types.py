"""Every tensor of a prepared graph has a dtype and, where they can be known, a rank and sizes."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import dtypes
from mmrt.graph.node import Node, Shape
from mmrt.passes.inference import infer_types
from mmrt.runtime import plan_store
from mmrt.runtime.source import Source
from tests.support import by_definition
from tests.support.control_flow import counting_to, loop_v1
from tests.support.programs import steps_of
from tests.support.random_graphs import GENERATORS, Case

SAME = {"strides": [1] * 4, "padding": "SAME"}


def type_of(g, tensor, folder):
    ref = tensor, 0
    graph = Source(mmrt.open(g.save(folder / f"{len(list(folder.iterdir()))}.pb"))).prepare_whole([ref])
    dtype, shape = graph.types[graph.aliases.get(ref, ref)]
    return f"{dtype and dtype.name}{shape}"


@pytest.mark.parametrize("generate", GENERATORS)
def test_the_types_of_random_graphs_are_those_of_their_results(generate, tmp_path):
    for seed in range(8):
        case = Case(seed, declared=True)
        y = generate(case)[-1]
        if ":" not in y:
            assert type_of(case.g, y, tmp_path) == f"float32{Shape(by_definition(case.g, [y], case.feeds)[0].shape)}"


def upsampled(g, x):
    return g.ResizeBilinear(x, g.Mul(g.StridedSlice(g.Shape(x), [1], [3], [1]), 2))


def flattened(g, x):
    return g.Reshape(x, g.Pack(g.StridedSlice(g.Shape(x), [0], [1], [1], shrink_axis_mask=1), 6, 32))


def branch(g, x):
    switch = g.Switch(x, g.input("test", [], bool))
    return g.Merge(g.Neg(switch), g.Tile(f"{switch}:1", [1, 1, 2, 1]))


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (upsampled, "float32[?, 12, 16, 4]"),
        (flattened, "float32[?, 6, 32]"),
        (branch, "float32[?, 6, ?, 4]"),
        (lambda g, x: g.Less(x, np.ones((5, 1, 1, 1), "f")), "bool[5, 6, 8, 4]"),
        (lambda g, x: g.Neg(g.Cast(x, DstT=np.int64)), "int64[?, 6, 8, 4]"),
        (lambda g, x: g.Fill(g.Shape(x), np.float64(1)), "float64[?, 6, 8, 4]"),
        (lambda g, x: g.ArgMax(x, 1), "int64[?, 8, 4]"),
        (lambda g, x: g.GatherV2(x, np.zeros((2, 3), "i"), 2), "float32[?, 6, 2, 3, 4]"),
        (lambda g, x: g.DepthToSpace(x, block_size=2), "float32[?, 12, 16, 1]"),
        (lambda g, x: g.SpaceToBatchND(x, [2, 2], [[1, 1], [0, 0]]), "float32[?, 4, 4, 4]"),
        (lambda g, x: g.Squeeze(x), "float32None"),
        (lambda g, x: g.Conv2D(g.Squeeze(x), np.ones((3, 3, 4, 5), "f"), **SAME), "float32[?, ?, ?, 5]"),
        (lambda g, x: g.Neg(g.SomebodysOp(x)), "NoneNone"),
        (lambda g, x: g.Transpose(x, [9, 0]), "float32None"),
        (lambda g, x: g.ConcatV2(), "NoneNone"),
        (
            lambda g, x: loop_v1(g, [0, x], counting_to(g, 3), lambda i, x: [g.Add(i, 1), g.Pack(x, x)])[1],
            "float32None",
        ),
    ],
)
def test_what_can_be_known_is_and_the_rest_is_unknown(tmp_path, build, wanted):
    g = Builder()
    assert type_of(g, build(g, g.input("x", [-1, 6, 8, 4])), tmp_path) == wanted


def test_long_chains_cycles_and_sizes_that_keep_doubling_are_typed():
    nodes = {"0": Node("0", "Placeholder", (), {"dtype": dtypes.FLOAT32, "shape": Shape([3])})}
    for n in range(1, 5000):
        nodes[str(n)] = Node(str(n), "ConcatV2", ((str(n - 1), 0), (str(n - 1), 0), ("axis", 0)), {})
    nodes |= {"a": Node("a", "Neg", (("b", 0),), {}), "b": Node("b", "Neg", (("a", 0),), {})}
    types = infer_types(nodes, {("axis", 0): np.zeros((), "i")}, [])
    assert [types[name, 0] for name in ("4", "4999", "a")] == [
        (dtypes.FLOAT32, (48,)),
        (dtypes.FLOAT32, (-1,)),
        (None, None),
    ]


def test_a_package_stores_the_types(model):
    stored = plan_store.read(package := mmrt.open(model))
    assert Source(package).prepare_whole().types.items() <= stored.types.items()
    assert str(stored.types[stored.aliases.get(("y", 0), ("y", 0))][1]).startswith("[?, ")


def test_nodes_without_a_declared_dtype_are_native_only_on_floats(start):
    g = Builder()
    counts, x = g.AddV2(g.input("n", [2], np.int64), np.int64(1), name="counts"), g.input("x", [2])
    y = g.SelectV2(g.Less(x, 0.0), g.AddV2(x, 1.0), x)
    steps = steps_of(start(g), [counts, y], {"n": np.ones(2, np.int64), "x": np.ones(2, "f")})
    assert [step for step in steps if "NumPy" in step] == ["NumPy: node 'counts' (AddV2)"]


@pytest.mark.parametrize(
    ("side", "channels", "patches"), [(24, 16, [4]), (16, 16, [2]), (8, 16, []), (-1, 16, [4]), (-1, 272, [2, 4])]
)
def test_winograds_patch_follows_the_true_width_of_the_image(tmp_path, rng, side, channels, patches):
    g = Builder()
    x = g.StridedSlice(g.input("x", [1, side, side, channels]), [0] * 3, [0] * 3, [1, 2, 2], end_mask=7)
    g.Conv2D(x, rng.standard_normal((3, 3, channels, channels), "f"), **SAME)
    mmrt.convert(g.save(tmp_path / "g.pb"), tmp_path / "g.mmrt")
    keys = {key for stored in plan_store.read(mmrt.open(tmp_path / "g.mmrt")).layouts.values() for key in stored}
    assert [patch for patch in (2, 4) if f"winograd {patch}" in keys] == patches

"""A quick kernel gives what its op's definition gives, or leaves the inputs to it."""

import os

import numpy as np
import pytest

from mmrt import dtypes
from mmrt._core import as_results
from mmrt.graph.node import Node
from mmrt.ops._quick import quick_attributes, quickened
from mmrt.ops.registry import create_kernel, find
from mmrt.runtime.stored_plans import is_storable
from tests.support import assert_matches
from tests.support.cases import Draw

SEEDS = 10 * int(os.environ.get("MMRT_TEST_SEEDS", "20"))
KINDS = "i4", "i8", "?", "f4"
WORDS = np.array([b"", b"a", b"a\0", b"ab"], object)


def ints(d, low, high, *shape, dtypes=("i4", "i8")):
    return np.asarray(d.rng.integers(low, high, shape), d.pick(*dtypes))


def values(d, *shape):
    return WORDS[ints(d, 0, 4, *shape), ...] if d.chance(0.3) else d.array(*shape, dtype=d.pick("f4", "i8", "f2", "?"))


def sparse(d, shape):
    indices = np.argwhere(d.rng.random(shape) < 0.4)
    listed = values(d, len(indices) + 1)
    return indices, listed[1:], np.int64(shape), listed[0, ...]


def to_dense(d):
    indices, listed, shape, default = sparse(d, d.shape(1, 3))
    return [indices, shape, listed, default], {}


def strided(d):
    masks = {f"{name}_mask": int(ints(d, 0, 4)) for name in ("begin", "end", "shrink_axis")}
    return [values(d, 4, 3, 2), ints(d, -3, 3, 2), ints(d, -5, 5, 2), np.int32([1, 1])], masks


def product(d):
    indices, flipped = sparse(d, [3, 4])[0], d.chance()
    return [indices, d.array(len(indices)), np.int64([3, 4]), d.array(3 if flipped else 4, 5)], {"adjoint_a": flipped}


def segments(d):
    return [d.array(5, *d.shape(0, 2)), ints(d, 0, 5, 7), np.sort(ints(d, 0, 5, 7))], {}


CASES = {
    "Cast": lambda d: ([ints(d, -9, 9, *d.shape(), dtypes=KINDS[:3])], {"DstT": dtypes.lookup(d.pick(*KINDS))}),
    "ConcatV2": lambda d: ([x := values(d, 2, 3), x[::-1], ints(d, -2, 2)], {}),
    "Equal": lambda d: ([WORDS[ints(d, 0, 4, *d.shape()), ...], WORDS[int(ints(d, 0, 4)), ...]], {}),
    "GatherV2": lambda d: ([values(d, 4, *d.shape(0, 2)), ints(d, 0, 4, *d.shape(0, 2)), ints(d, 0, 1)], {}),
    "OneHot": lambda d: ([ints(d, -1, 5, *d.shape()), ints(d, 0, 5), d.array(), np.array(0, "f4")], {}),
    "Pack": lambda d: ([x := ints(d, -9, 9), x, np.zeros_like(x)], {}),
    "Prod": lambda d: ([ints(d, -9, 2**30, d.pick(0, 1, 3)), np.int32([0])], {"keep_dims": d.chance()}),
    **dict.fromkeys(("Range", "onnx.Range"), lambda d: ([x := ints(d, 0, 5), np.array(x + 7), np.ones_like(x)], {})),
    "Reshape": lambda d: ([values(d, d.pick(0, 2), 6), np.int32(d.pick([-1], [3, -1], [-1, 1, 6]))], {}),
    "ResourceGather": lambda d: ([d.array(4, 3), ints(d, 0, 4, 6)], {}),
    "SegmentSum": lambda d: ([d.array(7, *d.shape(0, 2)), np.sort(ints(d, 0, 5, 7))], {}),
    "Slice": lambda d: ([values(d, 5), ints(d, 0, 3, 1), ints(d, -1, 4, 1)], {}),
    "SparseFillEmptyRows": lambda d: (list(sparse(d, d.shape(1, 3))), {}),
    "SparseReshape": lambda d: ([*sparse(d, [2, 3, 4])[::2], np.int64(d.pick([-1], [2, 3, 4], [4, -1, 2]))], {}),
    **dict.fromkeys(("SparseSegmentMean", "SparseSegmentSqrtN", "SparseSegmentSum"), segments),
    "SparseTensorDenseMatMul": product,
    "SparseToDense": to_dense,
    "StridedSlice": strided,
    "Tile": lambda d: ([d.array(d.size(4), 1, dtype="?"), np.int32([1, d.pick(0, 1, 5)])], {}),
    "Unique": lambda d: ([ints(d, -9, 9, d.pick(0, 1, 40), dtypes=["i8"]) << d.pick(0, 50)], {}),
    "Where": lambda d: ([d.array(d.pick(0, 1, 9), dtype="?")], {}),
    "_Narrow": lambda d: ([d.array(*d.shape())], {"dtype": dtypes.lookup("f2")}),
    "onnx.AppendToCache": lambda d: (
        [d.array(1, 2, 3, 4), np.int64([[2]]), np.int32([[3]]), np.array(5), d.array(1, 2, 2, 4)],
        {},
    ),
    "onnx.Gather": lambda d: d.pick(
        ([values(d, 4, *d.shape(0, 2)), ints(d, 0, 4, *d.shape(0, 2))], {"axis": 0}),
        ([values(d, 4, 4, 4), ints(d, -4, 4)], {"axis": d.pick(-3, -1, 1, 2)}),
    ),
    "onnx.Slice": lambda d: (
        [
            values(d, 4, 5),
            ints(d, -6, 6, 1),
            ints(d, -6, 6, 1),
            ints(d, -2, 2, d.pick(0, 1)),
            ints(d, 1, 2, d.pick(0, 1)),
        ],
        {},
    ),
    "onnx.Unsqueeze": lambda d: ([values(d, 2, 3), ints(d, -3, 3, 1)], {}),
    "onnx.GatherElements": lambda d: ([values(d, 3, 5), ints(d, 0, 5, d.pick(1, 3), 4)], {"axis": d.pick(1, -1)}),
    "onnx.GatherND": lambda d: (
        [values(d, 4, 5, 4), ints(d, 0, 4, *d.shape(0, 2), d.pick(1, 2, 3))],
        {"batch_dims": 0},
    ),
}


def disturbed(d, x):
    """Return `x` with other strides, another shape, or a number that may be out of range."""
    if x.dtype.kind == "i" and x.size and d.chance(0.6):
        x = x.copy()
        x.flat[d.rng.integers(x.size)] = d.pick(-2, -1, 0, 1, 7, 30)
        return x
    return d.pick(x[::-1], x[1:], x[None], x.repeat(2, -1)[..., ::2], x[:0]) if x.ndim else x[None]


def outcome(kernel, inputs):
    try:
        return as_results(kernel(*inputs))
    except Exception as error:
        return repr(error)


@pytest.mark.parametrize("op", CASES)
def test_a_quick_kernel_agrees_with_the_definition(op):
    for seed in range(SEEDS):
        inputs, attrs = CASES[op](d := Draw(seed))
        definition = create_kernel(Node(op, op, (), attrs))
        quick = quickened(op, attrs, definition)
        if seed % 2:
            inputs[at] = disturbed(d, inputs[(at := d.rng.integers(len(inputs)))])
        else:
            assert quick.attempt(*inputs) is not None, seed
        got, want = outcome(quick, inputs), outcome(definition, inputs)
        if isinstance(got, str) or isinstance(want, str):
            assert got == want, seed
        else:
            for pair in zip(got, want, strict=True):
                assert_matches(*pair, f"seed {seed}")


@pytest.mark.parametrize("op", [*CASES, "ResourceGather", "_Narrow", "_NarrowGather"])
def test_a_stored_plan_skips_the_import_only_of_ops_that_it_may_run_as_they_are(op):
    assert (quick_attributes(op) is not None) == (is_storable(op) and find(op).donated_input is None)


@pytest.mark.parametrize("form", [(), ("int8", 32), ("int8", 32, (), 32)])
def test_a_narrow_gather_leaves_a_short_form_to_the_definition(form):
    quick = quickened("_NarrowGather", {"form": form}, lambda *inputs: "the definition's answer")
    assert quick(np.zeros((1, 10, 16), "f"), np.zeros(1, int)) == "the definition's answer"


def test_narrowing_rounds_as_numpy_does_at_and_beside_every_tie():
    tops = np.arange(1 << 20, dtype=np.uint32) << 12
    x = (tops[:, None] + np.uint32([0, 1, 0xFFF])).view(np.float32)
    with np.errstate(all="ignore"):
        got, want = quickened("_Narrow", {"dtype": dtypes.lookup("f2")}, None)(x), x.astype(np.float16)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))

"""The structure of a graph, and the ops that create or move elements."""

import numpy as np

from mmrt.ops.registry import builtin_ops, find
from tests.support.cases import FLOATS, INTEGERS, TESTED_ELSEWHERE, case
from tests.support.cases.tensors import ANY, NUMBERS, WIDE, axis, shape, strided, tensor, unary

TESTED_ELSEWHERE |= {"Const", "ImmutableConst", "NoOp", "Assert"}
TESTED_ELSEWHERE |= {"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"}
TESTED_ELSEWHERE |= {op for op in builtin_ops() if find(op).family in ("assign", "updates")}
TESTED_ELSEWHERE |= {op for op in builtin_ops() if find(op).family == "random" and not find(op).pure}

unary("Shape Size Rank Identity StopGradient PreventGradient GuaranteeConst", "input", ANY)
unary("Snapshot", "input", NUMBERS)
unary("DeepCopy", "x", (*FLOATS, *INTEGERS))
unary("ZerosLike", "x", ANY)
unary("OnesLike", "x", (*NUMBERS, "?"))
case("IdentityN ShapeN")(lambda d: {"input": [d.array(*shape(d)) for _ in range(2)]})
case("CheckNumerics CheckNumericsV2")(lambda d: {"tensor": d.array(3), "message": ""})
case("EnsureShape")(lambda d: {"input": d.array(2, 3), "shape": [None, 3]})
case("Fill")(lambda d: {"dims": np.int32(shape(d)), "value": tensor(d, (), ANY)})
case("Empty")(lambda d: {"shape": np.int32(shape(d)), "dtype": d.pick("float32", "int64", "bool"), "init": True})
case("LinSpace")(lambda d: {"start": d.array(), "stop": d.array(), "num": d.size(9)})
case("BroadcastArgs")(lambda d: {"s0": [3, 1, d.size()], "s1": [d.size(), 1]})
case("BroadcastTo")(lambda d: {"input": tensor(d, (3, 1), ANY), "shape": [d.size(4), 3, d.pick(0, 1, 4)]})
case("Reshape")(lambda d: {"tensor": tensor(d, (d.pick(0, 2), 6), ANY), "shape": d.pick([-1], [3, -1], [-1, 1, 6])})
case("Unpack")(lambda d: {"value": tensor(d, d.pick([3], [3, 3], [3, 0, 3]), ANY), "num": 3, "axis": d.pick(0, -1)})
case("Split")(lambda d: {"axis": d.pick(0, -1), "value": tensor(d, (6, 6), ANY), "num_split": d.size(3)})
case("StridedSlice")(lambda d: {"input": moved(d, (3, 4, 5, 3)), **strided(d)})
case("Reverse")(lambda d: {"tensor": (x := moved(d, d.shape())), "dims": d.array(x.ndim, dtype="?")})
case("ReverseV2")(lambda d: {"tensor": (x := moved(d, shape(d))), "axis": d.axes(x.ndim)})
case("ExpandDims")(lambda d: {"input": (x := moved(d, shape(d))), "axis": axis(d, x.ndim + 1)})
case("ConjugateTranspose")(lambda d: {"x": tensor(d, (2, 3, 4), ("f4", "c8", "i4")), "perm": d.rng.permutation(3)})
case("Transpose")(lambda d: {"x": (x := moved(d, shape(d))), "perm": d.rng.permutation(x.ndim)})
case("Tile")(lambda d: {"input": (x := moved(d, shape(d))), "multiples": np.int32(shape(d, x.ndim, x.ndim))})
case("Pack")(lambda d: {"values": [x := moved(d, shape(d)), tensor(d, x.shape, x.dtype)], "axis": axis(d, x.ndim + 1)})
case("Pad")(lambda d: {"input": (x := moved(d, shape(d))), "paddings": d.rng.integers(0, 3, (x.ndim, 2))})
case("DepthToSpace SpaceToDepth")(lambda d: {"input": moved(d, (2, 6, 12, 36)), "block_size": d.pick(2, 3)})
case("SpaceToBatch")(lambda d: {"input": d.array(2, 5, 4, 3), "block_size": d.pick(2, 3), "paddings": [[1, 0], [0, 2]]})
case("BatchToSpace")(lambda d: {"input": d.array(36, 2, 4, 3), "block_size": d.pick(2, 3), "crops": [[1, 0], [2, 1]]})
case("SpaceToBatchND")(
    lambda d: {"input": d.array(2, 5, 4, 3), "block_shape": [d.size(3), 2], "paddings": [[1, 0], [2, 2]]}
)
case("BatchToSpaceND")(
    lambda d: {"input": d.array(12, 5, 4, 3), "block_shape": [d.size(3), 2], "crops": [[1, 0], [2, 1]]}
)
case("Slice")(lambda d: {"input": moved(d, (4, 5)), "begin": [d.size(2), 0], "size": [d.pick(-1, 0, 2), d.size(5)]})
case("SplitV")(
    lambda d: {"value": moved(d, (6, 6)), "size_splits": [1, -1, d.size(5)], "axis": d.pick(0, -1), "num_split": 3}
)
case("MirrorPad")(
    lambda d: {
        "input": tensor(d, (3, 4), ("f4", "f4", "i4", object)),
        "paddings": d.rng.integers(0, 3, (2, 2)),
        "mode": d.pick("REFLECT", "SYMMETRIC"),
    }
)


def moved(d, shape):
    """Half are float32, which takes the native path."""
    return tensor(d, shape, "f4" if d.chance() else ANY)


@case("Range")
def _(d):
    bounds = d.pick([0.3, 7, 0.7], [0, 7, 0.7], [5, -3, -d.size(4)], [2, 2, 1])
    dtype = d.pick(*WIDE, *INTEGERS * (abs(bounds[2]) >= 1))
    return dict(zip(("start", "limit", "delta"), np.array(bounds, dtype), strict=True))


@case("Squeeze")
def _(d):
    x = moved(d, shape(d))
    return {"input": x, "axis": [int(each) for each in d.axes(x.ndim) if x.shape[each] == 1]}


@case("Roll")
def _(d):
    x, count = moved(d, shape(d, 1)), d.size(3)
    return {"input": x, "shift": d.rng.integers(-9, 9, count), "axis": [axis(d, x.ndim) for _ in range(count)]}


def parts(d):
    dtype = moved(d, ()).dtype
    return [tensor(d, (2, d.pick(0, 1, 3), 2), dtype) for _ in range(3)]


case("ConcatV2")(lambda d: {"values": parts(d), "axis": d.pick(1, -2)})
case("Concat")(lambda d: {"concat_dim": 1, "values": parts(d)})


@case("PadV2")
def _(d):
    x = moved(d, shape(d))
    return {"input": x, "paddings": d.rng.integers(0, 3, (x.ndim, 2)), "constant_values": tensor(d, (), x.dtype)}

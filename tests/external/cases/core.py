import numpy as np

from mmrt.ops.registry import builtin_ops
from tests.external.cases import FLOATS, INTEGERS, TESTED_ELSEWHERE, case, simple

TESTED_ELSEWHERE |= {"Const", "ImmutableConst", "NoOp", "Assert", "RandomUniform", "RandomStandardNormal"}
TESTED_ELSEWHERE |= {op for op in builtin_ops() if op.startswith(("Assign", "Placeholder")) or "Var" in op[:7]}

simple("Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Floor Ceil Sin Cos Tanh Erf Erfc Sigmoid", "x", FLOATS)
simple("Rint Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh", "x", ("f4", "f8"))
simple("Abs Neg Sign Square Round ZerosLike OnesLike", "x", FLOATS + INTEGERS)
simple("IsNan IsInf IsFinite", "x", FLOATS)
simple("Invert", "x", INTEGERS)
simple("LogicalNot", "x", "?")
simple("Where", "condition", ("?", "f4"), 1)
simple("Relu Relu6", "features", FLOATS + INTEGERS)
simple("Softplus Softsign Elu Selu LeakyRelu", "features", FLOATS)
simple("Softmax LogSoftmax", "logits", FLOATS, 1)
simple("Shape Size Rank Identity StopGradient Snapshot PreventGradient Squeeze", "input", FLOATS + INTEGERS)
case("Add AddV2 Sub Mul Div FloorDiv FloorMod Maximum Minimum SquaredDifference")(lambda d: d.pair(FLOATS + INTEGERS))
case("Less LessEqual Greater GreaterEqual Equal NotEqual Mod TruncateMod TruncateDiv")(
    lambda d: d.pair(("f4", *INTEGERS))
)
case("RealDiv DivNoNan MulNoNan Pow Atan2")(lambda d: d.pair(("f4", "f8")))
case("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift")(lambda d: d.pair(INTEGERS))
case("LogicalAnd LogicalOr")(lambda d: d.pair("?"))
case("Cast")(
    lambda d: {"x": d.array(7, dtype=d.pick(*FLOATS, "i4", "?")), "DstT": d.pick("half", "int64", "bool", "float32")}
)
case("AddN")(lambda d: {"inputs": [d.array(2, 3) for _ in range(d.size(4))]})
case("IdentityN ShapeN")(lambda d: {"input": [d.array(*d.shape()) for _ in range(2)]})
case("ClipByValue")(lambda d: {"t": d.array(9), "clip_value_min": -1.0, "clip_value_max": 2.0})
case("CheckNumerics")(lambda d: {"tensor": d.array(3), "message": ""})
case("EnsureShape")(lambda d: {"input": d.array(2, 3), "shape": [None, 3]})
case("Fill")(lambda d: {"dims": np.int32(d.shape()), "value": d.array(dtype=d.pick("f4", "i8"))})
case("Range")(
    lambda d: (
        {"start": d.pick(0.0, 0.3), "limit": 7.0, "delta": 0.7}
        if d.chance()
        else {"start": 5, "limit": -3, "delta": -d.size(4)}
    )
)
case("LinSpace")(lambda d: {"start": -1.0, "stop": 2.0, "num": d.size(9)})
case("BroadcastArgs")(lambda d: {"s0": [3, 1, d.size()], "s1": [d.size(), 1]})
case("BroadcastTo")(lambda d: {"input": d.array(3, 1), "shape": [d.size(4), 3, d.size(4)]})
case("Reshape")(lambda d: {"tensor": d.array(d.pick(0, 2), 6), "shape": d.pick([-1], [3, -1], [-1, 1, 6])})
case("ExpandDims")(lambda d: {"input": d.array(2, 3), "axis": d.pick(-3, -1, 0, 2)})
case("Transpose")(lambda d: {"x": d.array(2, 3, 4), "perm": d.rng.permutation(3)})
case("Tile")(lambda d: {"input": d.array(2, 3), "multiples": [d.size(3), d.pick(0, 1, 2)]})
case("Slice")(lambda d: {"input": d.array(4, 5), "begin": [d.size(2), 0], "size": [d.pick(-1, 0, 2), d.size(5)]})
case("ReverseV2")(lambda d: {"tensor": d.array(2, 3, 4), "axis": d.axes(3)})
case("ConcatV2")(lambda d: {"values": [d.array(2, d.pick(0, 1, 3), 2) for _ in range(3)], "axis": d.pick(1, -2)})
case("Concat")(lambda d: {"concat_dim": 1, "values": [d.array(2, d.size(3)) for _ in range(3)]})
case("Pack")(lambda d: {"values": [d.array(2, 3) for _ in range(2)], "axis": d.pick(-3, -1, 1, 2)})
case("Unpack")(lambda d: {"value": d.array(3, 3), "num": 3, "axis": d.pick(0, -1)})
case("Split")(lambda d: {"axis": d.pick(0, -1), "value": d.array(6, 6), "num_split": d.size(3)})
case("SplitV")(
    lambda d: {"value": d.array(6, 6), "size_splits": [1, -1, d.size(5)], "axis": d.pick(0, -1), "num_split": 3}
)
case("Pad")(lambda d: {"input": d.array(2, 3, dtype=d.pick("f4", "i4")), "paddings": d.rng.integers(0, 3, (2, 2))})
case("PadV2")(
    lambda d: {"input": d.array(2, 3), "paddings": d.rng.integers(0, 3, (2, 2)), "constant_values": d.array()}
)
case("MirrorPad")(
    lambda d: {"input": d.array(3, 4), "paddings": d.rng.integers(0, 3, (2, 2)), "mode": d.pick("REFLECT", "SYMMETRIC")}
)
case("DepthToSpace SpaceToDepth")(lambda d: {"input": d.array(2, 6, 12, 36), "block_size": d.pick(2, 3)})
case("SpaceToBatchND")(
    lambda d: {"input": d.array(2, 5, 4, 3), "block_shape": [d.size(3), 2], "paddings": [[1, 0], [2, 2]]}
)
case("BatchToSpaceND")(
    lambda d: {"input": d.array(12, 5, 4, 3), "block_shape": [d.size(3), 2], "crops": [[1, 0], [2, 1]]}
)
case("Gather")(lambda d: {"params": d.array(4, 3), "indices": d.rng.integers(0, 4, d.shape())})
case("GatherV2")(
    lambda d: {
        "params": d.array(2, 3, 4, 2),
        "indices": d.rng.integers(0, 3, (2, 5)),
        "axis": d.pick(1, -2),
        "batch_dims": d.pick(0, 1),
    }
)
case("GatherNd")(lambda d: {"params": d.array(2, 3, 4), "indices": d.rng.integers(0, 2, (*d.shape(0, 2), d.size(3)))})
case("OneHot")(
    lambda d: {
        "indices": d.rng.integers(-1, 5, (2, 3)),
        "depth": 4,
        "on_value": 2.0,
        "off_value": -1.0,
        "axis": d.pick(-1, 0, 1),
    }
)
case("Select")(
    lambda d: {"condition": d.array(*[3, 3][: d.pick(0, 1, 2)], dtype="?"), "x": d.array(3, 3), "y": d.array(3, 3)}
)
case("SelectV2")(lambda d: {"condition": d.array(3, dtype="?"), "t": d.array(3, 1), "e": d.array()})
case("TopKV2")(lambda d: {"input": d.array(3, 9, dtype=d.pick("f4", "i4")), "k": d.size(9)})
case("MatrixBandPart")(
    lambda d: {"input": d.array(2, 4, 5), "num_lower": d.pick(-1, 0, 2), "num_upper": d.pick(-1, 0, 2)}
)
case("Sum Mean Prod Max Min")(
    lambda d: {
        "input": d.array(2, 3, 2, dtype=d.pick("f4", "f8", *INTEGERS)),
        "axis": d.axes(3),
        "keep_dims": d.chance(),
    }
)
case("All Any")(lambda d: {"input": d.array(2, 3, 2, dtype="?"), "axis": d.axes(3), "keep_dims": d.chance()})
case("ArgMax ArgMin")(
    lambda d: {"input": d.array(4, 5), "dimension": d.pick(0, -1), "output_type": d.pick("int32", "int64")}
)
case("Cumsum Cumprod")(
    lambda d: {
        "x": d.array(3, 4, dtype=d.pick("f4", "i4")),
        "axis": d.pick(0, -1),
        "exclusive": d.chance(),
        "reverse": d.chance(),
    }
)
case("MatMul")(
    lambda d: {
        **dict.fromkeys("ab", d.array(5, 5, dtype=d.pick(*FLOATS, "i4"))),
        "transpose_a": d.chance(),
        "transpose_b": d.chance(),
    }
)
case("BatchMatMul BatchMatMulV2")(
    lambda d: {**dict.fromkeys("xy", d.array(2, 5, 5, dtype=d.pick(*FLOATS))), "adj_x": d.chance(), "adj_y": d.chance()}
)
case("BatchMatMulV3")(lambda d: {"x": d.array(2, 3, 4, dtype="i1"), "y": d.array(4, 2, dtype="i1"), "Tout": "int32"})
case("Einsum")(
    lambda d: {
        "inputs": [d.array(3, 3, 3), d.array(3, 3)],
        "equation": d.pick("abc,cd->adb", "aab,bc->c", "...a,ba->...b", "abc,de->ad"),
    }
)
case("BiasAdd")(lambda d: {"value": d.array(2, 3, 3, 3), "bias": d.array(3), "data_format": d.pick("NHWC", "NCHW")})
case("BiasAddV1")(lambda d: {"value": d.array(2, 3), "bias": d.array(3)})
case("LRN")(lambda d: {"input": d.array(1, 2, 2, 9), "depth_radius": d.size(9), "alpha": 0.1, "beta": 0.75})
case("MaxPool")(
    lambda d: {"input": d.array(2, 8, 9, 3, dtype=d.pick(*FLOATS)), "ksize": [1, d.size(4), d.size(4), 1], **d.window()}
)
case("AvgPool")(
    lambda d: {"value": d.array(2, 8, 9, 3, dtype=d.pick(*FLOATS)), "ksize": [1, d.size(4), d.size(4), 1], **d.window()}
)
case("MaxPool3D AvgPool3D")(
    lambda d: {"input": d.array(1, 4, 5, 6, 2), "ksize": [1, 2, d.size(3), 2, 1], **d.window(3)}
)
case("Conv3D")(lambda d: {"input": d.array(1, 4, 5, 6, 2), "filter": d.array(2, d.size(3), 3, 2, 3), **d.window(3)})


@case("Conv2D DepthwiseConv2dNative")
def _(d):
    dtype, attrs = d.pick(*FLOATS), d.window()
    if d.chance(0.3):
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
    return {
        "input": d.array(2, 8, 9, 4, dtype=dtype),
        "filter": d.array(d.size(4), d.size(4), 4, 2, dtype=dtype),
        **attrs,
    }


@case("Conv2DBackpropInput")
def _(d):
    attrs, taps = d.window(), d.size(4)
    size = -(-(9 - (taps - 1) * (attrs["padding"] == "VALID")) // attrs["strides"][1])
    return {
        "input_sizes": [2, 9, 9, 3],
        "filter": d.array(taps, taps, 3, 4),
        "out_backprop": d.array(2, size, size, 4),
        **attrs,
    }


@case("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _(d):
    terms = {"scale": d.array(3), "offset": d.array(3), "mean": d.array(3), "variance": np.abs(d.array(3))}
    return {"x": d.array(2, 3, 3, 3), **terms, "is_training": d.chance(), "data_format": d.pick("NHWC", "NCHW")}


@case("StridedSlice")
def _(d):
    bounds = {
        "begin": d.rng.integers(-3, 3, 3),
        "end": d.rng.integers(-6, 6, 3),
        "strides": d.rng.choice([1, 1, 2, -1], 3),
    }
    masks = {f"{name}_mask": int(d.rng.integers(8)) for name in ("begin", "end", "new_axis")}
    shrunk = sum(d.chance(0.3) << axis for axis, stride in enumerate(bounds["strides"]) if stride == 1)
    return {
        "input": d.array(3, 4, 5, 3),
        **bounds,
        **masks,
        "ellipsis_mask": d.pick(0, 1, 2, 4),
        "shrink_axis_mask": shrunk,
    }


@case("ResizeBilinear ResizeNearestNeighbor")
def _(d):
    flags = d.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return {"images": d.array(2, d.size(9), d.size(9), 2), "size": [d.size(33), d.size(33)], **flags}


@case("Dequantize")
def _(d):
    import tensorflow as tf

    codes = d.rng.integers(0, 256, 50).astype(d.pick("u1", "i1"))
    codes = tf.constant(codes, f"q{codes.dtype.name}")
    return {"input": codes, "min_range": -1.3, "max_range": 2.1, "mode": d.pick("MIN_COMBINED", "MIN_FIRST", "SCALED")}

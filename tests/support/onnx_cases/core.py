"""Arithmetic, movement, indexing, reductions, products and norms."""

import numpy as np

from tests.support.onnx_cases import case


def numbers(d):
    return d.pick("f4", "f4", "f8", "i4", "i8") if d.opset >= 14 else "f4"


def smaller(d, shape):
    """A shape that broadcasts to `shape`."""
    return [size if d.chance(0.7) else 1 for size in shape][d.between(0, len(shape)) :]


@case("Abs Ceil Cos Exp Floor Identity Neg Reciprocal Relu Sigmoid Sin Softplus Softsign Tanh Atan Dropout Size")
@case("Erf Sign Sinh Cosh Asinh IsNaN Shrink", since=9)
@case("Round", since=11)
@case("HardSwish", since=14)
@case("Mish", since=18)
def _(d, op):
    return d[op](d.data(*d.shape()))


@case("Sqrt Log Asin Acos Atanh", since=9)
def _(d, op):
    return d[op](d.fed(np.asarray(d.rng.uniform(0.01, 0.99, d.shape()), "f")))


@case("LeakyRelu Elu Selu HardSigmoid")
@case("Celu ThresholdedRelu", since=12)
def _(d, op):
    return d[op](d.data(*d.shape()), **({"alpha": d.pick(0.1, 1.0, 2.5)} if d.chance() else {}))


@case("Gelu", since=20)
def _(d, op):
    return d.Gelu(d.data(*d.shape()), approximate=d.pick("none", "tanh"))


@case("IsInf", since=10)
def _(d, op):
    x = d.fed(d.rng.choice(np.float32([np.inf, -np.inf, np.nan, 1]), d.shape(1)))
    return d.IsInf(x, detect_negative=d.pick(0, 1), detect_positive=d.pick(0, 1))


@case("Add Sub Mul Div")
@case("Equal Less Greater Max Min", since=11)
@case("LessOrEqual GreaterOrEqual Mod", since=12)
def _(d, op):
    shape, dtype = d.shape(), numbers(d)
    other = d.array(*smaller(d, shape), dtype=dtype)
    attrs = {"fmod": int(dtype[0] == "f" or d.chance())} if op == "Mod" else {}
    return d[op](d.data(*shape, dtype=dtype), np.where(other == 0, other.dtype.type(2), other), **attrs)


@case("Sum Mean", since=8)
def _(d, op):
    shape = d.shape()
    return d[op](d.data(*shape), *(d.array(*smaller(d, shape)) for _ in range(d.between(0, 3))))


@case("And Or Xor")
def _(d, op):
    shape = d.shape()
    return d.Not(d[op](d.data(*shape, dtype="?"), d.array(*smaller(d, shape), dtype="?")))


@case("Pow", since=12)
def _(d, op):
    base, exponent = abs(d.array(*d.shape())) + 1, d.pick(0, 1, 2, 3)
    return d.Pow(d.fed(np.asarray(base, d.pick("f4", "i4", "i8"))), np.array(exponent, d.pick("f4", "i8")))


@case("PRelu")
def _(d, op):
    shape = d.shape(1)
    return d.PRelu(d.data(*shape), d.array(*smaller(d, shape)))


@case("Where", since=9)
def _(d, op):
    shape, dtype = d.shape(), d.pick("f4", "i8")
    sides = (d.array(*smaller(d, shape), dtype=dtype) for _ in range(2))
    return d.Where(d.data(*shape, dtype="?"), *sides)


@case("Clip")
def _(d, op):
    x, (low, high) = d.data(*d.shape()), (d.pick(None, bound) for bound in (-1.0, 2.0))
    if d.opset < 11:
        return d.Clip(x, min=low, max=high)
    return d.Clip(x, *(bound and np.float32(bound) for bound in (low, high)))


@case("Reshape")
def _(d, op):
    shape = d.shape(2)
    return d.Reshape(d.data(*shape), np.array(d.pick([0, -1], [-1], [-1, shape[-1], 1], [0, 0, -1], shape[::-1])))


@case("Flatten", since=11)
def _(d, op):
    shape = d.shape(1)
    return d.Flatten(d.data(*shape), axis=d.between(-len(shape), len(shape)))


@case("Squeeze Unsqueeze")
def _(d, op):
    shape = d.shape(1)
    axes = d.axes(len(shape))
    ones = {axis % len(shape) for axis in axes}
    sizes = [1 if axis in ones else size for axis, size in enumerate(shape) if op == "Squeeze" or axis not in ones]
    if op == "Squeeze" and d.chance(0.2):
        return d.Squeeze(d.data(*sizes))
    return d[op](d.data(*sizes), np.array(axes)) if d.opset >= 13 else d[op](d.data(*sizes), axes=axes)


@case("Transpose")
def _(d, op):
    shape = d.shape(1)
    return d.Transpose(d.data(*shape), perm=d.pick(None, d.rng.permutation(len(shape)).tolist()))


@case("Expand", since=8)
def _(d, op):
    shape = d.shape(1)
    return d.Expand(d.data(*smaller(d, shape), dtype=numbers(d)), np.array(smaller(d, shape), "i8"))


@case("Tile")
def _(d, op):
    shape = d.shape(1)
    return d.Tile(d.data(*shape), d.rng.integers(1, 4, len(shape)))


@case("Concat")
def _(d, op):
    shape, dtype, parts = d.shape(1), numbers(d), []
    axis = d.axis(len(shape))
    for _ in range(d.between(1, 3)):
        shape[axis] = d.between(0, 3)
        parts.append(d.data(*shape, dtype=dtype))
    return d.Concat(*parts, axis=axis)


@case("Split")
def _(d, op):
    shape, count = d.shape(1), d.between(1, 3)
    axis, sizes = d.axis(len(shape)), d.rng.integers(1, 4, count)
    if d.chance():
        shape[axis] = 3 * count - d.between(0, 1) * (d.opset >= 18)
        return d.Split(d.data(*shape), axis=axis, outputs=count, num_outputs=count if d.opset >= 18 else None)
    shape[axis] = int(sizes.sum())
    if d.opset >= 13:
        return d.Split(d.data(*shape), sizes, axis=axis, outputs=count)
    return d.Split(d.data(*shape), split=sizes.tolist(), axis=axis, outputs=count)


@case("Slice")
def _(d, op):
    shape = d.shape(1)
    axes, x = d.axes(len(shape)), d.data(*shape, dtype=numbers(d))
    starts = [d.between(-7, 4) for _ in axes]
    ends = [d.pick(d.between(-7, 7), (1 << 63) - 1, -(1 << 63)) for _ in axes]
    if d.opset < 10:
        return d.Slice(x, starts=starts, ends=ends, axes=axes)
    steps = np.array([d.pick(1, 1, 2, -1, -3) for _ in axes])
    return d.Slice(x, np.array(starts), np.array(ends), d.pick(np.array(axes), None), d.pick(steps, None))


@case("Pad")
def _(d, op):
    shape, mode = (
        [size + 3 for size in d.shape(1, 3)],
        d.pick("constant", "reflect", "edge", *["wrap"] * (d.opset >= 19)),
    )
    axes = d.axes(len(shape)) if d.opset >= 18 and d.chance() else None
    pads = d.rng.integers(-(mode == "constant"), 4, 2 * len(axes or shape))
    if d.opset < 11:
        return d.Pad(d.data(*shape), pads=pads.tolist(), mode=mode, value=d.pick(0.0, 1.5))
    extra = [np.array(axes)] if axes else []
    return d.Pad(d.data(*shape), pads, d.pick(None, np.float32(1.5)), *extra, mode=mode)


@case("Shape")
def _(d, op):
    bounds = {"start": d.between(-5, 5), "end": d.pick(None, d.between(-5, 5))} if d.opset >= 15 else {}
    return d.Shape(d.data(*d.shape()), **bounds)


@case("ConstantOfShape", since=9)
def _(d, op):
    return d.ConstantOfShape(np.array(d.shape(), "i8"), value=d.pick(None, d.array(1, dtype=numbers(d))))


@case("Range", since=11)
def _(d, op):
    dtype = d.pick("f4", "i4", "i8")
    return d.Range(*(np.array(bound, dtype) for bound in (d.between(-5, 5), d.between(-9, 9), d.pick(1, 2, -3))))


@case("EyeLike", since=9)
def _(d, op):
    return d.EyeLike(d.data(*d.shape(2, 2)), k=d.between(-3, 3), dtype=d.pick(None, 7))


@case("Trilu com.microsoft::Trilu", since=14)
def _(d, op):
    return d[op](d.data(*d.shape(2)), d.pick(None, np.array(d.between(-6, 6))), **d.pick({}, {"upper": 0}))


@case("com.microsoft::Inverse", since=13)
def _(d, op):
    size = d.between(1, 5)
    return d[op](d.Add(d.data(*d.shape(0, 2), size, size), 20 * np.eye(size, dtype="f")))


@case("Gather", since=11)
def _(d, op):
    shape = d.shape(1, 3)
    axis = d.axis(len(shape))
    indices = np.asarray(d.rng.integers(-shape[axis], shape[axis], d.shape(0, 2)), d.pick("i4", "i8"))
    return d.Gather(d.data(*shape, dtype=numbers(d)), indices, axis=axis)


@case("GatherElements", since=11)
@case("ScatterElements", since=18)
def _(d, op):
    shape = d.shape(1)
    axis, sizes = d.axis(len(shape)), [d.between(1, size) for size in shape]
    indices = d.rng.integers(-shape[axis], shape[axis], sizes)
    if op == "GatherElements":
        return d[op](d.data(*shape), indices, axis=axis)
    return d[op](d.data(*shape), indices, d.array(*sizes), axis=axis, reduction=d.pick("none", "add", "mul", "max"))


@case("GatherND", since=12)
@case("ScatterND", since=18)
def _(d, op):
    shape = d.shape(2)
    batch = d.between(0, 1) if op == "GatherND" else 0
    end, outer = d.between(batch + 1, len(shape)), shape[:batch] + d.shape(1, 2)
    indices = np.stack([d.rng.integers(-size, size, outer) for size in shape[batch:end]], -1)
    if op == "GatherND":
        return d[op](d.data(*shape), indices, batch_dims=batch)
    return d[op](d.data(*shape), indices, d.array(*outer, *shape[end:]), reduction=d.pick("none", "add", "min"))


@case("NonZero", since=9)
def _(d, op):
    return d.NonZero(d.data(*d.shape(1), dtype=d.pick("?", "i8")))


@case("Compress", since=11)
def _(d, op):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    return d.Compress(d.data(*shape), d.array(d.between(1, shape[axis]), dtype="?"), axis=d.pick(axis, None))


@case("OneHot", since=11)
def _(d, op):
    shape = d.shape(1, 3)
    return d.OneHot(d.data(*shape, dtype="i8"), np.array(4), np.float32([2, 5]), axis=d.axis(len(shape) + 1))


@case("TopK")
def _(d, op):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    x, k = d.fed(d.array(*shape).round()), d.between(1, shape[axis])
    if d.opset < 10:
        return d.TopK(x, k=k, axis=axis, outputs=2)
    return d.TopK(x, np.array([k]), axis=axis, largest=d.pick(0, 1) if d.opset >= 11 else None, outputs=2)


@case("Unique", since=11)
def _(d, op):
    shape = d.shape(1, 3)
    x = d.fed(d.rng.integers(0, 3, shape))
    return d.Unique(x, axis=d.pick(None, d.axis(len(shape))), sorted=d.pick(0, 1), outputs=4)


@case("ArgMax ArgMin")
def _(d, op):
    shape, last = d.shape(1), d.pick(0, 1) if d.opset >= 12 else None
    x = d.fed(d.array(*shape).round())
    return d[op](x, axis=d.axis(len(shape)), keepdims=d.pick(0, 1), select_last_index=last)


@case("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp")
@case("ReduceLogSum")
def _(d, op):
    shape = d.shape(1)
    x, axes = d.fed(abs(d.array(*shape)) / 3), d.pick(None, *[d.axes(len(shape))] * 3)
    if d.opset < (13 if op == "ReduceSum" else 18):
        return d[op](x, axes=axes, keepdims=d.pick(0, 1))
    return d[op](x, np.array(axes, "i8") if axes else d.pick(None, np.zeros(0, "i8")), keepdims=d.pick(0, 1))


@case("CumSum", since=11)
def _(d, op):
    shape = d.shape(1)
    return d.CumSum(d.data(*shape), np.array(d.axis(len(shape))), exclusive=d.pick(0, 1), reverse=d.pick(0, 1))


@case("MatMul")
def _(d, op):
    batch, (m, k, n) = d.shape(0, 2), (d.between(1, 20) for _ in range(3))
    left, right = d.pick([*batch, m, k], [*batch, m, k], [k]), d.pick([*smaller(d, batch), k, n], [k, n], [k])
    return d.MatMul(d.data(*left), d.array(*right))


@case("Gemm")
def _(d, op):
    (m, k, n), flip_a, flip_b = (d.between(1, 20) for _ in range(3)), d.pick(1, -1), d.pick(1, -1)
    bias = [d.array(*smaller(d, [m, n]))] * (d.opset < 11 or d.chance())
    attrs = {"alpha": d.pick(1.0, 0.5), "beta": d.pick(1.0, 2.0), "transA": int(flip_a < 0), "transB": int(flip_b < 0)}
    return d.Gemm(d.data(*[m, k][::flip_a]), d.array(*[k, n][::flip_b]), *bias, **attrs)


@case("Einsum", since=12)
def _(d, op):
    sizes = {label: d.between(1, 5) for label in "bijk"}
    equation = d.pick("bij,bjk->bik", "ij, kj", "ii->i", "ij->", "...ij,...jk", "bi,bj,bk->ijk", "ji")
    terms = equation.replace("...", "b").replace(" ", "").partition("->")[0].split(",")
    return d.Einsum(*(d.data(*map(sizes.get, term)) for term in terms), equation=equation)


@case("Softmax LogSoftmax Hardmax")
def _(d, op):
    shape = d.shape(2)
    return d[op](d.data(*shape), axis=d.pick(None, d.axis(len(shape))))


@case("LayerNormalization", since=17)
@case("RMSNormalization", since=23)
def _(d, op):
    shape = d.shape(1)
    axis, is_layer = d.axis(len(shape)), op == "LayerNormalization"
    terms = [d.array(*shape[axis:]) for _ in range(1 + (is_layer and d.chance()))]
    return d[op](d.data(*shape), *terms, axis=axis, epsilon=d.pick(1e-2, 0.5), outputs=d.between(1, 1 + 2 * is_layer))


@case("LpNormalization")
def _(d, op):
    shape = d.shape(1)
    return d.LpNormalization(d.fed(d.array(*shape).round()), axis=d.axis(len(shape)), p=d.pick(1, 2))

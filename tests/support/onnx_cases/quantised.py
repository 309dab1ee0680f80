"""Casts, quantisation, and the ops on quantised tensors.

ONNX Runtime's products of unsigned by signed bytes saturate on some CPUs, so signed weights keep to 7 bits here.
"""

import numpy as np

from tests.support.onnx_cases import case

NUMBERS = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
STRING, FLOAT, FLOAT8S, UINT4, INT4 = 8, 1, (17, 18, 19, 20), 21, 22


def code(dtype):
    from onnx import helper

    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def integers(d, shape, dtype, most=255):
    info = np.iinfo(dtype)
    return np.asarray(d.rng.integers(max(info.min, -most), min(info.max, most) + 1, shape), dtype)


def weights(d, shape, dtype):
    return integers(d, shape, dtype, 255 if dtype == "u1" else 63)


def scales(d, *shape, near=0.05):
    return np.asarray(d.rng.uniform(near / 2, near * 2, shape), "f")


def terms(d, dtype, *shape, near=0.05):
    """A scale and a zero point."""
    return scales(d, *shape, near=near), integers(d, shape, dtype, 255 if dtype == "u1" else 40)


def operand(d, shape, dtype):
    return d.fed(integers(d, shape, dtype)), *terms(d, dtype)


def byte_pair(d):
    return d.pick(("u1", "u1"), ("u1", "i1"), ("i1", "i1"))


@case("Cast", since=9)
@case("CastLike", since=15)
def _(d, op):
    source, target = d.pick(*NUMBERS), d.pick(*NUMBERS)
    x = d.array(*d.shape(), dtype=source)
    x = d.fed(abs(x) if target[0] == "u" and source[0] == "f" else x)
    return d.Cast(x, to=code(target)) if op == "Cast" else d.CastLike(x, np.zeros(1, target))


@case("Cast/strings", since=9)
def _(d, op):
    dtype = d.pick("f2", "f4", "f8", "i1", "i4", "i8", "u8", "?")
    x = d.array(6, dtype=dtype)
    if dtype in ("f4", "f8"):
        x = np.append(x * 10.0 ** d.between(-12, 12), [np.nan, np.inf, -np.inf, -0.0, 100]).astype(dtype)
    text = d.Cast(d.fed(x), to=STRING)
    return [text, d.Cast(text, to=code(dtype))]


@case("Cast/narrow", since=21)
def _(d, op):
    if d.chance(0.7):
        x = np.append(d.array(30) * d.pick(0.01, 1, 100, 30000), [np.nan, -0.0]).astype("f")
        return d.Cast(d.Cast(d.fed(x), to=d.pick(*FLOAT8S), saturate=1), to=FLOAT)
    x = d.pick(integers(d, 31, d.pick("i1", "i4", "u1")), np.arange(0, 7, 0.25, "f"))
    return d.Cast(d.Cast(d.fed(x), to=d.pick(UINT4, INT4)), to=FLOAT)


@case("Cast/float16", since=13)
def _(d, op):
    """The rounding of an explicit cast stays, though the arithmetic after it is in float32."""
    x = d.data(*d.shape())
    return d.Sub(x, d.Cast(d.Cast(x, to=code("f2")), to=FLOAT))


@case("QuantizeLinear DequantizeLinear", since=10)
@case("com.microsoft::QuantizeLinear com.microsoft::DequantizeLinear", since=13)
def _(d, op):
    is_new = d.opset >= 21 and "::" not in op
    dtype, shape, attrs = d.pick("u1", "i1", *["u2", "i2"] * is_new), d.shape(1), {}
    each = []
    if d.opset >= 13 and d.chance():
        attrs["axis"] = axis = d.axis(len(shape))
        each = [shape[axis]]
        if is_new and len(shape) > 1 and min(shape) > 2 and d.chance(0.8):
            each, attrs["block_size"] = list(shape), 2
            each[axis] = -(-shape[axis] // 2)
    scale, zero = terms(d, dtype, *each)
    x = d.fed(integers(d, shape, dtype)) if "Deq" in op else d.data(*shape)
    return d[op](x, scale, *[zero] * (dtype != "u1" or "::" in op or d.chance()), **attrs)


@case("DequantizeLinear/4 bits", since=21)
def _(d, op):
    import ml_dtypes

    rows, columns, dtype = d.between(1, 5), d.between(17, 50), d.pick(ml_dtypes.int4, ml_dtypes.uint4)
    each = rows, -(-columns // 16)
    w, zero = (d.constant(integers(d, shape, "i1").astype(dtype)) for shape in ((rows, columns), each))
    y = d.DequantizeLinear(w, scales(d, *each), zero, axis=1, block_size=16)
    return d.MatMul(d.data(3, rows), y)


@case("QuantizeLinear/round trip", since=13)
def _(d, op):
    """As in a QDQ model, with an op on the integers in between."""
    scale, zero = map(d.constant, terms(d, d.pick("u1", "i1")))
    q = d.QuantizeLinear(d.data(2, 3, 4, 6), scale, zero)
    moved = d.pick(lambda: d.MaxPool(q, kernel_shape=[2, 2]), lambda: d.Transpose(q), lambda: d.Concat(q, q, axis=1))()
    return [moved, d.DequantizeLinear(moved, scale, zero)]


@case("DynamicQuantizeLinear", since=11)
def _(d, op):
    x = d.array(*d.shape())
    return d[op](d.fed(np.asarray(d.pick(x, x, abs(x), -abs(x), x * 0), "f")), outputs=3)


def matrices(d, left, right):
    """Return two matrices, and the shape of the right one's scales."""
    m, k, n = d.between(1, 5), d.pick(1, 7, 40, 700), d.between(1, 20)
    return d.fed(integers(d, [*d.shape(0, 2), m, k], left)), weights(d, (k, n), right), d.pick((), (n,))


@case("MatMulInteger", since=10)
def _(d, op):
    left, right = byte_pair(d)
    a, b, each = matrices(d, left, right)
    return d[op](a, b, *[terms(d, left)[1], terms(d, right, *each)[1]][: d.between(0, 2)])


@case("QLinearMatMul", since=10)
def _(d, op):
    left, right = byte_pair(d)
    a, b, each = matrices(d, left, right)
    return d[op](a, *terms(d, left), b, *terms(d, right, *each), *terms(d, left, near=2))


@case("com.microsoft::MatMulIntegerToFloat com.microsoft::DynamicQuantizeMatMul", since=13)
def _(d, op):
    right = d.pick("u1", "i1")
    a, b, each = matrices(d, "u1", right)
    (a_scale, a_zero), (b_scale, b_zero) = terms(d, "u1"), terms(d, right, *each)
    b_zero, bias = d.pick(b_zero, None), d.pick(d.array(b.shape[1]), None)
    if "Dynamic" in op:
        return d[op](d.data(*d.shape(1, 2), len(b)), b, b_scale, b_zero, bias)
    return d[op](a, b, a_scale, b_scale, a_zero, b_zero, bias)


@case("com.microsoft::QGemm", since=13)
def _(d, op):
    (left, right), (m, k, n), flips = byte_pair(d), d.shape(3, 3), [d.between(0, 1), d.between(0, 1)]
    a, b = integers(d, (m, k), left), weights(d, (k, n), right)
    a, b = (x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True))
    bias, y = d.pick(integers(d, d.pick((n,), (m, n)), "i4"), None), d.pick(terms(d, left, near=0.5), ())
    inputs = d.fed(a), *terms(d, left), b, *terms(d, right, *d.pick((), (n,))), bias, *y
    return d[op](*inputs, transA=flips[0], transB=flips[1], alpha=d.pick(1.0, 0.7))


@case("ConvInteger QLinearConv", since=10)
def _(d, op):
    left, right = ("u1", "u1") if op == "ConvInteger" else byte_pair(d)
    rank, group, depth, count = d.between(1, 2), d.pick(1, 1, 3), d.pick(1, 2, 20), d.pick(1, 3, 16)
    window = [d.between(1, 3) for _ in range(rank)]
    x = d.fed(integers(d, (d.between(1, 2), group * depth, *[d.between(5, 9)] * rank), left))
    w = weights(d, (group * count, depth, *window), right)
    attrs = {"group": group, "kernel_shape": window, "pads": [d.between(0, 1) for _ in range(2 * rank)]}
    attrs[d.pick("strides", "dilations")] = [d.between(1, 2) for _ in range(rank)]
    if op == "ConvInteger":
        return d[op](x, w, *[terms(d, left)[1], terms(d, right)[1]][: d.between(0, 2)], **attrs)
    w_terms, bias = (scales(d, *d.pick((), (len(w),))), terms(d, right)[1]), [integers(d, len(w), "i4")] * d.chance()
    return d[op](x, *terms(d, left), w, *w_terms, *terms(d, left, near=2), *bias, **attrs)


@case("com.microsoft::QLinearAdd com.microsoft::QLinearMul", since=13)
def _(d, op):
    dtype, shape = d.pick("u1", "i1"), d.shape(1)
    a, b = operand(d, shape, dtype), operand(d, d.pick(shape, shape[-1:]), dtype)
    return d[op](*a, *b, *terms(d, dtype, near=0.2))


@case("com.microsoft::QLinearSigmoid com.microsoft::QLinearLeakyRelu", since=13)
def _(d, op):
    dtype, attrs = d.pick("u1", "i1"), {"alpha": 0.3} if "Relu" in op and d.chance() else {}
    return d[op](*operand(d, d.shape(), dtype), *terms(d, dtype, near=0.01), **attrs)


@case("com.microsoft::QLinearSoftmax", since=13)
def _(d, op):
    dtype, shape = d.pick("u1", "i1"), d.shape(2)
    x, y = d.input(integers(d, shape, dtype)), (np.float32(1 / 256), np.array(np.iinfo(dtype).min, dtype))
    inputs = map(d.constant, (*terms(d, dtype, near=0.02), *y))
    return d[op](x, *inputs, axis=d.axis(len(shape)), opset=d.pick(11, 13))


@case("com.microsoft::QLinearAveragePool com.microsoft::QLinearGlobalAveragePool", since=13)
def _(d, op):
    dtype, attrs = d.pick("u1", "i1"), {"channels_last": d.between(0, 1)}
    if "Global" not in op:
        attrs |= {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [d.between(1, 2), 1]}
        attrs["count_include_pad"] = d.between(0, 1)
    return d[op](*operand(d, (2, 5, 6, 4), dtype), *terms(d, dtype), **attrs)


@case("com.microsoft::QLinearConcat", since=13)
def _(d, op):
    dtype, shape = d.pick("u1", "i1"), d.shape(1)
    parts = [each for _ in range(d.between(1, 3)) for each in operand(d, shape, dtype)]
    return d[op](*terms(d, dtype), *parts, axis=d.axis(len(shape)))


@case("com.microsoft::QLinearWhere", since=13)
def _(d, op):
    dtype, shape, d.place = d.pick("u1", "i1"), d.shape(1), d.constant  # ONNX Runtime crashes on some fed scales
    return d[op](d.data(*shape, dtype="?"), *operand(d, shape, dtype), *operand(d, shape, dtype), *terms(d, dtype))


@case("com.microsoft::MatMulNBits", since=13)
def _(d, op):
    """ONNX Runtime ignores packed zero points when the blocks are reordered, so those two never meet here."""
    k, n, size = d.pick(64, d.between(1, 70)), d.between(1, 20), d.pick(16, 32)
    bits, dtype = d.pick(2, 4, 4, 8), d.pick("f4", "f2")
    blocks = -(-k // size)
    b, factors = integers(d, (n, blocks, size * bits // 8), "u1"), scales(d, n, blocks).astype(dtype)
    zeros = [None, integers(d, (n, -(-blocks * bits // 8)), "u1"), *[d.array(n, blocks, dtype=dtype)] * (bits == 4)]
    order = d.rng.permutation(np.arange(k, dtype="i4") // size) if bits == 4 and not k % size else None
    inputs = b, factors, d.pick(*(zeros if order is None else zeros[::2])), order, d.pick(None, d.array(n, dtype=dtype))
    given = [x if x is None else d.constant(x) for x in inputs]
    return d[op](d.data(*d.shape(1, 2), k, dtype=dtype), *given, K=k, N=n, block_size=size, bits=bits)


@case("com.microsoft::MatMulBnb4", since=13)
def _(d, op):
    k, n, size = d.between(1, 70), d.between(1, 20), d.pick(16, 64)
    b, factors = integers(d, -(-k * n // 2), "u1"), scales(d, -(-k * n // size))
    return d[op](d.data(*d.shape(1, 2), k), b, factors, K=k, N=n, block_size=size, quant_type=d.between(0, 1))


@case("com.microsoft::GatherBlockQuantized", since=21)
def _(d, op):
    import ml_dtypes

    rows, blocks, attrs = d.between(2, 6), d.between(1, 3), {"block_size": 16}
    if d.chance():
        attrs["bits"] = bits = d.pick(2, 4, 8)
        data, zeros = integers(d, (rows, blocks * 2 * bits), "u1"), integers(d, (rows, -(-blocks * bits // 8)), "u1")
    else:
        attrs["gather_axis"], dtype = d.between(0, 1), d.pick(ml_dtypes.int4, ml_dtypes.uint4)
        data, zeros = (integers(d, (rows, size), "i1").astype(dtype) for size in (blocks * 16, blocks))
    indices = d.fed(np.asarray(d.rng.integers(-rows, rows, d.shape(0, 2)), d.pick("i4", "i8")))
    factors = scales(d, rows, blocks).astype(d.pick("f4", "f2"))
    return d[op](d.constant(data), indices, d.constant(factors), *[d.constant(zeros)] * d.chance(), **attrs)

"""Elementwise ops, reductions, products, Fourier transforms and quantisation."""

import numpy as np

from tests.support.cases import FLOATS, INTEGERS, TESTED_ELSEWHERE, case
from tests.support.cases.tensors import (
    ANY,
    BFLOAT16,
    COMPLEX,
    NUMBERS,
    ORDERED,
    REALS,
    SMALL,
    WIDE,
    axis,
    binary,
    shape,
    tensor,
    unary,
)

TESTED_ELSEWHERE |= {"FFTND", "IFFTND", "RFFTND", "IRFFTND"}  # TensorFlow has no CPU kernel for these

SIGNED = (*REALS, *INTEGERS)

unary("Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sin Cos Tanh Sigmoid", "x", REALS + COMPLEX)
unary("Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Rint", "x", WIDE)
unary("Floor Ceil Erfc IsNan IsInf IsFinite", "x", REALS)
unary("Erf", "x", REALS, odd=False)  # in float64, TensorFlow gives NaN for infinity
unary("Lgamma Digamma BesselI0 BesselI1", "x", WIDE, odd=False)
unary("Abs Round", "x", SIGNED)
unary("Neg Sign Square", "x", SIGNED + COMPLEX)
unary("Invert PopulationCount", "x", INTEGERS + SMALL)
unary("LogicalNot", "x", "?")
unary("Relu Relu6", "features", ORDERED)
unary("Softplus", "features", FLOATS)
unary("Softsign Elu Selu", "features", REALS)
unary("Conj", "input", COMPLEX)
unary("L2Loss", "t", FLOATS, odd=False)
binary("Add", (*FLOATS, *INTEGERS, *COMPLEX, object))
binary("AddV2 Sub Mul Div", NUMBERS)
binary("FloorDiv FloorMod Maximum Minimum Less LessEqual Greater GreaterEqual", ORDERED)
binary("SquaredDifference", SIGNED + COMPLEX)
binary("Equal NotEqual", ANY)
binary("Mod TruncateMod TruncateDiv", WIDE + INTEGERS)
binary("RealDiv DivNoNan MulNoNan Xdivy Xlogy Xlog1py", FLOATS + COMPLEX)
binary("Pow Atan2", WIDE)
binary("NextAfter", WIDE, ("x1", "x2"))
binary("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", INTEGERS + SMALL)
binary("LogicalAnd LogicalOr", "?")
case("Erfinv Ndtri")(lambda d: {"x": np.append(d.rng.uniform(-1, 1, 20), [0, 1, -1, 2, 1e-5]).astype(d.pick(*WIDE))})
case("BesselI0e BesselI1e")(lambda d: {"x": tensor(d, shape(d), WIDE, odd=True) * d.pick(1, 10, 1000)})
case("Igamma Igammac")(lambda d: parameters(d, a=d.pick(1, 20), x=d.pick(1, 20)))
case("Betainc")(lambda d: parameters(d, a=d.pick(1, 20), b=d.pick(1, 20), x=1.05))
case("Zeta")(lambda d: {"x": d.pick(d.rng.uniform(0.5, 9, 9), np.arange(9.0)), "q": d.rng.uniform(-3, 9, 9)})
case("Polygamma")(lambda d: {"a": np.arange(5.0), "x": d.rng.uniform(-1, 9, (3, 1))})
case("LeakyRelu")(lambda d: {"features": tensor(d, shape(d), REALS, odd=True), "alpha": d.pick(0.2, -1.0, 3.0)})
case("ApproximateEqual")(lambda d: {"x": d.array(9), "y": d.array(9), "tolerance": d.pick(1e-5, 3.0)})
case("AddN")(lambda d: {"inputs": list(tensor(d, (d.size(4), 2, 3), WIDE + INTEGERS + COMPLEX))})
case("AccumulateNV2")(lambda d: {"inputs": list(d.array(d.size(4), 2, 3)), "shape": [2, 3]})
case("Cross")(lambda d: {"a": (a := tensor(d, (*shape(d), 3), WIDE + INTEGERS)), "b": tensor(d, a.shape, a.dtype)})


def parameters(d, **bounds):
    """Numbers up to each bound, of which a few are negative."""
    dtype = d.pick(*WIDE)
    return {name: (d.rng.uniform(-0.05, 1, 30) * bound).astype(dtype) for name, bound in bounds.items()}


@case("ClipByValue")
def _(d):
    x = tensor(d, shape(d), (*FLOATS, *INTEGERS), odd=True)
    low = tensor(d, d.pick((), x.shape), x.dtype)
    return {"t": x, "clip_value_min": low, "clip_value_max": low + x.dtype.type(2)}


@case("Cast")
def _(d):
    target = np.dtype(d.pick(*REALS, *COMPLEX, "i4", "i8", "i1", "?"))
    x = tensor(d, shape(d), (*NUMBERS, "?"), odd=target.kind != "i")
    return {"x": x, "DstT": target, "Truncate": x.dtype.kind == target.kind and d.chance()}


@case("Bitcast")
def _(d):
    source, target = (np.dtype(d.pick("u1", "i2", "i4", "i8")) for _ in range(2))
    grouped = [target.itemsize // source.itemsize] * (target.itemsize > source.itemsize)
    return {"input": tensor(d, shape(d) + grouped, source), "type": target}


@case("Complex")
def _(d):
    real, imag = tensor(d, (3, 1), WIDE, odd=True), d.array(*d.pick((), (4,)))
    return {"real": real, "imag": imag.astype(real.dtype), "Tout": np.dtype(f"c{2 * real.itemsize}")}


case("Real Imag Angle")(lambda d: {"input": (x := tensor(d, shape(d), COMPLEX)), "Tout": x.real.dtype})
case("ComplexAbs")(lambda d: {"x": (x := tensor(d, shape(d), COMPLEX)), "Tout": x.real.dtype})


def reduction(names, dtypes, odd=False):
    case(names)(
        lambda d: {
            "input": (x := tensor(d, shape(d, 0, 3), dtypes, odd)),
            "axis": d.axes(x.ndim),
            "keep_dims": d.chance(),
        }
    )


reduction("Sum", (*WIDE, BFLOAT16, *INTEGERS, *SMALL, *COMPLEX))
reduction("Mean EuclideanNorm", WIDE + INTEGERS + COMPLEX)
reduction("Prod", ("f8", *INTEGERS, *SMALL, "c16"))
reduction("Max Min", ORDERED, odd=True)
reduction("All Any", "?")


@case("ArgMax ArgMin")
def _(d):
    x = tensor(d, d.shape(1), (*ORDERED, "?"))
    if x.dtype.kind in "fV":
        x[d.rng.random(x.shape) < 0.2] = np.nan
    return {"input": x, "dimension": axis(d, x.ndim), "output_type": d.pick("int32", "int64")}


def scan(d, dtypes):
    x = tensor(d, shape(d, 1), dtypes)
    return {"x": x, "axis": axis(d, x.ndim), "exclusive": d.chance(), "reverse": d.chance()}


case("Cumsum Cumprod")(lambda d: scan(d, FLOATS + INTEGERS + SMALL + COMPLEX))
case("CumulativeLogsumexp")(lambda d: scan(d, WIDE))


def factors(d, batches):
    """Return two factors, and whether each is to be transposed."""
    (rows, depth, columns), dtype, flips = shape(d, 3, 3), d.pick(*REALS, "i4", *COMPLEX), (d.chance(), d.chance())
    sizes = zip(batches, ((rows, depth), (depth, columns)), flips, strict=True)
    return *(tensor(d, (*batch, *matrix[:: -1 if flip else 1]), dtype) for batch, matrix, flip in sizes), *flips


case("MatMul")(lambda d: dict(zip(("a", "b", "transpose_a", "transpose_b"), factors(d, ((), ())), strict=True)))
case("BatchMatMul")(lambda d: dict(zip(("x", "y", "adj_x", "adj_y"), factors(d, ((2,), (2,))), strict=True)))
case("BatchMatMulV2")(lambda d: dict(zip(("x", "y", "adj_x", "adj_y"), factors(d, ((2, 1), (3,))), strict=True)))
case("BatchMatMulV3")(lambda d: {"x": d.array(2, 3, 4, dtype="i1"), "y": d.array(4, 2, dtype="i1"), "Tout": "int32"})


@case("Einsum")
def _(d):
    size, dtype = d.pick(3, 8), d.pick(*FLOATS, "c8", "i4")
    equation = d.pick("abc,cd->adb", "aab,bc->c", "...a,ba->...b", "abc,de->ad", "aba->b")
    ranks = (3, 2)[: equation.count(",") + 1]
    return {"inputs": [tensor(d, [size] * rank, dtype) for rank in ranks], "equation": equation}


def transforms(suffix, rank):
    def signal(d, dtypes):
        return tensor(d, shape(d, 0, 2) + [d.size(9) for _ in range(rank)], dtypes)

    case(f"FFT{suffix} IFFT{suffix}")(lambda d: {"input": signal(d, COMPLEX)})

    @case(f"RFFT{suffix}")
    def _(d):
        x = signal(d, WIDE)
        lengths = [d.size(size) for size in x.shape[-rank:]]
        return {"input": x, "fft_length": lengths, "Tcomplex": np.dtype(f"c{2 * x.itemsize}")}

    @case(f"IRFFT{suffix}")
    def _(d):
        x = signal(d, COMPLEX)
        lengths = [*(d.size(size) for size in x.shape[-rank:-1]), d.size(2 * x.shape[-1] - 1)]
        return {"input": x, "fft_length": lengths, "Treal": x.real.dtype}


transforms("", 1)
transforms("2D", 2)
transforms("3D", 3)


def ranges(d, x, at):
    """Bounds that mostly hold zero, for all of `x` or for each place along an axis."""
    sizes = () if at == -1 else (x.shape[at],)
    low = np.asarray(d.rng.uniform(-4, 0.5, sizes), x.dtype)
    return low, np.asarray(low + d.rng.uniform(0.1, 9, sizes), x.dtype)


def quantisation(d):
    x, mode = d.array(3, 4, 9), d.pick("MIN_COMBINED", "MIN_FIRST", "SCALED")
    at = -1 if mode == "MIN_FIRST" else d.pick(-1, 0, 1, 2)
    low, high = ranges(d, x, at)
    return {"input": x, "min_range": low, "max_range": abs(high), "mode": mode, "axis": at, "narrow_range": d.chance()}


@case("Dequantize")
def _(d):
    import tensorflow as tf

    codes = d.rng.integers(0, 1 << 16, (3, 4, 9)).astype(d.pick("u1", "i1", "u2", "i2"))
    return quantisation(d) | {"input": tf.constant(codes, f"q{codes.dtype.name}")}


@case("QuantizeV2")
def _(d):
    arguments = quantisation(d) | {"T": d.pick("quint8", "qint8"), "ensure_minimum_range": d.pick(0.01, 0.9)}
    if arguments["mode"] == "SCALED" and d.chance():
        arguments["round_mode"] = "HALF_TO_EVEN"
    return arguments


def round_trip(d, at, range_given):
    x = tensor(d, (3, 4, 9), WIDE)
    low, high = ranges(d, x, at)
    flags = {"signed_input": d.chance(), "range_given": range_given, "narrow_range": d.chance()}
    return {"input": x, "input_min": low, "input_max": abs(high), "num_bits": d.pick(3, 8), "axis": at, **flags}


case("QuantizeAndDequantizeV3")(lambda d: round_trip(d, d.pick(-1, 0, 1, 2), d.chance()))


@case("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4")
def _(d):
    at = d.pick(-1, -1, 0, 2)  # TensorFlow refuses a given range for each channel
    return round_trip(d, at, at == -1 and d.chance(0.7)) | {"round_mode": d.pick("HALF_TO_EVEN", "HALF_UP")}


def fake(d, at=-1, may_be_blank=True, convert=np.asarray):
    x = d.array(9, 4)
    kept = np.float32(d.rng.random(x.shape[1:] if at == 1 else ()) >= 0.2 * may_be_blank)
    low, high = (convert(bound * kept) for bound in ranges(d, x, at))
    return {"inputs": x, "min": low, "max": high, "num_bits": d.pick(2, 5, 8, 16), "narrow_range": d.chance()}


case("FakeQuantWithMinMaxArgs")(lambda d: fake(d, may_be_blank=False, convert=float))
case("FakeQuantWithMinMaxVars")(fake)
case("FakeQuantWithMinMaxVarsPerChannel")(lambda d: fake(d, 1))

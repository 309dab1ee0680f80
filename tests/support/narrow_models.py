"""ONNX models whose weights arrive narrow. Each function adds one to a Graph, and returns its output.

Their weights are large enough to be held as narrow matrices, and their sizes fill no segment, panel or tile.
"""

from functools import partial

import ml_dtypes
import numpy as np

DEPTH, COLUMNS = 840, 250  # two passes, of four segments in all
WINDOW = {"pads": [1, 1, 1, 1]}


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _integers(rng, dtype, *shape, spread=1):
    """They span the middle `spread` of their dtype."""
    info = ml_dtypes.iinfo(dtype)
    middle, reach = (info.min + info.max + 1) // 2, int((info.max - info.min + 1) * spread) // 2
    return rng.integers(middle - reach, middle + max(reach, 1), shape).astype(dtype)


def _scales(rng, size, *shape):
    return np.float32(rng.uniform(size / 2, size, shape))


def _rows(g, rng, depth=DEPTH, dtype=np.float32):
    return g.input(_normal(rng, 2, 7, depth).astype(dtype), ["batch", "length", depth])


def _image(g, rng, channels, dtype=np.float32):
    return g.input(_normal(rng, 2, channels, 9, 11).astype(dtype), ["batch", channels, 9, 11])


def _grid(step, dtype, zero=3):
    return np.float32(step), np.array(zero + (128 if dtype == "u1" else 0), dtype)


def _requantised(g, x, *grid):
    return g.DequantizeLinear(g.QuantizeLinear(x, *grid), *grid)


def dynamic(g, rng, dtype, per_column=False, spread=1, zero=0, depth=DEPTH):
    each = (COLUMNS,) * per_column
    w = _integers(rng, dtype, depth, COLUMNS, spread=spread)
    zeros = np.asarray(zero + rng.integers(0, 9, each) * per_column, dtype)
    levels, step, zero = g.DynamicQuantizeLinear(_rows(g, rng, depth), outputs=3)
    sums = g.Cast(g.MatMulInteger(levels, w, zero, zeros), to=1)
    return g.Add(g.Mul(sums, g.Mul(step, _scales(rng, 1e-3, *each))), _normal(rng, COLUMNS))


def dynamic_fused(g, rng):
    w, scales = _integers(rng, "i1", DEPTH, COLUMNS, spread=0.5), _scales(rng, 1e-3, COLUMNS)
    return g["com.microsoft::DynamicQuantizeMatMul"](_rows(g, rng), w, scales, None, _normal(rng, COLUMNS))


def dynamic_convolution(g, rng):
    levels, step, zero = g.DynamicQuantizeLinear(_image(g, rng, 100), outputs=3)
    sums = g.ConvInteger(levels, _integers(rng, "u1", 80, 100, 3, 3), zero, np.uint8(128), **WINDOW)
    return g.Mul(g.Cast(sums, to=1), g.Mul(step, np.float32(1e-3)))


def quantised_table(g, rng):
    ids = g.input(rng.integers(-900, 900, (2, 7)), "open")
    return g.DequantizeLinear(g.Gather(_integers(rng, "u1", 900, 250), ids), *_grid(0.01, "u1"))


def qdq_block(g, rng, dtype):
    """A residual block, whose convolutions requantise before and after the sum."""

    def convolved(x, *shape, **window):
        scales = _scales(rng, 0.015 * np.prod(shape[1:]) ** -0.5, shape[0])
        w = g.DequantizeLinear(_integers(rng, "i1", *shape, spread=0.5), scales, np.zeros(shape[0], "i1"), axis=0)
        return g.Conv(x, w, _normal(rng, shape[0]) / 4, **window)

    x = _requantised(g, _image(g, rng, 144), *_grid(0.03, dtype))
    y = _requantised(g, g.Relu(convolved(x, 112, 144, 3, 3, **WINDOW)), *_grid(0.01, dtype, -128))
    y = _requantised(g, convolved(y, 144, 112, 1, 1), *_grid(0.01, dtype))
    return _requantised(g, g.Relu(g.Add(y, x)), *_grid(0.02, dtype, -128))


def qdq_gemm(g, rng):
    x = _requantised(g, g.input(_normal(rng, 7, DEPTH), ["batch", DEPTH]), *_grid(0.03, "u1"))
    w = g.DequantizeLinear(_integers(rng, "u1", COLUMNS, DEPTH), *_grid(1e-3, "u1"))
    return g.Gemm(x, w, _normal(rng, COLUMNS), transB=1)


def weights_only(g, rng, dtype, block=0, zero_spread=0, meets_integers=False):
    each = (-(-DEPTH // block), COLUMNS) if block else (COLUMNS,)
    terms = _scales(rng, 0.01, *each), _integers(rng, dtype, *each, spread=zero_spread)
    w = g.DequantizeLinear(_integers(rng, dtype, DEPTH, COLUMNS), *terms, axis=0 if block else 1, block_size=block)
    x = _rows(g, rng)
    return g.MatMul(_requantised(g, x, *_grid(0.03, "u1")) if meets_integers else x, w)


def q_linear_convolution(g, rng, channels, **window):
    x = g.QuantizeLinear(_image(g, rng, channels * window.get("group", 1)), *_grid(0.03, "u1"))
    w = _integers(rng, "i1", 160, channels, 3, 3, spread=0.5), _scales(rng, 1e-3, 160), np.zeros(160, "i1")
    y = g.QLinearConv(x, *_grid(0.03, "u1"), *w, *_grid(0.02, "u1"), _integers(rng, "i1", 160).astype("i4"), **window)
    return g.DequantizeLinear(y, *_grid(0.02, "u1"))


def q_linear_mat_mul(g, rng):
    x = g.QuantizeLinear(_rows(g, rng), *_grid(0.03, "i1"))
    w = _integers(rng, "i1", DEPTH, COLUMNS, spread=0.5), *_grid(1e-3, "i1", 0)
    return g.DequantizeLinear(g.QLinearMatMul(x, *_grid(0.03, "i1"), *w, *_grid(0.03, "i1")), *_grid(0.03, "i1"))


def q_gemm(g, rng):
    x = g.QuantizeLinear(g.input(_normal(rng, 7, DEPTH), ["batch", DEPTH]), *_grid(0.03, "u1"))
    w = _integers(rng, "i1", COLUMNS, DEPTH, spread=0.5), _scales(rng, 1e-3, COLUMNS), np.zeros(COLUMNS, "i1")
    return g["com.microsoft::QGemm"](x, *_grid(0.03, "u1"), *w, transB=1)


def n_bits(g, rng, bits, block, depth=1024, has_zeros=False, dtype=np.float32):
    blocks = -(-depth // block)
    w, scales = _integers(rng, "u1", COLUMNS, blocks, block * bits // 8), _scales(rng, 0.01, COLUMNS * blocks)
    zeros = _integers(rng, "u1", COLUMNS * -(-blocks * bits // 8), spread=0.9) if has_zeros else None
    sizes = {"K": depth, "N": COLUMNS, "bits": bits, "block_size": block}
    return g["com.microsoft::MatMulNBits"](_rows(g, rng, depth, dtype), w, scales.astype(dtype), zeros, **sizes)


def halves(g, rng, dtype):
    """A table and a dense layer, each cast to float32."""
    table, w = (_normal(rng, *shape).astype(dtype) for shape in ((300, DEPTH + 1), (DEPTH + 1, COLUMNS)))
    rows = g.Gather(g.Cast(table, to=1), g.input(rng.integers(-300, 300, (2, 7)), "open"))
    return g.MatMul(rows, g.Cast(w, to=1))


def all_in_float16(g, rng):
    filters, w, table = (np.float16(_normal(rng, *shape) / 30) for shape in ((130, 40, 3, 3), (900, 130), (300, 900)))
    pooled = g.Flatten(g.GlobalMaxPool(g.Conv(_image(g, rng, 40, np.float16), filters, **WINDOW)))
    return g.Add(g.Gemm(pooled, w, transB=1), g.Gather(table, g.input([5, -1], "open")))


MODELS = {
    "dynamic": partial(dynamic, dtype="i1", spread=0.5),
    "dynamic by column": partial(dynamic, dtype="u1", per_column=True, spread=0.5, zero=120),
    "dynamic off centre": partial(dynamic, dtype="u1", zero=99),
    "dynamic off centre and odd": partial(dynamic, dtype="u1", zero=99, depth=401),
    "dynamic fused": dynamic_fused,
    "dynamic convolution": dynamic_convolution,
    "quantised table": quantised_table,
    "QDQ uint8": partial(qdq_block, dtype="u1"),
    "QDQ int8": partial(qdq_block, dtype="i1"),
    "QDQ Gemm": qdq_gemm,
    "int8 weights": partial(weights_only, dtype="i1"),
    "int8 blocks": partial(weights_only, dtype="u1", block=64),
    "int8 blocks with zeros": partial(weights_only, dtype="i1", block=64, zero_spread=0.5),
    "QDQ in blocks": partial(weights_only, dtype="i1", block=64, meets_integers=True),
    "QDQ in blocks with zeros": partial(weights_only, dtype="u1", block=64, zero_spread=0.5, meets_integers=True),
    "int4 blocks": partial(weights_only, dtype=ml_dtypes.int4, block=64),
    "QLinearConv": partial(q_linear_convolution, channels=150, strides=[2, 1], dilations=[1, 2], **WINDOW),
    "QLinearConv in groups": partial(q_linear_convolution, channels=130, group=2),
    "QLinearMatMul": q_linear_mat_mul,
    "QGemm": q_gemm,
    "4 bits": partial(n_bits, bits=4, block=32),
    "4 bits with zeros": partial(n_bits, bits=4, block=256, has_zeros=True),
    "4 bits ragged": partial(n_bits, bits=4, block=128, depth=1000, has_zeros=True),
    "4 bits in float16": partial(n_bits, bits=4, block=64, dtype=np.float16),
    "2 bits": partial(n_bits, bits=2, block=64),
    "8 bits": partial(n_bits, bits=8, block=64),
    "8 bits with zeros": partial(n_bits, bits=8, block=64, has_zeros=True),
    "float16 weights": partial(halves, dtype=np.float16),
    "bfloat16 weights": partial(halves, dtype=ml_dtypes.bfloat16),
    "all in float16": all_in_float16,
}
# The step of each result that is requantised.
STEPS = {"QDQ uint8": 0.02, "QDQ int8": 0.02, "QLinearConv": 0.02, "QLinearConv in groups": 0.02, "QLinearMatMul": 0.03}

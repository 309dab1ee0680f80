"""Ops that gather, scatter, rank and group elements, and the diagonals of matrices."""

import numpy as np

from tests.support.cases import FLOATS, INTEGERS, TESTED_ELSEWHERE, case
from tests.support.cases.tensors import (
    ANY,
    COMPLEX,
    NUMBERS,
    ORDERED,
    WIDE,
    axis,
    indices,
    shape,
    strided,
    tensor,
    unary,
)

TESTED_ELSEWHERE |= {f"Segment{name}V2" for name in ("Sum", "Prod", "Min", "Max")}  # only XLA has kernels for these
TESTED_ELSEWHERE.add("TopK")  # which TensorFlow no longer runs

PLAIN = (*WIDE, *INTEGERS)

unary("Where", "condition", ("?", "?", "f4", "i4", "c8"), 1)
case("Gather")(lambda d: {"params": tensor(d, [4, *shape(d, 0, 2)], ANY), "indices": indices(d, 4, shape(d))})
case("InvertPermutation")(lambda d: {"x": d.rng.permutation(d.pick(0, 1, 40)).astype(d.pick(*INTEGERS))})
case("UnravelIndex")(lambda d: {"indices": indices(d, 24, d.shape(0, 1), ["i4"]), "dims": d.pick([24], [2, 3, 4])})


@case("GatherV2")
def _(d):
    params = tensor(d, d.shape(1), ANY)
    at = axis(d, params.ndim)
    batch = int(d.rng.integers(at % params.ndim + 1))
    picked = indices(d, params.shape[at], [*params.shape[:batch], *shape(d, 0, 2)])
    from_end = picked.ndim > batch and d.chance(0.3)
    return {"params": params, "indices": picked, "axis": at, "batch_dims": batch - from_end * picked.ndim}


def points(d, x, least=1):
    """Indices into the leading axes of `x`, some out of range if the policy is to ignore those."""
    sizes, policy = x.shape[: d.rng.integers(least, x.ndim + 1)], d.pick("", "ERROR", "IGNORE")
    margin = int(policy == "IGNORE")
    found = d.rng.integers(-margin, np.int64(sizes) + margin, (*shape(d, least, 2), len(sizes)))
    return {"indices": found.astype(d.pick(*INTEGERS)), "bad_indices_policy": policy}


case("GatherNd")(lambda d: {"params": (x := tensor(d, d.shape(1), ANY)), **points(d, x, 0)})


def scattered(d, x):
    arguments = points(d, x)
    *batch, depth = arguments["indices"].shape
    return {"updates": tensor(d, (*batch, *x.shape[depth:]), x.dtype, odd=True), **arguments}


def tensor_scatter(names, key, dtypes):
    case(names)(lambda d: {key: (x := tensor(d, d.shape(1), dtypes, odd=True)), **scattered(d, x)})


tensor_scatter("TensorScatterUpdate", "tensor", ANY)
tensor_scatter("TensorScatterAdd TensorScatterSub", "tensor", NUMBERS)
tensor_scatter("TensorScatterMin TensorScatterMax", "tensor", ORDERED)
tensor_scatter("ScatterNdNonAliasingAdd", "input", PLAIN)


@case("ScatterNd")
def _(d):
    x = tensor(d, d.shape(1), ANY)
    arguments = scattered(d, x)
    return {"shape": np.array(x.shape, arguments["indices"].dtype), **arguments}


@case("InplaceUpdate InplaceAdd InplaceSub")
def _(d):
    x, count = tensor(d, d.shape(1), PLAIN), d.size(5)
    return {"x": x, "i": np.int32(d.rng.integers(-7, 7, count)), "v": tensor(d, (count, *x.shape[1:]), x.dtype)}


@case("TensorStridedSliceUpdate")
def _(d):
    import tensorflow as tf

    x, bounds = tensor(d, (3, 4, 5, 3), ANY), strided(d)
    part = tf.raw_ops.StridedSlice(input=x, **bounds).shape[d.pick(0, 0, 1) :]
    return {"input": x, "value": tensor(d, tuple(part), x.dtype), **bounds}


@case("XlaDynamicSlice XlaDynamicUpdateSlice XlaOptimizationBarrier")
def _(d):
    from tensorflow.compiler.tf2xla.python import xla

    x, starts, sizes = tensor(d, (4, 5), PLAIN), d.rng.integers(-2, 6, 2), np.int64([d.size(4), d.size(5)])
    updated = xla.dynamic_update_slice(x, tensor(d, sizes, x.dtype), starts)
    return xla.optimization_barrier(updated, xla.dynamic_slice(x, starts, sizes))


@case("OneHot")
def _(d):
    picked, on = d.rng.integers(-1, 5, shape(d, 0, 3)), tensor(d, (), ANY)
    return {
        "indices": np.asarray(picked).astype(d.pick("u1", *INTEGERS)),
        "depth": d.pick(0, 1, 4, 4),
        "on_value": on,
        "off_value": tensor(d, (), on.dtype),
        "axis": int(d.rng.integers(-1, np.ndim(picked) + 1)),
    }


@case("Select")
def _(d):
    x = tensor(d, shape(d), ANY)
    return {"condition": d.array(*x.shape[: d.pick(0, 1, 4)], dtype="?"), "x": x, "y": tensor(d, x.shape, x.dtype)}


@case("SelectV2")
def _(d):
    x = tensor(d, d.pick((), (3, 1)), ANY)
    return {"condition": d.array(*shape(d, 0, 1), dtype="?"), "t": x, "e": tensor(d, (), x.dtype)}


@case("ReverseSequence")
def _(d):
    x = tensor(d, d.shape(2), (*NUMBERS, "?"))
    batch, sequence = map(int, d.rng.permutation(x.ndim)[:2])
    lengths = indices(d, x.shape[sequence] + 1, x.shape[batch])
    return {"input": x, "seq_lengths": lengths, "seq_dim": sequence, "batch_dim": batch}


@case("DynamicPartition")
def _(d):
    x, count = tensor(d, shape(d), ANY), d.size(5)
    return {"data": x, "partitions": indices(d, count, x.shape[: d.pick(0, 1, 2)], ["i4"]), "num_partitions": count}


def stitch(d, ids):
    row, dtype = d.shape(0, 2), d.pick(*ANY)
    return {"indices": ids, "data": [tensor(d, (*each.shape, *row), dtype) for each in ids]}


def dealt(d):
    order = d.rng.permutation(9).astype("i4")
    return [order[0], order[1:7].reshape(2, 3), order[:0], order[7:]]


case("DynamicStitch")(lambda d: stitch(d, [*dealt(d), indices(d, 9, 4, ["i4"])]))
case("ParallelDynamicStitch")(lambda d: stitch(d, dealt(d)))


def ranked(d):
    x = tensor(d, (*shape(d, 0, 2), d.pick(1, 6, 9, 130, 700)), (*ORDERED, "f4", "f4"), d.chance())
    return {"input": x, "k": d.pick(0, 1, x.shape[-1], *[d.size(x.shape[-1])] * 3), "sorted": d.chance()}


case("TopKV2")(lambda d: ranked(d) | {"index_type": d.pick("int32", "int64")})


@case("InTopK InTopKV2")
def _(d):
    predictions = np.round(d.array(9, 5))
    predictions[0, 0] = d.pick(0, np.nan, np.inf)
    return {"predictions": predictions, "targets": np.int32(d.rng.integers(-1, 6, 9)), "k": d.size(5)}


@case("NthElement")
def _(d):
    x = tensor(d, [*shape(d, 0, 2), d.pick(d.size(), 300)], ORDERED, d.chance())
    return {"input": x, "n": int(d.rng.integers(x.shape[-1])), "reverse": d.chance()}


@case("LowerBound UpperBound")
def _(d):
    x = np.sort(tensor(d, (d.size(3), d.size(33)), (*FLOATS, *INTEGERS)))
    values = tensor(d, (len(x), d.size(9)), x.dtype, odd=True)
    return {"sorted_inputs": x, "values": values, "out_type": d.pick("int32", "int64")}


case("Bucketize")(
    lambda d: {"input": tensor(d, shape(d), PLAIN, odd=True), "boundaries": sorted([0.0, *map(float, d.array(4))])}
)


def repetitive(d, shape, dtypes=(*PLAIN, "?", object)):
    x = tensor(d, shape, dtypes, odd=True)
    return np.round(x) if x.dtype.kind == "f" else x


@case("Unique UniqueWithCounts")
def _(d):
    return {"x": repetitive(d, [d.pick(0, 1, 20, 300)]), "out_idx": d.pick("int32", "int64")}


@case("UniqueV2 UniqueWithCountsV2")
def _(d):
    x = repetitive(d, d.pick([20], [20, 2], [1, 20, 2]), ("i4", "?", "f4", object))
    return {"x": x, "axis": np.int32([] if x.ndim == 1 and d.chance() else [axis(d, x.ndim)])}


@case("ListDiff")
def _(d):
    x = repetitive(d, [d.pick(0, 20, 300)], (*PLAIN, object))
    return {"x": x, "y": repetitive(d, [d.pick(0, 3, 3)], x.dtype), "out_idx": d.pick("int32", "int64")}


def segments(d, dtypes, odd=False):
    data = tensor(d, [d.pick(0, 1, 9, 9), *shape(d, 0, 2)], dtypes, odd)
    return {"data": data, "segment_ids": np.sort(indices(d, 6, len(data)))}


def unsorted(d, dtypes, odd=False):
    data = tensor(d, shape(d, 1, 3), dtypes, odd)
    return {"data": data, "segment_ids": indices(d, 6, data.shape[: d.pick(1, 2)]) - 1, "num_segments": d.pick(5, 7)}


def lookups(d):
    count = d.pick(0, 1, 9, 30)
    data = tensor(d, [7, *d.shape(0, 2)], WIDE)
    return {"data": data, "indices": indices(d, 7, count), "segment_ids": np.sort(indices(d, 6, count))}


case("SegmentSum SegmentProd SegmentMean")(lambda d: segments(d, PLAIN + COMPLEX))
case("SegmentMin SegmentMax")(lambda d: segments(d, ORDERED, odd=True))
case("UnsortedSegmentSum UnsortedSegmentProd")(lambda d: unsorted(d, PLAIN + COMPLEX))
case("UnsortedSegmentMin UnsortedSegmentMax")(lambda d: unsorted(d, ORDERED, odd=True))
case("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN")(lookups)
case("SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments")(
    lambda d: lookups(d) | {"num_segments": d.pick(6, 9)}
)


def counted(d, key, rank):
    values = indices(d, 9, shape(d, 1, rank), ["i4"])
    return {key: values, "size": d.pick(0, 4, 12), "weights": tensor(d, d.pick([0], values.shape), PLAIN)}


case("Bincount")(lambda d: counted(d, "arr", 3))
case("DenseBincount")(lambda d: counted(d, "input", 2) | {"binary_output": d.chance(0.3)})
case("HistogramFixedWidth")(
    lambda d: {
        "values": (x := tensor(d, shape(d), PLAIN)),
        "value_range": np.array([-d.size(4), d.size(4)], x.dtype),
        "nbins": d.size(9),
    }
)

DIAGONAL = (*NUMBERS, "?")

case("Diag")(lambda d: {"diagonal": tensor(d, shape(d, 1, 2), PLAIN + COMPLEX)})
case("DiagPart")(lambda d: {"input": tensor(d, shape(d, 1, 2) * 2, PLAIN + COMPLEX)})
unary("MatrixDiag", "diagonal", DIAGONAL, 1)
unary("MatrixDiagPart", "input", DIAGONAL, 2)
case("MatrixSetDiag")(
    lambda d: {
        "input": (x := tensor(d, shape(d, 2), DIAGONAL)),
        "diagonal": tensor(d, (*x.shape[:-2], min(x.shape[-2:])), x.dtype),
    }
)
case("MatrixBandPart")(
    lambda d: {"input": tensor(d, (2, 4, 5), DIAGONAL), "num_lower": d.pick(-1, 0, 2), "num_upper": d.pick(-1, 0, 2)}
)


def band(d):
    """Return matrices, a range of their diagonals, and new values for those."""
    x = tensor(d, d.shape(2), DIAGONAL)
    height, width = x.shape[-2:]
    low, high = sorted(map(int, d.rng.integers(1 - height, width, 2)))
    packed = [*[high - low + 1] * (low < high), min(height + min(high, 0), width - max(low, 0))]
    return x, low if low == high and d.chance() else [low, high], tensor(d, (*x.shape[:-2], *packed), x.dtype)


def diag(d):
    x, k, diagonal = band(d)
    rows, columns = d.pick(x.shape[-2:], (-1, -1), (x.shape[-2], -1), (-1, x.shape[-1]))
    return {"diagonal": diagonal, "k": k, "num_rows": rows, "num_cols": columns, "padding_value": x.flat[0]}


def diag_part(d):
    x, k, diagonal = band(d)
    return {"input": x, "k": k, "padding_value": diagonal.flat[0]}


def versions(name, make):
    case(f"{name}V2")(make)
    case(f"{name}V3")(lambda d: make(d) | {"align": d.pick("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")})


versions("MatrixDiag", diag)
versions("MatrixDiagPart", diag_part)
versions("MatrixSetDiag", lambda d: dict(zip(("input", "k", "diagonal"), band(d), strict=True)))

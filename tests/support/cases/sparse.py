"""Sparse tensors, sets, crosses and counts, and what holds them as strings or variants."""

import numpy as np

from tests.support.cases import case
from tests.support.cases.tensors import ANY, WIDE, axis, tensor
from tests.support.cases.text import ragged, splits, strings, tf

SUMMED = ("f4", "f4", "f8", "i4", "i8")
MOVED = (*SUMMED, "?", object)


def sparse(d, shape, dtypes=SUMMED, shuffled=False):
    indices = np.argwhere(d.rng.random(shape) < d.pick(0, 0.3, 0.3, 0.7))
    values = tensor(d, [len(indices)], dtypes)
    values = tf().constant(values, "string" if values.dtype.hasobject else None)
    return d.rng.permutation(indices) if shuffled else indices, values, np.int64(shape)


def named(prefix, parts):
    return dict(zip((f"{prefix}indices", f"{prefix}values", f"{prefix}shape"), parts, strict=True))


def dtype_of(parts):
    return object if parts[1].dtype == "string" else parts[1].dtype.as_numpy_dtype


case("SparseReorder")(lambda d: named("input_", sparse(d, d.shape(1, 3), MOVED, shuffled=True)))
case("SparseSoftmax")(lambda d: named("sp_", sparse(d, d.shape(2, 4), WIDE, d.chance())))
case("SerializeSparse")(lambda d: named("sparse_", sparse(d, d.shape(1, 3), MOVED)))
case("SerializeManySparse")(lambda d: named("sparse_", sparse(d, d.shape(2, 3), MOVED)))


@case("SparseConcat")
def _(d):
    dtype, along = d.pick(*MOVED), axis(d, 3)
    parts = [sparse(d, [d.size(4) if at == along % 3 else 3 for at in range(3)], dtype) for _ in range(d.pick(2, 3))]
    return {**dict(zip(("indices", "values", "shapes"), zip(*parts, strict=True), strict=True)), "concat_dim": along}


@case("SparseSlice")
def _(d):
    shape = d.shape(1, 3)
    start, size = d.rng.integers(0, 3, len(shape)), d.rng.integers(0, 6, len(shape))
    return {**named("", sparse(d, shape, MOVED, d.chance())), "start": start, "size": size}


case("SparseSplit")(
    lambda d: {**named("", sparse(d, [4, 7, 5], MOVED)), "split_dim": axis(d, 3), "num_split": d.size(4)}
)


def pair(d):
    a = sparse(d, shape := d.shape(1, 3))
    return {**named("a_", a), **named("b_", sparse(d, shape, dtype_of(a)))}


case("SparseSparseMaximum SparseSparseMinimum")(pair)
case("SparseAdd")(lambda d: {**(both := pair(d)), "thresh": tf().cast(d.pick(0, 3), both["a_values"].dtype)})
case("SparseTensorDenseAdd")(
    lambda d: {**named("a_", a := sparse(d, d.shape(1, 3))), "b": tensor(d, a[2].tolist(), dtype_of(a))}
)


@case("SparseDenseCwiseAdd SparseDenseCwiseMul SparseDenseCwiseDiv")
def _(d):
    a = sparse(d, shape := d.shape(1, 3))
    dense = tensor(d, [d.pick(size, size, 1) for size in shape][d.pick(0, 0, 1) :], dtype_of(a))
    return {**named("sp_", a), "dense": np.where(dense == 0, dense.dtype.type(1), dense)}


@case("SparseReduceSum SparseReduceMax SparseReduceSumSparse SparseReduceMaxSparse")
def _(d):
    a, axes = sparse(d, shape := d.shape(2, 4), shuffled=d.chance()), d.axes(len(shape) - 1) % (len(shape) - 1)
    return {**named("input_", a), "reduction_axes": d.pick(axes, axes, [-1]), "keep_dims": d.chance()}


@case("SparseTensorDenseMatMul")
def _(d):
    (rows, inner, columns), flip_a, flip_b = d.shape(3, 3), d.chance(), d.chance(0.3)
    a = sparse(d, [rows, inner][:: -1 if flip_a else 1], ("f4", "f4", "f8", "c8", "i4"), shuffled=True)
    b = tensor(d, [inner, columns][:: -1 if flip_b else 1], dtype_of(a))
    return {**named("a_", a), "b": b, "adjoint_a": flip_a, "adjoint_b": flip_b}


case("SparseMatMul")(
    lambda d: {
        "a": d.array(3, 3),
        "b": d.array(3, 3),
        **{f"transpose_{x}": d.chance() for x in "ab"},
        "a_is_sparse": True,
    }
)


@case("RaggedFillEmptyRows")
def _(d):
    rows = np.sort(d.rng.integers(0, 5, d.pick(0, 3, 9)))
    return {"value_rowids": rows, "values": d.array(len(rows)), "nrows": 6, "default_value": d.array()}


def sets(d, *kinds):
    batch, dtype, made = d.shape(1, 2), d.pick("i1", "i4", "i8", object), {}
    for number, kind in enumerate(kinds, 1):
        shape = [*batch, d.size(6)]
        made |= (
            {f"set{number}": tensor(d, shape, dtype)}
            if kind == "dense"
            else named(f"set{number}_", sparse(d, shape, dtype))
        )
    return {**made, "set_operation": d.pick("a-b", "b-a", "intersection", "union")}


case("DenseToDenseSetOperation")(lambda d: sets(d, "dense", "dense"))
case("DenseToSparseSetOperation")(lambda d: sets(d, "dense", "sparse"))
case("SparseToSparseSetOperation")(lambda d: sets(d, "sparse", "sparse"))
case("SetSize")(lambda d: named("set_", sparse(d, d.shape(2, 3), ("i4", object))))


def features(d, dense_types=("i8", object)):
    parts = [sparse(d, [4, d.size(3)], ("i8", object)) for _ in range(d.pick(0, 1, 2))]
    dense = [tensor(d, [4, d.size(3)], dense_types) for _ in range(d.size(2))]
    return {
        **{key: [each[at] for each in parts] for at, key in enumerate(("indices", "values", "shapes"))},
        "dense_inputs": dense,
    }


case("SparseCrossV2")(lambda d: {**features(d), "sep": d.pick("", "+")})


@case("SparseCrossHashed")
def _(d):
    strong = d.chance()
    made = features(d, object) if strong else features(d)  # TensorFlow crashes on a strong hash of dense numbers
    return {**made, "num_buckets": d.pick(0, 11), "strong_hash": strong, "salt": [-5, 2**40]}


@case("RaggedCross")
def _(d):
    made, bounds = features(d), splits(d, 4, d.pick("i4", "i8"))
    inputs = [tf().RaggedTensor.from_row_splits(strings(d, [bounds[-1]]), bounds), *made["dense_inputs"]]
    inputs += map(tf().SparseTensor, made["indices"], made["values"], made["shapes"])
    inputs = [inputs[at] for at in d.rng.permutation(len(inputs))]
    crossed = tf().ragged.cross(inputs) if d.chance() else tf().ragged.cross_hashed(inputs, d.pick(0, 11))
    return crossed.values, crossed.row_splits


def weighted(d, values):
    binary = d.chance(0.3)
    weights = d.array(*values.shape) if d.chance() and not binary else np.float32([])
    return {"values": values, "weights": weights, "binary_output": binary}


def limits(d):
    return {"minlength": d.pick(-1, 9), "maxlength": d.pick(-1, -1, 3, 12)}


def sparse_ids(d):
    indices, _, shape = sparse(d, d.shape(1, 2))
    return {"indices": indices, "dense_shape": shape, **weighted(d, d.rng.integers(0, 5, len(indices)))}


case("SparseBincount")(lambda d: {**sparse_ids(d), "size": np.int64(d.pick(3, 6))})
case("SparseCountSparseOutput")(lambda d: {**sparse_ids(d), **limits(d)})
case("DenseCountSparseOutput")(lambda d: {**weighted(d, d.rng.integers(0, 5, d.shape(1, 2))), **limits(d)})
case("RaggedCountSparseOutput")(
    lambda d: {"splits": (bounds := splits(d, 4)), **weighted(d, d.rng.integers(0, 5, bounds[-1])), **limits(d)}
)

case("SerializeTensor")(lambda d: {"tensor": tensor(d, d.shape(0, 3), ANY)})
case("ParseTensor")(
    lambda d: tf().io.parse_tensor(tf().io.serialize_tensor(x := tf().constant(tensor(d, d.shape(0, 3), ANY))), x.dtype)
)


@case("DeserializeManySparse")
def _(d):
    dtype = d.pick(*MOVED)
    parts = [sparse(d, d.shape(2, 2), dtype) for _ in range(d.size(3))]
    rows = [tf().io.serialize_sparse(tf().SparseTensor(*each)) for each in parts]
    return {"serialized_sparse": tf().stack(rows), "dtype": parts[0][1].dtype}


@case("DeserializeSparse")
def _(d):
    whole = tf().SparseTensor(*sparse(d, [4, *d.shape(1, 2)], MOVED))
    rows = tf().io.serialize_many_sparse(whole, d.pick("string", "variant"))
    return {"serialized_sparse": d.pick(rows, rows[1], tf().reshape(rows, [2, 2, 3])), "dtype": whole.dtype}


@case("RaggedTensorToVariant RaggedTensorFromVariant")
def _(d):
    (nested, flat), batched = ragged(d, 4), d.chance(0.8)
    nested = [each.astype(np.int64) for each in nested]
    encoded = tf().raw_ops.RaggedTensorToVariant(rt_nested_splits=nested, rt_dense_values=flat, batched_input=batched)
    encoded = tf().reshape(encoded, [2, 2]) if batched and d.chance() else encoded
    rank = len(nested) - batched
    return tf().raw_ops.RaggedTensorFromVariant(
        encoded_ragged=encoded,
        input_ragged_rank=d.pick(rank, -1),
        output_ragged_rank=rank + len(encoded.shape),
        Tvalues=flat.dtype,
    )

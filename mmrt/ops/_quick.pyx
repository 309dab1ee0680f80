# cython: boundscheck=False, wraparound=False
"""Quick kernels: the common case of ops whose definitions, in Python, take far longer to start than to do their work.

A model over tf.Example runs some thirty such ops for each feature, on a few integers each. A quick kernel never reports
a mistake. For any input but the plainest it returns None, and the op's definition gives the answer or the error.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport INT32_MAX, int8_t, int16_t, int32_t, int64_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from mmrt._arrays cimport byte_size
from mmrt.ops._vectors cimport copy_items, new_matrix, new_vector, string_at

import os
from functools import partial

import numpy as np

cnp.import_array()

ctypedef cnp.ndarray ndarray

cdef enum:
    MOST_AXES = 8


@cython.final
cdef class Quick:
    """A kernel that makes an `attempt` before it calls the `definition`."""

    cdef readonly object attempt, definition

    def __cinit__(self, attempt, definition):
        self.attempt, self.definition = attempt, definition

    def __call__(self, *inputs):
        for item in inputs:
            if not cnp.PyArray_CheckExact(item) or not cnp.PyArray_ISBEHAVED_RO(<ndarray>item):
                return self.definition(*inputs)
        try:
            result = self.attempt(*inputs)
        except (ValueError, TypeError, IndexError, OverflowError):  # NumPy's own checks
            result = None
        return self.definition(*inputs) if result is None else result


cdef inline bint is_index(ndarray x) noexcept:
    return x.descr.type_num == cnp.NPY_INT32 or x.descr.type_num == cnp.NPY_INT64


cdef inline int64_t index_at(ndarray x, Py_ssize_t position) noexcept:
    """Read an element of a vector or a scalar of int32 or int64, whatever its stride."""
    cdef char* at = x.data + (position * x.strides[0] if x.ndim else 0)
    return (<int32_t*>at)[0] if x.descr.type_num == cnp.NPY_INT32 else (<int64_t*>at)[0]


cdef inline int read_sizes(ndarray x, int64_t* sizes) noexcept:
    """Read a few integers, such as a shape. Return how many there are, or -1 for any other tensor."""
    if x.ndim > 1 or not is_index(x) or cnp.PyArray_SIZE(x) > MOST_AXES:
        return -1
    cdef int position, count = cnp.PyArray_SIZE(x)
    for position in range(count):
        sizes[position] = index_at(x, position)
    return count


cdef inline ndarray plain(ndarray x):
    return cnp.PyArray_GETCONTIGUOUS(x)


cdef inline ndarray new_array(int rank, const int64_t* sizes, ndarray like):
    """Return an array, of a dtype that is NumPy's own, whose items are all still to be set."""
    if not (cnp.PyArray_ISNUMBER(like) or cnp.PyArray_ISOBJECT(like)):
        raise TypeError
    return cnp.PyArray_SimpleNew(rank, <cnp.npy_intp*>sizes, like.descr.type_num)


cdef inline ndarray new_rows(int64_t count, ndarray like):
    """Return an array with `count` rows, each like one of `like`."""
    cdef int64_t[MOST_AXES] sizes
    cdef int axis
    if not 0 < like.ndim <= MOST_AXES:
        raise ValueError
    for axis in range(like.ndim):
        sizes[axis] = like.shape[axis] if axis else count
    return new_array(like.ndim, sizes, like)


cdef inline Py_ssize_t row_size(ndarray x) noexcept:
    return cnp.PyArray_MultiplyList(x.shape + 1, x.ndim - 1)


include "quick/dense.pxi"
include "quick/halves.pxi"
include "quick/narrow.pxi"
include "quick/sparse.pxi"

# Each op's attempt, and the attributes that it takes before the inputs, with their defaults.
cdef dict ATTEMPTS = {
    "Cast": (cast, {"DstT": None}),
    "ConcatV2": (concat, {}),
    "Equal": (equal_strings, {}),
    "GatherV2": (gather, {"batch_dims": 0}),
    "OneHot": (one_hot, {"axis": -1}),
    "Pack": (pack_scalars, {"axis": 0}),
    "Prod": (product, {"keep_dims": False}),
    "Range": (integer_range, {}),
    "Reshape": (reshape, {}),
    "ResourceGather": (gather, {"batch_dims": 0}),
    "SegmentSum": (segment_sum, {}),
    "Slice": (slice_, {}),
    "SparseFillEmptyRows": (fill_empty_rows, {}),
    "SparseReshape": (sparse_reshape, {}),
    "SparseSegmentMean": (partial(combine_segments, MEAN), {}),
    "SparseSegmentSqrtN": (partial(combine_segments, SQRT_N), {}),
    "SparseSegmentSum": (partial(combine_segments, SUM), {}),
    "SparseTensorDenseMatMul": (sparse_product, {"adjoint_a": False, "adjoint_b": False}),
    "SparseToDense": (sparse_to_dense, {}),
    "StridedSlice": (strided_slice, dict.fromkeys([f"{name}_mask" for name in SLICE_MASKS], 0)),
    "Tile": (tile_column, {}),
    "Unique": (unique, {"out_idx": np.int32}),
    "Where": (where, {}),
    "_Narrow": (narrow, {"dtype": None}),
    "_NarrowGather": (narrow_gather, {"form": None, "counts_back": False}),
    "onnx.AppendToCache": (append_to_cache, {}),
    "onnx.Gather": (gather_along, {"axis": 0}),
    "onnx.GatherElements": (gather_elements, {"axis": 0}),
    "onnx.GatherND": (gather_points, {"batch_dims": 0}),
    "onnx.Range": (integer_range, {}),
    "onnx.Slice": (slice_one_axis, {}),
    "onnx.Unsqueeze": (unsqueeze, {}),
}


def quick_attributes(str op):
    """Return the attributes that the quick kernel of an op heeds, or None if it has none or reads a variable."""
    return None if op not in ATTEMPTS or op == "ResourceGather" else ATTEMPTS[op][1].keys()


def quickened(str op, attrs, definition):
    """Return the quick kernel of a node, or its `definition` if its op has none."""
    if op not in ATTEMPTS:
        return definition
    attempt, defaults = ATTEMPTS[op]
    values = [attrs.get(key, default) for key, default in defaults.items()]
    bound = [getattr(value, "numpy", value) for value in values]
    return Quick(partial(attempt, *bound) if bound else attempt, definition)

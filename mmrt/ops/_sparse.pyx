# cython: boundscheck=False, wraparound=False
"""The loops that lay out sparse matrices: from the lengths of their rows, and for a cross of features."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from mmrt._arrays cimport multiply_overflows
from mmrt.ops._vectors cimport contiguous, new_matrix, new_vector

from mmrt.errors import InvalidArgumentError, ResourceExhaustedError

cnp.import_array()

cdef int64_t MOST_VALUES = 1LL << 56  # more than any memory holds, and far from overflowing


cdef int64_t total_of(const int64_t* lengths, Py_ssize_t count) except -1:
    cdef int64_t total = 0
    cdef Py_ssize_t row
    for row in range(count):
        if not 0 <= lengths[row] <= MOST_VALUES - total:
            raise ResourceExhaustedError("its result has too many values")
        total += lengths[row]
    return total


def sparse_rows(lengths):
    """Return the indices and the shape of a sparse matrix whose rows are filled from the left to these lengths."""
    cdef cnp.ndarray given = contiguous(lengths, cnp.NPY_INT64)
    cdef const int64_t* length = <int64_t*>given.data
    cdef int64_t row, column, longest = 0, count = cnp.PyArray_SIZE(given)
    cdef cnp.ndarray indices = new_matrix(total_of(length, count), 2, cnp.NPY_INT64)
    cdef cnp.ndarray shape = new_vector(2, cnp.NPY_INT64)
    cdef int64_t* index = <int64_t*>indices.data
    for row in range(count):
        longest = max(longest, length[row])
        for column in range(length[row]):
            index[0], index[1] = row, column
            index += 2
    (<int64_t*>shape.data)[0], (<int64_t*>shape.data)[1] = count, longest
    return indices, shape


cdef cnp.ndarray row_lengths(rows, int64_t batch):
    cdef cnp.ndarray given = contiguous(rows, cnp.NPY_INT64)
    cdef cnp.ndarray lengths = cnp.PyArray_ZEROS(1, <cnp.npy_intp*>&batch, cnp.NPY_INT64, False)
    cdef int64_t at, row, previous = 0
    for at in range(cnp.PyArray_SIZE(given)):
        row = (<int64_t*>given.data)[at]
        if not previous <= row < batch:
            raise InvalidArgumentError(f"a feature's row {row} is out of order, or is not in [0, {batch})")
        (<int64_t*>lengths.data)[row] += 1
        previous = row
    return lengths


def combinations(list rows not None, int64_t batch):
    """Combine, within each row of a batch, one value of every feature in all ways. The last feature varies fastest.

    `rows` has the row of each value of each feature. Return, for each feature, the position of its value in each
    combination; and how many combinations each row has.
    """
    cdef list features = [row_lengths(each, batch) for each in rows], picks = []
    cdef cnp.ndarray lengths, picked, counts = new_vector(batch, cnp.NPY_INT64)
    cdef int64_t* count = <int64_t*>counts.data
    cdef int64_t row, start, size, value
    for row in range(batch):
        count[row] = 1
        for lengths in features:
            if multiply_overflows(count[row], (<int64_t*>lengths.data)[row], &count[row]):
                raise ResourceExhaustedError("its result has too many values")
    cdef int64_t total = total_of(count, batch)
    cdef cnp.ndarray runs = counts.copy()  # for how many combinations in a row a value stays
    cdef int64_t* run = <int64_t*>runs.data
    cdef int64_t* pick
    for lengths in features:
        picks.append(picked := new_vector(total, cnp.NPY_INT64))
        pick, start = <int64_t*>picked.data, 0
        for row in range(batch):
            size = (<int64_t*>lengths.data)[row]
            if count[row]:
                run[row] //= size
                for value in range(count[row]):
                    pick[value] = start + value // run[row] % size
                pick += count[row]
            start += size
    return picks, counts

# Quick kernels for what a decoder in float16 does between its native steps, in each layer of each step.
# Uses no other include.

from libc.stdint cimport uint16_t, uint32_t

cdef union Float32:
    float number
    uint32_t bits

cdef enum:
    MOST_UNDER_GIL = 1 << 16  # elements
    LEAST_NORMAL_HALF = 113 << 23  # 2^-14, in the bits of a float32
    PAST_EVERY_HALF = 143 << 23  # 2^16
    INFINITE = 255 << 23
    EXPONENT_BIASES = (127 - 15) << 23
    DROPPED_BITS = 13


cdef void round_to_halves(const uint32_t* given, uint16_t* halves, Py_ssize_t count) noexcept nogil:
    """It has no branch, so the compiler makes it SIMD. A tie goes to the even neighbour."""
    cdef Py_ssize_t at
    cdef Float32 small
    cdef int32_t size, normal, special, half
    for at in range(count):
        size = small.bits = given[at] & 0x7FFFFFFF
        small.number += <float>0.5  # whose last place is that of the halves below the normal ones
        normal = (<uint32_t>size - EXPONENT_BIASES + 0xFFF + (size >> DROPPED_BITS & 1)) >> DROPPED_BITS
        special = 0x7C00 | (size > INFINITE) << 9
        half = chosen(size < LEAST_NORMAL_HALF, small.bits & 0xFFFF, chosen(size < PAST_EVERY_HALF, normal, special))
        halves[at] = half | given[at] >> 16 & 0x8000


cdef inline int32_t chosen(bint condition, int32_t then, int32_t otherwise) noexcept nogil:
    return then & -condition | otherwise & ~-condition


def narrow(cnp.dtype dtype not None, ndarray x):
    """NumPy rounds to float16 one element at a time."""
    if dtype.type_num != cnp.NPY_FLOAT16 or x.descr.type_num != cnp.NPY_FLOAT32:
        return None
    cdef ndarray given = plain(x), result = cnp.PyArray_SimpleNew(x.ndim, x.shape, cnp.NPY_FLOAT16)
    cdef Py_ssize_t count = cnp.PyArray_SIZE(x)
    if count <= MOST_UNDER_GIL:
        round_to_halves(<const uint32_t*>given.data, <uint16_t*>result.data, count)
        return result
    with nogil:
        round_to_halves(<const uint32_t*>given.data, <uint16_t*>result.data, count)
    return result


def append_to_cache(ndarray new, ndarray starts, ndarray counts, ndarray total, ndarray past):
    """Of one sequence whose past and new rows are all kept."""
    if not (is_index(starts) and is_index(counts) and is_index(total) and new.ndim == past.ndim == 4):
        return None
    if not cnp.PyArray_SIZE(starts) == cnp.PyArray_SIZE(counts) == cnp.PyArray_SIZE(total) == new.shape[0] == 1:
        return None
    if index_at(starts, 0) != past.shape[2] or index_at(counts, 0) != new.shape[2] or new.descr is not past.descr:
        return None
    if index_at(total, 0) != past.shape[2] + new.shape[2]:
        return None
    return cnp.PyArray_GETCONTIGUOUS(cnp.PyArray_Concatenate((past, new), 2))

# Making NumPy views, and telling who else can see an array.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject
from libc.stdint cimport int64_t

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* target)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type subtype, cnp.dtype dtype, int rank, cnp.npy_intp* dims, cnp.npy_intp* strides, void* data, int flags, void* obj
    )

cdef extern from * nogil:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product)


cdef inline int64_t byte_size(const int64_t* dims, int rank, int64_t itemsize) noexcept nogil:
    """Return the bytes of a shape, or -1 if a size is negative or its non-zero sizes overflow."""
    cdef int64_t total = itemsize
    cdef bint empty = False
    cdef int axis
    for axis in range(rank):
        if dims[axis] == 0:
            empty = True
        elif dims[axis] < 0 or multiply_overflows(total, dims[axis], &total):
            return -1
    return 0 if empty else total


cdef inline cnp.ndarray array_over(object owner, char* data, cnp.dtype dtype, int rank, void* dims):
    """Return a read-only, row-major view that keeps `owner` alive."""
    Py_INCREF(dtype)  # NumPy steals this reference
    cdef cnp.ndarray array = PyArray_NewFromDescr(cnp.ndarray, dtype, rank, <cnp.npy_intp*>dims, NULL, data, 0, NULL)
    cnp.set_array_base(array, owner)
    return array


cdef inline bint is_unshared(cnp.ndarray array) noexcept:
    """Say whether `array` is writable, row-major, and the only way to memory that NumPy owns."""
    cdef PyObject* base = cnp.PyArray_BASE(array)
    if not cnp.PyArray_ISCARRAY(array):
        return False
    if base == NULL:
        return cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_OWNDATA)
    return (
        references(base) == 1
        and cnp.PyArray_CheckExact(<object>base)
        and cnp.PyArray_CHKFLAGS(<cnp.ndarray>base, cnp.NPY_ARRAY_OWNDATA)
    )

# Making NumPy views, and telling who else can see an array.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* target)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type subtype, cnp.dtype dtype, int rank, cnp.npy_intp* dims, cnp.npy_intp* strides, void* data, int flags, void* obj
    )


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

# Making and filling NumPy arrays that are contiguous, and may hold strings.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, Py_XINCREF, PyObject
from libc.string cimport memcpy


cdef inline cnp.ndarray new_vector(cnp.npy_intp size, int type_number):
    """Return a vector whose items are all still to be set."""
    return cnp.PyArray_SimpleNew(1, &size, type_number)


cdef inline cnp.ndarray new_matrix(cnp.npy_intp rows, cnp.npy_intp columns, int type_number):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_SimpleNew(2, shape, type_number)


cdef inline cnp.ndarray contiguous(array, int type_number):
    """Return the array itself or a copy, aligned and of a dtype that holds its values."""
    return cnp.PyArray_FROM_OTF(array, type_number, cnp.NPY_ARRAY_IN_ARRAY)


cdef inline bytes string_at(cnp.ndarray strings, Py_ssize_t position):
    item = <object>(<PyObject**>strings.data)[position]
    if not isinstance(item, bytes):
        raise TypeError(f"a tensor of strings holds a {type(item).__name__}")
    return <bytes>item


cdef inline void set_item(cnp.ndarray objects, Py_ssize_t position, item) noexcept:
    """Set an item that was not yet set."""
    Py_INCREF(item)
    (<PyObject**>objects.data)[position] = <PyObject*>item


cdef inline void copy_items(
    cnp.ndarray to, Py_ssize_t at, cnp.ndarray source, Py_ssize_t start, Py_ssize_t count
) noexcept:
    """Copy items of the same dtype into places that were not yet set, if they are strings."""
    cdef Py_ssize_t i, size = cnp.PyArray_ITEMSIZE(to)
    if count * size == 8:  # a size that the compiler knows needs no call
        memcpy(to.data + at * size, source.data + start * size, 8)
    else:
        memcpy(to.data + at * size, source.data + start * size, count * size)
    if cnp.PyArray_TYPE(to) == cnp.NPY_OBJECT:
        for i in range(count):
            Py_XINCREF((<PyObject**>to.data)[at + i])

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t


@cython.no_gc
cdef class Allocation:
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef readonly bint immutable  # nothing in this process can change the bytes
    cdef bint writable            # exports may write
    cdef Allocation parent        # what a slice was cut from
    cdef object __weakref__
    cdef char* scribble_address(self) except? NULL


@cython.no_gc
cdef class Tensor:
    cdef char* data
    cdef readonly Allocation allocation
    cdef readonly object element_type
    cdef readonly tuple shape
    cdef readonly Py_ssize_t nbytes
    cpdef cnp.ndarray numpy(self)

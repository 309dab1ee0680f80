cimport cython
cimport numpy as cnp


@cython.no_gc
cdef class Allocation:
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef readonly bint immutable  # nothing in this process can change the bytes
    cdef bint writable            # exports may write
    cdef Allocation parent        # what a slice was cut from
    cdef public str copied        # why a root's bytes are a copy, and not the file's own
    cdef bint locked
    cdef object __weakref__
    cdef Allocation scribble(self, dict twins)


@cython.no_gc
cdef class Tensor:
    cdef char* data
    cdef readonly Allocation allocation
    cdef readonly object element_type
    cdef readonly tuple shape
    cdef readonly Py_ssize_t nbytes
    cdef readonly object quantization
    cpdef cnp.ndarray numpy(self)

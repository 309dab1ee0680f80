cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

cpdef enum:
    MAX_RANK = 32


@cython.no_gc
cdef class Allocation:
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef readonly bint immutable  # nothing in this process can change the bytes
    cdef bint writable            # exports may write
    cdef Allocation parent        # what a slice was cut from
    cdef public str copied        # why a root's bytes are a copy, and not the file's own
    cdef readonly int64_t modified  # the time of a root's file when it was opened, in nanoseconds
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
    cdef public tuple reference  # the origin of the package that gave it, and its name there
    cpdef cnp.ndarray numpy(self)


@cython.final
cdef class Guard:
    cdef readonly tuple files
    cdef dict verifiers
    cdef int enter(self) except -1
    cdef int leave(self) except -1


ctypedef void (*Task)(void* context, Py_ssize_t number, Py_ssize_t seat) noexcept nogil


@cython.final
@cython.no_gc
cdef class Team:
    cdef Py_ssize_t threads
    cdef Py_ssize_t size  # its members now, counting the caller
    cdef void** members
    cdef uint64_t is_entered
    cdef uint64_t forks   # the process's count when it was entered
    cdef bint may_start   # no thread was refused since then
    cdef Team enter(self)
    cdef void leave(self) noexcept nogil
    cdef Py_ssize_t fair_size(self) noexcept nogil
    cdef void run(self, Task task, void* context, Py_ssize_t first, Py_ssize_t end) noexcept nogil


cdef uint64_t forks  # that lie between this process and the one that imported mmrt

cpdef Allocation root_of(owner)
cdef void enter_gate() noexcept
cdef void leave_gate() noexcept
cpdef list as_results(returned)

"""Ceilings on memory: the room under the cgroup's limit, and the size of the arrays that NumPy may make.

The kernel grants memory past a cgroup's limit, and kills the process that then fills it. So a run looks first.
"""

cimport cython
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.stdint cimport INT64_MAX, SIZE_MAX, int64_t
from libc.stdlib cimport strtoll
from libc.string cimport strlen, strstr
from posix.fcntl cimport O_RDONLY, open
from posix.unistd cimport close, read

from mmrt._system cimport O_CLOEXEC, release_free_heap

import os

from mmrt import cgroups
from mmrt._core import enter_by_operator
from mmrt.errors import ResourceExhaustedError

cdef extern from *:
    """
    #define NPY_TARGET_VERSION NPY_1_22_API_VERSION
    #include <numpy/arrayobject.h>
    """
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* context, size_t size) noexcept nogil
        void* (*calloc)(void* context, size_t count, size_t size) noexcept nogil
        void* (*realloc)(void* context, void* block, size_t size) noexcept nogil
        void (*free)(void* context, void* block, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        PyDataMemAllocator allocator

    PyObject* PyDataMem_DefaultHandler
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object handler)
    int _import_array() except -1

_import_array()

cdef const char* CAPSULE = "mem_handler"
cdef PyDataMem_Handler* usual = <PyDataMem_Handler*>PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler, CAPSULE)

cdef list limits = []      # for each cgroup that has one: its limit's file, its use's file, and two fields of that
cdef int64_t reserved = 0  # bytes that runs in progress may not have filled yet. The GIL guards both


def obey(found):
    """Keep runs within the limits that `found`, which are `cgroups.MemoryFiles`, state from moment to moment."""
    limits[:] = [
        (os.fsencode(limit), os.fsencode(use), *[f"\n{name} ".encode() for name in fields])
        for limit, use, fields in found
    ]


cdef int64_t read_field(const char* path, const char* field, int64_t otherwise) noexcept:
    """Return the number after `field` in a small file, whose first line counts as following a newline."""
    cdef char text[8192]
    cdef int descriptor = open(path, O_RDONLY | O_CLOEXEC)
    if descriptor < 0:
        return otherwise
    cdef Py_ssize_t size = read(descriptor, text + 1, sizeof(text) - 2)
    close(descriptor)
    text[0], text[max(size, 0) + 1] = b"\n", 0
    cdef char* found = strstr(text, field)
    return strtoll(found + strlen(field), NULL, 10) or otherwise if found else otherwise


cdef int64_t room() noexcept:
    """This runs no Python, as NumPy's allocator calls it and could not pass on a KeyboardInterrupt."""
    cdef int64_t least = INT64_MAX
    cdef int64_t used
    cdef bytes limit, use, private, shared
    for limit, use, private, shared in limits:
        used = read_field(use, private, 0) + read_field(use, shared, 0)
        least = min(least, read_field(limit, b"\n", INT64_MAX) - used)
    return max(least - reserved, 0)


cdef bint has_room(size_t size) noexcept:
    return size <= <size_t>room()


@cython.final
cdef class Reservation:
    """Inside `with`, `size` bytes count as used. Entering raises if there is no room for them.

    Before that it calls `make_room`, if there is one, which frees what it can and returns the bytes needed then.
    """

    cdef int64_t size
    cdef object make_room

    def __cinit__(self, int64_t size, make_room=None):
        self.size, self.make_room = size, make_room

    __enter__ = enter_by_operator

    def __pos__(self):
        global reserved
        cdef int64_t left = room()
        if self.size > left and self.make_room is not None:
            self.size = self.make_room()
            left = room()
        if self.size > left:
            raise ResourceExhaustedError(
                f"this run needs {self.size:,} more bytes, but the memory limit of its cgroup leaves {left:,}. "
                "Send a smaller batch, or raise the limit."
            )
        reserved += self.size

    def __exit__(self, kind, error, traceback):
        global reserved
        reserved -= self.size


def forget_reservations():
    global reserved
    reserved = 0


def trim_heap():
    """Give the system the pages that `malloc` holds free."""
    with nogil:
        release_free_heap()


cdef bint allows(void* ceiling, size_t size) noexcept nogil:
    if size > <size_t>ceiling or size < LARGE_ALLOCATION:
        return size <= <size_t>ceiling
    with gil:
        return has_room(size)


# NumPy passes each of these a context, which here is the ceiling itself.
cdef void* allocate(void* ceiling, size_t size) noexcept nogil:
    return usual.allocator.malloc(usual.allocator.ctx, size) if allows(ceiling, size) else NULL


cdef void* allocate_zeros(void* ceiling, size_t count, size_t size) noexcept nogil:
    return usual.allocator.calloc(usual.allocator.ctx, count, size) if allows(ceiling, count * size) else NULL


cdef void* resize(void* ceiling, void* block, size_t size) noexcept nogil:
    return usual.allocator.realloc(usual.allocator.ctx, block, size) if allows(ceiling, size) else NULL


cdef void release(void* ceiling, void* block, size_t size) noexcept nogil:
    usual.allocator.free(usual.allocator.ctx, block, size)


cdef void destroy(object capsule) noexcept:
    PyMem_RawFree(PyCapsule_GetPointer(capsule, CAPSULE))


cdef object new_handler(size_t ceiling):
    cdef PyDataMem_Handler* handler = <PyDataMem_Handler*>PyMem_RawMalloc(sizeof(PyDataMem_Handler))
    if not handler:
        raise MemoryError
    handler[0] = usual[0]
    handler.allocator = PyDataMemAllocator(<void*>ceiling, allocate, allocate_zeros, resize, release)
    return PyCapsule_New(handler, CAPSULE, destroy)  # each array keeps its handler alive


cdef object CGROUP_HANDLER = new_handler(SIZE_MAX)


@cython.final
cdef class Ceiling:
    """Inside `with`, asking NumPy in this thread for more than the cgroup has room for raises MemoryError."""

    cdef object before

    __enter__ = enter_by_operator

    def __pos__(self):
        if limits and PyDataMem_GetHandler() is <object>PyDataMem_DefaultHandler:  # an outer ceiling stays
            self.before = PyDataMem_SetHandler(CGROUP_HANDLER)

    def __exit__(self, kind, error, traceback):
        if self.before is not None:
            PyDataMem_SetHandler(self.before)


def call_under(size_t ceiling, function):
    """Return `function()`, in which asking NumPy for more than `ceiling` bytes at once raises MemoryError as well."""
    before = PyDataMem_SetHandler(new_handler(ceiling))
    try:
        return function()
    finally:
        PyDataMem_SetHandler(before)


obey(cgroups.memory_limits())
os.register_at_fork(after_in_child=forget_reservations)

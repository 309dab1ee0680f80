"""A ceiling on the size of the arrays that NumPy may make, which holds for one thread and one call."""

from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New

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
    object PyDataMem_SetHandler(object handler)
    int _import_array() except -1

_import_array()

cdef const char* CAPSULE = "mem_handler"
cdef PyDataMem_Handler* usual = <PyDataMem_Handler*>PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler, CAPSULE)


# NumPy passes each of these a context, which here is the ceiling itself.
cdef void* allocate(void* ceiling, size_t size) noexcept nogil:
    return usual.allocator.malloc(usual.allocator.ctx, size) if size <= <size_t>ceiling else NULL


cdef void* allocate_zeros(void* ceiling, size_t count, size_t size) noexcept nogil:
    return usual.allocator.calloc(usual.allocator.ctx, count, size) if count * size <= <size_t>ceiling else NULL


cdef void* resize(void* ceiling, void* block, size_t size) noexcept nogil:
    return usual.allocator.realloc(usual.allocator.ctx, block, size) if size <= <size_t>ceiling else NULL


cdef void release(void* ceiling, void* block, size_t size) noexcept nogil:
    usual.allocator.free(usual.allocator.ctx, block, size)


cdef void destroy(object capsule) noexcept:
    PyMem_RawFree(PyCapsule_GetPointer(capsule, CAPSULE))


def call_under(size_t ceiling, function):
    """Return `function()`, in which asking NumPy for more than `ceiling` bytes at once raises MemoryError."""
    cdef PyDataMem_Handler* handler = <PyDataMem_Handler*>PyMem_RawMalloc(sizeof(PyDataMem_Handler))
    if not handler:
        raise MemoryError
    handler[0] = usual[0]
    handler.allocator = PyDataMemAllocator(<void*>ceiling, allocate, allocate_zeros, resize, release)
    before = PyDataMem_SetHandler(PyCapsule_New(handler, CAPSULE, destroy))  # each array keeps its handler alive
    try:
        return function()
    finally:
        PyDataMem_SetHandler(before)

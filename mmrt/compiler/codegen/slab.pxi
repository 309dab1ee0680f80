# The slab: one block of memory, from which the small objects that make a program are cut in turn.
# A run leaves nothing of the heap in the cache, so each of its scattered free places would cost a wait for memory.
# The GIL guards its state.
# Uses no other include.

cdef extern from "Python.h":
    ctypedef struct AllocatingType "PyTypeObject":
        Py_ssize_t tp_basicsize
        PyObject* (*tp_alloc)(AllocatingType*, Py_ssize_t) except NULL
        void (*tp_free)(void*) noexcept

    PyObject* allocate_on_heap "PyType_GenericAlloc"(AllocatingType* kind, Py_ssize_t items) except NULL
    PyObject* start_object "PyObject_Init"(PyObject* memory, AllocatingType* kind)
    void PyObject_Free(void* memory)

cdef enum:
    SLAB_WORDS = 40 << 10  # enough for a BERT of 12 layers. A larger model's other objects come from the heap

cdef word slab[SLAB_WORDS]
cdef ssize slab_used = 0, slab_objects = 0  # its words that have been given out, and its objects that still live


cdef PyObject* allocate_in_slab(AllocatingType* kind, Py_ssize_t items) except NULL:
    global slab_used, slab_objects
    cdef ssize words = ceil_div(kind.tp_basicsize, sizeof(word))
    if slab_used + words > SLAB_WORDS:
        return allocate_on_heap(kind, items)
    cdef void* memory = memset(slab + slab_used, 0, kind.tp_basicsize)
    slab_used, slab_objects = slab_used + words, slab_objects + 1
    return start_object(<PyObject*>memory, kind)


cdef void free_in_slab(void* memory) noexcept:
    """The slab is used again from its start once all its objects are gone."""
    global slab_used, slab_objects
    if <size_t>memory - <size_t>slab >= sizeof(slab):
        PyObject_Free(memory)
        return
    slab_objects -= 1
    if not slab_objects:
        slab_used = 0


cdef int keep_in_slab(tuple classes) except -1:
    """The `classes` must be final, and unknown to the garbage collector."""
    for each in classes:
        (<AllocatingType*>each).tp_alloc = allocate_in_slab
        (<AllocatingType*>each).tp_free = free_in_slab
    return 0

# DLPack export. Consumers ignore the read-only flag, so they are given memory that is harmless to write.
# Uses allocation.pxi: Allocation, aligned_copy; shelter.pxi: expose; tensor.pxi: Tensor, fill_layout.

from cpython.pycapsule cimport PyCapsule_Destructor, PyCapsule_New

cdef extern from "Python.h":
    bint is_capsule_named "PyCapsule_IsValid"(PyObject* capsule, const char* name)
    void* capsule_pointer "PyCapsule_GetPointer"(PyObject* capsule, const char* name)

cdef enum:
    DL_CPU = 1
    DL_IS_COPIED = 2

ctypedef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

ctypedef struct DLLegacy:
    DLTensor tensor
    void* context
    void (*deleter)(DLLegacy*) noexcept nogil

ctypedef struct DLVersioned:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(DLVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor

ctypedef struct Export:
    DLLegacy legacy
    DLVersioned versioned
    PyObject* owner
    int64_t dims[MAX_RANK]
    int64_t strides[MAX_RANK]


cdef void release_export(Export* export) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>export.owner)
    free(export)


cdef void delete_legacy(DLLegacy* managed) noexcept nogil:
    release_export(<Export*>managed.context)


cdef void delete_versioned(DLVersioned* managed) noexcept nogil:
    release_export(<Export*>managed.context)


cdef void destroy_capsule(PyObject* capsule) noexcept:
    # A consumer renames the capsule when it takes the tensor over.
    if is_capsule_named(capsule, "dltensor"):
        delete_legacy(<DLLegacy*>capsule_pointer(capsule, "dltensor"))
    elif is_capsule_named(capsule, "dltensor_versioned"):
        delete_versioned(<DLVersioned*>capsule_pointer(capsule, "dltensor_versioned"))


cdef object export_dlpack(Tensor source, bint versioned, copy, dict twins):
    if source.element_type.dlpack < 0:
        raise BufferError(f"DLPack has no {source.element_type}")
    cdef Allocation root = source.allocation.root
    if not copy:
        expose(root)
    cdef Allocation owner = None if copy else root.scribble(twins)
    cdef bint copied = owner is None
    cdef char* data
    if not copied:
        data = owner.data + (source.data - root.data)
    elif copy is False:
        raise BufferError("this Tensor lies in read-only memory that is not a mapped file, so DLPack needs a copy")
    else:
        owner = aligned_copy(source.allocation.slice(source.offset, source.nbytes))
        data = owner.data

    cdef DLTensor tensor
    tensor.data, tensor.byte_offset, tensor.device_type, tensor.device_id = data, 0, DL_CPU, 0
    tensor.code, tensor.bits, tensor.lanes = source.element_type.dlpack, 8 * source.element_type.itemsize, 1
    cdef Export* export = <Export*>calloc(1, sizeof(Export))
    if not export:
        raise MemoryError
    fill_layout(source.shape, 1, export.dims, export.strides)
    tensor.ndim, tensor.shape, tensor.strides = len(source.shape), export.dims, export.strides
    Py_INCREF(owner)
    export.owner = <PyObject*>owner
    export.legacy = DLLegacy(tensor, export, delete_legacy)
    export.versioned = DLVersioned(1, 1, export, delete_versioned, DL_IS_COPIED if copied else 0, tensor)
    if versioned:
        return PyCapsule_New(&export.versioned, "dltensor_versioned", <PyCapsule_Destructor>destroy_capsule)
    return PyCapsule_New(&export.legacy, "dltensor", <PyCapsule_Destructor>destroy_capsule)

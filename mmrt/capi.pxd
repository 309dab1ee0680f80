# mmrt.h for Cython: `from mmrt.capi cimport ...`. The header states the lifetimes.

from libc.stdint cimport int64_t

cdef extern from "mmrt.h" nogil:
    enum: MMRT_MAX_RANK

    ctypedef struct mmrt_package:
        pass

    ctypedef struct mmrt_tensor:
        const void* data
        size_t nbytes
        char dtype[32]
        int rank
        int64_t shape[MMRT_MAX_RANK]

    mmrt_package* mmrt_open(const char* path) except NULL
    void mmrt_close(mmrt_package* package)
    mmrt_package* mmrt_from_object(object package)
    int mmrt_get(mmrt_package* package, const char* name, mmrt_tensor* tensor) except -1
    void mmrt_release(mmrt_tensor* tensor)

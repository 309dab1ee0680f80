"""Bytes that stay where they lie: allocations, tensors over them, and a package's index."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_F_CONTIGUOUS, PyBUF_FORMAT, PyBUF_ND, PyBUF_SIMPLE, PyBUF_STRIDES, PyBUF_WRITABLE,
    PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy

from mmrt._arrays cimport array_over, byte_size

import os
from operator import index as as_integer

from mmrt import dtypes
from mmrt.errors import (
    DataLossError, InvalidArgumentError, NotFoundError, ResourceExhaustedError, UnimplementedError, from_os_error,
)

cnp.import_array()

include "_allocation.pxi"
include "_residency.pxi"
include "_tensor.pxi"
include "_dlpack.pxi"
include "_index.pxi"
include "_index_builder.pxi"

"""Bytes that stay where they lie: allocations, tensors, a package's index and the guard on their files; and the threads."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_F_CONTIGUOUS, PyBUF_FORMAT, PyBUF_ND, PyBUF_SIMPLE, PyBUF_STRIDES, PyBUF_WRITABLE,
    PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport SEEK_SET, snprintf
from libc.stdlib cimport atexit, atoi, calloc, free, getenv
from libc.string cimport memcmp, memcpy, memset, strcmp, strrchr, strstr
from posix.fcntl cimport (
    F_GETFL, F_SETFL, O_ACCMODE, O_APPEND, O_CREAT, O_NONBLOCK, O_RDONLY, O_RDWR, fcntl, open as c_open,
)
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mlock, mmap, mprotect,
    munlock, munmap,
)
from posix.stat cimport S_ISDIR, S_ISREG, fstat, struct_stat
from posix.types cimport off_t
from posix.unistd cimport _SC_PAGESIZE, close, ftruncate, geteuid, lseek, pread, read, sysconf, usleep

from mmrt._arrays cimport array_over, byte_size
from mmrt._system cimport *

import os
from operator import getitem, index as as_integer

import numpy as np

from mmrt import dtypes
from mmrt.errors import (
    DataLossError, Error, FailedPreconditionError, InvalidArgumentError, NotFoundError, ResourceExhaustedError,
    UnimplementedError, from_os_error,
)

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

cnp.import_array()

include "core/lock.pxi"
include "core/descriptor.pxi"
include "storage/homes.pxi"
include "storage/folder_locks.pxi"
include "storage/entries.pxi"
include "core/guard/watch.pxi"
include "core/guard/faults.pxi"
include "core/guard/preserve.pxi"
include "core/allocation.pxi"
include "core/file_allocation.pxi"
include "core/guard/guard.pxi"
include "core/fork_gate.pxi"
include "core/pool.pxi"
include "core/python_loop.pxi"
include "core/guard/shelter.pxi"
include "core/residency.pxi"
include "core/disk.pxi"
include "storage/passed_files.pxi"
include "core/tensor.pxi"
include "core/dlpack.pxi"
include "core/index.pxi"
include "core/index_builder.pxi"
include "core/results.pxi"

"""The executor: native steps, and the loop that runs a plan."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport PyObject
from libc.math cimport INFINITY, ceil, rintf
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from mmrt._arrays cimport is_unshared, references
from mmrt._core cimport MAX_RANK, Allocation, Guard, Team, as_results, enter_gate, forks, leave_gate, root_of
from mmrt._ceiling cimport LARGE_ALLOCATION
from mmrt._system cimport now_ns, sched_yield
from mmrt.executor._simd cimport *
from mmrt.executor._bytecode cimport *

import os
from math import prod

import numpy as np

from mmrt.errors import (
    DataLossError, Error, FailedPreconditionError, InvalidArgumentError, NotFoundError, ResourceExhaustedError,
    blame,
)

cdef extern from "Python.h":
    PyObject** tuple_items "PySequence_Fast_ITEMS"(object sequence)
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* keywords)

cnp.import_array()

ctypedef Py_ssize_t ssize

include "reader.pxi"
include "steps/step.pxi"
include "tasks.pxi"
include "steps/elementwise.pxi"
include "steps/post_ops.pxi"
include "steps/strips.pxi"
include "steps/narrow.pxi"
include "steps/gemm.pxi"
include "steps/window.pxi"
include "steps/winograd.pxi"
include "steps/resample.pxi"
include "steps/conv_block.pxi"
include "steps/gemm_pair.pxi"
include "steps/recurrence.pxi"
include "steps/pick.pxi"
include "prefetch.pxi"
include "slices.pxi"
include "arenas.pxi"
include "runtime.pxi"
include "program.pxi"
include "program_cache.pxi"
include "scalars.pxi"
include "plan.pxi"
include "counts.pxi"
include "callable.pxi"
include "packed.pxi"


def thread_class(threads):
    """Steps are fused for the next power of two, which is as finely as their rules were tuned."""
    return 1 << (threads - 1).bit_length()

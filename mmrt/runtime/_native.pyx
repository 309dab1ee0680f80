"""The executor: threads, native steps, and the loop that runs a plan."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport PyObject
from libc.math cimport ceil
from libc.stdint cimport INT32_MAX, UINT32_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memmove, memset

from mmrt._arrays cimport is_unshared, references
from mmrt._core cimport Allocation, Guard, enter_gate, leave_gate, root_of
from mmrt.runtime._ceiling cimport LARGE_ALLOCATION
from mmrt.runtime._kernels cimport *
from mmrt.runtime._tape cimport *

import os
from math import prod

import numpy as np

from mmrt.errors import (
    DataLossError, Error, FailedPreconditionError, InvalidArgumentError, NotFoundError, ResourceExhaustedError,
)

cnp.import_array()

ctypedef Py_ssize_t ssize

include "executor/tape.pxi"
include "executor/step.pxi"
include "executor/pool.pxi"
include "executor/formula.pxi"
include "executor/gemm.pxi"
include "executor/window.pxi"
include "executor/winograd.pxi"
include "executor/chain.pxi"
include "executor/pair.pxi"
include "executor/lookahead.pxi"
include "executor/slices.pxi"
include "executor/arenas.pxi"
include "executor/program.pxi"
include "executor/segment.pxi"
include "executor/scalars.pxi"
include "executor/routine.pxi"
include "executor/stored.pxi"

# cython: cdivision=False, infer_types=True
"""From recorded work on symbolic values to bytecode. It runs for every new input shape.

A stored recipe may ask it for anything, so its divisions are checked.
"""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport PyObject
from libc.math cimport INFINITY, fabs, frexp
from libc.stdint cimport INT32_MAX, int32_t
from libc.string cimport memcmp, memcpy, memset

from mmrt._core cimport MAX_RANK, Allocation, as_results
from mmrt.executor._simd cimport *
from mmrt.executor._bytecode cimport *

from math import prod

import numpy as np

from mmrt.errors import ResourceExhaustedError
from mmrt.executor._executor import CELL_KINDS, OPCODES, WINDOW_KINDS, Program, thread_class

cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* keywords)

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(Py_ssize_t a, Py_ssize_t b, Py_ssize_t* product)

cnp.import_array()

ctypedef Py_ssize_t ssize

PANEL = MMRT_PANEL

include "codegen/slab.pxi"
include "codegen/operands.pxi"
include "codegen/primitives.pxi"
include "codegen/writer.pxi"
include "codegen/values.pxi"
include "codegen/recorder.pxi"
include "codegen/anchors.pxi"
include "codegen/reductions.pxi"
include "codegen/recurrence.pxi"
include "codegen/groups.pxi"
include "codegen/peepholes.pxi"
include "codegen/levels.pxi"
include "codegen/conv_blocks.pxi"
include "codegen/gemm_pairs.pxi"
include "codegen/arena.pxi"
include "codegen/fusion.pxi"
include "codegen/recipe.pxi"

keep_in_slab((Buffer, Rows, Instruction, Anchor, Group, Block))

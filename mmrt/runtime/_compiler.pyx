"""From recorded work on symbolic values to a tape of native steps. It runs for every new input shape."""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.math cimport INFINITY, fabs, frexp
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcmp, memcpy, memset

from mmrt.runtime._kernels cimport *
from mmrt.runtime._tape cimport *

from bisect import bisect
from math import prod

import numpy as np

from mmrt.runtime._native import MAP_OPS, WINDOW_KINDS, as_results

cnp.import_array()

ctypedef Py_ssize_t ssize

PANEL = MMRT_PANEL

include "compiler/words.pxi"
include "compiler/values.pxi"
include "compiler/recorder.pxi"
include "compiler/heads.pxi"
include "compiler/reductions.pxi"
include "compiler/groups.pxi"
include "compiler/peepholes.pxi"
include "compiler/chains.pxi"
include "compiler/pairs.pxi"
include "compiler/fusion.pxi"

"""Yielding: keeps a thread that is busy in Python from holding requests up.

A thread that wants the GIL waits 5 ms for it, and a request wants it again after each system call and each run.
"""

from cpython.pystate cimport Py_tracefunc, PyFrameObject
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from mmrt._system cimport now_ns

import sys

from mmrt._core import enter_by_operator

cdef extern from "Python.h":
    void PyEval_SetProfile(Py_tracefunc hook, PyObject* argument)

cdef enum:
    TURN_NS = 200_000


cdef class Yielding:
    """Inside it, the calling thread pauses every fraction of a millisecond, unless it is being profiled."""

    cdef int64_t due

    __enter__ = enter_by_operator

    def __pos__(self):
        if sys.getprofile() is None:
            self.due = now_ns() + TURN_NS
            PyEval_SetProfile(pause_if_due, <PyObject*>self)

    def __exit__(self, kind, error, traceback):
        if sys.getprofile() is self:
            PyEval_SetProfile(NULL, NULL)

    def __call__(self, frame, event, argument):
        """Lets code that saves and restores the profiler put this back."""
        pause_if_due(<PyObject*>self, NULL, 0, NULL)


cdef int pause_if_due(PyObject* yielding, PyFrameObject* frame, int event, PyObject* argument) noexcept:
    cdef int64_t began = now_ns(), ended
    if began >= (<Yielding>yielding).due:
        with nogil:
            usleep(20)  # a sleep, so that a thread waiting for this core runs too
        ended = now_ns()
        # As long as it waited, so that it is never starved.
        (<Yielding>yielding).due = ended + max(<int64_t>TURN_NS, ended - began)
    return 0

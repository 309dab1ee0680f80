"""Yielding: keeps a thread that is busy in Python from holding requests up.

A thread that wants the GIL waits 5 ms for it, and a request wants it again after each system call and each run.
"""

from cpython.pystate cimport Py_tracefunc, PyFrameObject
from cpython.ref cimport PyObject
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport usleep

import sys

cdef extern from "Python.h":
    void PyEval_SetProfile(Py_tracefunc hook, PyObject* argument)

cdef double TURN = 200e-6


cdef class Yielding:
    """Inside it, the calling thread pauses every fraction of a millisecond, unless it is being profiled."""

    cdef double due

    def __enter__(self):
        if sys.getprofile() is None:
            self.due = now() + TURN
            PyEval_SetProfile(pause_if_due, <PyObject*>self)

    def __exit__(self, kind, error, traceback):
        if sys.getprofile() is self:
            PyEval_SetProfile(NULL, NULL)

    def __call__(self, frame, event, argument):
        """Lets code that saves and restores the profiler put this back."""
        pause_if_due(<PyObject*>self, NULL, 0, NULL)


cdef int pause_if_due(PyObject* yielding, PyFrameObject* frame, int event, PyObject* argument) noexcept:
    cdef double began = now(), ended
    if began >= (<Yielding>yielding).due:
        with nogil:
            usleep(20)  # a sleep, so that a thread waiting for this core runs too
        ended = now()
        (<Yielding>yielding).due = ended + max(TURN, ended - began)  # as long as it waited, so that it is never starved
    return 0


cdef double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9

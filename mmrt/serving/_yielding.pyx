"""Yielding: keeps a thread that is busy in Python from holding requests up.

A thread that wants the GIL waits 5 ms for it, and a request wants it again after each system call and each run.
So this one offers it often, and stands aside altogether for a request that is in progress.
"""

from cpython.pystate cimport Py_tracefunc, PyFrameObject
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from mmrt._system cimport now_ns
from mmrt.serving._pins cimport others_hold_pins

import sys

from mmrt._core import enter_by_operator

cdef extern from "Python.h":
    void PyEval_SetProfile(Py_tracefunc hook, PyObject* argument)

cdef enum:
    TURN_NS = 100_000
    PATIENCE_NS = 20_000_000  # for which it stands aside. It earns that back by working as long, so it is never starved
    LOOK_US = 500             # between looks at the requests, and after the last, in which its answer is sent


cdef class Yielding:
    """Inside it, the calling thread pauses every fraction of a millisecond, unless it is being profiled."""

    cdef int64_t due, resumed, patience

    __enter__ = enter_by_operator

    def __pos__(self):
        if sys.getprofile() is None:
            self.resumed, self.patience = now_ns(), PATIENCE_NS
            self.due = self.resumed + TURN_NS
            PyEval_SetProfile(pause_if_due, <PyObject*>self)

    def __exit__(self, kind, error, traceback):
        if sys.getprofile() is self:
            PyEval_SetProfile(NULL, NULL)

    def __call__(self, frame, event, argument):
        """Lets code that saves and restores the profiler put this back."""
        pause_if_due(<PyObject*>self, NULL, 0, NULL)


cdef int pause_if_due(PyObject* argument, PyFrameObject* frame, int event, PyObject* unused) noexcept:
    cdef int64_t began = now_ns(), ended
    if began < (<Yielding>argument).due:
        return 0
    cdef Yielding yielding = <Yielding>argument
    cdef int64_t patience = min(yielding.patience + began - yielding.resumed, <int64_t>PATIENCE_NS)
    sleep(20)  # and not a mere release of the GIL, so that a thread waiting for this core runs too
    cdef int64_t waited = now_ns() - began
    while others_hold_pins() and now_ns() - began < patience:
        sleep(LOOK_US)
        if not others_hold_pins():
            sleep(LOOK_US)
    ended = yielding.resumed = now_ns()
    yielding.patience = max(patience - (ended - began - waited), <int64_t>-PATIENCE_NS)
    yielding.due = ended + max(<int64_t>TURN_NS, waited)  # as long as it waited for the GIL, to get its share
    return 0


cdef void sleep(unsigned microseconds) noexcept:
    with nogil:
        usleep(microseconds)

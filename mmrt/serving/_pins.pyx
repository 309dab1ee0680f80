"""Pins: which version each request holds. The GIL orders all of it, and only the guard ever lets go of that."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport PyObject

from mmrt._core cimport Guard

from mmrt._core import enter_by_operator
from mmrt.errors import DataLossError, FailedPreconditionError

cdef PyObject* newest = NULL  # every pin that is held, as a list of borrowed references, for a forked child to walk


cdef class Pinnable:
    """A loaded version. `release` is called when its last pin ends, if it was retired while it had any."""

    cdef public object model
    cdef readonly object version
    cdef readonly Py_ssize_t pins
    cdef readonly Guard guard
    cdef bint retired
    cdef object __weakref__

    def __init__(self, version, Guard guard not None):
        self.version, self.guard = version, guard

    def retire(self):
        """Return whether to release it now: it has no pins, and was not retired before."""
        cdef bint first = not self.retired
        self.retired = True
        return first and not self.pins


cdef class Slot:
    """Holds the version that new pins get."""

    cdef public Pinnable _current
    cdef readonly str path

    def __init__(self, str path):
        self.path = path

    def pin(self):
        """Return a context manager that gives the live model, and keeps that version until it ends."""
        cdef Pin pin = Pin.__new__(Pin)
        pin.slot = self
        return pin


@cython.final
@cython.no_gc_clear
@cython.freelist(16)
cdef class Pin:
    """One request's hold on a version. Once entered, `version` says which."""

    cdef Slot slot
    cdef Pinnable held
    cdef readonly object version
    cdef bint guarded
    cdef unsigned long thread
    cdef PyObject* older
    cdef PyObject* newer

    def __init__(self):
        raise TypeError("use Live.pin")

    __enter__ = enter_by_operator

    def __pos__(self):
        global newest
        if self.held is not None:
            raise FailedPreconditionError(f"this pin of {self.slot.path} is held already. Call pin() for each request.")
        cdef Pinnable held = self.slot._current
        if held is None:
            raise FailedPreconditionError(f"the Live of {self.slot.path} is closed")
        held.pins += 1
        self.held, self.version, self.thread = held, held.version, PyThread_get_thread_ident()
        self.older, self.newer = newest, NULL
        if newest:
            (<Pin>newest).newer = <PyObject*>self
        newest = <PyObject*>self
        try:
            held.guard.enter()
        except BaseException:
            self.end()
            raise
        self.guarded = True
        return held.model

    def __exit__(self, kind, error, traceback):
        self.end()

    async def __aenter__(self):
        return +self

    async def __aexit__(self, kind, error, traceback):
        self.end()

    def __dealloc__(self):
        self.abandon()

    cdef int end(self) except -1:
        global newest
        cdef Pinnable held = self.held
        if held is None:
            return 0
        if self.older:
            (<Pin>self.older).newer = self.newer
        if self.newer:
            (<Pin>self.newer).older = self.older
        else:
            newest = self.older
        cdef bint guarded = self.guarded
        self.held, self.guarded = None, False
        held.pins -= 1
        cdef bint last = held.retired and not held.pins
        try:
            if guarded:
                held.guard.leave()
        finally:
            if last:
                held.release()
        return 0

    cdef int abandon(self) except -1:
        try:
            self.end()
        except DataLossError:  # nobody waits for this request's answer
            pass
        return 0


cdef bint others_hold_pins() noexcept:
    """Say whether the newest pin that is held is another thread's."""
    return newest != NULL and (<Pin>newest).thread != PyThread_get_thread_ident()


def drop_pins_of_other_threads():
    """In a forked child, end the pins whose threads were left behind."""
    cdef PyObject* each = newest
    cdef Pin pin
    orphans = []
    while each:
        if (<Pin>each).thread != PyThread_get_thread_ident():
            orphans.append(<Pin>each)
        each = (<Pin>each).older
    for pin in orphans:
        pin.guarded = False  # the guard has forgotten those threads already
        pin.abandon()

"""Pins: which version each request holds. The GIL orders all of it, as no step here lets go of it."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport PyObject

from mmrt.errors import FailedPreconditionError

cdef PyObject* newest = NULL  # every pin that is held, as a list of borrowed references, for a forked child to walk


cdef class Pinnable:
    """A loaded version. `release` is called when it is retired and its last pin ends."""

    cdef public object model
    cdef readonly object version
    cdef readonly Py_ssize_t pins
    cdef public bint retired
    cdef object guard
    cdef object __weakref__

    def __init__(self, version, guard):
        self.version, self.guard = version, guard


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
    cdef unsigned long thread
    cdef PyObject* older
    cdef PyObject* newer

    def __init__(self):
        raise TypeError("use Live.pin")

    def __enter__(self):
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
            held.guard.__enter__()
        except BaseException:
            self.let_go()
            raise
        return held.model

    def __exit__(self, kind, error, traceback):
        self.end()

    async def __aenter__(self):
        return self.__enter__()

    async def __aexit__(self, kind, error, traceback):
        self.end()

    def __dealloc__(self):
        if self.held is not None:
            held = self.held
            self.unlink()
            abandon(held)

    cdef int end(self) except -1:
        if self.held is None:
            return 0
        held = self.held
        self.unlink()
        try:
            held.guard.__exit__(None, None, None)
        finally:
            count_down(held)
        return 0

    cdef int let_go(self) except -1:
        held = self.held
        self.unlink()
        return count_down(held)

    cdef void unlink(self) noexcept:
        global newest
        if self.older:
            (<Pin>self.older).newer = self.newer
        if self.newer:
            (<Pin>self.newer).older = self.older
        else:
            newest = self.older
        self.held = None


cdef int count_down(Pinnable held) except -1:
    held.pins -= 1
    if held.retired and not held.pins:
        held.release()
    return 0


cdef int abandon(Pinnable held) except -1:
    held.guard.__exit__(None, None, None)
    return count_down(held)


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
        pin.let_go()

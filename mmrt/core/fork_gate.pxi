# The fork gate. A child has only the thread that forked, so a lock that another held stays held for ever, and OpenBLAS
# hangs even the parent. Code that takes a lock or calls a kernel runs in the gate, and a fork waits for it to empty.
# Uses lock.pxi: enter_by_operator.

from cpython.pythread cimport PyThread_get_thread_ident

import sys

cdef extern from *:
    """
    static __thread int mmrt_gate_depth;
    """
    int gate_depth "mmrt_gate_depth"

cdef int64_t FORK_PATIENCE_NS = 10_000_000_000  # in case a kernel is itself waiting for the thread that forks

cdef Py_ssize_t inside_gate = 0, forking = 0  # counts of threads, under the GIL


cdef void enter_gate() noexcept:
    global gate_depth, inside_gate
    if not gate_depth:
        while forking:
            with nogil:
                usleep(100)
        inside_gate += 1
    gate_depth += 1


cdef void leave_gate() noexcept:
    global gate_depth, inside_gate
    gate_depth -= 1
    inside_gate -= not gate_depth


cdef bint others_import_for_us() except -1:
    """A module that is imported on first use is locked meanwhile, and its import may lie outside the gate."""
    own = PyThread_get_thread_ident()
    for thread, frame in sys._current_frames().items():
        importing = False
        while frame is not None and thread != own:
            if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "mmrt":
                return True
            importing, frame = importing or frame.f_code.co_filename == "<frozen importlib._bootstrap>", frame.f_back
    return False


@cython.final
cdef class ForkGate:
    __enter__ = enter_by_operator

    def __pos__(self):
        enter_gate()

    def __exit__(self, kind, error, traceback):
        leave_gate()

    def _close(self):
        global forking
        enter_gate()
        forking += 1
        cdef int64_t began = coarse_ns()
        while (inside_gate > forking or others_import_for_us()) and coarse_ns() - began < FORK_PATIENCE_NS:
            with nogil:
                usleep(100)

    def _open(self):
        global forking
        forking -= 1
        leave_gate()

    def _open_in_child(self):
        global forking, inside_gate
        forking, inside_gate = 0, 1
        leave_gate()


FORK_GATE = ForkGate()
os.register_at_fork(before=FORK_GATE._close, after_in_parent=FORK_GATE._open, after_in_child=FORK_GATE._open_in_child)

# `with` blocks that Ctrl-C cannot leave open.
#
# Python 3.14 runs signal handlers when a compiled `__enter__` returns, before the block has begun, so one that raises
# skips `__exit__` (cpython#148874). It runs none when an interpreted function returns, nor after an operator. So each
# compiled context manager of mmrt has `enter_by_operator` for its `__enter__`, and does its entering in `__pos__`.
# Uses no other include.

from _thread import RLock as new_reentrant_lock, allocate_lock as new_lock  # `threading` takes a millisecond to import

enter_by_operator = eval("lambda manager: +manager")  # one written out here would be compiled


cdef class Lock:
    """What mmrt uses in place of `threading.Lock` and `RLock`. Ctrl-C can stop the wait for it, but never leak it."""

    cdef object lock

    def __cinit__(self, *, bint reentrant=False):
        self.lock = new_reentrant_lock() if reentrant else new_lock()

    __enter__ = enter_by_operator

    def __pos__(self):
        self.lock.acquire()

    def __exit__(self, kind, error, traceback):
        self.lock.release()

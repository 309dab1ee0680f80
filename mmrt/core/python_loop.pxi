# PythonLoop: calls of a Python function that mostly runs without the GIL, such as a checksum, on the pool's workers.
# Uses pool.pxi: HELD, Worker, forks and more.

cdef enum:
    LOOK_EVERY_US = 100  # at workers that are still busy. They may be waiting for a disk, so the caller does not spin


@cython.final
cdef class PythonLoop:
    """Calls `function` on each of `items`, none of which is None, beginning them in order.

    After the first exception, in any thread, no more are begun and `is_stopped` is set, so that a long call can give
    up. A child that a signal handler forks meanwhile lacks the calls that were in progress on workers.
    """

    cdef object function, queue, failure
    cdef Team team
    cdef readonly bint is_stopped

    def __cinit__(self, function, items):
        self.function, self.queue = function, iter(list(items))

    def run(self, Py_ssize_t threads):
        """Return, or raise the first exception, once no call is in progress."""
        self.team = Team(threads).enter()
        try:
            while (item := self.take()) is not None:
                self.invite_idle()
                self.function(item)
            while self.has_busy_workers():
                PyErr_CheckSignals()
        except BaseException as error:
            self.fail(error)
            while self.has_busy_workers():
                pass
        if self.team.forks == forks:
            self.team.leave()
        self.team = self.function = None
        if self.failure is not None:
            raise self.failure

    cdef take(self):
        return None if self.is_stopped else next(self.queue, None)

    cdef void fail(self, error) noexcept:
        if self.failure is None or not isinstance(error, Exception):  # Ctrl-C comes before any error
            self.failure = error
        self.is_stopped = True

    cdef void invite_idle(self) noexcept:
        cdef Py_ssize_t seat
        if self.team.forks != forks:
            return
        resize_team(self.team, self.team.fair_size())
        for seat in range(1, self.team.size):
            if atomic_load(&member(self.team, seat).state, ACQUIRE) == HELD:
                invite(member(self.team, seat), NULL, <void*>self)
        wake_members(self.team)

    cdef bint has_busy_workers(self) noexcept:
        """Give back those that have finished, and pause if any has not."""
        if self.team.forks != forks:
            return False
        resize_team(self.team, 1)
        if self.team.size > 1:
            with nogil:
                usleep(LOOK_EVERY_US)
        return self.team.size > 1


cdef void help_python_loop(Worker* me) noexcept nogil:
    if Py_IsInitialized():  # else Python is exiting, and gives no other thread the GIL
        call_on_items(me)


cdef void call_on_items(Worker* me) noexcept with gil:
    """It leaves the loop early if other Teams have come to need its CPU."""
    cdef PythonLoop loop = <PythonLoop>me.context
    try:
        while me.seat < loop.team.fair_size() and (item := loop.take()) is not None:
            loop.function(item)
    except BaseException as error:
        loop.fail(error)

# Guard: what every call that reads mapped bytes runs inside.
# Uses lock.pxi: enter_by_operator; watch.pxi: Verdict, Stamp, Watch and more; faults.pxi: guarded_calls, catch_faults,
#   stop_catching; allocation.pxi: root_of; file_allocation.pxi: MMapAllocation.

cdef extern from *:
    """
    static __thread Py_ssize_t mmrt_own_calls, mmrt_own_checks;
    """
    Py_ssize_t own_calls "mmrt_own_calls"
    Py_ssize_t own_checks "mmrt_own_checks"  # verifiers that this thread is running

STATES = ("unmapped", "leased", "preserved", "watched", "changed")  # from the safest


@cython.final
cdef class Guard:
    """Raises DataLossError, on entering and on leaving, if the file behind any of `owners` has changed.

    In between, a truncation cannot kill the process. An owner is an allocation, a Tensor or a NumPy view of one.
    """

    def __cinit__(self, owners=()):
        cdef dict found = {}
        for owner in owners:
            root = root_of(owner)
            if isinstance(root, MMapAllocation) and (<MMapAllocation>root).watch:
                verifier = (<MMapAllocation>root).verifier
                found[root] = verifier and verifier()
        self.files, self.verifiers = tuple(found), found  # which then outlive a package that is closed

    @property
    def state(self):
        """That of the least safe of its files."""
        try:
            self.check()
        except DataLossError:
            return "changed"
        return STATES[max([rank_of((<MMapAllocation>file).watch) for file in self.files], default=0)]

    def check(self):
        self.enter()
        self.leave()

    __enter__ = enter_by_operator

    def __pos__(self):
        self.enter()
        return self

    def __exit__(self, kind, error, traceback):
        self.leave()

    cdef int enter(self) except -1:
        global guarded_calls, own_calls
        cdef Watch* watch
        guarded_calls += 1
        own_calls += 1
        try:
            for file in self.files:
                watch = (<MMapAllocation>file).watch
                if not is_shielded(watch):
                    catch_faults(SIGBUS, False)
                if not is_surely_intact(watch):
                    settle(<MMapAllocation>file)
        except BaseException:
            end_call()
            raise
        for file in self.files:
            (<MMapAllocation>file).watch.calls += 1
        return 0

    cdef int leave(self) except -1:
        try:
            for file in self.files:
                if not is_surely_intact((<MMapAllocation>file).watch):
                    settle(<MMapAllocation>file)
        finally:
            for file in self.files:
                (<MMapAllocation>file).watch.calls -= (<MMapAllocation>file).watch.calls > 0
            end_call()
        return 0


cdef int rank_of(Watch* watch) noexcept:
    return 2 if watch.state == PRESERVED else 1 if is_shielded(watch) else 3


cdef inline void end_call() noexcept:
    global guarded_calls, own_calls
    guarded_calls -= guarded_calls > 0  # a call may have begun in a thread that a fork left behind
    own_calls -= own_calls > 0
    if not guarded_calls and catches[True].installed:
        stop_catching()


cdef void forget_other_threads() noexcept nogil:
    global guarded_calls
    guarded_calls = min(guarded_calls, <uint64_t>own_calls)
    cdef Watch* watch = watches
    while watch:
        watch.calls = min(watch.calls, own_calls)
        watch = watch.next


pthread_atfork(NULL, NULL, forget_other_threads)


cdef int settle(MMapAllocation file) except -1:
    """Find out whether a file whose stamp has changed still has its bytes."""
    global own_checks
    cdef Watch* watch = file.watch
    cdef Stamp seen
    cdef Verdict verdict
    for _ in range(3):
        with nogil:
            verdict = examine(watch, &seen)
        if verdict == INTACT:
            return 0
        # Bytes that are right again may have been wrong while a call in progress read them.
        if verdict == LOST or same_stamp(&seen, &file.refused) or watch.calls and file.refused.size:
            break
        verify = file.verifier and file.verifier()
        if verify is None and verdict == SUSPECT:
            break
        own_checks += 1
        try:
            if verify is not None:
                verify(file)
        except (Error, ImportError):  # a daemon may no longer reach the code that checks
            break
        finally:
            own_checks -= 1
        with nogil:
            verdict = INTACT if accept(watch, &seen) else SUSPECT
        if verdict == INTACT:
            file.refused.size = 0
            return 0
    if not (watch.calls and file.refused.size):
        file.refused = seen
        file.refused.size = seen.size or -1
    how = "was cut short or could not be read" if verdict == LOST else "was overwritten or touched"
    raise DataLossError(
        f"{file.name} {how} while it was mapped. Open it again, and replace a model by renaming over it."
    )

# A long program in the main thread runs a slice at a time, and Python's signal handlers run in between.
# Uses step.pxi: SLICE_COST, Frame, Step; pool.pxi: Pool, forks, run_tasks.

from libc.math cimport floor


cdef bint handles_signals() except -1:
    import threading  # only for a long program: it would add a millisecond to a short one's first answer

    return threading.current_thread() is threading.main_thread()


cdef int run_in_slices(
    PyObject** steps, ssize count, const Frame* frame, float* scratch, ssize floats, Pool* pool
) except -1:
    """No task is in progress while a handler runs, so it may raise, run the same Session, or fork."""
    cdef uint64_t forks_before = forks
    cdef ssize number = 0, task = 0, tasks, end, threads = pool.size if pool else 1
    cdef double left, each
    cdef unsigned before
    while number < count:
        with nogil:
            before, left = mmrt_flush_subnormals(), SLICE_COST
            while number < count and left > 0:
                tasks = (<Step>steps[number]).tasks
                each = max((<Step>steps[number]).cost / max(tasks, 1), 1.0)
                end = task + <ssize>min(<double>(tasks - task), threads * max(floor(SLICE_COST / each), 1.0))
                run_tasks(steps[number], task, end, frame, scratch, floats, pool)
                left -= each * ceil_div(end - task, threads)
                number, task = number + (end == tasks), end if end < tasks else 0
            mmrt_restore_subnormals(before)
        PyErr_CheckSignals()
        if forks != forks_before:
            pool, threads = NULL, 1
    return 0

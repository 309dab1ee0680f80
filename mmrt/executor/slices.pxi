# A long program in the main thread runs a slice at a time, and Python's signal handlers run in between.
# Uses step.pxi: SLICE_COST, Frame, Step; tasks.pxi: run_tasks; runtime.pxi: Runtime.

from libc.math cimport floor


cdef bint handles_signals() except -1:
    import threading  # only for a long program: it would add a millisecond to a short one's first answer

    return threading.current_thread() is threading.main_thread()


cdef int run_in_slices(
    PyObject** steps, ssize count, const Frame* frame, float* scratch, ssize floats, Runtime sharing
) except -1:
    """Use the team of `sharing`, unless that is None.

    While a handler runs, no task is in progress and no team is entered, so it may raise, run the same Session, or fork.
    """
    cdef Team team
    cdef ssize number = 0, task = 0, tasks, end, threads
    cdef double left, each
    cdef unsigned before
    while number < count:
        team = None if sharing is None else sharing.enter_team()
        with nogil:
            before, left = mmrt_flush_subnormals(), SLICE_COST
            while number < count and left > 0:
                tasks = (<Step>steps[number]).tasks
                each = max((<Step>steps[number]).cost / max(tasks, 1), 1.0)
                threads = 1 if team is None else team.fair_size()
                end = task + <ssize>min(<double>(tasks - task), threads * max(floor(SLICE_COST / each), 1.0))
                run_tasks(steps[number], task, end, frame, scratch, floats, team)
                left -= each * ceil_div(end - task, threads)
                number, task = number + (end == tasks), end if end < tasks else 0
            mmrt_restore_subnormals(before)
            if team is not None:
                team.leave()
        PyErr_CheckSignals()
    return 0

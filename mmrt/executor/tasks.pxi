# Running a step's tasks, on the calling thread or on a Team.
# Uses step.pxi: Frame, Step.

ctypedef struct StepRun:
    PyObject* step
    const Frame* frame
    float* scratch
    ssize floats  # of the scratch, for each thread


cdef inline void run_tasks(
    PyObject* step, ssize first, ssize end, const Frame* frame, float* scratch, ssize floats, Team team
) noexcept nogil:
    """`scratch` has `floats` for each thread. If `team` is None, the caller runs them all."""
    cdef StepRun run = StepRun(step, frame, scratch, floats)
    cdef ssize task
    if team is not None and end - first > 1:
        team.run(run_task, &run, first, end)
    else:
        for task in range(first, end):
            (<Step>step).run(frame, task, scratch)


cdef void run_task(void* context, ssize task, ssize seat) noexcept nogil:
    cdef StepRun* run = <StepRun*>context
    cdef unsigned before = mmrt_flush_subnormals() if seat else 0  # the caller has done so for its whole run
    (<Step>run.step).run(run.frame, task, run.scratch + seat * run.floats)
    if seat:
        mmrt_restore_subnormals(before)

# Worker threads. Each starts on its own share of a step's tasks, so that it meets the data that it wrote in the
# step before, and then takes over what the others have left. A worker that is asleep or descheduled delays nobody.
# Uses step.pxi: Frame, share, Step.

from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

from mmrt._system cimport *

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    YIELD_AFTER_NS = 20_000   # from then on a waiting thread offers its core to other processes
    STALLED_AFTER_NS = 60_000
    SLEEP_AFTER_NS = 300_000  # long enough to span the Python between two runs

# Each of these fills two cache lines, as CPUs fetch lines in pairs.
ctypedef struct Worker:
    uint64_t tasks  # the next task in the low half, and the end in the high half
    void* pool
    pthread_t thread
    uint64_t busy  # it has claimed tasks that it has not yet reported
    char padding[96]

ctypedef struct Pool:
    uint64_t epoch  # counts steps
    PyObject* step
    const Frame* frame
    float* scratch
    ssize scratch_floats
    ssize size  # counting the caller, who is worker 0
    Worker* workers
    uint64_t stopping
    char padding[64]
    uint64_t finished
    char more_padding[120]
    uint64_t sleeping
    pthread_mutex_t mutex
    pthread_cond_t wake

cdef uint64_t forks = 0  # a child has none of its parent's threads


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


pthread_atfork(NULL, NULL, count_fork)


cdef bint spin_until(uint64_t* word, uint64_t value, int64_t patience) noexcept nogil:
    """Wait for `word` to reach `value`. Give up after `patience` nanoseconds, unless that is 0."""
    cdef int64_t began = 0, waited
    cdef unsigned spins = 0
    while atomic_load(word, ACQUIRE) < value:
        spin_pause()
        spins += 1
        if spins % 64 == 0:
            began = began or now_ns()
            waited = now_ns() - began
            if patience and waited > patience:
                return False
            if waited > YIELD_AFTER_NS:
                sched_yield()
    return True


cdef inline ssize claim(Worker* owner, bint from_front) noexcept nogil:
    cdef uint64_t seen = atomic_load(&owner.tasks, ACQUIRE)
    while <uint32_t>seen < seen >> 32:
        if atomic_replace(&owner.tasks, &seen, seen + 1 if from_front else seen - (1ULL << 32), True, ACQUIRE, ACQUIRE):
            return <ssize><uint32_t>seen if from_front else <ssize>(seen >> 32) - 1
    return -1


cdef void work(Pool* pool, ssize me) noexcept nogil:
    # The step is read only after a claim, and cannot change until that claim is reported as finished.
    cdef ssize task, other, done = 0
    for other in range(pool.size):
        while True:
            task = claim(&pool.workers[(me + other) % pool.size], other == 0)
            if task < 0:
                break
            if not done:
                atomic_store(&pool.workers[me].busy, True, RELEASE)
            (<Step>pool.step).run(pool.frame, task, pool.scratch + me * pool.scratch_floats)
            done += 1
    if done:
        atomic_add(&pool.finished, done, RELEASE)
        atomic_store(&pool.workers[me].busy, False, RELEASE)


cdef void* serve(void* argument) noexcept nogil:
    cdef Pool* pool = <Pool*>(<Worker*>argument).pool
    cdef uint64_t seen = 0
    mmrt_flush_subnormals()
    while True:
        if not spin_until(&pool.epoch, seen + 1, SLEEP_AFTER_NS):
            pthread_mutex_lock(&pool.mutex)
            while True:
                atomic_store(&pool.sleeping, True, ORDERED)
                if atomic_load(&pool.epoch, ORDERED) != seen:
                    break
                pthread_cond_wait(&pool.wake, &pool.mutex)
            pthread_mutex_unlock(&pool.mutex)
        seen = atomic_load(&pool.epoch, ACQUIRE)
        if atomic_load(&pool.stopping, ACQUIRE):
            return NULL
        work(pool, <Worker*>argument - pool.workers)


cdef void announce(Pool* pool) noexcept nogil:
    atomic_add(&pool.epoch, 1, ORDERED)
    if atomic_load(&pool.sleeping, ORDERED):
        pthread_mutex_lock(&pool.mutex)
        atomic_store(&pool.sleeping, False, ORDERED)
        pthread_cond_broadcast(&pool.wake)
        pthread_mutex_unlock(&pool.mutex)
        for worker in range(1, pool.size):
            move_away(pool.workers[worker].thread)


cdef inline void run_tasks(
    PyObject* step, ssize first, ssize end, const Frame* frame, float* scratch, ssize floats, Pool* pool
) noexcept nogil:
    """`scratch` has `floats` for each thread. Without a pool, the caller runs them all."""
    cdef ssize task
    if pool and end - first > 1:
        pool.step, pool.frame, pool.scratch, pool.scratch_floats = step, frame, scratch, floats
        run_shared(pool, first, end - first)
    else:
        for task in range(first, end):
            (<Step>step).run(frame, task, scratch)


cdef void run_shared(Pool* pool, ssize start, ssize tasks) noexcept nogil:
    cdef uint64_t goal = atomic_load(&pool.finished, ACQUIRE) + tasks, first, end
    cdef ssize worker
    for worker in range(pool.size):
        first, end = start + share(tasks, pool.size, worker), start + share(tasks, pool.size, worker + 1)
        atomic_store(&pool.workers[worker].tasks, first | end << 32, RELEASE)
    announce(pool)
    work(pool, 0)
    while not spin_until(&pool.finished, goal, STALLED_AFTER_NS):
        for worker in range(1, pool.size):
            if atomic_load(&pool.workers[worker].busy, ACQUIRE) and not is_running(pool.workers[worker].thread):
                lend_cpu(&pool.workers[worker])


cdef void lend_cpu(Worker* worker) noexcept nogil:
    """A worker that lost its CPU in the middle of a task would wait milliseconds for it, while the caller's is idle."""
    move_here(worker.thread)
    while atomic_load(&worker.busy, ACQUIRE):
        sched_yield()
    move_away(worker.thread)


cdef Pool* start_pool(ssize size) noexcept nogil:
    """Return a pool with as many of the threads as the system will give, or NULL."""
    cdef void* block
    cdef size_t header = ceil_div(sizeof(Pool), 128) * 128
    if posix_memalign(&block, 128, header + size * sizeof(Worker)):
        return NULL
    memset(block, 0, header + size * sizeof(Worker))
    cdef Pool* pool = <Pool*>block
    pool.workers, pool.size = <Worker*>(<char*>block + header), 1
    pthread_mutex_init(&pool.mutex, NULL)
    pthread_cond_init(&pool.wake, NULL)
    while pool.size < size:
        pool.workers[pool.size].pool = pool
        if start_thread(&pool.workers[pool.size].thread, serve, &pool.workers[pool.size]):
            break
        move_away(pool.workers[pool.size].thread)
        pool.size += 1
    return pool


cdef void stop_pool(Pool* pool) noexcept nogil:
    atomic_store(&pool.stopping, True, RELEASE)
    announce(pool)
    for worker in range(1, pool.size):
        pthread_join(pool.workers[worker].thread, NULL)
    free(pool)

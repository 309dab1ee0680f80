# The process's one pool of worker threads. A Team holds some of them for a while, and shares its loops among them.
#
# Each member starts on its own share of a loop's tasks, so that it meets the data that it wrote in the loop before, and
# then takes over what the others have left. A worker that is asleep or descheduled delays nobody, as its invitation
# is withdrawn. Workers start on first need, and stop when the last Team is gone.
# Uses python_loop.pxi: help_python_loop.

from posix.stdlib cimport posix_memalign

cdef enum:
    YIELD_AFTER_NS = 20_000   # from then on a waiting thread offers its core to other processes
    STALLED_AFTER_NS = 60_000
    SLEEP_AFTER_NS = 300_000  # long enough to span the Python between two runs
    LINE_PAIR = 128           # bytes; CPUs fetch cache lines in pairs

cdef enum WorkerState:
    FREE = 0      # any Team may take it
    HELD = 1      # by a Team, whose caller alone may now change it
    INVITED = 2   # to a loop. Either the worker accepts, or the caller withdraws the invitation
    WORKING = 3   # the caller has to wait for it
    STOPPING = 4

# All that a worker is told about a loop lies in the first cache line.
ctypedef struct Worker:
    uint64_t tasks  # its share: the next task in the low half, and the end in the high half
    uint64_t state
    uint64_t rings  # counts the times that it was told to look at its state
    uint64_t sleeping
    Task run
    void* context
    PyObject* team
    Py_ssize_t seat  # its place in the team, where the caller has 0
    Worker* next
    pthread_t thread
    pthread_mutex_t mutex
    pthread_cond_t wake

ctypedef struct Pool:
    uint64_t newest   # the address of the first in a list of all the workers, which only grows while there is a Team
    uint64_t size
    uint64_t callers  # Teams that are entered
    uint64_t wanted   # workers that those would like, in all
    uint64_t cpus     # that the process may use; 0 until Teams first compete for them
    Py_ssize_t teams  # that exist, under the GIL

cdef Pool pool
forks = 0


cdef void forget_workers() noexcept nogil:
    """A forked child has none of its parent's threads."""
    global forks
    forks += 1
    pool.newest = pool.size = pool.callers = pool.wanted = pool.cpus = 0


pthread_atfork(NULL, NULL, forget_workers)


@cython.final
@cython.no_gc
cdef class Team:
    """A calling thread and up to `threads - 1` of the pool's workers. It serves one caller at a time.

    Between `enter` and `leave`, the caller may `run` loops, but neither fork nor let a signal handler do so. Teams that
    are entered at once divide the CPUs among them, anew before each loop.
    """

    def __cinit__(self, Py_ssize_t threads):
        pool.teams += 1
        self.threads = max(threads, 1)
        self.members = <void**>calloc(self.threads, sizeof(Worker*))
        if not self.members:
            raise MemoryError
        self.members[0] = new_worker()  # it has no thread, and only holds the caller's share
        if not self.members[0]:
            raise MemoryError

    def __dealloc__(self):
        if self.members:
            free(self.members[0])
            free(self.members)
        pool.teams -= 1
        if not pool.teams:
            stop_workers()

    cdef Team enter(self):
        """Return the Team to run on and to leave: this one or, while another caller has it, one with no workers."""
        if not pool.cpus and atomic_load(&pool.callers, ACQUIRE):
            from mmrt.threads import usable_cpus

            pool.cpus = usable_cpus()
        if atomic_load(&self.is_entered, ACQUIRE) and self.forks == forks:
            return Team(1).enter()
        self.is_entered, self.forks, self.size, self.may_start = True, forks, 1, True
        member(self, 0).tasks = 0
        atomic_add(&pool.callers, 1, ORDERED)
        atomic_add(&pool.wanted, self.threads - 1, ORDERED)
        return self

    cdef void leave(self) noexcept nogil:
        resize_team(self, 1)
        atomic_add(&pool.wanted, 1 - self.threads, ORDERED)
        atomic_add(&pool.callers, -1, ORDERED)
        atomic_store(&self.is_entered, False, RELEASE)

    cdef Py_ssize_t fair_size(self) noexcept nogil:
        """Return the threads that it is due. Teams divide the CPUs that callers leave, in proportion to their wishes."""
        cdef Py_ssize_t spare = max(most_threads(self) - <Py_ssize_t>atomic_load(&pool.callers, ACQUIRE), 0)
        cdef Py_ssize_t wanted = atomic_load(&pool.wanted, ACQUIRE)
        if wanted <= spare:
            return self.threads
        return 1 + ((self.threads - 1) * spare + wanted - 1) // wanted

    cdef void run(self, Task task, void* context, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
        """Call `task(context, number, seat)` for each number from `first` up to `end`, which is below 2**32.

        `seat` is below `threads`, and no two calls in progress have the same one.
        """
        cdef Py_ssize_t seat, count = end - first
        cdef uint64_t start, stop
        resize_team(self, self.fair_size())
        for seat in range(self.size):
            start, stop = first + count * seat // self.size, first + count * (seat + 1) // self.size
            atomic_store(&member(self, seat).tasks, start | stop << 32, RELEASE)
            invite(member(self, seat), task, context)
        wake_members(self)
        work_on_shares(member(self, 0), self)
        for seat in range(1, self.size):
            await_worker(member(self, seat))


cdef inline Worker* member(Team team, Py_ssize_t seat) noexcept nogil:
    return <Worker*>team.members[seat]


cdef inline Py_ssize_t most_threads(Team team) noexcept nogil:
    """Return how many threads, of all Teams together, this one lets run. It may ask for more than there are CPUs."""
    return max(<Py_ssize_t>atomic_load(&pool.cpus, ACQUIRE), team.threads)


cdef void resize_team(Team team, Py_ssize_t size) noexcept nogil:
    """Come as near to `size` threads as can be done without waiting."""
    cdef Worker* worker
    while team.size > size and withdraw(member(team, team.size - 1)):
        team.size -= 1
        atomic_store(&member(team, team.size).state, FREE, RELEASE)
    worker = <Worker*>atomic_load(&pool.newest, ACQUIRE)
    while team.size < size:
        while worker and not change_state(worker, FREE, HELD):
            worker = worker.next
        team.members[team.size] = worker if worker else start_worker(team)
        if not team.members[team.size]:
            return
        member(team, team.size).team, member(team, team.size).seat = <PyObject*>team, team.size
        team.size += 1


cdef inline bint change_state(Worker* worker, uint64_t old, uint64_t new) noexcept nogil:
    return atomic_load(&worker.state, ACQUIRE) == old and atomic_replace(&worker.state, &old, new, False, ORDERED, ACQUIRE)


cdef inline void invite(Worker* worker, Task task, void* context) noexcept nogil:
    worker.run, worker.context = task, context
    ring(worker, INVITED)


cdef inline void ring(Worker* worker, WorkerState state) noexcept nogil:
    atomic_store(&worker.state, state, RELEASE)
    atomic_store(&worker.rings, worker.rings + 1, RELEASE)


cdef inline bint withdraw(Worker* worker) noexcept nogil:
    """Take back an invitation that was not accepted, and return whether the worker is idle."""
    return change_state(worker, INVITED, HELD) or atomic_load(&worker.state, ACQUIRE) == HELD


cdef void wake_members(Team team) noexcept nogil:
    cdef Py_ssize_t seat
    atomic_fence(ORDERED)  # so either a worker sees that it was rung, or this sees that it sleeps
    for seat in range(1, team.size):
        if atomic_load(&member(team, seat).sleeping, ACQUIRE):
            wake_worker(member(team, seat))
            move_away(member(team, seat).thread)


cdef void wake_worker(Worker* worker) noexcept nogil:
    pthread_mutex_lock(&worker.mutex)
    atomic_store(&worker.sleeping, False, ORDERED)
    pthread_mutex_unlock(&worker.mutex)
    pthread_cond_broadcast(&worker.wake)


cdef void await_worker(Worker* worker) noexcept nogil:
    """A worker that lost its CPU in the middle of a task would wait milliseconds for it, so it is lent the caller's."""
    while not (withdraw(worker) or spin_while(&worker.state, WORKING, STALLED_AFTER_NS)):
        if not is_running(worker.thread):
            move_here(worker.thread)
            while atomic_load(&worker.state, ACQUIRE) == WORKING:
                sched_yield()
            move_away(worker.thread)


cdef bint spin_while(uint64_t* word, uint64_t value, int64_t patience) noexcept nogil:
    """Wait for `word` to change from `value`. Return False if it has not after `patience` nanoseconds."""
    cdef int64_t began = 0, waited
    cdef unsigned spins = 0
    while atomic_load(word, ACQUIRE) == value:
        spin_pause()
        spins += 1
        if spins % 64 == 0:
            began = began or now_ns()
            waited = now_ns() - began
            if waited > patience:
                return False
            if waited > YIELD_AFTER_NS:
                sched_yield()
    return True


cdef inline Py_ssize_t claim_task(Worker* owner, bint from_front) noexcept nogil:
    cdef uint64_t seen = atomic_load(&owner.tasks, ACQUIRE)
    while <uint32_t>seen < seen >> 32:
        if atomic_replace(&owner.tasks, &seen, seen + 1 if from_front else seen - (1ULL << 32), True, ACQUIRE, ACQUIRE):
            return <Py_ssize_t><uint32_t>seen if from_front else <Py_ssize_t>(seen >> 32) - 1
    return -1


cdef void work_on_shares(Worker* me, Team team) noexcept nogil:
    cdef Py_ssize_t number, other
    for other in range(team.size):
        while (number := claim_task(member(team, (me.seat + other) % team.size), other == 0)) >= 0:
            me.run(me.context, number, me.seat)


cdef void* serve_teams(void* argument) noexcept nogil:
    cdef Worker* me = <Worker*>argument
    cdef uint64_t seen = 0
    while True:
        if not spin_while(&me.rings, seen, SLEEP_AFTER_NS):
            sleep_until_rung(me, seen)
        seen = atomic_load(&me.rings, ACQUIRE)
        if atomic_load(&me.state, ACQUIRE) == STOPPING:
            return NULL
        if change_state(me, INVITED, WORKING):
            if me.run:
                work_on_shares(me, <Team>me.team)
            else:
                help_python_loop(me)
            atomic_store(&me.state, HELD, RELEASE)


cdef void sleep_until_rung(Worker* me, uint64_t seen) noexcept nogil:
    pthread_mutex_lock(&me.mutex)
    while True:
        atomic_store(&me.sleeping, True, ORDERED)
        if atomic_load(&me.rings, ORDERED) != seen:
            break
        pthread_cond_wait(&me.wake, &me.mutex)
    atomic_store(&me.sleeping, False, ORDERED)
    pthread_mutex_unlock(&me.mutex)


cdef Worker* new_worker() noexcept nogil:
    cdef void* block
    if posix_memalign(&block, LINE_PAIR, (sizeof(Worker) + LINE_PAIR - 1) // LINE_PAIR * LINE_PAIR):
        return NULL
    return <Worker*>memset(block, 0, sizeof(Worker))


cdef Worker* start_worker(Team team) noexcept nogil:
    """Return a new worker that is held, or NULL if the pool is full or the system gives no more threads."""
    cdef uint64_t size = atomic_load(&pool.size, ACQUIRE), newest
    while True:
        if not team.may_start or <Py_ssize_t>size >= most_threads(team) - 1:
            return NULL
        if atomic_replace(&pool.size, &size, size + 1, True, ORDERED, ACQUIRE):
            break
    cdef Worker* worker = new_worker()
    if worker:
        worker.state = HELD
        pthread_mutex_init(&worker.mutex, NULL)
        pthread_cond_init(&worker.wake, NULL)
    if not worker or start_thread(&worker.thread, serve_teams, worker):
        free(worker)
        atomic_add(&pool.size, -1, ORDERED)
        team.may_start = False
        return NULL
    move_away(worker.thread)
    while True:
        newest = atomic_load(&pool.newest, ACQUIRE)
        worker.next = <Worker*>newest
        if atomic_replace(&pool.newest, &newest, <uintptr_t>worker, True, ORDERED, ACQUIRE):
            return worker


cdef void stop_workers() noexcept:
    cdef Worker* worker = <Worker*>pool.newest
    cdef Worker* following = worker
    if not worker:
        return
    pool.newest = pool.size = 0  # a Team that is made meanwhile starts others
    with nogil:
        while following:
            ring(following, STOPPING)
            wake_worker(following)
            following = following.next
        while worker:
            pthread_join(worker.thread, NULL)
            following = worker.next
            free(worker)
            worker = following

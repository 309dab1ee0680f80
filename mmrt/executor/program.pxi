# Program: native steps for one set of input shapes, run without the GIL. Runtime: what a Session's programs share.

cdef enum:
    SHARED_PROGRAM_COST = 3_000_000  # below this, waking a thread takes longer than the run
    SHARED_AWAKE_COST = 600_000      # the same for runs so close together, as a loop's are, that threads stay awake
    BACK_TO_BACK_NS = 200_000
    STEP_BYTES_PER_WORD = 64         # about what a step takes in memory, for each word of its tape

cdef tuple STEPS = (FormulaStep, GemmStep, WindowStep, WinogradStep, ChainStep, PairStep)  # in the order of their numbers
cdef object MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def instruction_sets():
    """Return the names of the kernel builds that this CPU can run, fastest first."""
    cdef const Kernels* found[3]
    return [found[i].name.decode() for i in range(mmrt_supported_kernels(found))]


@cython.final
@cython.no_gc
cdef class Runtime:
    """A Session's kernels, threads, arenas and kept programs. The GIL guards its state."""

    cdef const Kernels* kernels
    cdef readonly ssize threads
    cdef readonly bint closed
    cdef Pool* pool
    cdef uint64_t pool_forks
    cdef bint pool_busy
    cdef int64_t last_run  # when the last one that was worth sharing ended
    cdef Arenas arenas
    cdef KeptPrograms programs
    cdef bint is_watched  # by the thread that releases idle memory, which a fork leaves behind
    cdef uint64_t watch_forks
    cdef object __weakref__

    def __cinit__(self, ssize threads, str instruction_set=None):
        cdef const Kernels* found[3]
        mmrt_supported_kernels(found)
        names = instruction_sets()
        if instruction_set and instruction_set not in names:
            raise InvalidArgumentError(f"this CPU has no instruction set {instruction_set!r}, only {', '.join(names)}")
        self.kernels = found[<int>names.index(instruction_set) if instruction_set else 0]
        self.threads, self.arenas, self.programs = threads, Arenas(), KeptPrograms()

    def __dealloc__(self):
        self.drop_pool()

    @property
    def instruction_set(self):
        return self.kernels.name.decode()

    def close(self):
        """Stop the threads and free the arenas, each as soon as no run is using it."""
        self.closed = True
        self.arenas.clear()
        if not self.pool_busy:
            self.drop_pool()

    cdef void drop_pool(self) noexcept:
        cdef Pool* pool = self.pool
        self.pool = NULL
        if pool and self.pool_forks == forks:
            with nogil:
                stop_pool(pool)

    cdef Pool* take_pool(self) noexcept:
        """Return the threads, or NULL if another run has them and this one must make do with its own."""
        if self.pool_forks != forks:
            free(self.pool)
            self.pool, self.pool_busy, self.pool_forks = NULL, False, forks
        if self.pool_busy:
            return NULL
        if not self.pool:
            self.pool = start_pool(self.threads)
        self.pool_busy = self.pool != NULL
        return self.pool

    cdef void return_pool(self) noexcept:
        self.pool_busy = False
        if self.closed:
            self.drop_pool()

    cdef int return_arena(self, Arena arena) except -1:
        self.arenas.give_back(arena)
        if self.closed:
            self.arenas.clear()
        return self.watch_if_large()

    cdef inline bint holds_much(self) noexcept:
        return self.arenas.nbytes > KEPT_ARENA_BYTES or self.programs.nbytes > KEPT_PROGRAM_BYTES

    cdef inline int watch_if_large(self) except -1:
        if self.holds_much() and not (self.is_watched and self.watch_forks == forks):
            from mmrt.executor.idle import watch

            self.is_watched, self.watch_forks = watch(self), forks
        return 0

    def release_idle(self):
        """Give back what no run has used since the last call. Return whether much is still held."""
        self.arenas.release_idle()
        self.programs.release_idle()
        self.is_watched = self.holds_much()
        return self.is_watched


@cython.final
@cython.no_gc
cdef class Program:
    """Runs the steps of a `tape` on the inputs at the positions `reads`, which have `sizes` floats.

    Each of `results` is an array that is known already, or the shape of one that the steps fill. The tape's constants
    lie in `constants`: a file, or a list of the arrays whose addresses it holds. `numbers` has those that it made.
    `derived_bytes` are those of the constants and results that were worked out for this program alone.
    The list `spans` is given the start and end of each part of the file that a step reads.
    """

    cdef Runtime runtime
    cdef tuple steps
    cdef readonly size_t arena_bytes
    cdef size_t work_bytes    # of a run's arena, with the threads' scratch
    cdef size_t result_bytes
    cdef size_t nbytes        # that keeping it holds
    cdef tuple reads, results
    cdef object constants
    cdef bytes numbers
    cdef char* origin
    cdef ssize scratch
    cdef double shared_cost  # of the steps that threads could share
    cdef bint is_long

    def __cinit__(
        self, Runtime runtime not None, bytes words not None, reads, sizes, results, constants, size_t derived_bytes=0,
        list spans=None,
    ):
        self.runtime, self.reads, self.results, self.constants = runtime, tuple(reads), tuple(results), constants
        cdef Tape tape = Tape(words)
        self.arena_bytes = tape.between(0, MAX_SIZE) * 64
        cdef ssize count = tape.count()
        self.numbers, tape.next = (<char*>tape.next)[: count * sizeof(int64_t)], tape.next + count
        filled = [prod(result) * sizeof(float) for result in self.results if type(result) is tuple]
        if (needed := self.arena_bytes + sum(filled)) > MEMORY:  # the system might grant it, and then kill the process
            raise ResourceExhaustedError(f"this run needs {needed} bytes, but the machine has {MEMORY}")
        self.result_bytes = sum(filled)
        self.nbytes = derived_bytes + len(self.numbers) + (tape.end - tape.next) * STEP_BYTES_PER_WORD
        if type(constants) is not list:
            self.origin = (<Allocation?>constants).data
        tape.sizes = [len(constants) if self.origin else 1 << 62, len(self.numbers), self.arena_bytes, 0, 0]
        tape.sizes += [size * sizeof(float) for size in sizes] + filled
        tape.first_result, tape.constant_spans = FIRST_ARRAY + len(self.reads), spans
        self.steps = tuple([STEPS[tape.between(0, PAIR_STEP)](runtime, tape) for _ in range(tape.count())])
        share_prefetching(self.steps)
        cdef Step step
        cdef double total = 0
        for step in self.steps:
            require(0 < step.tasks <= INT32_MAX and 0 <= step.scratch <= MAX_SIZE, "a step is too large")
            self.scratch = max(self.scratch, ceil_div(step.scratch, 32) * 32)
            self.shared_cost += step.cost if runtime.threads > 1 and step.tasks > 1 else 0
            total += step.cost
        self.work_bytes = self.arena_bytes + self.scratch * sizeof(float) * (runtime.threads if self.shared_cost else 1)
        self.is_long = total > runtime.threads * SLICE_COST

    cdef list run(self, list inputs, list timings):
        cdef char* few[32]
        cdef ssize count = len(self.reads) + len(self.results)
        cdef char** bases = &few[0] if count <= 32 else <char**>allocate(count, sizeof(char*))
        cdef size_t fresh = self.result_bytes + (0 if self.runtime.arenas.has_one_of(self.work_bytes) else self.work_bytes)
        try:
            if fresh < LARGE_ALLOCATION:
                return self.run_with(inputs, bases, timings)
            with self.reserved(fresh):
                return self.run_with(inputs, bases, timings)
        finally:
            if bases != <char**>few:
                PyMem_Free(bases)

    cdef reserved(self, size_t fresh):
        """Return a reservation of `fresh` bytes under the cgroup's limit, giving up the spare arenas if that helps."""
        from mmrt._ceiling import Reservation, has_room

        if has_room(fresh):
            return Reservation(fresh)
        self.runtime.arenas.clear()
        return Reservation(self.result_bytes + self.work_bytes)

    cdef list run_with(self, list inputs, char** bases, list timings):
        cdef ssize used = 0, position, axis
        cdef cnp.ndarray array
        cdef cnp.npy_intp dims[64]
        for position in self.reads:
            array = inputs[position]
            if not cnp.PyArray_ISCARRAY_RO(array):
                array = inputs[position] = array.copy()
            bases[used] = array.data
            used += 1
        cdef list results = list(self.results)
        for position in range(len(results)):
            if type(shape := results[position]) is tuple:
                for axis in range(len(<tuple>shape)):
                    dims[axis] = (<tuple>shape)[axis]
                if self.origin:  # a stored program could leave part of it unwritten, and so show freed memory
                    array = results[position] = cnp.PyArray_ZEROS(len(<tuple>shape), dims, cnp.NPY_FLOAT32, False)
                else:
                    array = results[position] = cnp.PyArray_EMPTY(len(<tuple>shape), dims, cnp.NPY_FLOAT32, False)
                bases[used] = array.data
                used += 1
        if not self.steps:
            return results

        cdef cnp.ndarray clocks = None if timings is None else np.zeros(len(self.steps) + 1, np.int64)
        cdef bint borderline = SHARED_AWAKE_COST <= self.shared_cost < SHARED_PROGRAM_COST
        cdef bint shared = now_ns() - self.runtime.last_run < BACK_TO_BACK_NS if borderline else self.shared_cost >= SHARED_PROGRAM_COST
        cdef bint sliced = self.is_long and timings is None and handles_signals()
        cdef Arena arena = self.runtime.arenas.take(self.work_bytes)
        cdef Pool* pool = self.runtime.take_pool() if shared else NULL
        cdef PyObject** steps = tuple_items(self.steps)
        cdef ssize count = len(self.steps)
        cdef Frame frame
        frame.own[CONSTANT], frame.own[NUMBERS] = self.origin, PyBytes_AS_STRING(self.numbers)
        frame.own[ARENA], frame.arrays = arena.data, bases
        cdef int64_t* clock = NULL if clocks is None else <int64_t*>clocks.data
        cdef float* scratch = <float*>(arena.data + self.arena_bytes)
        cdef uint64_t forks_before = forks
        try:
            if sliced:
                run_in_slices(steps, count, &frame, scratch, self.scratch, pool)
            else:
                with nogil:
                    run_steps(steps, count, &frame, scratch, self.scratch, pool, clock)
        finally:
            if pool and forks == forks_before:
                self.runtime.return_pool()
            self.runtime.return_arena(arena)
        if self.shared_cost >= SHARED_AWAKE_COST:
            self.runtime.last_run = now_ns()
        if clock:
            for step, spent in zip(self.steps, np.diff(clocks) / 1e9):
                timings.append(((<Step>step).label(), spent, (<Step>step).flops, True))
        return results


cdef extern from "Python.h":
    PyObject** tuple_items "PySequence_Fast_ITEMS"(object sequence)


cdef void run_steps(
    PyObject** steps, ssize count, const Frame* frame, float* scratch, ssize floats, Pool* pool, int64_t* clock
) noexcept nogil:
    cdef unsigned before = mmrt_flush_subnormals()
    cdef ssize number
    if clock:
        clock[0] = now_ns()
    for number in range(count):
        run_tasks(steps[number], 0, (<Step>steps[number]).tasks, frame, scratch, floats, pool)
        if clock:
            clock[number + 1] = now_ns()
    mmrt_restore_subnormals(before)

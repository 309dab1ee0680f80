# Program: native steps for one set of input shapes, run without the GIL.
# Uses reader.pxi: require, Reader; step.pxi: SLICE_COST, Frame, round_up and more; tasks.pxi: run_tasks;
#   elementwise.pxi: ElementwiseStep; gemm.pxi: GemmStep; window.pxi: WindowStep; winograd.pxi: WinogradStep;
#   resample.pxi: ResampleStep; conv_block.pxi: ConvBlockStep; gemm_pair.pxi: GemmPairStep; recurrence.pxi:
#   RecurrenceStep; pick.pxi: PickStep; prefetch.pxi: share_prefetching; slices.pxi: handles_signals, run_in_slices;
#   arenas.pxi: Arena; runtime.pxi: Runtime.

cdef enum:
    SHARED_PROGRAM_COST = 3_000_000  # below this, waking a thread takes longer than the run
    SHARED_AWAKE_COST = 600_000      # the same for runs so close together, as a loop's are, that threads stay awake
    BACK_TO_BACK_NS = 200_000
    STEP_BYTES_PER_WORD = 24         # about what a step takes in memory, for each word of its records

cdef dict STEPS = {
    ELEMENTWISE_STEP: ElementwiseStep, GEMM_STEP: GemmStep, WINDOW_STEP: WindowStep, WINOGRAD_STEP: WinogradStep,
    CONV_BLOCK_STEP: ConvBlockStep, GEMM_PAIR_STEP: GemmPairStep, RESAMPLE_STEP: ResampleStep,
    RECURRENCE_STEP: RecurrenceStep, PICK_STEP: PickStep,
}
cdef object MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


@cython.final
@cython.no_gc
cdef class Program:
    """Runs the bytecode `words` on the inputs at the positions `reads`, which have `sizes` floats.

    Each of `results` is an array that is known already, or the shape of one that the steps fill. Its constants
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
    cdef bytes numbers, operands
    cdef char* origin
    cdef ssize scratch
    cdef double shared_cost  # of the steps that threads could share
    cdef bint is_long, is_stored

    def __cinit__(
        self, Runtime runtime not None, bytes words not None, reads, sizes, results, constants, size_t derived_bytes=0,
        list spans=None, bint is_stored=False,
    ):
        self.is_stored = is_stored
        self.runtime, self.reads, self.results, self.constants = runtime, tuple(reads), tuple(results), constants
        cdef Reader reader = Reader(words)
        reader.kernels, reader.threads = runtime.kernels, runtime.threads
        cdef Header header
        reader.read(&header, sizeof(header))
        require(header.arena_lines >= 0, "its arena has a negative size")
        self.arena_bytes = header.arena_lines * CACHE_LINE
        self.numbers = reader.skip(header.number_words)[: header.number_words * sizeof(word)]
        for result in self.results if is_stored else ():
            require(len(result) <= MAX_RANK and all([0 < size <= MAX_SIZE for size in result]), "a result has no shape")
        filled = [prod(result) * sizeof(float) for result in self.results if type(result) is tuple]
        if (needed := self.arena_bytes + sum(filled)) > MEMORY:  # the system might grant it, and then kill the process
            raise ResourceExhaustedError(f"this run needs {needed} bytes, but the machine has {MEMORY}")
        self.result_bytes = sum(filled)
        if type(constants) is not list:
            self.origin = (<Allocation?>constants).data
        reader.sizes = [0] * FIRST_ARRAY + [size * sizeof(float) for size in sizes] + filled
        reader.sizes[CONSTANT] = len(constants) if self.origin else MAX_ADDRESS
        reader.sizes[NUMBERS], reader.sizes[ARENA] = len(self.numbers), self.arena_bytes
        reader.first_result, reader.constant_spans = FIRST_ARRAY + len(self.reads), spans
        reader.read_operands(header.operands)
        self.operands = reader.operands
        cdef size_t step_bytes = (reader.end - reader.next) * STEP_BYTES_PER_WORD
        self.nbytes = derived_bytes + len(self.numbers) + len(self.operands) + step_bytes
        cdef list steps = []
        while reader.next < reader.end:
            steps.append(STEPS[reader.between(0, len(STEPS) - 1)](reader))
        self.steps = tuple(steps)
        share_prefetching(self.steps)
        cdef Step step
        cdef double total = 0
        for step in self.steps:
            self.nbytes += step.table_bytes
            require(0 < step.tasks <= INT32_MAX and 0 <= step.scratch <= MAX_SIZE, "a step is too large")
            self.scratch = max(self.scratch, round_up(step.scratch, 2 * MMRT_PANEL))
            self.shared_cost += step.cost if runtime.threads > 1 and step.tasks > 1 else 0
            total += step.cost
        self.work_bytes = self.arena_bytes + self.scratch * sizeof(float) * (runtime.threads if self.shared_cost else 1)
        self.is_long = total > runtime.threads * SLICE_COST

    cdef list run(self, list inputs, list timings):
        cdef char* few[32]
        cdef ssize count = len(self.reads) + len(self.results)
        cdef char** bases = &few[0] if count <= 32 else <char**>allocate(count, sizeof(char*))
        cdef size_t fresh = self.result_bytes + self.work_bytes * (not self.runtime.arenas.has_one_of(self.work_bytes))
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
        from mmrt._ceiling import Reservation

        def without_arenas():
            self.runtime.arenas.clear()
            return self.result_bytes + self.work_bytes

        return Reservation(fresh, without_arenas)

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
                if self.is_stored:  # bytecode from a file could leave part of it unwritten, and so show freed memory
                    array = results[position] = cnp.PyArray_ZEROS(len(<tuple>shape), dims, cnp.NPY_FLOAT32, False)
                else:
                    array = results[position] = cnp.PyArray_EMPTY(len(<tuple>shape), dims, cnp.NPY_FLOAT32, False)
                bases[used] = array.data
                used += 1
        if not self.steps:
            return results

        cdef cnp.ndarray clocks = None if timings is None else np.zeros(len(self.steps) + 1, np.int64)
        cdef bint shared = self.shared_cost >= SHARED_PROGRAM_COST
        if SHARED_AWAKE_COST <= self.shared_cost < SHARED_PROGRAM_COST:
            shared = now_ns() - self.runtime.last_run < BACK_TO_BACK_NS
        cdef bint sliced = self.is_long and timings is None and handles_signals()
        cdef Arena arena = self.runtime.arenas.take(self.work_bytes)
        cdef PyObject** steps = tuple_items(self.steps)
        cdef ssize count = len(self.steps)
        cdef Frame frame
        frame.own[CONSTANT], frame.own[NUMBERS] = self.origin, PyBytes_AS_STRING(self.numbers)
        frame.own[ARENA], frame.arrays = arena.data, bases
        cdef int64_t* clock = NULL if clocks is None else <int64_t*>clocks.data
        cdef float* scratch = <float*>(arena.data + self.arena_bytes)
        cdef Team team
        try:
            if sliced:
                run_in_slices(steps, count, &frame, scratch, self.scratch, self.runtime if shared else None)
            else:
                team = self.runtime.enter_team() if shared else None
                with nogil:
                    run_steps(steps, count, &frame, scratch, self.scratch, team, clock)
                    if team is not None:
                        team.leave()
        finally:
            self.runtime.return_arena(arena)
        if self.shared_cost >= SHARED_AWAKE_COST:
            self.runtime.last_run = now_ns()
        if clock:
            for step, spent in zip(self.steps, np.diff(clocks) / 1e9):
                timings.append(((<Step>step).label(), spent, (<Step>step).flops, True))
        return results


cdef void run_steps(
    PyObject** steps, ssize count, const Frame* frame, float* scratch, ssize floats, Team team, int64_t* clock
) noexcept nogil:
    cdef unsigned before = mmrt_flush_subnormals()
    cdef ssize number
    if clock:
        clock[0] = now_ns()
    for number in range(count):
        run_tasks(steps[number], 0, (<Step>steps[number]).tasks, frame, scratch, floats, team)
        if clock:
            clock[number + 1] = now_ns()
    mmrt_restore_subnormals(before)

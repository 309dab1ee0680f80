# Step: one parallel loop of a program, and how it finds its operands.
# Uses reader.pxi: Reader.

cdef enum:
    # Costs are in multiply-adds, of which a core does about 100,000 in a microsecond.
    SHARED_STEP_COST = 300_000  # below this, a step is not worth splitting
    TASK_COST = 1_500_000       # the size of task that leaves a late thread something to take over
    TASKS_PER_THREAD = 8        # at most, unless each would outlast a slice
    ELEMENT_COST = 4            # of one elementwise op on one element; its load and its store count as one each
    NARROWEST_PART = 64         # columns that a task of an elementwise step or a window is worth

cdef double SLICE_COST = 1e10  # what a thread does between two looks for Ctrl-C, and so the most that a task should be
cdef double MOST_SLICES = 1e6  # of one step, so that its tasks can be counted in 32 bits

# Where each base of an operand lies during one run.
ctypedef struct Frame:
    char* own[FIRST_ARRAY]
    char** arrays


cdef inline float* row_address(const Operand* operand, const Frame* frame, ssize row) noexcept nogil:
    cdef ssize array = operand.base - FIRST_ARRAY
    cdef char* base = frame.own[operand.base] if array < 0 else frame.arrays[array]
    cdef float* address = <float*>(<size_t>base + operand.offset)
    cdef ssize axis
    for axis in range(operand.rank - 1, 0, -1):
        address += row % operand.sizes[axis] * operand.strides[axis]
        row //= operand.sizes[axis]
    return address + row * operand.strides[0]


cdef inline ssize rows_at_one_stride(const Operand* operand, ssize row, ssize limit) noexcept nogil:
    """Return how many rows from `row`, up to `limit`, lie `row_stride` apart."""
    cdef ssize size = operand.sizes[operand.rank - 1]
    return limit if operand.rank == 1 else min(limit, size - row % size)


cdef inline ssize share(ssize total, ssize parts, ssize part) noexcept nogil:
    """Return where `part` starts when `total` is cut into `parts` that differ by at most one."""
    return total // parts * part + total % parts * part // parts


cdef inline ssize column_share(ssize columns, ssize parts, ssize part) noexcept nogil:
    """Like `share`, but cutting only between panels."""
    return min(columns, share(ceil_div(columns, MMRT_PANEL), parts, part) * MMRT_PANEL)


cdef inline ssize column_parts(ssize tasks, ssize rows, ssize columns) noexcept:
    """Return how many parts to cut the columns into, where there are too few rows for `tasks`."""
    return min(ceil_div(tasks, rows), ceil_div(columns, NARROWEST_PART))


cdef inline ssize round_up(ssize size, ssize unit) noexcept nogil:
    return ceil_div(size, unit) * unit


cdef void* allocate(ssize count, size_t size) except NULL:
    cdef void* block = PyMem_Calloc(max(count, 1), size)
    if not block:
        raise MemoryError
    return block


ctypedef struct Weights:
    ssize offset, size  # in bytes, among the constants


@cython.no_gc
cdef class Step:
    """Work cut into tasks that may run in any order, on any threads."""

    cdef const Microkernels* kernels
    cdef ssize threads, tasks
    cdef ssize scratch  # floats that each thread needs to itself
    cdef size_t table_bytes  # that it holds, if they outgrow its records
    cdef double cost
    cdef double flops
    cdef Weights weights_read  # if they are packed

    def __cinit__(self, Reader reader not None):
        self.kernels, self.threads = reader.kernels, reader.threads

    cdef ssize tasks_for(self, double cost) noexcept:
        """Record the step's cost, and return how many tasks would suit it."""
        self.cost = cost
        if cost > (TASKS_PER_THREAD * self.threads if self.threads > 1 else 2) * SLICE_COST:
            return self.threads * <ssize>min(cost / self.threads / SLICE_COST, MOST_SLICES)
        if self.threads == 1 or cost < SHARED_STEP_COST:
            return 1
        cdef ssize threads = min(self.threads, <ssize>(2 * cost / SHARED_STEP_COST))
        return threads * <ssize>max(1.0, min(<double>TASKS_PER_THREAD, cost / threads / TASK_COST))

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        pass

    cdef str label(self):
        return ""

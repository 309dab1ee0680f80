# Step: one parallel loop of a program, and how it finds its operands.

cdef enum:
    # Costs are in multiply-adds, of which a core does about 100,000 in a microsecond.
    SHARED_STEP_COST = 300_000  # below this, a step is not worth splitting
    TASK_COST = 1_500_000       # the size of task that leaves a late thread something to take over

cdef double SLICE_COST = 1e10  # what a thread does between two looks for Ctrl-C, and so the most that a task should be

ctypedef struct Frame:
    char* own[FIRST_ARRAY]
    char** arrays


cdef inline float* row_address(const Operand* operand, const Frame* frame, ssize row) noexcept nogil:
    cdef char* base = frame.own[operand.base] if operand.base < FIRST_ARRAY else frame.arrays[operand.base - FIRST_ARRAY]
    cdef float* address = <float*>(<size_t>base + operand.offset)
    cdef ssize axis
    for axis in range(operand.rank - 1, 0, -1):
        address += row % operand.sizes[axis] * operand.strides[axis]
        row //= operand.sizes[axis]
    return address + row * operand.strides[0]


cdef inline ssize row_stride(const Operand* operand) noexcept nogil:
    return operand.strides[operand.rank - 1]


cdef inline ssize even_rows(const Operand* operand, ssize row, ssize limit) noexcept nogil:
    """Return how many rows from `row`, up to `limit`, lie `row_stride` apart."""
    cdef ssize size = operand.sizes[operand.rank - 1]
    return limit if operand.rank == 1 else min(limit, size - row % size)


cdef inline ssize share(ssize total, ssize parts, ssize part) noexcept nogil:
    """Return where `part` starts when `total` is cut into `parts` that differ by at most one."""
    return total // parts * part + total % parts * part // parts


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

    cdef Runtime runtime
    cdef const Kernels* kernels
    cdef ssize tasks
    cdef ssize scratch  # floats that each thread needs to itself
    cdef double cost
    cdef double flops
    cdef Weights weights_read  # if they are packed

    cdef ssize start(self, Runtime runtime, double cost) noexcept:
        """Record the step's cost, and return how many tasks would suit it."""
        self.runtime, self.kernels, self.cost = runtime, runtime.kernels, cost
        if cost > (8 * runtime.threads if runtime.threads > 1 else 2) * SLICE_COST:
            return runtime.threads * <ssize>min(cost / runtime.threads / SLICE_COST, 1e6)
        if runtime.threads == 1 or cost < SHARED_STEP_COST:
            return 1
        cdef ssize threads = min(runtime.threads, <ssize>(2 * cost / SHARED_STEP_COST))
        return threads * <ssize>max(1.0, min(8.0, cost / threads / TASK_COST))

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        pass

    cdef str label(self):
        return ""

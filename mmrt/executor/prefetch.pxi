# Where weights do not fit the cache, a step with few multiplications for each of them waits for memory, while the steps
# before it leave memory idle. So those prefetch its weights as they go.
# Uses step.pxi: Weights, Step; gemm.pxi: GemmStep.

cdef enum:
    CACHED_WEIGHTS = 24 << 20  # bytes up to which a program's weights are taken to stay in the cache between runs
    MOST_AHEAD = 12 << 20      # bytes that may pass through the cache before prefetched ones are used

cdef double BYTES_PER_COST = 0.15  # what memory delivers during one multiply-add


cdef int share_prefetching(tuple steps) except -1:
    cdef Step step
    cdef GemmStep gemm
    cdef Weights wanted = Weights(0, 0)
    cdef ssize room = 0
    cdef double spare
    if sum([step.weights_read.size for step in steps]) <= CACHED_WEIGHTS:
        return 0
    for step in reversed(steps):
        spare = step.cost * BYTES_PER_COST - 2 * step.weights_read.size  # near its limit, memory slows the step down
        if step.weights_read.size > step.cost * BYTES_PER_COST:
            wanted, room = step.weights_read, MOST_AHEAD
        elif type(step) is GemmStep and min(spare, min(wanted.size, room)) >= 1:
            gemm = <GemmStep>step
            gemm.later = Weights(wanted.offset, <ssize>min(spare, min(wanted.size, room)))
            gemm.later_rate = 2 * gemm.later.size / gemm.flops
            wanted = Weights(wanted.offset + gemm.later.size, wanted.size - gemm.later.size)
            room -= gemm.later.size + step.weights_read.size
    return 0

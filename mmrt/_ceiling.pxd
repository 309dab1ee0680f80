cdef enum:
    LARGE_ALLOCATION = 16 << 20  # bytes that take far longer to fill than a look at the cgroup's memory does

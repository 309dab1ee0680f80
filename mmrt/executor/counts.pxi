# What `Session.stats` reports. The GIL guards these counts.
# Uses step.pxi: allocate; runtime.pxi: Runtime; program_cache.pxi: ProgramCache.

# Seconds, from 10 microseconds to 50 seconds, in Prometheus's usual steps.
LATENCY_BOUNDS = tuple([float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)])


@cython.final
@cython.no_gc
cdef class Histogram:
    """Counts values, and how many were at most each of `bounds`, which ascend."""

    cdef tuple bounds
    cdef double* limits  # the bounds, and then infinity
    cdef uint64_t* counts
    cdef readonly uint64_t count
    cdef readonly double total

    def __cinit__(self, bounds):
        self.bounds = tuple(bounds)
        self.limits = <double*>allocate(len(self.bounds) + 1, sizeof(double))
        self.counts = <uint64_t*>allocate(len(self.bounds) + 1, sizeof(uint64_t))
        for position, bound in enumerate([*self.bounds, INFINITY]):
            self.limits[position] = bound

    def __dealloc__(self):
        PyMem_Free(self.limits)
        PyMem_Free(self.counts)

    cpdef void add(self, double value) noexcept:
        cdef ssize position = 0
        while value > self.limits[position]:
            position += 1
        self.counts[position] += 1
        self.count += 1
        self.total += value

    def buckets(self):
        """Return, for each bound, how many values were at most that."""
        cdef uint64_t so_far = 0
        cdef dict found = {}
        for position, bound in enumerate(self.bounds):
            so_far += self.counts[position]
            found[bound] = so_far
        return found


@cython.final
cdef class RunCounts:
    """How many runs there were, how many of them raised, and how long they took. Each also counts in `parent`."""

    cdef Histogram latency
    cdef uint64_t errors
    cdef public RunCounts parent

    def __cinit__(self):
        self.clear()

    def clear(self):
        self.latency, self.errors = Histogram(LATENCY_BOUNDS), 0

    cdef void add(self, int64_t nanoseconds, bint failed) noexcept:
        self.latency.add(nanoseconds * 1e-9)
        self.errors += failed
        if self.parent is not None:
            self.parent.add(nanoseconds, failed)

    def add_failure(self):
        """Count a run that failed before it could start."""
        self.add(0, True)

    def report(self):
        latency = self.latency
        return {"runs": latency.count, "errors": self.errors, "seconds": latency.total, "latency": latency.buckets()}


def kept_between_runs(Runtime runtime not None):
    """Return the number of its programs, and the bytes that they and its arenas take."""
    caches = [reference() for reference in list(runtime.programs.caches)]
    programs = sum([len((<ProgramCache>cache).programs) for cache in caches if cache is not None])
    return programs, runtime.programs.nbytes + runtime.arenas.nbytes

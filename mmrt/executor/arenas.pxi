# Arena: the memory of one run. Arenas: those that a Session keeps for its next runs.
# Uses no other include.

from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap

from mmrt._system cimport prefer_huge_pages

cdef enum:
    HUGE_PAGE = 2 << 20
    SMALL_ARENA = HUGE_PAGE - (64 << 10)  # bytes up to which one grows in place, and too few for a huge page
    WASTE_DIVISOR = 16          # an arena grows by at most one part in so many, to end on a whole huge page
    OVERSIZED_RUNS = 256        # after this many runs that used under a quarter of it, an arena is given back
    KEPT_ARENA_BYTES = 32 << 20  # what an idle Session keeps, and what a busy one keeps beside its last run's arena


@cython.final
@cython.no_gc
@cython.internal
cdef class Arena:
    """Runs have used `size` of its `capacity`. The rest is untouched, and so takes no memory."""

    cdef void* mapping
    cdef char* data
    cdef size_t size, capacity, mapped
    cdef int oversized_runs
    cdef bint was_used  # since the last look for idle ones

    def __cinit__(self, size_t size):
        cdef size_t unused = -size % HUGE_PAGE
        if unused <= size // WASTE_DIVISOR:  # one fault is quicker than hundreds
            size += unused
        cdef size_t slack = HUGE_PAGE if size >= HUGE_PAGE else 1
        self.size, self.capacity = size, max(size, <size_t>SMALL_ARENA)
        self.mapped = self.capacity + slack
        cdef void* mapping = mmap(NULL, self.mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if mapping == MAP_FAILED:
            raise ResourceExhaustedError(f"cannot allocate the {size} bytes that a run needs. Is the batch too large?")
        self.mapping = mapping
        self.data = <char*>((<size_t>mapping + slack - 1) // slack * slack)
        prefer_huge_pages(self.data, size // HUGE_PAGE * HUGE_PAGE)

    def __dealloc__(self):
        if self.mapping:
            munmap(self.mapping, self.mapped)


@cython.final
@cython.no_gc
@cython.internal
cdef class Arenas:
    """The GIL guards its state."""

    cdef Arena last   # that was given back
    cdef list others  # oldest first
    cdef size_t nbytes
    cdef ssize runs   # in progress, since the fork that `forks` counts
    cdef uint64_t forks

    def __cinit__(self):
        self.others = []

    cdef inline bint has_one_of(self, size_t size) noexcept:
        return self.last is not None and self.last.size >= size

    cdef inline Arena pop(self):
        cdef Arena arena = self.last
        self.last = self.others.pop() if self.others else None
        self.nbytes -= 0 if arena is None else arena.size
        return arena

    cdef Arena take(self, size_t size):
        cdef Arena arena = self.pop()
        if arena is not None:
            arena.oversized_runs = arena.oversized_runs + 1 if size < arena.size // 4 and arena.size > HUGE_PAGE else 0
        if arena is None or arena.capacity < size or arena.oversized_runs >= OVERSIZED_RUNS:
            arena = None
            arena = Arena(size)
        arena.size = max(arena.size, size)
        self.runs = self.runs + 1 if self.forks == forks else 1
        self.forks = forks
        return arena

    cdef int give_back(self, Arena arena) except -1:
        if self.last is not None:
            self.others.append(self.last)
        self.last = arena
        arena.was_used |= not arena.oversized_runs  # or a trickle of small runs would keep a huge one
        self.nbytes += arena.size
        self.runs = max(self.runs - 1, 0)
        while not self.runs and self.nbytes - arena.size > KEPT_ARENA_BYTES:  # a burst has ended
            self.nbytes -= (<Arena>self.others.pop(0)).size
        return 0

    cdef int release_idle(self) except -1:
        """Give back, down to what an idle Session keeps, the arenas that no run has needed since the last call."""
        cdef Arena arena
        cdef list kept = []
        for arena in self.others + ([] if self.last is None else [self.last]):
            if arena.was_used or self.nbytes <= KEPT_ARENA_BYTES:
                kept.append(arena)
            else:
                self.nbytes -= arena.size
            arena.was_used = False
        self.last = kept.pop() if kept else None
        self.others = kept
        return 0

    cdef int clear(self) except -1:
        self.last, self.nbytes = None, 0
        self.others.clear()
        return 0

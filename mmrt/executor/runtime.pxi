# Runtime: what a Session's programs share.
# Uses arenas.pxi: KEPT_ARENA_BYTES, Arena, Arenas; program_cache.pxi: KEPT_PROGRAM_BYTES, KeptPrograms.


def instruction_sets(bint with_vnni=False):
    """Return the names of the kernel builds that this CPU can run, fastest first. VNNI changes only integer steps."""
    cdef const Microkernels* found[MMRT_INSTRUCTION_SETS]
    names = [found[i].name.decode() for i in range(mmrt_supported_kernels(found))]
    return [name for name in names if with_vnni or not name.endswith("_vnni")]


@cython.final
@cython.no_gc
cdef class Runtime:
    """A Session's kernels, team of threads, arenas and kept programs. The GIL guards its state."""

    cdef const Microkernels* kernels
    cdef readonly ssize threads
    cdef readonly bint closed
    cdef Team team  # None for one thread, and once it is closed
    cdef int64_t last_run  # when the last one that was worth sharing ended
    cdef Arenas arenas
    cdef KeptPrograms programs
    cdef bint is_watched  # by the thread that releases idle memory, which a fork leaves behind
    cdef uint64_t watch_forks
    cdef object __weakref__

    def __cinit__(self, ssize threads, str instruction_set=None):
        cdef const Microkernels* found[MMRT_INSTRUCTION_SETS]
        mmrt_supported_kernels(found)
        names = instruction_sets(with_vnni=True)
        if instruction_set and instruction_set not in names:
            raise InvalidArgumentError(f"this CPU has no instruction set {instruction_set!r}, only {', '.join(names)}")
        self.kernels = found[<int>names.index(instruction_set) if instruction_set else 0]
        self.threads, self.arenas, self.programs = threads, Arenas(), KeptPrograms()
        self.team = Team(threads) if threads > 1 else None

    @property
    def instruction_set(self):
        return self.kernels.name.decode()

    def close(self):
        """Let go of the threads and free the arenas, each as soon as no run is using it."""
        self.closed = True
        self.arenas.clear()
        self.team = None

    cdef Team enter_team(self):
        """Return the entered Team for a run, or None. One run at a time has workers, so that `threads` bounds them."""
        cdef Team team = self.team
        return None if team is None else team.enter()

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

# ProgramCache: the programs of one partition, for the shapes that it has met.
# Uses reader.pxi: require; runtime.pxi: Runtime; program.pxi: Program; plan.pxi: Plan.

from weakref import ref

cdef enum:
    KEPT_PROGRAM_BYTES = 32 << 20  # in one Session, with what they worked out from shapes, such as a causal mask
    MOST_PROGRAMS = 1024           # in one cache
    CALL_BYTES = 4096              # about what a plan holds for each of its calls

cdef str NO_VALUE = "an input has no value, as it comes from a branch or a loop that did not run"


@cython.final
@cython.no_gc_clear
cdef class ProgramCache:
    """`specialise` gives a Program, or a Plan, for each new set of input shapes.

    The inputs marked in `by_value` are shapes or axes themselves, so their values count too.
    """

    cdef Runtime runtime
    cdef object specialise, __weakref__
    cdef bytes by_value, last_key  # comparing with the last is quicker than hashing
    cdef object last_program
    cdef readonly dict programs
    cdef size_t nbytes

    def __cinit__(self, Runtime runtime not None, specialise, by_value):
        self.runtime, self.specialise, self.by_value, self.programs = runtime, specialise, bytes(by_value), {}
        runtime.programs.caches.add(ref(self, runtime.programs.caches.discard))

    def __dealloc__(self):
        if self.runtime is not None:
            self.runtime.programs.nbytes -= self.nbytes

    cdef bytes key(self, list inputs):
        cdef ssize size = 0
        cdef cnp.ndarray array
        require(len(inputs) == len(self.by_value), "a recipe has the wrong number of inputs")
        for item in inputs:
            if not cnp.PyArray_CheckExact(item):
                problem = f"a {type(item).__name__} was given where a tensor is needed"
                raise InvalidArgumentError(NO_VALUE if item is None else problem)
            size += 2 + (<cnp.ndarray>item).ndim
        cdef bytes key = PyBytes_FromStringAndSize(NULL, size * sizeof(ssize))
        cdef ssize* cursor = <ssize*>PyBytes_AS_STRING(key)
        for array in inputs:
            cursor[0], cursor[1] = array.descr.type_num * 2 + cnp.PyArray_ISNOTSWAPPED(array), array.ndim
            for size in range(array.ndim):
                cursor[2 + size] = array.shape[size]
            cursor += 2 + array.ndim
        for size in range(len(inputs)):
            if self.by_value[size]:
                array = inputs[size]
                key += repr(array.tolist()).encode() if array.descr.type_num == cnp.NPY_OBJECT else array.tobytes()
        return key

    cdef list run(self, list inputs, list timings):
        key = self.key(inputs)
        program = self.last_program if key == self.last_key else self.programs.get(key)
        cdef bint is_new = program is None
        if is_new:
            enter_gate()
            try:
                program = self.specialise(inputs)
            finally:
                leave_gate()
            self.drop(key)  # another thread may have made one too
        self.last_key, self.last_program, self.runtime.programs.was_used = key, program, True
        if is_new:
            self.keep(key, program)
        if type(program) is Program:
            return (<Program>program).run(inputs, timings)
        return (<Plan?>program).run(inputs, timings)

    cdef int keep(self, bytes key, program) except -1:
        if len(self.programs) >= MOST_PROGRAMS:
            self.drop(list(self.programs)[<size_t>hash(key) % <size_t>len(self.programs)])
        self.programs[key] = program
        self.count(bytes_held(key, program))
        if self.runtime.programs.nbytes > KEPT_PROGRAM_BYTES:
            self.runtime.programs.shrink(hash(key), True)
        return self.runtime.watch_if_large()

    cdef int drop(self, bytes key) except -1:
        if (program := self.programs.pop(key, None)) is not None:
            self.count(-bytes_held(key, program))
        if key == self.last_key:
            self.last_key = self.last_program = None
        return 0

    cdef inline void count(self, ssize added) noexcept:
        self.nbytes += added
        self.runtime.programs.nbytes += added


cdef ssize bytes_held(bytes key, program) except -1:
    if type(program) is Program:
        return len(key) + (<Program>program).nbytes
    return len(key) + CALL_BYTES * len((<Plan?>program).calls)


@cython.final
@cython.no_gc
@cython.internal
cdef class KeptPrograms:
    """Counts the bytes that the programs of all a Session's caches hold, and keeps them within bounds.

    Programs are dropped by chance. The oldest would be the very one that a loop over many shapes wants next.
    """

    cdef set caches  # of weak references
    cdef size_t nbytes
    cdef bint was_used  # since the last look for idle ones

    def __cinit__(self):
        self.caches = set()

    cdef int shrink(self, ssize seed, bint spares_last) except -1:
        """Drop programs until a quarter of the room is free. Each cache's last may be spared, as runs need it."""
        cdef ProgramCache cache
        cdef list kept = []
        for cache in [reference() for reference in list(self.caches)]:
            if cache is not None:
                kept += [(cache, key) for key in list(cache.programs) if not (spares_last and key == cache.last_key)]
        for position in sorted(range(len(kept)), key=lambda position: hash((seed, position))):
            if self.nbytes <= KEPT_PROGRAM_BYTES // 4 * 3:
                break
            cache, key = kept[position]
            cache.drop(key)
        return 0

    cdef int release_idle(self) except -1:
        if not self.was_used and self.nbytes > KEPT_PROGRAM_BYTES:
            self.shrink(0, False)
        self.was_used = False
        return 0

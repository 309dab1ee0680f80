# Which GEMMs run band by band with the GEMM that reads their result, as attention's two do.

cdef enum:
    LARGE_RESULT = 128 << 10  # floats that would leave a core's cache between the two


@cython.final
@cython.no_gc
cdef class Pair(Stage):
    cdef Group first, second

    def __cinit__(self, Group first not None, Group second not None):
        self.first, self.second, self.reads, self.written = first, second, first.reads | second.reads, second.written
        first.out.buffer.base = OUTPUT_BAND

    cdef int write(self, Words words) except -1:
        words.add(PAIR_STEP)
        self.first.write_head(words)
        return self.second.write_head(words)


cdef list pair_gemms(list stages, ssize threads):
    """The first of a pair moves down to the second, as nothing between them reads its result."""
    cdef dict waiting = {}  # by their results, the positions of GEMMs that could be a first
    cdef Group group, first
    for position, stage in enumerate(stages):
        group = stage if type(stage) is Group else None
        if group is None or group.head is None or not group.head.runs_in_bands:
            continue
        earlier = waiting.pop(group.head.pixels, None)
        first = None if earlier is None else stages[earlier]
        if first is not None and first.head.evenly == group.head.evenly and feeds(first, group):
            stages[earlier], stages[position] = None, Pair(first, group)
        elif group.rows * group.columns >= LARGE_RESULT and group.rows >= FEWEST_PIXELS * threads:
            waiting[group.out.buffer] = position
    return [stage for stage in stages if stage is not None]

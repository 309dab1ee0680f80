# Which GEMMs run band by band with the GEMM that reads their result, as attention's two do.
# Uses operands.pxi: Buffer; writer.pxi: Writer; groups.pxi: Stage, Group; conv_blocks.pxi: FEWEST_PIXELS, feeds.

cdef enum:
    LARGE_RESULT = 128 << 10  # floats that would leave a core's cache between the two


@cython.final
@cython.no_gc
cdef class GemmPair(Stage):
    cdef Group first, second

    def __cinit__(self, Group first not None, Group second not None):
        self.first, self.second, self.reads, self.written = first, second, first.reads + second.reads, second.written
        first.out.buffer.base = OUTPUT_BAND

    cdef Buffer overwritable(self, Buffer buffer, ssize number):
        cdef Buffer spent = self.second.overwritable(buffer, number)
        return None if spent in self.first.reads else spent

    cdef int write(self, Writer writer) except -1:
        writer.start_step(GEMM_PAIR_STEP)
        self.first.write_anchor(writer)
        return self.second.write_anchor(writer)


cdef list pair_gemms(list stages, ssize threads):
    """The first of a pair moves down to the second, as nothing between them reads its result."""
    cdef dict waiting = {}  # by their results, the positions of GEMMs that could be a first
    cdef Group group, first
    for position, stage in enumerate(stages):
        group = stage if type(stage) is Group else None
        if group is None or group.anchor is None or not group.anchor.runs_in_bands:
            continue
        earlier = waiting.pop(group.anchor.pixels, None)
        first = None if earlier is None else stages[earlier]
        if first is not None and first.anchor.run_rows == group.anchor.run_rows and feeds(first, group):
            stages[earlier], stages[position] = None, GemmPair(first, group)
        elif group.rows * group.columns >= LARGE_RESULT and group.rows >= FEWEST_PIXELS * threads:
            waiting[group.out.buffer] = position
    return [stage for stage in stages if stage is not None]

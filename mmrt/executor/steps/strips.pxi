# Cutting a GEMM's work: its columns into strips, its depth into passes, and what it prefetches among both.
# Uses step.pxi: share, allocate.

ctypedef void (*Multiply)(const Strip*) noexcept nogil

# Some columns, cut into as few strips as the kernels allow, of nearly equal width.
ctypedef struct Strips:
    ssize first, end, count, unit, each, wider


cdef inline Strips cut_strips(const Microkernels* kernels, ssize first, ssize end) noexcept nogil:
    cdef ssize unit = min(kernels.strip_columns, MMRT_PANEL)
    cdef ssize units = ceil_div(end - first, unit), count = ceil_div(end - first, kernels.strip_columns)
    return Strips(first, end, count, unit, units // max(count, 1), units % max(count, 1))


cdef inline ssize strip_start(const Strips* strips, ssize part) noexcept nogil:
    return min(strips.end, strips.first + (part * strips.each + min(part, strips.wider)) * strips.unit)


# Where a pass over part of k starts, among the spans and among the rows of B.
ctypedef struct Pass:
    ssize span, row


@cython.final
@cython.no_gc
cdef class Passes:
    """The spans of a row of A, split where a pass ends inside one. `starts` has each pass, and then the end of all."""

    cdef Span* spans
    cdef Pass* starts
    cdef ssize count

    def __cinit__(self, list spans, ssize k, ssize deepest, ssize segment):
        """Passes are of nearly equal depth. With a `segment`, they are made of whole ones, which no span crosses."""
        cdef ssize unit = max(segment, 1), units = ceil_div(k, unit)
        self.count = ceil_div(units, max(deepest // unit, 1))
        self.spans = <Span*>allocate(len(spans) + (units if segment else self.count), sizeof(Span))
        self.starts = <Pass*>allocate(self.count + 1, sizeof(Pass))
        cdef ssize offset, length, taken, count = 0, done = 0, current = 1, boundary
        for offset, length in spans:
            while length:
                boundary = min(share(units, self.count, current) * unit, k)
                taken = min(length, segment - done % segment if segment else boundary - done)
                self.spans[count] = Span(offset, taken)
                count, done, offset, length = count + 1, done + taken, offset + taken, length - taken
                if done == boundary:
                    self.starts[current] = Pass(count, done)
                    current += 1

    def __dealloc__(self):
        PyMem_Free(self.spans)
        PyMem_Free(self.starts)


# Bytes that a block of C prefetches, at so many for each multiplication.
ctypedef struct Prefetching:
    const char* start
    double rate


cdef inline void take_share(Prefetching* later, Strip* strip, ssize depth) noexcept nogil:
    strip.later, strip.later_bytes = later.start, <ssize>(<double>strip.m * strip.n * depth * later.rate)
    later.start += strip.later_bytes

# GemmPairStep: two GEMMs, run a band of rows at a time. Attention's scores then never leave one core's cache, and its
# memory grows with the number of tokens, not with its square.
# Uses reader.pxi: require, product, row_stride, Reader; step.pxi: Frame, row_address, share and more; gemm.pxi:
#   GemmStep; conv_block.pxi: BAND_FLOATS.

cdef enum:
    PAIRED_ROWS = 48  # at least, so that a band is worth a pass over each GEMM's B


cdef inline void prefetch_rows(const float* start, ssize rows, ssize columns, ssize stride) noexcept nogil:
    """One head's queries or values are short rows that lie far apart, which the CPU does not fetch ahead by itself."""
    cdef ssize row, line
    for row in range(rows):
        for line in range(ceil_div(columns, MMRT_PANEL)):
            prefetch(start + row * stride + line * MMRT_PANEL)


@cython.final
@cython.no_gc
cdef class GemmPairStep(Step):
    """The result of `first`, which is the A of `second`, has the base OUTPUT_BAND. A task is one band."""

    cdef GemmStep first, second
    cdef ssize bands, band_floats

    def __cinit__(self, Reader reader not None):
        reader.result_band = OUTPUT_BAND
        cdef GemmStep first = GemmStep(reader)
        reader.source_band, reader.result_band = OUTPUT_BAND, -1
        cdef GemmStep second = GemmStep(reader)
        reader.source_band = -1
        require(first.batches == second.batches and first.m == second.m and first.n == second.k, "a pair is uneven")
        require(first.groups == second.groups == 1, "a pair has groups")
        self.first, self.second, self.flops = first, second, first.flops + second.flops
        cdef ssize wanted = ceil_div(self.tasks_for(first.cost + second.cost), first.batches)
        self.bands = ceil_div(first.m, max(BAND_FLOATS // first.n, PAIRED_ROWS))
        if wanted > 1:
            self.bands = min(round_up(self.bands, self.threads), first.m)
        self.tasks = first.batches * self.bands
        self.band_floats = round_up(product(<double>ceil_div(first.m, self.bands) * first.n), MMRT_PANEL)
        self.scratch = self.band_floats + max(first.scratch, second.scratch)

    cdef str label(self):
        return f"{self.first.label()} > {self.second.label()}"

    cdef void run(self, const Frame* given, ssize task, float* scratch) noexcept nogil:
        cdef Frame frame = given[0]
        cdef ssize m = self.first.m, above = task // self.bands * m, band = task % self.bands
        cdef ssize row = above + share(m, self.bands, band), end = above + share(m, self.bands, band + 1)
        frame.own[OUTPUT_BAND] = <char*>(scratch - row * self.first.n)
        cdef const Operand* a = self.first.a
        if self.first.batches > 1 and self.bands == 1:
            prefetch_rows(row_address(a, &frame, row), m, self.first.k, row_stride(a))
            prefetch_rows(row_address(self.second.b, &frame, task), self.second.k, self.second.n, self.second.b_row)
        self.first.compute(&frame, scratch + self.band_floats, row, end, 0, self.first.n)
        self.second.compute(&frame, scratch + self.band_floats, row, end, 0, self.second.n)

# PairStep: two GEMMs, run a band of rows at a time. Attention's scores then never leave one core's cache, and its
# memory grows with the number of tokens, not with its square.

cdef enum:
    PAIRED_ROWS = 48  # at least, so that a band is worth a pass over each GEMM's B


@cython.final
@cython.no_gc
cdef class PairStep(Step):
    """The result of `first`, which is the A of `second`, has the base OUTPUT_BAND. A task is one band."""

    cdef GemmStep first, second
    cdef ssize bands, band_floats

    def __cinit__(self, Runtime runtime not None, Tape tape not None):
        tape.ending_band = OUTPUT_BAND
        cdef GemmStep first = GemmStep(runtime, tape)
        tape.source_band, tape.ending_band = OUTPUT_BAND, -1
        cdef GemmStep second = GemmStep(runtime, tape)
        tape.source_band = -1
        require(first.batches == second.batches and first.m == second.m and first.n == second.k, "a pair's steps differ")
        require(first.groups == second.groups == 1, "a pair has groups")
        self.first, self.second, self.flops = first, second, first.flops + second.flops
        cdef ssize wanted = ceil_div(self.start(runtime, first.cost + second.cost), first.batches)
        self.bands = ceil_div(first.m, max(BAND_FLOATS // first.n, PAIRED_ROWS))
        if wanted > 1:
            self.bands = min(ceil_div(self.bands, runtime.threads) * runtime.threads, first.m)
        self.tasks = first.batches * self.bands
        self.band_floats = ceil_div(product(<double>ceil_div(first.m, self.bands) * first.n), 16) * 16
        self.scratch = self.band_floats + max(first.scratch, second.scratch)

    cdef str label(self):
        return f"{self.first.label()} > {self.second.label()}"

    cdef void run(self, const Frame* given, ssize task, float* scratch) noexcept nogil:
        cdef Frame frame = given[0]
        cdef ssize m = self.first.m, above = task // self.bands * m, band = task % self.bands
        cdef ssize row = above + share(m, self.bands, band), end = above + share(m, self.bands, band + 1)
        frame.own[OUTPUT_BAND] = <char*>(scratch - row * self.first.n)
        self.first.compute(&frame, scratch + self.band_floats, row, end, 0, self.first.n)
        self.second.compute(&frame, scratch + self.band_floats, row, end, 0, self.second.n)

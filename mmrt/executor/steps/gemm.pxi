# GemmStep: MatMul, BatchMatMul and convolution, cut into blocks that fit the caches.

cdef enum:
    BLOCK_ROWS = 384
    BLOCK_FLOATS = 48 * 1024  # of a task's A and C together
    COPIED_DEPTH = 256        # rows of B in one pass
    STREAMED_DEPTH = 16       # few enough rows of an unpacked B for the CPU to prefetch each
    FEW_ROWS = 8              # up to here B is used once, and so is not worth copying
    SMALL_B_FLOATS = 8 * 1024
    SHARED_B_FLOATS = 64 * 1024

cdef enum Access:
    PACKED, IN_PLACE, STREAMED, COPIED

ctypedef void (*Multiply)(const Strip*) noexcept nogil


# Some columns, cut into as few strips as the kernels allow, of nearly equal width.
ctypedef struct Strips:
    ssize first, end, count, unit, each, wider


cdef inline Strips cut_strips(const Kernels* kernels, ssize first, ssize end) noexcept nogil:
    cdef ssize unit = min(kernels.strip_columns, MMRT_PANEL)
    cdef ssize units = ceil_div(end - first, unit), count = ceil_div(end - first, kernels.strip_columns)
    return Strips(first, end, count, unit, units // max(count, 1), units % max(count, 1))


cdef inline ssize strip_start(const Strips* strips, ssize part) noexcept nogil:
    return min(strips.end, strips.first + (part * strips.each + min(part, strips.wider)) * strips.unit)


@cython.final
@cython.no_gc
cdef class GemmStep(Step):
    """For each of `batches`, C[m, n] = A[m, k] B[k, n].

    `a` has a row for each row of C, made of the (offset, length) `spans`. `b` has a row for each batch, saying where
    its matrix starts; it is packed in panels, or else `b_row` is its row stride. With `groups`, each
    group of columns reads the next `group_stride` floats of A.

    If B `has_filler`, each -0 in it only pads a filter. That turns an infinity or a NaN from beyond the filter's reach
    into NaN, so a block that holds one is computed again without the filler.
    """

    cdef Operand a, b
    cdef Ending ending
    cdef Span* spans
    cdef ssize* passes  # for each pass over part of k, its first span and its first row of B
    cdef Access access
    cdef bint has_filler
    cdef Weights later  # of a later step, which it prefetches
    cdef double later_rate
    cdef ssize batches, m, n, k, b_row, groups, group_stride, pass_count, block_rows, row_parts, column_parts

    def __cinit__(self, Runtime runtime not None, Tape tape not None):
        cdef ssize batches = tape.size(), m = tape.size(), n = tape.size(), groups = tape.size()
        cdef ssize rows = product(<double>batches * m)
        cdef bint packed = tape.flag()
        self.has_filler = tape.flag()
        self.batches, self.m, self.n, self.groups = batches, m, n // groups, groups
        require(n % groups == 0 and (groups == 1 or not packed or self.n % MMRT_PANEL == 0), "its groups are uneven")
        self.group_stride = tape.stride()
        self.b_row = tape.stride()
        spans = self.read_a(tape, rows)
        tape.operand(&self.b)
        if packed:
            tape.check(&self.b, batches, floats(<double>ceil_div(n, MMRT_PANEL) * MMRT_PANEL * self.k))
        else:
            tape.check(&self.b, batches, repeated(repeated(floats(1), n, self.b.column), self.k, self.b_row))
        cdef Ending ending = Ending(tape, rows, n, m)
        self.ending, self.flops = ending, 2.0 * rows * n * self.k
        if packed:
            self.access = PACKED
            self.weights_read = Weights(self.b.offset, self.k * n * sizeof(float))
        elif self.b.column != 1:
            self.access = COPIED
        elif self.k * n <= SMALL_B_FLOATS or n <= 64 or m <= FEW_ROWS and self.k * n <= 16 * SMALL_B_FLOATS:
            self.access = IN_PLACE
        else:
            self.access = STREAMED if m <= FEW_ROWS else COPIED
        cdef ssize depth = STREAMED_DEPTH if self.access == STREAMED else COPIED_DEPTH
        self.plan_passes(spans, PACKED_DEPTH if self.access == PACKED else depth)
        self.scratch = max(ending.scratch, 0 if self.access == PACKED else depth * runtime.kernels.strip_columns)
        cdef double width = ceil_div(self.n, MMRT_PANEL) * MMRT_PANEL * groups
        cdef double cost = width * batches * max(m, 6) * (self.k + (ending.length + 2) * ELEMENT_COST)
        self.plan_tasks(batches, ceil_div(self.start(runtime, cost), batches * groups), runtime.threads)

    cdef list read_a(self, Tape tape, ssize rows):
        cdef list spans = []
        cdef ssize offset, length
        cdef Reach reach = Reach(MAX_SIZE, -MAX_SIZE)
        for _ in range(tape.count()):
            offset = tape.stride()
            length = tape.between(1, INT32_MAX - self.k)
            spans.append((offset, length))
            self.k, reach = self.k + length, Reach(min(reach.low, offset), max(reach.high, offset + length))
        require(self.k > 0, "a product has no terms")
        reach = repeated(reach, self.groups, self.group_stride)
        tape.operand(&self.a)
        if self.a.base == tape.source_band:
            require(is_dense(&self.a, rows, self.k) and 0 <= reach.low and reach.high <= self.k, "a band is misused")
        else:
            tape.check(&self.a, rows, reach)
        return spans

    cdef str label(self):
        batches = f"{self.batches} x " if self.batches > 1 else ""
        return f"gemm {batches}{self.m}x{self.k}x{self.n * self.groups}{self.ending.label()}"

    def __dealloc__(self):
        PyMem_Free(self.spans)
        PyMem_Free(self.passes)

    cdef plan_passes(self, list spans, ssize deepest):
        """Cut k into passes of equal depth, splitting a span where a pass ends inside it."""
        self.pass_count = ceil_div(self.k, deepest)
        self.spans = <Span*>allocate(len(spans) + self.pass_count, sizeof(Span))
        self.passes = <ssize*>allocate(2 * self.pass_count + 2, sizeof(ssize))
        cdef ssize offset, length, taken, count = 0, done = 0, current = 1, boundary
        for offset, length in spans:
            while length:
                boundary = share(self.k, self.pass_count, current)
                taken = min(length, boundary - done)
                self.spans[count] = Span(offset, taken)
                count, done, offset, length = count + 1, done + taken, offset + taken, length - taken
                if done == boundary:
                    self.passes[2 * current], self.passes[2 * current + 1] = count, done
                    current += 1

    cdef plan_tasks(self, ssize batches, ssize wanted, ssize threads):
        cdef ssize panels = ceil_div(self.n, MMRT_PANEL)
        # Threads share whichever of A and B is the smaller, and split the other.
        cdef bint by_columns = wanted > 1 and self.m < self.n and panels >= 2 * threads and not self.ending.whole_rows
        if self.k * self.n <= SHARED_B_FLOATS and self.m >= 12 * threads:  # cheaper than gathering C's columns afterwards
            by_columns = False
        self.column_parts = 1
        if by_columns:
            self.column_parts = min(ceil_div(ceil_div(panels, 4), threads) * threads, max(wanted, threads))
        cdef ssize tallest = BLOCK_FLOATS // (min(self.k, PACKED_DEPTH) + min(self.n // self.column_parts, 256))
        if by_columns or self.access == COPIED:  # every block of rows pays for B again
            tallest *= 4
        self.block_rows = min(max(tallest, 48), BLOCK_ROWS)
        self.row_parts = ceil_div(self.m, self.block_rows)
        if wanted > 1 and not by_columns:
            wanted = min(wanted, max(threads, self.m // (96 if self.access == COPIED else 24)))
            self.row_parts = min(self.m, ceil_div(max(self.row_parts, wanted), threads) * threads)
        self.tasks = batches * self.groups * self.row_parts * self.column_parts

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        if self.tasks == 1:  # spares a tiny model the divisions
            self.run_block(frame, scratch, 0, self.m, 0, self.n)
            return
        cdef ssize row_part = task % self.row_parts, column_part = task // self.row_parts % self.column_parts
        cdef ssize matrix = task // self.row_parts // self.column_parts
        cdef ssize rows = matrix // self.groups * self.m, columns = matrix % self.groups * self.n
        self.compute(
            frame, scratch,
            rows + share(self.m, self.row_parts, row_part), rows + share(self.m, self.row_parts, row_part + 1),
            columns + column_share(self.n, self.column_parts, column_part),
            columns + column_share(self.n, self.column_parts, column_part + 1),
        )

    cdef void compute(
        self, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        """Compute some rows and columns of C, all in one batch and one group."""
        cdef ssize blocks = ceil_div(row_end - row, self.block_rows), block, rows = row_end - row
        for block in range(blocks):
            self.run_block(frame, scratch, row + share(rows, blocks, block), row + share(rows, blocks, block + 1), first, end)

    cdef void run_block(
        self, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        cdef const float* starts[BLOCK_ROWS]
        cdef const float* start
        cdef ssize at = row, run, i, offset = first // self.n * self.group_stride, stride = row_stride(&self.a)
        while at < row_end:
            start, run = row_address(&self.a, frame, at) + offset, even_rows(&self.a, at, row_end - at)
            for i in range(run):
                starts[at - row + i] = start + i * stride
            at += run

        cdef Strip strip
        strip.a, strip.m, strip.c_row = starts, row_end - row, row_stride(&self.ending.out)
        self.run_strips(self.kernels.gemm, &strip, frame, scratch, row, first, end)
        cdef Matrix block
        if self.has_filler:
            block = Matrix(row_address(&self.ending.out, frame, row) + first, strip.c_row, 1)
            if self.kernels.has_nan(strip.m, end - first, &block):
                self.run_strips(self.kernels.gemm_without_filler, &strip, frame, scratch, row, first, end)
        self.ending.complete(self.kernels, frame, scratch, row, row_end, first, end)

    cdef inline void run_strips(
        self, Multiply multiply, Strip* strip, const Frame* frame, float* scratch, ssize row, ssize first, ssize end
    ) noexcept nogil:
        cdef const float* b = row_address(&self.b, frame, row // self.m)
        cdef Strips strips = cut_strips(self.kernels, first, end)
        cdef bint across = self.access == STREAMED  # a few rows of B, right across; or else a strip of C at a time
        cdef ssize outer, inner, part, column
        for outer in range(self.pass_count if across else strips.count):
            for inner in range(strips.count if across else self.pass_count):
                part = inner if across else outer
                column = strip_start(&strips, part)
                strip.n = strip_start(&strips, part + 1) - column
                self.run_strip(multiply, strip, frame, scratch, b, row, column, outer if across else inner)

    cdef inline void run_strip(
        self, Multiply multiply, Strip* strip, const Frame* frame, float* scratch, const float* b,
        ssize row, ssize column, ssize number,
    ) noexcept nogil:
        cdef ssize* bounds = self.passes + 2 * number
        cdef ssize k = bounds[1], depth = bounds[3] - k
        cdef bint last = number + 1 == self.pass_count
        cdef Epilogue epilogue
        cdef Matrix source, copy
        cdef double done
        strip.spans, strip.span_count = self.spans + bounds[0], bounds[2] - bounds[0]
        strip.c = self.ending.locate(&epilogue, frame, row, column)
        strip.accumulate, strip.epilogue = number > 0, &epilogue if last else NULL
        strip.k, strip.next_b, strip.later, strip.later_bytes = depth, NULL, <const char*>b, 0
        if self.later.size:  # each multiplication has its share
            done = (<double>row * self.n * self.groups + <double>column * strip.m) * self.k + <double>k * strip.m * strip.n
            strip.later = <const char*>(<size_t>frame.own[CONSTANT] + self.later.offset + <ssize>(done * self.later_rate))
            strip.later_bytes = <ssize>(<double>strip.m * strip.n * depth * self.later_rate)
        if self.access == PACKED:
            strip.b_row, strip.b_panel = MMRT_PANEL, self.k * MMRT_PANEL
            b += column // MMRT_PANEL * strip.b_panel
            strip.b = b + k * MMRT_PANEL + column % MMRT_PANEL
            strip.next_b = b + ceil_div(strip.n, MMRT_PANEL) * strip.b_panel if last else strip.b + depth * MMRT_PANEL
        else:
            strip.b, strip.b_row, strip.b_panel = b + k * self.b_row + column * self.b.column, self.b_row, MMRT_PANEL
            if self.access == COPIED or strip.n % min(self.kernels.strip_columns, MMRT_PANEL):  # B ends inside a vector
                source = Matrix(<float*>strip.b, self.b_row, self.b.column)
                copy = Matrix(scratch, self.kernels.strip_columns, 1)
                self.kernels.map(MAP_COPY, depth, strip.n, &copy, &source, &source)
                strip.b, strip.b_row = scratch, copy.row
        multiply(strip)

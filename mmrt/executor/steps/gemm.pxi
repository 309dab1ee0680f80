# GemmStep: MatMul, BatchMatMul and convolution, cut into blocks that fit the caches.
# Uses reader.pxi: Reach, elements, repeated and more; step.pxi: ELEMENT_COST, Frame, row_address and more;
#   post_ops.pxi: PostOps.

# Tuned on Zen 5 with 1 MB of L2 a core, over MiniLM and keras.applications.
cdef enum:
    MOST_BLOCK_ROWS = 384
    FEWEST_BLOCK_ROWS = 48
    BLOCK_FLOATS = 48 * 1024     # of a block's A and C together
    COUNTED_COLUMNS = 256        # of C in that, as no more are in the cache at once
    REREADING_GROWTH = 4         # of a block that must read or copy all its B again
    UNCACHED_B_FLOATS = 256 * 1024  # each block reads so large a B from beyond L2, and so has more rows
    FEWEST_ROWS_FOR_UNCACHED_B = 144
    COPIED_DEPTH = 256           # rows of B in one pass
    STREAMED_DEPTH = 16          # few enough rows of an unpacked B for the CPU to prefetch each
    FEW_ROWS = 8                 # up to here B is used once, and so is not worth copying
    TILE_ROWS = 6                # fewer rows take as long, as they wait for B
    NARROW_B_COLUMNS = 64        # so few, or so few floats, are read where they lie
    SMALL_B_FLOATS = 8 * 1024
    ONCE_READ_B_FLOATS = 128 * 1024
    SHARED_B_FLOATS = 64 * 1024  # every thread can afford to read, if each then has so many rows
    ROWS_SHARING_B = 12
    PANELS_PER_TASK = 4
    ROWS_PER_TASK = 24           # at least, or so many where each task copies B
    ROWS_PER_COPYING_TASK = 96

cdef enum Access:
    PACKED, IN_PLACE, STREAMED, COPIED

ctypedef void (*Multiply)(const Strip*) noexcept nogil

# Where a pass over part of k starts, among the spans and among the rows of B.
ctypedef struct Pass:
    ssize span, row

# Some columns, cut into as few strips as the kernels allow, of nearly equal width.
ctypedef struct Strips:
    ssize first, end, count, unit, each, wider


cdef inline Strips cut_strips(const Microkernels* kernels, ssize first, ssize end) noexcept nogil:
    cdef ssize unit = min(kernels.strip_columns, MMRT_PANEL)
    cdef ssize units = ceil_div(end - first, unit), count = ceil_div(end - first, kernels.strip_columns)
    return Strips(first, end, count, unit, units // max(count, 1), units % max(count, 1))


cdef inline ssize strip_start(const Strips* strips, ssize part) noexcept nogil:
    return min(strips.end, strips.first + (part * strips.each + min(part, strips.wider)) * strips.unit)


@cython.final
@cython.no_gc
cdef class GemmStep(Step):
    """Where B has filler, an infinity or a NaN from beyond a filter's reach would give NaN. A block that holds one is
    computed again without the filler. `n` counts the columns of one group."""

    cdef const Operand* a
    cdef const Operand* b
    cdef PostOps post_ops
    cdef Span* spans
    cdef Pass* passes
    cdef Access access
    cdef bint has_filler
    cdef bint fetches_a  # each block prefetches the next one's rows
    cdef Weights later  # of a later step, which it prefetches
    cdef double later_rate
    cdef ssize batches, m, n, k, b_row, groups, group_stride, pass_count, block_rows, row_parts, column_parts

    def __cinit__(self, Reader reader not None):
        cdef GemmRecord record
        reader.read(&record, sizeof(record))
        require(min(record.batches, record.m, record.n, record.groups) > 0, "a product is empty")
        cdef ssize m = record.m, n = record.n, rows = product(<double>record.batches * m)
        self.batches, self.m, self.n, self.groups = record.batches, m, n // record.groups, record.groups
        self.group_stride, self.b_row, self.has_filler = record.group_stride, record.b_row, record.has_filler != 0
        require(n % self.groups == 0, "its groups are uneven")
        require(self.groups == 1 or not record.is_packed or self.n % MMRT_PANEL == 0, "its groups split a panel")
        spans = self.read_a(reader, &record, rows)
        cdef Reach matrix = repeated(repeated(elements(1), n, reader.operand(record.b).column), self.k, self.b_row)
        if record.is_packed:
            matrix = elements(<double>round_up(n, MMRT_PANEL) * self.k)
        self.b = reader.readable(record.b, self.batches, matrix)
        self.post_ops, self.flops = PostOps(reader, rows, n, m), 2.0 * rows * n * self.k
        if record.is_packed:
            self.access = PACKED
            self.weights_read = Weights(self.b.offset, self.k * n * sizeof(float))
        elif self.b.column != 1:
            self.access = COPIED
        elif n <= NARROW_B_COLUMNS or self.k * n <= (ONCE_READ_B_FLOATS if m <= FEW_ROWS else SMALL_B_FLOATS):
            self.access = IN_PLACE
        else:
            self.access = STREAMED if m <= FEW_ROWS else COPIED
        cdef ssize depth = STREAMED_DEPTH if self.access == STREAMED else COPIED_DEPTH
        self.plan_passes(spans, PACKED_DEPTH if self.access == PACKED else depth)
        self.scratch = max(self.post_ops.scratch, 0 if self.access == PACKED else depth * self.kernels.strip_columns)
        cdef double results = <double>round_up(self.n, MMRT_PANEL) * self.groups * self.batches * max(m, TILE_ROWS)
        cdef ssize wanted = self.tasks_for(results * (self.k + (self.post_ops.length + 2) * ELEMENT_COST))
        cdef bint is_dense_layer = self.access == PACKED and len(spans) == 1 and self.groups == 1
        cdef bint has_uncached_b = is_dense_layer and self.k * n >= UNCACHED_B_FLOATS
        self.plan_tasks(ceil_div(wanted, product(<double>self.batches * self.groups)), has_uncached_b)
        if is_dense_layer and not has_uncached_b and m > self.block_rows:
            self.fetches_a = is_dense(self.a, rows, self.k) and self.a.base != reader.source_band

    cdef list read_a(self, Reader reader, const GemmRecord* record, ssize rows):
        cdef list spans = []
        cdef Span span
        cdef Reach reach = Reach(MAX_SIZE, -MAX_SIZE)
        for _ in range(record.spans):
            reader.read(&span, sizeof(span))
            require(0 < span.length <= INT32_MAX - self.k, "a span is empty or too long")
            spans.append((span.offset, span.length))
            self.k += span.length
            reach = Reach(min(reach.low, span.offset), max(reach.high, span.offset + span.length))
        require(self.k > 0, "a product has no terms")
        reach = repeated(reach, self.groups, self.group_stride)
        self.a = reader.operand(record.a)
        if self.a.base == reader.source_band:
            require(is_dense(self.a, rows, self.k) and 0 <= reach.low and reach.high <= self.k, "a band is misused")
        else:
            reader.readable(record.a, rows, reach)
        return spans

    cdef str label(self):
        batches = f"{self.batches} x " if self.batches > 1 else ""
        return f"gemm {batches}{self.m}x{self.k}x{self.n * self.groups}{self.post_ops.label()}"

    def __dealloc__(self):
        PyMem_Free(self.spans)
        PyMem_Free(self.passes)

    cdef plan_passes(self, list spans, ssize deepest):
        """Cut k into passes of equal depth, splitting a span where a pass ends inside it."""
        self.pass_count = ceil_div(self.k, deepest)
        self.spans = <Span*>allocate(len(spans) + self.pass_count, sizeof(Span))
        self.passes = <Pass*>allocate(self.pass_count + 1, sizeof(Pass))
        cdef ssize offset, length, taken, count = 0, done = 0, current = 1, boundary
        for offset, length in spans:
            while length:
                boundary = share(self.k, self.pass_count, current)
                taken = min(length, boundary - done)
                self.spans[count] = Span(offset, taken)
                count, done, offset, length = count + 1, done + taken, offset + taken, length - taken
                if done == boundary:
                    self.passes[current] = Pass(count, done)
                    current += 1

    cdef plan_tasks(self, ssize wanted, bint has_uncached_b):
        """Cut each matrix into about `wanted` tasks. Threads share the smaller of A and B, and split the other."""
        cdef ssize panels = ceil_div(self.n, MMRT_PANEL), threads = self.threads
        cdef bint by_columns = wanted > 1 and self.m < self.n and panels >= 2 * threads and not self.post_ops.whole_rows
        if self.k * self.n <= SHARED_B_FLOATS and self.m >= ROWS_SHARING_B * threads:
            by_columns = False  # cheaper than gathering C's columns afterwards
        self.column_parts = 1
        if by_columns:
            self.column_parts = min(round_up(ceil_div(panels, PANELS_PER_TASK), threads), max(wanted, threads))
        cdef ssize row_floats = min(self.k, PACKED_DEPTH) + min(self.n // self.column_parts, COUNTED_COLUMNS)
        cdef ssize tallest = BLOCK_FLOATS // row_floats
        if by_columns or self.access == COPIED:
            tallest *= REREADING_GROWTH
        cdef ssize fewest = FEWEST_ROWS_FOR_UNCACHED_B if has_uncached_b else FEWEST_BLOCK_ROWS
        self.block_rows = min(max(tallest, fewest), MOST_BLOCK_ROWS)
        self.row_parts = ceil_div(self.m, self.block_rows)
        if wanted > 1 and not by_columns:
            fewest_rows = ROWS_PER_COPYING_TASK if self.access == COPIED else ROWS_PER_TASK
            wanted = min(wanted, max(threads, self.m // fewest_rows))
            self.row_parts = min(self.m, round_up(max(self.row_parts, wanted), threads))
        self.tasks = self.batches * self.groups * self.row_parts * self.column_parts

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
        cdef ssize blocks = ceil_div(row_end - row, self.block_rows), rows = row_end - row, block, top, bottom
        for block in range(blocks):
            top, bottom = row + share(rows, blocks, block), row + share(rows, blocks, block + 1)
            self.run_block(frame, scratch, top, bottom, first, end)

    cdef void run_block(
        self, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        cdef const float* starts[MOST_BLOCK_ROWS]
        cdef const float* start
        cdef ssize at = row, run, i, offset = first // self.n * self.group_stride, stride = row_stride(self.a)
        while at < row_end:
            start, run = row_address(self.a, frame, at) + offset, rows_at_one_stride(self.a, at, row_end - at)
            for i in range(run):
                starts[at - row + i] = start + i * stride
            at += run

        cdef Strip strip
        strip.a, strip.m, strip.c_row = starts, row_end - row, row_stride(self.post_ops.out)
        self.run_strips(self.kernels.gemm, &strip, frame, scratch, row, first, end)
        cdef Matrix block
        if self.has_filler:
            block = Matrix(row_address(self.post_ops.out, frame, row) + first, strip.c_row, 1)
            if self.kernels.has_nan(strip.m, end - first, &block):
                self.run_strips(self.kernels.gemm_without_filler, &strip, frame, scratch, row, first, end)
        self.post_ops.complete(frame, scratch, row, row_end, first, end)

    cdef inline void run_strips(
        self, Multiply multiply, Strip* strip, const Frame* frame, float* scratch, ssize row, ssize first, ssize end
    ) noexcept nogil:
        cdef const float* b = row_address(self.b, frame, row // self.m)
        cdef Strips strips = cut_strips(self.kernels, first, end)
        # A few rows of B, right across; or else a strip of C at a time.
        cdef bint across = self.access == STREAMED or self.access == IN_PLACE and self.m <= FEW_ROWS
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
        cdef Pass this = self.passes[number], following = self.passes[number + 1]
        cdef ssize k = this.row, depth = following.row - k
        cdef bint last = number + 1 == self.pass_count
        cdef Epilogue epilogue
        cdef Matrix source, copy
        cdef double done, rate
        strip.spans, strip.span_count = self.spans + this.span, following.span - this.span
        strip.c = self.post_ops.locate(&epilogue, frame, row, column)
        strip.accumulate, strip.epilogue = number > 0, &epilogue if last else NULL
        strip.k, strip.next_b, strip.later, strip.later_bytes = depth, NULL, <const char*>b, 0
        if self.later.size:  # each multiplication has its share
            done = (<double>row * self.n * self.groups + <double>column * strip.m) * self.k
            done += <double>k * strip.m * strip.n
            strip.later = frame.own[CONSTANT] + self.later.offset + <ssize>(done * self.later_rate)
            strip.later_bytes = <ssize>(<double>strip.m * strip.n * depth * self.later_rate)
        elif self.fetches_a:
            done, rate = <double>column * self.k + k * strip.n, <double>strip.m * sizeof(float) / <double>self.n
            strip.later = <const char*>(strip.a[strip.m - 1] + self.k) + <ssize>(done * rate)
            strip.later_bytes = <ssize>(strip.n * depth * rate)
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
                self.kernels.elementwise(OP_COPY, depth, strip.n, &copy, &source, &source)
                strip.b, strip.b_row = scratch, copy.row
        multiply(strip)

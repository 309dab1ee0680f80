# GemmStep: MatMul, BatchMatMul and convolution, cut into blocks that fit the caches.
# Uses reader.pxi: Reach, elements, repeated and more; step.pxi: ELEMENT_COST, Frame, row_address and more;
#   post_ops.pxi: PostOps; strips.pxi: Strips, cut_strips, strip_start and more; narrow.pxi: MOST_BLOCK_ROWS,
#   NarrowProduct.

# Tuned on Zen 5 with 1 MB of L2 a core, over MiniLM and keras.applications.
cdef enum:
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
    ROWS_WORTH_A_COPY = 96       # of a B that is small, but spread over more than that
    ONCE_READ_B_FLOATS = 128 * 1024
    SHARED_B_FLOATS = 64 * 1024  # every thread can afford to read, if each then has so many rows
    ROWS_SHARING_B = 12
    PANELS_PER_TASK = 4
    ROWS_PER_TASK = 24           # at least, or so many where each task copies B
    ROWS_PER_COPYING_TASK = 96
    ROWS_PER_ROUNDING_TASK = 48
    SHARED_INTEGERS = 4 << 20    # of a B that all threads read through L3, so that each rounds only its own rows of A
    ROUNDING_TASK_COLUMNS = 128  # at least, where each task rounds A for itself; and so many, to have one more than threads
    SPARE_TASK_COLUMNS = 768

cdef enum Access:
    PACKED, IN_PLACE, STREAMED, COPIED


@cython.final
@cython.no_gc
cdef class GemmStep(Step):
    """Where B has filler, an infinity or a NaN from beyond a filter's reach would give NaN. A block that holds one is
    computed again without the filler. `n` counts the columns of one group."""

    cdef const Operand* a
    cdef const Operand* b
    cdef PostOps post_ops
    cdef Passes passes
    cdef NarrowProduct narrow  # if B is not float32
    cdef Access access
    cdef bint has_filler
    cdef bint fetches_a  # each block prefetches the next one's rows
    cdef Weights later  # of a later step, which it prefetches
    cdef double later_rate
    cdef ssize batches, m, n, k, b_row, groups, group_stride, block_rows, row_parts, column_parts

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
        cdef ssize panel_floats = self.k * MMRT_PANEL
        cdef Narrow* kind = &record.narrow
        if kind.numbers or kind.step:
            require(record.is_packed and not self.has_filler, "a narrow B is not plainly packed")
            self.narrow = NarrowProduct(reader, kind[0], self.k)
            panel_floats = self.narrow.b_panel
        if record.is_packed:
            matrix = elements(<double>ceil_div(n, MMRT_PANEL) * panel_floats)
        self.b = reader.readable(record.b, self.batches, matrix)
        self.post_ops, self.flops = PostOps(reader, rows, n, m, kind.step != 0), 2.0 * rows * n * self.k
        if record.is_packed:
            self.access = PACKED
            self.weights_read = Weights(self.b.offset, panel_floats // MMRT_PANEL * n * sizeof(float))
        elif self.b.column != 1:
            self.access = COPIED
        elif m >= ROWS_WORTH_A_COPY and self.b_row > n and self.k * self.b_row > SMALL_B_FLOATS:
            self.access = COPIED  # rows far apart, as one head's values are, would crowd a few of the cache's sets
        elif n <= NARROW_B_COLUMNS or self.k * n <= (ONCE_READ_B_FLOATS if m <= FEW_ROWS else SMALL_B_FLOATS):
            self.access = IN_PLACE
        else:
            self.access = STREAMED if m <= FEW_ROWS else COPIED
        cdef ssize depth = STREAMED_DEPTH if self.access == STREAMED else COPIED_DEPTH
        if self.narrow is not None:
            self.narrow.read_through(spans, self.k, self.post_ops)
        elif self.access == PACKED:
            self.passes = Passes(spans, self.k, PACKED_DEPTH, 0)
        else:  # at fixed places, so that attention's masked padding changes no bit
            self.passes = Passes(spans, self.k, depth, depth)
        self.scratch = max(self.post_ops.scratch, 0 if self.access == PACKED else depth * self.kernels.strip_columns)
        cdef double results = <double>round_up(self.n, MMRT_PANEL) * self.groups * self.batches * max(m, TILE_ROWS)
        cdef double sum_cost = self.k if self.narrow is None else self.k / self.narrow.speed
        cdef ssize wanted = self.tasks_for(results * (sum_cost + (self.post_ops.length + 2) * ELEMENT_COST))
        cdef bint is_dense_layer = self.access == PACKED and len(spans) == 1 and self.groups == 1
        cdef bint has_uncached_b = is_dense_layer and self.k * n >= UNCACHED_B_FLOATS
        self.plan_tasks(ceil_div(wanted, product(<double>self.batches * self.groups)), has_uncached_b)
        if is_dense_layer and not has_uncached_b and m > self.block_rows:
            self.fetches_a = is_dense(self.a, rows, self.k) and self.a.base != reader.source_band
        if self.narrow is not None:
            self.scratch = self.narrow.scratch(min(self.block_rows, m))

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
        kind = "" if self.narrow is None else f"{self.narrow.label()} "
        return f"{kind}gemm {batches}{self.m}x{self.k}x{self.n * self.groups}{self.post_ops.label()}"

    cdef plan_tasks(self, ssize wanted, bint has_uncached_b):
        """Cut each matrix into about `wanted` tasks. Threads share the smaller of A and B, and split the other."""
        cdef ssize panels = ceil_div(self.n, MMRT_PANEL), threads = self.threads
        cdef bint by_columns = wanted > 1 and self.m < self.n and panels >= 2 * threads and not self.post_ops.whole_rows
        cdef bint rounds_a = self.narrow is not None and self.narrow.a != FLOAT_A
        if self.k * self.n <= SHARED_B_FLOATS and self.m >= ROWS_SHARING_B * threads:
            by_columns = False  # cheaper than gathering C's columns afterwards
        elif self.m >= ROWS_PER_TASK * threads:  # by columns, each thread fetches all of A from the others
            if rounds_a:
                by_columns &= self.k * self.n > SHARED_INTEGERS
            elif self.narrow is None:
                by_columns &= self.k < 2 * self.n or self.k * self.n >= UNCACHED_B_FLOATS
        self.column_parts = 1
        if by_columns:
            self.column_parts = min(round_up(ceil_div(panels, PANELS_PER_TASK), threads), max(wanted, threads))
        if by_columns and rounds_a:
            self.column_parts = min(self.column_parts, threads * max(self.n // threads // SPARE_TASK_COLUMNS, 1))
            while self.column_parts % 2 == 0 and self.n < ROUNDING_TASK_COLUMNS * self.column_parts:
                if self.m < ROWS_PER_ROUNDING_TASK * (threads // self.column_parts):
                    break
                self.column_parts //= 2
        cdef ssize row_floats = min(self.k, PACKED_DEPTH) + min(self.n // self.column_parts, COUNTED_COLUMNS)
        cdef ssize tallest = BLOCK_FLOATS // row_floats
        if by_columns or self.access == COPIED:
            tallest *= REREADING_GROWTH
        cdef ssize fewest = FEWEST_ROWS_FOR_UNCACHED_B if has_uncached_b else FEWEST_BLOCK_ROWS
        self.block_rows = min(max(tallest, fewest), MOST_BLOCK_ROWS)
        self.row_parts = ceil_div(self.m, self.block_rows)
        if wanted > 1 and not by_columns:
            fewest_rows = ROWS_PER_COPYING_TASK if self.access == COPIED else ROWS_PER_TASK
            fewest_rows = ROWS_PER_ROUNDING_TASK if rounds_a else fewest_rows
            wanted = min(wanted, max(threads, self.m // fewest_rows))
            self.row_parts = min(self.m, round_up(max(self.row_parts, wanted), threads))
        elif by_columns and self.narrow is not None:
            self.row_parts = round_up(self.row_parts, max(threads // self.column_parts, 1))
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

        cdef const float* b = row_address(self.b, frame, row // self.m)
        cdef Prefetching later = self.prefetching(frame, b, starts[row_end - row - 1], row, row_end - row, first)
        if self.narrow is not None:
            self.narrow.run_block(frame, scratch, starts, row_end - row, b, row, first, end, later)
            return
        cdef Strip strip
        strip.a, strip.m, strip.c_row = starts, row_end - row, row_stride(self.post_ops.out)
        self.run_strips(self.kernels.gemm, &strip, frame, scratch, b, row, first, end, later)
        cdef Matrix block
        if self.has_filler:
            block = Matrix(row_address(self.post_ops.out, frame, row) + first, strip.c_row, 1)
            if self.kernels.has_nan(strip.m, end - first, &block):
                self.run_strips(self.kernels.gemm_without_filler, &strip, frame, scratch, b, row, first, end, later)
        self.post_ops.complete(frame, scratch, row, row_end, first, end)

    cdef inline Prefetching prefetching(
        self, const Frame* frame, const float* b, const float* last_row, ssize row, ssize rows, ssize first
    ) noexcept nogil:
        """Return a block's share of a later step's weights, or else of the next block of A."""
        cdef double done, rate
        if self.later.size:
            done = (<double>row * self.n * self.groups + <double>first * rows) * self.k
            return Prefetching(frame.own[CONSTANT] + self.later.offset + <ssize>(done * self.later_rate), self.later_rate)
        if self.fetches_a:
            done, rate = <double>first * rows * self.k, sizeof(float) / <double>self.n
            return Prefetching(<const char*>(last_row + self.k) + <ssize>(done * rate), rate)
        return Prefetching(<const char*>b, 0)

    cdef inline void run_strips(
        self, Multiply multiply, Strip* strip, const Frame* frame, float* scratch, const float* b, ssize row,
        ssize first, ssize end, Prefetching later,
    ) noexcept nogil:
        cdef Strips strips = cut_strips(self.kernels, first, end)
        # A few rows of B, right across; or else a strip of C at a time.
        cdef bint across = self.access == STREAMED or self.access == IN_PLACE and self.m <= FEW_ROWS
        cdef ssize outer, inner, part, column
        for outer in range(self.passes.count if across else strips.count):
            for inner in range(strips.count if across else self.passes.count):
                part = inner if across else outer
                column = strip_start(&strips, part)
                strip.n = strip_start(&strips, part + 1) - column
                self.run_strip(multiply, strip, frame, scratch, b, row, column, outer if across else inner, &later)

    cdef inline void run_strip(
        self, Multiply multiply, Strip* strip, const Frame* frame, float* scratch, const float* b,
        ssize row, ssize column, ssize number, Prefetching* later,
    ) noexcept nogil:
        cdef Pass this = self.passes.starts[number], following = self.passes.starts[number + 1]
        cdef ssize k = this.row, depth = following.row - k
        cdef bint last = number + 1 == self.passes.count
        cdef Epilogue epilogue
        cdef Matrix source, copy
        strip.spans, strip.span_count = self.passes.spans + this.span, following.span - this.span
        strip.c = self.post_ops.locate(&epilogue, frame, row, column)
        strip.accumulate, strip.epilogue = number > 0, &epilogue if last else NULL
        strip.k, strip.next_b = depth, NULL
        take_share(later, strip, depth)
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

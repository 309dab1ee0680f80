# NarrowProduct: the part of a GEMM that differs where B is narrow.
# Uses reader.pxi: elements, require, row_stride, Reader; step.pxi: NARROWEST_PART, Frame, row_address, round_up;
#   post_ops.pxi: PostOps; strips.pxi: Strips, cut_strips, strip_start and more.

cdef enum:
    MOST_BLOCK_ROWS = 384

cdef tuple NUMBER_NAMES = ("float32", "int16", "int8", "uint4", "float16", "bfloat16", "uint8")


cdef inline ssize lines_of(Numbers numbers, ssize segment, ssize depth) noexcept nogil:
    """Return the lines of a panel that hold its first `depth` rows, with what each segment has beside its numbers."""
    if numbers in (INT8_NUMBERS, UINT8_NUMBERS):
        return depth // 4 + 2 * ceil_div(depth, segment)
    if numbers == UINT4_NUMBERS:
        return depth // 8 + 2 * ceil_div(depth, segment)
    return depth // 2 + (ceil_div(depth, segment) if numbers == INT16_NUMBERS else 0)


@cython.final
@cython.no_gc
cdef class NarrowProduct:
    """Each pass rounds its part of a block of A to integers, and multiplies that by every strip of B.

    A row that integers cannot hold, as one with an infinity, is multiplied in float32 by a widened copy of the strip.
    So is every row, if A is not to be rounded.
    """

    cdef const Microkernels* kernels
    cdef Passes passes
    cdef PostOps post_ops
    cdef Numbers numbers
    cdef word a
    cdef const Operand* step
    cdef const Operand* zero
    cdef bint takes_bytes, is_uniform
    cdef ssize segment, deepest, b_panel, row_bytes
    cdef double speed  # in multiplications, over that of float32

    def __cinit__(self, Reader reader not None, Narrow narrow, ssize k):
        cdef ssize numbers = narrow.numbers, segment = narrow.segment, a = narrow.a
        require(0 < numbers < len(NUMBER_NAMES) and FLOAT_A <= a <= QUANTISED_A, "a product is of no known kind")
        cdef bint are_integers = numbers in (INT16_NUMBERS, INT8_NUMBERS, UINT8_NUMBERS)
        require(a == FLOAT_A or are_integers, "no integer kernel takes its numbers")
        cdef ssize filled = 8 if numbers == UINT4_NUMBERS else 4 if numbers == UINT8_NUMBERS else 1
        require(segment % filled == k % filled == 0, "its numbers do not fill their cells")
        require(0 < segment <= MMRT_LONGEST_SEGMENT and segment % MMRT_DEPTH_UNIT == 0, "a segment's length is unsound")
        self.kernels, self.numbers, self.segment, self.a = reader.kernels, <Numbers>numbers, segment, a
        cdef const NarrowKernels* kernels = self.kernels.narrow
        cdef bint cannot_saturate = kernels.takes_any_bytes or narrow.has_7_bits
        self.takes_bytes = numbers == INT8_NUMBERS and kernels.int8_gemm != NULL and cannot_saturate
        self.speed = 1 if a == FLOAT_A else 4 if self.takes_bytes and kernels.takes_any_bytes else 2
        cdef ssize depth = round_up(k, MMRT_DEPTH_UNIT)
        require(not narrow.step or a >= WHOLE_A, "a product has a grid that it does not use")
        if narrow.step or a == QUANTISED_A:
            self.step = reader.readable(narrow.step, 1, elements(1))
            self.zero = reader.readable(narrow.zero, 1, elements(1))
            self.is_uniform = narrow.is_uniform != 0
        self.deepest = min(narrow_pass_depth(&narrow), depth)
        self.b_panel = lines_of(self.numbers, segment, depth) * MMRT_PANEL
        self.row_bytes = MMRT_BYTE_LEVELS if self.takes_bytes else MMRT_INT16_LEVELS

    cdef int read_through(self, list spans, ssize k, PostOps post_ops) except -1:
        self.passes, self.post_ops = Passes(spans, k, round_up(self.deepest, self.segment), self.segment), post_ops
        return 0

    cdef str label(self):
        return f"{NUMBER_NAMES[<int>self.numbers]}{' weights' if self.a == FLOAT_A else ''}"

    cdef inline ssize rounded_floats(self, ssize rows) noexcept nogil:
        """Return the scratch that a block of A takes: its steps, its zeros and its levels."""
        if self.a == FLOAT_A:
            return 0
        return round_up(rows, MMRT_PANEL) * ceil_div(self.deepest, self.segment) * (2 + self.row_bytes // sizeof(float))

    cdef ssize scratch(self, ssize rows) noexcept:
        """After the post-ops' own and a block of A, there is room for a widened strip."""
        cdef ssize widened = self.deepest * round_up(self.kernels.strip_columns, MMRT_PANEL)
        return round_up(self.post_ops.scratch, MMRT_PANEL) + self.rounded_floats(rows) + widened

    cdef void run_block(
        self, const Frame* frame, float* scratch, const float** a, ssize m, const float* b, ssize row, ssize first,
        ssize end, Prefetching later,
    ) noexcept nogil:
        """Compute `m` rows of C from `row`, with their post-ops. `a` has where each starts in A."""
        if self.a == FLOAT_A:
            self.run_widened(frame, scratch, a, m, b, row, first, end)
            return
        cdef char irregular[MOST_BLOCK_ROWS]
        cdef Quantised rounded
        rounded.segments = Segments(self.numbers, 0, self.segment)
        rounded.rows, rounded.are_bytes, rounded.is_uniform = round_up(m, MMRT_PANEL), self.takes_bytes, self.is_uniform
        cdef ssize terms = rounded.rows * ceil_div(self.deepest, self.segment)
        rounded.steps = scratch + round_up(self.post_ops.scratch, MMRT_PANEL)
        rounded.zeros, rounded.levels = <int*>rounded.steps + terms, <char*>(rounded.steps + 2 * terms)
        cdef float* widened = rounded.steps + self.rounded_floats(m)
        cdef Quantising quantising = Quantising(a, NULL, m, 0, self.a == WHOLE_A, NULL, NULL, &irregular[0], &rounded)
        if self.step:
            quantising.step, quantising.zero = row_address(self.step, frame, 0), row_address(self.zero, frame, 0)
        cdef Strips strips = cut_strips(self.kernels, first, end)
        cdef Strip strip
        cdef Pass this, following
        cdef ssize number, part, column, depth, done = first
        cdef bint has_irregular, is_last
        strip.a, strip.m, strip.c_row, strip.quantised = a, m, row_stride(self.post_ops.out), &rounded
        strip.b_row, strip.b_panel = MMRT_PANEL, self.b_panel
        for number in range(self.passes.count):
            this, following = self.passes.starts[number], self.passes.starts[number + 1]
            strip.spans = quantising.spans = self.passes.spans + this.span
            strip.span_count = quantising.span_count = following.span - this.span
            depth = rounded.segments.depth = round_up(following.row - this.row, MMRT_DEPTH_UNIT)
            strip.k, strip.accumulate = lines_of(self.numbers, self.segment, depth), number > 0
            is_last = number + 1 == self.passes.count
            has_irregular = self.kernels.narrow.quantise(&quantising)
            for part in range(strips.count):
                column = strip_start(&strips, part)
                strip.n = strip_start(&strips, part + 1) - column
                strip.b = self.strip_of(b, this.row, column)
                if part + 1 < strips.count or is_last:
                    strip.next_b = self.strip_of(b, this.row, round_up(column + strip.n, MMRT_PANEL))
                else:
                    strip.next_b = self.strip_of(b, following.row, first)
                take_share(&later, &strip, depth)
                if has_irregular:
                    self.run_in_runs(&strip, frame, widened, row, column, is_last, irregular)
                else:
                    self.run_strip(strip, frame, widened, row, column, is_last, False)
                if is_last and not self.post_ops.whole_rows and column + strip.n - done >= NARROWEST_PART:
                    self.post_ops.complete(frame, scratch, row, row + m, done, column + strip.n)
                    done = column + strip.n
        if done < end:
            self.post_ops.complete(frame, scratch, row, row + m, done, end)

    cdef void run_widened(
        self, const Frame* frame, float* scratch, const float** a, ssize m, const float* b, ssize row, ssize first,
        ssize end,
    ) noexcept nogil:
        """Take each strip through all its passes, which are short. Each prefetches its share of the next strip."""
        cdef Quantised unrounded
        cdef Strips strips = cut_strips(self.kernels, first, end)
        cdef Strip strip
        cdef Pass this, following
        cdef ssize part, number, column, panels, done = first
        cdef float* widened = scratch + round_up(self.post_ops.scratch, MMRT_PANEL)
        strip.a, strip.m, strip.c_row, strip.quantised = a, m, row_stride(self.post_ops.out), &unrounded
        strip.b_row = MMRT_PANEL
        for part in range(strips.count):
            column = strip_start(&strips, part)
            strip.n = strip_start(&strips, part + 1) - column
            panels = ceil_div(strip.n, MMRT_PANEL)
            strip.next_b = self.strip_of(b, 0, round_up(column + strip.n, MMRT_PANEL))
            for number in range(self.passes.count):
                this, following = self.passes.starts[number], self.passes.starts[number + 1]
                strip.spans, strip.span_count = self.passes.spans + this.span, following.span - this.span
                unrounded.segments = Segments(self.numbers, round_up(following.row - this.row, MMRT_DEPTH_UNIT), self.segment)
                strip.b, strip.accumulate = self.strip_of(b, this.row, column), number > 0
                strip.k = panels * lines_of(self.numbers, self.segment, unrounded.segments.depth)
                self.run_strip(strip, frame, widened, row, column, number + 1 == self.passes.count, True)
                strip.next_b += strip.k * MMRT_PANEL
            if not self.post_ops.whole_rows and column + strip.n - done >= NARROWEST_PART:
                self.post_ops.complete(frame, scratch, row, row + m, done, column + strip.n)
                done = column + strip.n
        if done < end:
            self.post_ops.complete(frame, scratch, row, row + m, done, end)

    cdef inline const float* strip_of(self, const float* b, ssize k, ssize column) noexcept nogil:
        cdef ssize above = lines_of(self.numbers, self.segment, k)
        return b + column // MMRT_PANEL * self.b_panel + above * MMRT_PANEL + column % MMRT_PANEL

    cdef void run_in_runs(
        self, const Strip* whole, const Frame* frame, float* widened, ssize row, ssize column, bint is_last,
        const char* irregular,
    ) noexcept nogil:
        """Multiply each run of regular rows, and each of irregular ones, by a strip."""
        cdef Strip strip = whole[0]
        cdef Quantised rounded = whole.quantised[0]
        cdef ssize done = 0
        strip.quantised = &rounded
        while done < whole.m:
            strip.m = 1
            while done + strip.m < whole.m and irregular[done + strip.m] == irregular[done]:
                strip.m += 1
            self.run_strip(strip, frame, widened, row + done, column, is_last, irregular[done])
            done += strip.m
            strip.a += strip.m
            rounded.levels += strip.m * self.row_bytes
            rounded.steps += strip.m
            rounded.zeros += strip.m

    cdef inline void run_strip(
        self, Strip strip, const Frame* frame, float* widened, ssize row, ssize column, bint is_last, bint in_float32
    ) noexcept nogil:
        cdef Epilogue epilogue
        strip.c = self.post_ops.locate(&epilogue, frame, row, column)
        strip.epilogue = &epilogue if is_last else NULL
        cdef const NarrowKernels* narrow = self.kernels.narrow
        if not in_float32 and (self.takes_bytes or self.numbers == INT16_NUMBERS):
            (narrow.int8_gemm if self.takes_bytes else narrow.int16_gemm)(&strip)
            return
        cdef const Segments* segments = &strip.quantised.segments
        cdef ssize inside = column % MMRT_PANEL, panels = ceil_div(inside + strip.n, MMRT_PANEL)
        (narrow.to_float32 if in_float32 else narrow.to_int16)(segments, panels, strip.b - inside, self.b_panel, widened)
        # The tiles have more lines to go through than the next strip has to prefetch.
        strip.later, strip.later_bytes, strip.next_b = <const char*>strip.next_b, strip.k * CACHE_LINE, NULL
        strip.k = segments.depth if in_float32 else lines_of(INT16_NUMBERS, self.segment, segments.depth)
        strip.b, strip.b_panel = widened + inside, strip.k * MMRT_PANEL
        (self.kernels.gemm if in_float32 else narrow.int16_gemm)(&strip)

# WinogradStep: a 3x3 convolution of stride 1 with 2.25 or 4 times fewer multiplications. A task takes a block of
# patches to the transform's points, runs one GEMM per point, and takes the products back, all in its own scratch.
# A patch whose values are too uneven for the transform, or not finite, is convolved directly. Narrow filters are
# stored only as they came, and each task transforms them as it goes, a row of points at a time.
# Uses reader.pxi: elements, product, require and more; step.pxi: Frame, row_address, share and more; post_ops.pxi:
#   PostOps; strips.pxi: Strips, cut_strips, strip_start; narrow.pxi: NUMBER_NAMES, lines_of; window.pxi:
#   checked_images, output_pixels.

cdef enum:
    FEWEST_PATCHES = 24  # in a block, so that each pass over the filters does enough work
    MOST_PATCHES = 48    # each has a bit in a 64-bit word
    PATCH_FLOATS = 96 * 1024  # of a block at all its points, which stay in L2


@cython.final
@cython.no_gc
cdef class WinogradStep(Step):
    """`input_point` and `product_point` are the floats from one point to the next, in a task's scratch."""

    cdef Images images
    cdef const Operand* x
    cdef const Operand* filters
    cdef const Operand* taps
    cdef const Operand* gains
    cdef PostOps post_ops
    cdef Numbers numbers  # of `taps`, if they are narrow
    cdef ssize segment, narrow_panel, filter_point
    cdef ssize size, count, down, across, patches, depth, blocks, column_parts, input_point, product_point

    def __cinit__(self, Reader reader not None):
        cdef WinogradRecord record
        reader.read(&record, sizeof(record))
        require(record.size in (2, 4) and record.count > 0, "a patch has a bad size")
        cdef Images images = record.images
        cdef ssize size = record.size, count = record.count, threads = self.threads, points = (size + 2) * (size + 2)
        self.images, self.size, self.count, self.x = images, size, count, checked_images(reader, &images)
        self.gains = reader.readable(record.gains, 1, elements(images.channels))
        self.filter_point = images.channels * self.kernels.strip_columns | MMRT_PANEL
        if record.numbers:
            self.read_narrow_filters(reader, &record)
        else:
            self.read_filters(reader, &record, points)
        cdef ssize pixels = output_pixels(&images)
        cdef PostOps post_ops = PostOps(reader, pixels, count, images.out_height * images.out_width)
        self.post_ops = post_ops
        self.down, self.across = ceil_div(images.out_height, size), ceil_div(images.out_width, size)
        self.patches, self.depth = images.count * self.down * self.across, round_up(images.channels, MMRT_PANEL)
        self.flops = 18.0 * pixels * images.channels * count

        if self.tasks_for(<double>points * self.patches * self.images.channels * count) == 1:
            threads = 1
        cdef ssize fitting = MOST_PATCHES if record.numbers else PATCH_FLOATS // (points * self.depth)
        self.blocks = ceil_div(self.patches, min(max(fitting, FEWEST_PATCHES + 1), MOST_PATCHES))
        self.column_parts = 1
        if self.patches >= FEWEST_PATCHES * threads or count < 2 * MMRT_PANEL * threads or post_ops.whole_rows:
            self.blocks = min(round_up(self.blocks, threads), self.patches)
        else:  # each thread transforms every patch, but reads only its own part of the filters
            self.column_parts = threads
        self.tasks = self.blocks * self.column_parts
        # An odd number of cache lines between points keeps them out of each other's cache sets.
        self.input_point = ceil_div(self.patches, self.blocks) * self.depth | MMRT_PANEL
        cdef ssize widest = max(self.kernels.strip_columns, MMRT_PANEL)
        self.product_point = ceil_div(self.patches, self.blocks) * widest | MMRT_PANEL
        cdef ssize widened = self.filter_point * (size + 2 if record.numbers else 1)
        self.scratch = max(points * (self.input_point + self.product_point) + widened, post_ops.scratch)

    cdef read_filters(self, Reader reader, const WinogradRecord* record, ssize points):
        cdef ssize channels = self.images.channels, count = self.count
        cdef double matrix = <double>round_up(count, MMRT_PANEL) * channels
        self.filters = reader.readable(record.filters, 1, elements(points * matrix))
        self.taps = reader.readable(record.taps, 1, elements(9.0 * channels * count))
        self.weights_read = Weights(self.filters.offset, points * count * channels * sizeof(float))

    cdef read_narrow_filters(self, Reader reader, const WinogradRecord* record):
        cdef ssize channels = self.images.channels, segment = record.segment, panels = ceil_div(self.count, MMRT_PANEL)
        cdef bint is_known = record.numbers in (INT16_NUMBERS, INT8_NUMBERS, FLOAT16_NUMBERS, BFLOAT16_NUMBERS)
        require(is_known and self.size == 4, "no kernel transforms its filters")
        require(segment > 0 and segment % MMRT_DEPTH_UNIT == channels % MMRT_DEPTH_UNIT == 0, "a tap splits a cell")
        self.numbers, self.segment = <Numbers>record.numbers, segment
        self.narrow_panel = lines_of(self.numbers, segment, product(9.0 * channels)) * MMRT_PANEL
        self.taps = reader.readable(record.taps, 1, elements(<double>panels * self.narrow_panel))
        self.weights_read = Weights(self.taps.offset, panels * self.narrow_panel * sizeof(float))

    cdef str label(self):
        sizes = f"{self.size}x{self.size} of {self.images.channels} to {output_label(&self.images, self.count)}"
        kind = f"{NUMBER_NAMES[<int>self.numbers]} weights " if self.numbers else ""
        return f"{kind}winograd {sizes}{self.post_ops.label()}"

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        cdef ssize begin = share(self.patches, self.blocks, task % self.blocks)
        cdef ssize patches = share(self.patches, self.blocks, task % self.blocks + 1) - begin
        cdef ssize first = column_share(self.count, self.column_parts, task // self.blocks)
        cdef ssize end = column_share(self.count, self.column_parts, task // self.blocks + 1)
        cdef ssize points = (self.size + 2) * (self.size + 2), widest = self.kernels.strip_columns
        cdef float* products = scratch + points * self.input_point
        cdef ssize number, column, point, part
        cdef Strips strips = cut_strips(self.kernels, first, end)
        cdef uint64_t direct = 0  # a bit for each patch
        for number in range(patches):
            direct |= <uint64_t>self.read_patch(frame, begin + number, scratch + number * self.depth) << number

        cdef const float* starts[MOST_PATCHES]
        cdef Span span = Span(0, self.images.channels)
        cdef Strip strip
        cdef float* widened = products + points * self.product_point
        strip.a, strip.spans, strip.span_count, strip.m, strip.c_row = starts, &span, 1, patches, widest
        strip.accumulate, strip.epilogue, strip.next_b = False, NULL, NULL
        strip.k, strip.later, strip.later_bytes = self.images.channels, <const char*>scratch, 0
        for number in range(patches):
            starts[number] = scratch + number * self.depth
        for part in range(strips.count):
            column = strip_start(&strips, part)
            strip.n = strip_start(&strips, part + 1) - column
            for point in range(points):
                span.offset, strip.c = point * self.input_point, products + point * self.product_point
                if self.numbers:
                    self.widen(frame, &strip, widened, column, point, False)
                else:
                    self.find_filters(frame, &strip, column, point, points)
                self.kernels.gemm(&strip)
            if direct:
                self.convolve_directly(frame, scratch, direct, column, strip.n)
            for number in range(patches):
                is_direct = direct >> number & 1
                self.write_patch(frame, begin + number, products + number * widest, column, strip.n, is_direct)
        if self.post_ops.length:
            self.complete(frame, scratch, begin, begin + patches, first, end)

    cdef inline void find_filters(
        self, const Frame* frame, Strip* strip, ssize column, ssize point, ssize points
    ) noexcept nogil:
        """Have a strip read the stored filters at a point."""
        strip.b_row, strip.b_panel = MMRT_PANEL, self.images.channels * MMRT_PANEL
        cdef ssize matrix = ceil_div(self.count, MMRT_PANEL) * strip.b_panel
        cdef const float* filters = row_address(self.filters, frame, 0) + column // MMRT_PANEL * strip.b_panel
        filters += column % MMRT_PANEL
        strip.b = filters + point * matrix
        strip.next_b = strip.b + matrix if point + 1 < points else filters + strip.n // MMRT_PANEL * strip.b_panel

    cdef inline void widen(
        self, const Frame* frame, Strip* strip, float* widened, ssize column, ssize number, bint is_tap
    ) noexcept nogil:
        """Have a strip read narrow filters at a point, or at a tap. Those must be asked for in order."""
        cdef ssize side = 3 if is_tap else 6, widest = self.kernels.strip_columns
        cdef const float* b = row_address(self.taps, frame, 0) + column // MMRT_PANEL * self.narrow_panel
        cdef ssize cells = ceil_div(strip.n, MMRT_PANEL) * self.narrow_panel
        cdef NarrowFilters filters = NarrowFilters(
            Segments(self.numbers, 9 * self.images.channels, self.segment), b + column % MMRT_PANEL, self.narrow_panel,
            strip.n, number // side, is_tap, widened, self.filter_point, widest,
        )
        if number % side == 0:
            self.kernels.narrow.to_points(&filters)
        strip.b, strip.b_row, strip.b_panel = widened + number % side * self.filter_point, widest, MMRT_PANEL
        if not is_tap:  # each point prefetches its share of the next strip
            strip.later_bytes = cells * sizeof(float) // (side * side)
            strip.later = <const char*>(b + cells) + number * strip.later_bytes

    cdef void convolve_directly(
        self, const Frame* frame, float* scratch, uint64_t direct, ssize column, ssize columns
    ) noexcept nogil:
        """Replace the products of the patches in `direct`, whose points are their pixels, by their outputs."""
        cdef ssize side = self.size + 2, widest = self.kernels.strip_columns, channels = self.images.channels
        cdef ssize tap, number, output
        cdef float* products = scratch + side * side * self.input_point
        cdef Matrix source = Matrix(row_address(self.taps, frame, 0) + column, self.count, 1)
        cdef Matrix copy = Matrix(products + side * side * self.product_point, widest, 1)
        cdef const float* starts[4 * 4]
        for output in range(self.size * self.size):
            starts[output] = scratch + (output // self.size * side + output % self.size) * self.input_point
        cdef Span span = Span(0, channels)
        cdef Strip strip
        memset(&strip, 0, sizeof(Strip))
        strip.a, strip.spans, strip.span_count, strip.c_row = starts, &span, 1, self.product_point
        strip.m, strip.k, strip.n = self.size * self.size, channels, columns
        strip.b, strip.b_row, strip.b_panel, strip.later = copy.data, widest, MMRT_PANEL, <const char*>scratch
        for tap in range(9):
            if self.numbers:
                self.widen(frame, &strip, copy.data, column, tap, True)
            else:
                self.kernels.elementwise(OP_COPY, channels, columns, &copy, &source, &source)
                source.data += channels * self.count
            strip.accumulate = tap > 0
            for number in range(MOST_PATCHES):
                if direct >> number & 1:
                    span.offset = (tap // 3 * side + tap % 3) * self.input_point + number * self.depth
                    strip.c = products + number * widest
                    self.kernels.gemm(&strip)

    cdef inline bint read_patch(self, const Frame* frame, ssize number, float* points) noexcept nogil:
        """Fill in a patch's points, and say whether it must be convolved directly."""
        cdef ssize y = number // self.across % self.down * self.size - self.images.top
        cdef ssize x = number % self.across * self.size - self.images.left, i, rows, columns
        cdef float* image = row_address(self.x, frame, number // self.across // self.down)
        cdef Patch patch = Patch(
            self.size, image + y * self.images.row_stride + x * self.images.pixel_stride,
            self.images.row_stride, self.images.pixel_stride, 0, 0,
            points, self.input_point, self.images.channels, False,
        )
        for i in range(self.size + 2):
            patch.rows |= (0 <= y + i < self.images.height) << i
            patch.columns |= (0 <= x + i < self.images.width) << i
        self.locate(number, &rows, &columns)
        patch.direct = not self.kernels.winograd_suits(&patch, row_address(self.gains, frame, 0), rows, columns)
        self.kernels.winograd_input(&patch)
        return patch.direct

    cdef inline ssize locate(self, ssize number, ssize* rows, ssize* columns) noexcept nogil:
        """Return a patch's first output pixel, and fill in how many rows and columns remain from there."""
        cdef ssize y = number // self.across % self.down * self.size, x = number % self.across * self.size
        rows[0], columns[0] = self.images.out_height - y, self.images.out_width - x
        return (number // self.across // self.down * self.images.out_height + y) * self.images.out_width + x

    cdef inline void write_patch(
        self, const Frame* frame, ssize number, float* points, ssize column, ssize channels, bint direct
    ) noexcept nogil:
        cdef Epilogue epilogue
        cdef ssize rows, columns, pixel = self.locate(number, &rows, &columns)
        cdef Patch patch = Patch(
            self.size, self.post_ops.locate(&epilogue, frame, pixel, column),
            self.images.out_width, row_stride(self.post_ops.out),
            rows, columns, points, self.product_point, channels, direct,
        )
        self.kernels.winograd_output(&patch, &epilogue)

    cdef void complete(
        self, const Frame* frame, float* scratch, ssize number, ssize stop, ssize first, ssize end
    ) noexcept nogil:
        cdef ssize rows, columns, pixel, run, y
        while number < stop:
            pixel = self.locate(number, &rows, &columns)
            run = min(stop - number, self.across - number % self.across)
            for y in range(min(rows, self.size)):
                self.post_ops.complete(frame, scratch, pixel, pixel + min(columns, run * self.size), first, end)
                pixel += self.images.out_width
            number += run

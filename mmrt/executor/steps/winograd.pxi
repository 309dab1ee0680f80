# WinogradStep: a 3x3 convolution of stride 1 with 2.25 or 4 times fewer multiplications. A task takes a block of
# patches to the transform's points, runs one GEMM per point, and takes the products back, all in its own scratch.
# A patch whose values are too uneven for the transform, or not finite, is convolved directly.

cdef enum:
    FEWEST_PATCHES = 24  # in a block, so that each pass over the filters does enough work
    MOST_PATCHES = 48    # each has a bit in a 64-bit word
    PATCH_FLOATS = 96 * 1024


@cython.final
@cython.no_gc
cdef class WinogradStep(Step):
    """`filters` holds, for each point, a matrix of `count` columns in panels. A patch gives `size` x `size` outputs.

    `taps` are the 3x3 filters as they came, and `gains` say how strongly they weigh each input channel.
    """

    cdef Images images
    cdef Operand filters, taps, gains
    cdef Ending ending
    cdef ssize size, count, down, across, patches, depth, blocks, column_parts, input_point, product_point

    def __cinit__(self, Runtime runtime not None, Tape tape not None):
        cdef Images* images = &self.images
        cdef ssize pixels = read_images(tape, images), size = 2 * tape.between(1, 2), count = tape.size()
        cdef ssize threads = runtime.threads, points = (size + 2) * (size + 2)
        tape.operand(&self.filters)
        tape.check(&self.filters, 1, floats(<double>points * ceil_div(count, MMRT_PANEL) * MMRT_PANEL * images.channels))
        tape.operand(&self.taps)
        tape.check(&self.taps, 1, floats(9.0 * images.channels * count))
        tape.operand(&self.gains)
        tape.check(&self.gains, 1, floats(images.channels))
        cdef Ending ending = Ending(tape, pixels, count, images.out_height * images.out_width)
        self.ending, self.size, self.count = ending, size, count
        self.down, self.across = ceil_div(images.out_height, size), ceil_div(images.out_width, size)
        self.patches, self.depth = images.count * self.down * self.across, ceil_div(images.channels, MMRT_PANEL) * MMRT_PANEL
        self.weights_read = Weights(self.filters.offset, points * count * images.channels * sizeof(float))
        self.flops = 18.0 * pixels * images.channels * count

        if self.start(runtime, <double>points * self.patches * self.images.channels * count) == 1:
            threads = 1
        self.blocks = ceil_div(self.patches, min(max(PATCH_FLOATS // (points * self.depth), FEWEST_PATCHES + 1), MOST_PATCHES))
        self.column_parts = 1
        if self.patches >= FEWEST_PATCHES * threads or count < 2 * MMRT_PANEL * threads or ending.whole_rows:
            self.blocks = min(ceil_div(self.blocks, threads) * threads, self.patches)
        else:  # each thread transforms every patch, but reads only its own part of the filters
            self.column_parts = threads
        self.tasks = self.blocks * self.column_parts
        # An odd number of cache lines between points keeps them out of each other's cache sets.
        self.input_point = ceil_div(self.patches, self.blocks) * self.depth | MMRT_PANEL
        self.product_point = ceil_div(self.patches, self.blocks) * max(runtime.kernels.strip_columns, MMRT_PANEL) | MMRT_PANEL
        cdef ssize one_tap = images.channels * runtime.kernels.strip_columns
        self.scratch = max(points * (self.input_point + self.product_point) + one_tap, ending.scratch)

    cdef str label(self):
        sizes = f"{self.size}x{self.size} of {self.images.channels} to {output_label(&self.images, self.count)}"
        return f"winograd {sizes}{self.ending.label()}"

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
        cdef ssize matrix = ceil_div(self.count, MMRT_PANEL) * self.images.channels * MMRT_PANEL
        cdef const float* filters
        strip.a, strip.spans, strip.span_count, strip.m, strip.c_row = starts, &span, 1, patches, widest
        strip.b_row, strip.b_panel, strip.accumulate, strip.epilogue = MMRT_PANEL, self.images.channels * MMRT_PANEL, False, NULL
        strip.k, strip.later, strip.later_bytes = self.images.channels, <const char*>scratch, 0
        for number in range(patches):
            starts[number] = scratch + number * self.depth
        for part in range(strips.count):
            column = strip_start(&strips, part)
            strip.n = strip_start(&strips, part + 1) - column
            filters = row_address(&self.filters, frame, 0) + column // MMRT_PANEL * strip.b_panel + column % MMRT_PANEL
            for point in range(points):
                span.offset, strip.c = point * self.input_point, products + point * self.product_point
                strip.b = filters + point * matrix
                strip.next_b = strip.b + matrix if point + 1 < points else filters + strip.n // MMRT_PANEL * strip.b_panel
                self.kernels.gemm(&strip)
            if direct:
                self.convolve_directly(frame, scratch, direct, column, strip.n)
            for number in range(patches):
                self.write_patch(frame, begin + number, products + number * widest, column, strip.n, direct >> number & 1)
        if self.ending.length:
            self.complete(frame, scratch, begin, begin + patches, first, end)

    cdef void convolve_directly(
        self, const Frame* frame, float* scratch, uint64_t direct, ssize column, ssize columns
    ) noexcept nogil:
        """Replace the products of the patches in `direct`, whose points are their pixels, by their outputs."""
        cdef ssize side = self.size + 2, widest = self.kernels.strip_columns, channels = self.images.channels
        cdef ssize tap, number, output
        cdef float* products = scratch + side * side * self.input_point
        cdef Matrix source = Matrix(row_address(&self.taps, frame, 0) + column, self.count, 1)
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
            self.kernels.map(MAP_COPY, channels, columns, &copy, &source, &source)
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
        cdef float* image = row_address(&self.images.x, frame, number // self.across // self.down)
        cdef Patch patch = Patch(
            self.size, image + y * self.images.row + x * self.images.pixel, self.images.row, self.images.pixel, 0, 0,
            points, self.input_point, self.images.channels, False,
        )
        for i in range(self.size + 2):
            patch.rows |= (0 <= y + i < self.images.height) << i
            patch.columns |= (0 <= x + i < self.images.width) << i
        self.locate(number, &rows, &columns)
        patch.direct = not self.kernels.winograd_suits(&patch, row_address(&self.gains, frame, 0), rows, columns)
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
            self.size, self.ending.locate(&epilogue, frame, pixel, column), self.images.out_width, row_stride(&self.ending.out),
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
                self.ending.complete(self.kernels, frame, scratch, pixel, pixel + min(columns, run * self.size), first, end)
                pixel += self.images.out_width
            number += run

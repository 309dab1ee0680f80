# WinogradStep: a 3x3 convolution of stride 1 with 2.25 or 4 times fewer multiplications. A task takes a block of
# patches to the transform's points, runs one GEMM per point, and takes the products back, all in its own scratch.

cdef enum:
    FEWEST_PATCHES = 24  # in a block, so that each pass over the filters does enough work
    MOST_PATCHES = 48
    PATCH_FLOATS = 96 * 1024


@cython.final
@cython.no_gc
cdef class WinogradStep(Step):
    """`filters` holds, for each point, a matrix of `count` columns in panels. A patch gives `size` x `size` outputs."""

    cdef Images images
    cdef Operand filters
    cdef Ending ending
    cdef ssize size, count, down, across, patches, depth, blocks, column_parts, input_point, product_point

    def __cinit__(self, Runtime runtime not None, Tape tape not None):
        cdef Images* images = &self.images
        cdef ssize pixels = read_images(tape, images), size = 2 * tape.between(1, 2), count = tape.size()
        cdef ssize threads = runtime.threads, points = (size + 2) * (size + 2)
        tape.operand(&self.filters)
        tape.check(&self.filters, 1, floats(<double>points * ceil_div(count, MMRT_PANEL) * MMRT_PANEL * images.channels))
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
        self.scratch = max(points * (self.input_point + self.product_point), ending.scratch)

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
        for number in range(patches):
            self.read_patch(frame, begin + number, scratch + number * self.depth)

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
            for number in range(patches):
                self.write_patch(frame, begin + number, products + number * widest, column, strip.n)
        if self.ending.length:
            self.complete(frame, scratch, begin, begin + patches, first, end)

    cdef inline void read_patch(self, const Frame* frame, ssize number, float* points) noexcept nogil:
        cdef ssize y = number // self.across % self.down * self.size - self.images.top
        cdef ssize x = number % self.across * self.size - self.images.left, i
        cdef float* image = row_address(&self.images.x, frame, number // self.across // self.down)
        cdef Patch patch = Patch(
            self.size, image + y * self.images.row + x * self.images.pixel, self.images.row, self.images.pixel, 0, 0,
            points, self.input_point, self.images.channels,
        )
        for i in range(self.size + 2):
            patch.rows |= (0 <= y + i < self.images.height) << i
            patch.columns |= (0 <= x + i < self.images.width) << i
        self.kernels.winograd_input(&patch)

    cdef inline ssize locate(self, ssize number, ssize* rows, ssize* columns) noexcept nogil:
        """Return a patch's first output pixel, and fill in how many rows and columns remain from there."""
        cdef ssize y = number // self.across % self.down * self.size, x = number % self.across * self.size
        rows[0], columns[0] = self.images.out_height - y, self.images.out_width - x
        return (number // self.across // self.down * self.images.out_height + y) * self.images.out_width + x

    cdef inline void write_patch(
        self, const Frame* frame, ssize number, float* points, ssize column, ssize channels
    ) noexcept nogil:
        cdef Epilogue epilogue
        cdef ssize rows, columns, pixel = self.locate(number, &rows, &columns)
        cdef Patch patch = Patch(
            self.size, self.ending.locate(&epilogue, frame, pixel, column), self.images.out_width, row_stride(&self.ending.out),
            rows, columns, points, self.product_point, channels,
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

# WindowStep: depthwise convolution and pooling, an output row at a time.

WINDOW_KINDS = {"depthwise": WINDOW_DEPTHWISE, "max": WINDOW_MAX, "sum": WINDOW_SUM, "mean": WINDOW_MEAN}


@cython.final
@cython.no_gc
cdef class WindowStep(Step):
    """Slides a window over `x`, which has one row per image, of `shape` (images, height, width, channels).

    `pitch` is the stride between an image's rows, and between its pixels. The other pairs are (vertical, horizontal).
    """

    cdef Operand x, weights
    cdef Ending ending
    cdef WindowRow template
    cdef ssize rows, height, out_height, x_row, taps, stride, dilation, top, column_parts

    def __cinit__(
        self, Runtime runtime not None, Ending ending not None, str kind, tuple x, tuple shape, tuple pitch,
        tuple weights, tuple window, tuple strides, tuple dilations, tuple before, tuple outputs, bint zero_padded,
    ):
        cdef WindowRow* row = &self.template
        cdef ssize images
        set_operand(&self.x, x)
        set_operand(&self.weights, weights or x)
        images, self.height, row.width, row.channels = shape
        self.x_row, row.x_pixel = pitch
        self.taps, row.taps = window
        self.stride, row.stride = strides
        self.dilation, row.dilation = dilations
        self.top, row.left = before
        self.out_height, row.out_width = outputs
        row.kind, row.zero_padded = <WindowKind><int>WINDOW_KINDS[kind], zero_padded
        row.x_row, row.out_pixel = self.x_row * self.dilation, row_stride(&ending.out)
        row.weight_pixel = row.channels if weights else 0
        self.ending, self.rows, self.scratch = ending, images * self.out_height, ending.scratch

        self.flops = 2.0 * self.rows * row.out_width * self.taps * row.taps * row.weight_pixel
        cdef double inputs = <double>self.height * row.width / self.out_height / row.out_width
        cdef double each = 2.0 * self.taps * row.taps + (inputs + ending.length + 2) * ELEMENT_COST
        cdef ssize wanted = self.start(runtime, each * self.rows * row.out_width * row.channels)
        self.column_parts = 1 if ending.whole_rows else min(ceil_div(wanted, self.rows), ceil_div(row.channels, 64))
        self.tasks = min(wanted, self.rows) * self.column_parts

    cdef inline ssize input_rows(self, ssize rows) noexcept nogil:
        return (rows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    cdef inline void rows_read(self, ssize number, ssize rows, ssize* low, ssize* high) noexcept nogil:
        """Fill in the input rows, counted through all images, under `rows` output rows of one image."""
        cdef ssize y = number % self.out_height * self.stride - self.top, above = number // self.out_height * self.height
        low[0] = above + min(max(y, 0), self.height)
        high[0] = above + min(max(y + self.input_rows(rows), 0), self.height)

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        cdef ssize parts = self.tasks // self.column_parts, part = task // self.column_parts
        cdef ssize channels = self.template.channels, piece = task % self.column_parts
        self.compute(
            frame, scratch, share(self.rows, parts, part), share(self.rows, parts, part + 1),
            column_share(channels, self.column_parts, piece), column_share(channels, self.column_parts, piece + 1),
        )

    cdef void compute(
        self, const Frame* frame, float* scratch, ssize begin, ssize stop, ssize first, ssize end
    ) noexcept nogil:
        """Compute some output rows, counted through all images, for some channels."""
        cdef WindowRow row = self.template
        cdef Epilogue epilogue
        cdef ssize number, y, skipped, pixel
        row.channels, row.epilogue = end - first, &epilogue
        for number in range(begin, stop):
            y, pixel = number % self.out_height * self.stride - self.top, number * row.out_width
            skipped = ceil_div(max(-y, 0), self.dilation)
            row.rows = max(0, min(self.taps, ceil_div(max(self.height - y, 0), self.dilation)) - skipped)
            row.clipped = row.rows < self.taps
            row.x = row_address(&self.x, frame, number // self.out_height) + (y + skipped * self.dilation) * self.x_row + first
            row.weights = row_address(&self.weights, frame, 0) + skipped * row.taps * row.weight_pixel + first
            row.out = self.ending.locate(&epilogue, frame, pixel, first)
            self.kernels.window(&row)
            self.ending.complete(self.kernels, frame, scratch, pixel, pixel + row.out_width, first, end)

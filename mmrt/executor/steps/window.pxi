# WindowStep: depthwise convolution and pooling, an output row at a time.

WINDOW_KINDS = {
    "depthwise": WINDOW_DEPTHWISE, "max": WINDOW_MAX, "sum": WINDOW_SUM, "mean": WINDOW_MEAN, "max pool": WINDOW_MAX_POOL
}


# A batch of images, channels last, and where a window's outputs lie on each. `x` has a row for each image.
ctypedef struct Images:
    Operand x
    ssize count, height, width, channels, row, pixel, top, left, out_height, out_width


cdef ssize read_images(Tape tape, Images* images) except -1:
    """Return the number of output pixels."""
    tape.operand(&images.x)
    images.count, images.height, images.width, images.channels = tape.size(), tape.size(), tape.size(), tape.size()
    images.row, images.pixel = tape.stride(), tape.stride()
    images.top, images.left = tape.between(0, MAX_WINDOW), tape.between(0, MAX_WINDOW)
    images.out_height, images.out_width = tape.size(), tape.size()
    cdef ssize size = product(<double>images.count * images.height * images.width * images.channels) // images.count
    cdef Reach row = repeated(floats(images.channels), images.width, images.pixel)
    if images.x.base == tape.source_band:
        require(images.pixel == images.channels and images.row == size // images.height, "a band is misused")
        require(is_dense(&images.x, images.count, size), "a band is misused")
    else:
        tape.check(&images.x, images.count, repeated(row, images.height, images.row))
    return product(<double>images.count * images.out_height * images.out_width)


cdef str output_label(const Images* images, ssize channels):
    return f"{images.count}x{images.out_height}x{images.out_width}x{channels}"


@cython.final
@cython.no_gc
cdef class WindowStep(Step):
    """`taps`, `stride` and `dilation` are vertical; the horizontal ones are in the template."""

    cdef Images images
    cdef Operand weights
    cdef Ending ending
    cdef WindowRow template
    cdef ssize rows, taps, stride, dilation, column_parts

    def __cinit__(self, Runtime runtime not None, Tape tape not None):
        cdef WindowRow* row = &self.template
        cdef Images* images = &self.images
        cdef ssize pixels = read_images(tape, images)
        row.kind, row.zero_padded = <WindowKind>tape.between(0, WINDOW_MAX_POOL), tape.flag()
        self.taps, row.taps = tape.between(1, MAX_WINDOW), tape.between(1, MAX_WINDOW)
        self.stride, row.stride = tape.between(1, MAX_WINDOW), tape.between(1, MAX_WINDOW)
        self.dilation, row.dilation = tape.between(1, MAX_WINDOW), tape.between(1, MAX_WINDOW)
        self.weights = images.x
        if row.kind == WINDOW_DEPTHWISE:
            tape.operand(&self.weights)
            tape.check(&self.weights, 1, floats(<double>self.taps * row.taps * images.channels))
            row.weight_pixel = images.channels
        cdef Ending ending = Ending(tape, pixels, images.channels, images.out_width)
        row.width, row.channels, row.left, row.out_width = images.width, images.channels, images.left, images.out_width
        row.x_row, row.x_pixel, row.out_pixel = images.row * self.dilation, images.pixel, row_stride(&ending.out)
        self.ending, self.rows, self.scratch = ending, images.count * images.out_height, ending.scratch

        self.flops = 2.0 * self.rows * row.out_width * self.taps * row.taps * row.weight_pixel
        cdef double inputs = <double>self.images.height * row.width / self.images.out_height / row.out_width
        cdef double each = 2.0 * self.taps * row.taps + (inputs + ending.length + 2) * ELEMENT_COST
        cdef ssize wanted = self.start(runtime, each * self.rows * row.out_width * row.channels)
        self.column_parts = 1 if ending.whole_rows else min(ceil_div(wanted, self.rows), ceil_div(row.channels, 64))
        self.tasks = min(wanted, self.rows) * self.column_parts

    cdef str label(self):
        kind = {number: name for name, number in WINDOW_KINDS.items()}[self.template.kind]
        return f"{kind} {self.taps}x{self.template.taps} to {output_label(&self.images, self.images.channels)}{self.ending.label()}"

    cdef inline ssize input_rows(self, ssize rows) noexcept nogil:
        return (rows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    cdef inline void rows_read(self, ssize number, ssize rows, ssize* low, ssize* high) noexcept nogil:
        """Fill in the input rows, counted through all images, under `rows` output rows of one image."""
        cdef ssize y = number % self.images.out_height * self.stride - self.images.top, above = number // self.images.out_height * self.images.height
        low[0] = above + min(max(y, 0), self.images.height)
        high[0] = above + min(max(y + self.input_rows(rows), 0), self.images.height)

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
            y, pixel = number % self.images.out_height * self.stride - self.images.top, number * row.out_width
            skipped = ceil_div(max(-y, 0), self.dilation)
            row.rows = max(0, min(self.taps, ceil_div(max(self.images.height - y, 0), self.dilation)) - skipped)
            row.clipped = row.rows < self.taps
            row.x = row_address(&self.images.x, frame, number // self.images.out_height) + (y + skipped * self.dilation) * self.images.row + first
            row.weights = row_address(&self.weights, frame, 0) + skipped * row.taps * row.weight_pixel + first
            row.out = self.ending.locate(&epilogue, frame, pixel, first)
            self.kernels.window(&row)
            self.ending.complete(self.kernels, frame, scratch, pixel, pixel + row.out_width, first, end)

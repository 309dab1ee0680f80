# WindowStep: depthwise convolution and pooling, an output row at a time.
# Uses reader.pxi: Reach, elements, repeated and more; step.pxi: ELEMENT_COST, Frame, row_address and more;
#   post_ops.pxi: PostOps.

WINDOW_KINDS = {
    "depthwise": WINDOW_DEPTHWISE, "max": WINDOW_MAX, "sum": WINDOW_SUM, "mean": WINDOW_MEAN,
    "finite max pool": WINDOW_FINITE_MAX_POOL, "max pool": WINDOW_MAX_POOL,
}


cdef const Operand* checked_images(Reader reader, const Images* images) except NULL:
    """Return the operand that holds the images, once their sizes are known to be sound."""
    require(min(images.count, images.height, images.width, images.channels) > 0, "an image is empty")
    require(min(images.out_height, images.out_width) > 0, "a window gives nothing")
    require(0 <= images.top <= MAX_WINDOW and 0 <= images.left <= MAX_WINDOW, "a padding is out of range")
    cdef ssize size = product(<double>images.count * images.height * images.width * images.channels) // images.count
    cdef const Operand* x = reader.operand(images.x)
    if x.base == reader.source_band:
        require(images.pixel_stride == images.channels and images.row_stride == size // images.height, "a bad band")
        require(is_dense(x, images.count, size), "a band is misused")
        return x
    cdef Reach row = repeated(elements(images.channels), images.width, images.pixel_stride)
    return reader.readable(images.x, images.count, repeated(row, images.height, images.row_stride))


cdef ssize output_pixels(const Images* images) except -1:
    return product(<double>images.count * images.out_height * images.out_width)


cdef Slide checked_slide(Slide slide) except *:
    require(0 < min(slide.taps, slide.stride, slide.dilation), "a window is empty")
    require(max(slide.taps, slide.stride, slide.dilation) <= MAX_WINDOW, "a window is too large")
    return slide


cdef str output_label(const Images* images, ssize channels):
    return f"{images.count}x{images.out_height}x{images.out_width}x{channels}"


@cython.final
@cython.no_gc
cdef class WindowStep(Step):
    """`template` holds what is the same for every output row."""

    cdef Images images
    cdef Slide down
    cdef const Operand* x
    cdef const Operand* weights
    cdef PostOps post_ops
    cdef WindowRow template
    cdef ssize rows, column_parts

    def __cinit__(self, Reader reader not None):
        cdef WindowRecord record
        reader.read(&record, sizeof(record))
        cdef Images images = record.images
        cdef Slide down = checked_slide(record.down), across = checked_slide(record.across)
        require(record.kind in WINDOW_KINDS.values(), "a window is of no known kind")
        self.images, self.down, self.x = images, down, checked_images(reader, &images)
        cdef WindowRow* row = &self.template
        self.weights = self.x
        if record.kind == WINDOW_DEPTHWISE:
            self.weights = reader.readable(record.weights, 1, elements(1.0 * down.taps * across.taps * images.channels))
            row.weight_pixel = images.channels
        self.post_ops = PostOps(reader, output_pixels(&images), images.channels, images.out_width)
        row.kind, row.zero_padded = <WindowKind>record.kind, record.zero_padded != 0
        row.taps, row.stride, row.dilation = across.taps, across.stride, across.dilation
        row.width, row.channels, row.left, row.out_width = images.width, images.channels, images.left, images.out_width
        row.x_row, row.x_pixel = images.row_stride * down.dilation, images.pixel_stride
        row.out_pixel = row_stride(self.post_ops.out)
        self.rows, self.scratch = images.count * images.out_height, self.post_ops.scratch

        self.flops = 2.0 * self.rows * row.out_width * down.taps * row.taps * row.weight_pixel
        cdef double inputs = <double>images.height * row.width / images.out_height / row.out_width  # for each output
        cdef double each = 2.0 * down.taps * row.taps + (inputs + self.post_ops.length + 2) * ELEMENT_COST
        cdef ssize wanted = self.tasks_for(each * self.rows * row.out_width * row.channels)
        self.column_parts = 1 if self.post_ops.whole_rows else column_parts(wanted, self.rows, row.channels)
        self.tasks = min(wanted, self.rows) * self.column_parts

    cdef str label(self):
        kind = {number: name for name, number in WINDOW_KINDS.items()}[self.template.kind].removeprefix("finite ")
        sizes = f"{self.down.taps}x{self.template.taps} to {output_label(&self.images, self.images.channels)}"
        return f"{kind} {sizes}{self.post_ops.label()}"

    cdef inline ssize input_rows(self, ssize rows) noexcept nogil:
        return (rows - 1) * self.down.stride + (self.down.taps - 1) * self.down.dilation + 1

    cdef inline void rows_read(self, ssize number, ssize rows, ssize* low, ssize* high) noexcept nogil:
        """Fill in the input rows, counted through all images, under `rows` output rows of one image."""
        cdef ssize y = number % self.images.out_height * self.down.stride - self.images.top
        cdef ssize above = number // self.images.out_height * self.images.height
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
        cdef ssize number, y, skipped, before_bottom, pixel
        row.channels, row.epilogue = end - first, &epilogue
        for number in range(begin, stop):
            y, pixel = number % self.images.out_height * self.down.stride - self.images.top, number * row.out_width
            skipped = ceil_div(max(-y, 0), self.down.dilation)
            before_bottom = ceil_div(max(self.images.height - y, 0), self.down.dilation)
            row.rows = max(0, min(self.down.taps, before_bottom) - skipped)
            row.clipped = row.rows < self.down.taps
            image = row_address(self.x, frame, number // self.images.out_height)
            row.x = image + (y + skipped * self.down.dilation) * self.images.row_stride + first
            row.weights = row_address(self.weights, frame, 0) + skipped * row.taps * row.weight_pixel + first
            row.out = self.post_ops.locate(&epilogue, frame, pixel, first)
            self.kernels.window(&row)
            self.post_ops.complete(frame, scratch, pixel, pixel + row.out_width, first, end)

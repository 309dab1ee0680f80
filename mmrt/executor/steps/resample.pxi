# ResampleStep: resizing, an output row at a time. It sums input rows into its scratch, and then pixels of that.
# Uses reader.pxi: require, product, row_stride, Reader; step.pxi: ELEMENT_COST, Frame, row_address and more;
#   post_ops.pxi: PostOps; window.pxi: checked_images, output_pixels.

cdef Tap* read_taps(Reader reader, Sampling sampling, ssize inputs, ssize outputs) except NULL:
    """Return the taps of every output, for the caller to free. Each lies inside the input."""
    require(min(sampling.taps, sampling.period) > 0 and 0 <= sampling.advance <= MAX_WINDOW, "a sampling is unsound")
    cdef ssize listed = product(<double>sampling.taps * sampling.period)
    cdef ssize total = product(<double>sampling.taps * outputs)
    require(inputs <= INT32_MAX and total <= MAX_WINDOW, "a sampling is too large")
    cdef const Tap* given = <const Tap*>reader.skip(listed)
    cdef Tap* taps = <Tap*>allocate(total, sizeof(Tap))
    cdef ssize number, position = 0, moved = 0
    for number in range(total):
        taps[number] = Tap(<int>min(max(given[position].at + moved, 0), inputs - 1), given[position].weight)
        position += 1
        if position == listed:
            position, moved = 0, moved + sampling.advance
    return taps


@cython.final
@cython.no_gc
cdef class ResampleStep(Step):
    cdef Images images
    cdef const Operand* x
    cdef PostOps post_ops
    cdef Tap* down
    cdef Tap* across
    cdef ssize rows, down_count, across_count

    def __cinit__(self, Reader reader not None):
        cdef ResampleRecord record
        reader.read(&record, sizeof(record))
        cdef Images images = record.images
        self.images, self.x = images, checked_images(reader, &images)
        require(images.pixel_stride == images.channels or images.width == 1, "an image's rows are not contiguous")
        self.down = read_taps(reader, record.down, images.height, images.out_height)
        self.across = read_taps(reader, record.across, images.width, images.out_width)
        self.table_bytes = (record.down.taps * images.out_height + record.across.taps * images.out_width) * sizeof(Tap)
        self.post_ops = PostOps(reader, output_pixels(&images), images.channels, images.out_width)
        self.down_count, self.across_count = record.down.taps, record.across.taps
        self.rows = images.count * images.out_height
        self.scratch = max(self.post_ops.scratch, images.width * images.channels)
        cdef double each = (self.across_count + self.post_ops.length + 2) * ELEMENT_COST
        cdef double row = each * images.out_width * round_up(images.channels, MMRT_PANEL)
        row += <double>self.down_count * images.width * images.channels * ELEMENT_COST
        self.tasks = min(self.tasks_for(row * self.rows), self.rows)

    def __dealloc__(self):
        PyMem_Free(self.down)
        PyMem_Free(self.across)

    cdef str label(self):
        sizes = f"{self.down_count}x{self.across_count} to {output_label(&self.images, self.images.channels)}"
        return f"resample {sizes}{self.post_ops.label()}"

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        cdef ssize channels = self.images.channels, width = self.images.out_width, number
        cdef Epilogue epilogue
        cdef ResampleRow rows = ResampleRow(
            x=NULL, x_pixel=self.images.row_stride, taps=NULL, count=self.down_count, out=scratch, out_pixel=0,
            out_width=1, channels=self.images.width * channels, epilogue=NULL,
        )
        cdef ResampleRow pixels = ResampleRow(
            x=NULL, x_pixel=channels, taps=self.across, count=self.across_count, out=NULL,
            out_pixel=row_stride(self.post_ops.out), out_width=width, channels=channels, epilogue=&epilogue,
        )
        for number in range(share(self.rows, self.tasks, task), share(self.rows, self.tasks, task + 1)):
            rows.x = row_address(self.x, frame, number // self.images.out_height)
            rows.taps = self.down + number % self.images.out_height * rows.count
            if rows.count == 1 and rows.taps.weight == 1:
                pixels.x = rows.x + rows.taps.at * rows.x_pixel
            else:
                self.kernels.resample(&rows)
                pixels.x = scratch
            pixels.out = self.post_ops.locate(&epilogue, frame, number * width, 0)
            self.kernels.resample(&pixels)
            self.post_ops.complete(frame, scratch, number * width, (number + 1) * width, 0, channels)

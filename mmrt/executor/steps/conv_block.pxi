# ConvBlockStep: a window with the GEMM before it, the GEMM after it, or both, run a band of rows at a time. What passes
# between them stays in one core's cache, and takes no place in the arena.
# Uses reader.pxi: require, Reader; step.pxi: TASKS_PER_THREAD, SLICE_COST, Frame and more; gemm.pxi: GemmStep;
#   window.pxi: WindowStep.

cdef enum:
    BAND_FLOATS = 48 * 1024  # which stay in L2
    BAND_PIXELS = 96  # at least, so that a band is worth a pass over each GEMM's weights


cdef int check_link(GemmStep gemm, ssize pixels, bint channels_match) except -1:
    return require(gemm.batches == gemm.groups == 1 and gemm.m == pixels and channels_match, "a block's steps differ")


@cython.final
@cython.no_gc
cdef class ConvBlockStep(Step):
    """The window's input has the base INPUT_BAND if there is a `producer`, and its output has OUTPUT_BAND if there
    is a `consumer`. Tasks take ranges of rows or, `by_columns`, of channels."""

    cdef GemmStep producer, consumer
    cdef WindowStep window
    cdef ssize band_rows, input_floats, output_floats
    cdef bint by_columns

    def __cinit__(self, Reader reader not None):
        cdef ConvBlockRecord record
        reader.read(&record, sizeof(record))
        cdef bint produces = record.has_producer, consumes = record.has_consumer, by_columns = record.by_columns
        require(0 < record.rounds <= TASKS_PER_THREAD and not (by_columns and consumes), "a block's tasks are unsound")
        cdef ssize parts = self.threads * record.rounds
        reader.result_band = INPUT_BAND
        cdef GemmStep producer = GemmStep(reader) if produces else None
        reader.source_band, reader.result_band = INPUT_BAND if produces else -1, OUTPUT_BAND if consumes else -1
        cdef WindowStep window = WindowStep(reader)
        reader.source_band, reader.result_band = OUTPUT_BAND, -1
        cdef GemmStep consumer = GemmStep(reader) if consumes else None
        reader.source_band = -1
        cdef Images* images = &window.images
        if produces:
            check_link(producer, images.count * images.height * images.width, producer.n == images.channels)
            require(window.x.base == INPUT_BAND, "a band is misused")
        if consumes:
            check_link(consumer, window.rows * images.out_width, consumer.k == images.channels)

        cdef Step step
        cdef double cost = 0
        self.producer, self.window, self.consumer, self.by_columns = producer, window, consumer, by_columns
        for step in (producer, window, consumer):
            if step is not None:
                cost += step.cost
                self.flops += step.flops
                self.scratch = max(self.scratch, step.scratch)
        parts = min(parts, ceil_div(images.channels, MMRT_PANEL) if by_columns else window.rows)
        self.tasks = parts if self.tasks_for(cost) > 1 else 1
        if not by_columns:
            self.tasks = min(self.tasks * <ssize>max(1.0, cost / self.tasks / SLICE_COST), window.rows)
        cdef WindowRow* row = &window.template
        cdef ssize row_floats = row.width * row.channels  # not the row's stride, which is 0 or negative for some views
        self.band_rows = max(BAND_FLOATS // (row_floats * window.down.stride), ceil_div(BAND_PIXELS, row.out_width))
        self.band_rows = window.images.out_height if by_columns else min(self.band_rows, window.images.out_height)
        if producer is not None:
            held_rows = min(window.input_rows(self.band_rows), images.height)
            self.input_floats = round_up(held_rows * images.row_stride, MMRT_PANEL)
        if consumer is not None:
            self.output_floats = round_up(self.band_rows * row.out_width * row.channels, MMRT_PANEL)
        self.scratch += self.input_floats + self.output_floats

    cdef str label(self):
        return " > ".join([(<Step>step).label() for step in (self.producer, self.window, self.consumer) if step])

    cdef void run(self, const Frame* given, ssize task, float* scratch) noexcept nogil:
        cdef Frame frame = given[0]
        cdef WindowRow* shape = &self.window.template
        cdef ssize number = 0, stop = self.window.rows, first = 0, end = shape.channels
        if self.by_columns:
            first, end = column_share(end, self.tasks, task), column_share(end, self.tasks, task + 1)
        else:
            number, stop = share(stop, self.tasks, task), share(stop, self.tasks, task + 1)
        cdef float* output = scratch + self.input_floats
        cdef float* spare = output + self.output_floats
        cdef ssize rows, left, low, high, held_low = 0, held_high = 0, pixel, pitch = self.window.images.row_stride
        while number < stop:
            left = min(stop - number, self.window.images.out_height - number % self.window.images.out_height)
            rows = ceil_div(left, ceil_div(left, self.band_rows))
            if self.input_floats:
                self.window.rows_read(number, rows, &low, &high)
                if low < held_high:  # the rows that this band shares with the last are kept
                    memmove(scratch, scratch + (low - held_low) * pitch, (held_high - low) * pitch * sizeof(float))
                frame.own[INPUT_BAND] = <char*>(scratch - low * pitch)
                self.producer.compute(&frame, spare, max(low, held_high) * shape.width, high * shape.width, first, end)
                held_low, held_high = low, high
            pixel = number * shape.out_width
            frame.own[OUTPUT_BAND] = <char*>(output - pixel * shape.channels)
            self.window.compute(&frame, spare, number, number + rows, first, end)
            if self.output_floats:
                self.consumer.compute(&frame, spare, pixel, pixel + rows * shape.out_width, 0, self.consumer.n)
            number += rows

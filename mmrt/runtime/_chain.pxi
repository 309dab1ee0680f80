# ChainStep: a window with the GEMM before it, the GEMM after it, or both, run a band of rows at a time. What passes
# between them stays in one core's cache, and takes no place in the arena.

cdef enum:
    BAND_FLOATS = 24 * 1024
    BAND_PIXELS = 96  # at least, so that a band is worth a pass over each GEMM's weights


@cython.final
@cython.no_gc
cdef class ChainStep(Step):
    """The window's input has the base INPUT_BAND if there is a `producer`, and its output has OUTPUT_BAND if there
    is a `consumer`. Tasks take `parts` ranges of rows or, `by_columns`, of channels."""

    cdef GemmStep producer, consumer
    cdef WindowStep window
    cdef ssize band_rows, input_floats, output_floats
    cdef bint by_columns

    def __cinit__(
        self, Runtime runtime not None, GemmStep producer, WindowStep window not None, GemmStep consumer,
        ssize parts, bint by_columns,
    ):
        cdef Step step
        cdef double cost = 0
        self.producer, self.window, self.consumer, self.by_columns = producer, window, consumer, by_columns
        for step in (producer, window, consumer):
            if step is not None:
                cost += step.cost
                self.flops += step.flops
                self.scratch = max(self.scratch, step.scratch)
        self.tasks = parts if self.start(runtime, cost) > 1 else 1
        cdef WindowRow* row = &window.template
        cdef ssize row_floats = row.width * row.channels  # not x_row, which is 0 or negative for some views
        self.band_rows = max(BAND_FLOATS // (row_floats * window.stride), ceil_div(BAND_PIXELS, row.out_width))
        self.band_rows = window.out_height if by_columns else min(self.band_rows, window.out_height)
        if producer is not None:
            self.input_floats = ceil_div(window.input_rows(self.band_rows) * window.x_row, 16) * 16
        if consumer is not None:
            self.output_floats = ceil_div(self.band_rows * row.out_width * row.channels, 16) * 16
        self.scratch += self.input_floats + self.output_floats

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
        cdef ssize rows, left, low, high, held_low = 0, held_high = 0, pixel, pitch = self.window.x_row
        while number < stop:
            left = min(stop - number, self.window.out_height - number % self.window.out_height)
            rows = ceil_div(left, ceil_div(left, self.band_rows))
            if self.input_floats:
                self.window.rows_read(number, rows, &low, &high)
                if low < held_high:  # the rows that this band shares with the last are kept
                    memmove(scratch, scratch + (low - held_low) * pitch, (held_high - low) * pitch * sizeof(float))
                frame.own[INPUT_BAND_BASE] = <char*>(scratch - low * pitch)
                self.producer.compute(&frame, spare, max(low, held_high) * shape.width, high * shape.width, first, end)
                held_low, held_high = low, high
            pixel = number * shape.out_width
            frame.own[OUTPUT_BAND_BASE] = <char*>(output - pixel * shape.channels)
            self.window.compute(&frame, spare, number, number + rows, first, end)
            if self.output_floats:
                self.consumer.compute(&frame, spare, pixel, pixel + rows * shape.out_width, 0, self.consumer.n)
            number += rows

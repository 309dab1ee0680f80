# PostOps: what follows the sums of a GEMM, a window or a Winograd convolution, while they are still at hand.
# Uses reader.pxi: Reach, elements, require and more; step.pxi: Frame, row_address; elementwise.pxi: FusedElementwise.


cdef inline const float* term_address(const Operand* term, const Frame* frame, ssize row, ssize column) noexcept nogil:
    return row_address(term, frame, row) + column if term else NULL


cdef inline bint has_whole_runs(const Operand* operand, ssize run) noexcept:
    return operand.rank == 1 or operand.sizes[operand.rank - 1] % run == 0


@cython.final
@cython.no_gc
cdef class PostOps:
    """The sums go through the epilogue, in registers, into `out`. Then each finished block goes through `fused`."""

    cdef const Operand* out
    cdef const Operand* bias
    cdef const Operand* scale
    cdef const Operand* shift
    cdef const Operand* residual
    cdef const Operand* level
    cdef const Operand* last_level
    cdef Epilogue constants
    cdef FusedElementwise fused
    cdef bint whole_rows
    cdef ssize scratch, length

    def __cinit__(self, Reader reader not None, ssize rows, ssize columns, ssize run, bint takes_levels=False):
        """The step finds its rows in runs of `run`, within which they must lie one stride apart."""
        cdef PostOpsRecord record
        cdef Reach row = elements(columns)
        reader.read(&record, sizeof(record))
        self.out = reader.row_for_row(record.out, rows, columns, row, True)
        require(has_whole_runs(self.out, run), "a result's rows are uneven")
        self.bias = reader.readable(record.bias, 1, row) if record.bias else NULL
        self.scale = reader.readable(record.scale, 1, row) if record.scale else NULL
        self.shift = reader.readable(record.shift, 1, row) if record.shift else NULL
        require(takes_levels or not (record.level or record.last_level), "a step has levels that it cannot apply")
        self.level = reader.readable(record.level, 1, elements(RAMP_TERMS)) if record.level else NULL
        self.last_level = reader.readable(record.last_level, 1, elements(RAMP_TERMS)) if record.last_level else NULL
        if record.residual:
            self.residual = reader.row_for_row(record.residual, rows, columns, row, False)
            require(has_whole_runs(self.residual, run), "a residual's rows are uneven")
            self.constants.residual_row = row_stride(self.residual)
        cdef Bounds bounds = (<const Bounds*>reader.skip(1))[0]
        self.constants.low, self.constants.high = bounds.low, bounds.high
        self.constants.clamps = bounds.low > -INFINITY or bounds.high < INFINITY
        self.length = record.instructions
        if self.length:
            self.fused = FusedElementwise(reader, self.length, rows, columns)
            self.whole_rows, self.scratch = self.fused.whole_rows, self.fused.scratch()

    cdef str label(self):
        levels = " level" * ((self.level != NULL) + (self.last_level != NULL))
        return f"{levels} {self.fused.label()}" if self.length else levels

    cdef inline float* locate(self, Epilogue* epilogue, const Frame* frame, ssize row, ssize column) noexcept nogil:
        """Fill `epilogue` for the block at `row` and `column`, and return where that block goes."""
        epilogue[0] = self.constants
        epilogue.bias = term_address(self.bias, frame, 0, column)
        epilogue.scale = term_address(self.scale, frame, 0, column)
        epilogue.shift = term_address(self.shift, frame, 0, column)
        epilogue.residual = term_address(self.residual, frame, row, column)
        epilogue.level = term_address(self.level, frame, 0, 0)
        epilogue.last_level = term_address(self.last_level, frame, 0, 0)
        return row_address(self.out, frame, row) + column

    cdef inline void complete(
        self, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        if self.length:
            self.fused.run(frame, scratch, row, row_end, first, end)

# Formula: a chain of elementwise ops and row reductions, run a tile at a time so that its temporaries stay in L1.

MAP_OPS = {
    "copy": MAP_COPY, "add": MAP_ADD, "sub": MAP_SUB, "mul": MAP_MUL, "div": MAP_DIV, "max": MAP_MAX, "min": MAP_MIN,
    "pow": MAP_POW, "leaky": MAP_LEAKY, "elu": MAP_ELU, "abs": MAP_ABS, "sqrt": MAP_SQRT, "exp": MAP_EXP,
    "log": MAP_LOG, "tanh": MAP_TANH, "sigmoid": MAP_SIGMOID, "erf": MAP_ERF, "erfc": MAP_ERFC,
    "softplus": MAP_SOFTPLUS, "gate": MAP_GATE, "ramp": MAP_RAMP, "row_sum": MAP_ROW_SUM, "row_max": MAP_ROW_MAX,
    "less": MAP_LESS, "at_most": MAP_AT_MOST, "equal": MAP_EQUAL, "when": MAP_WHEN, "unless": MAP_UNLESS,
}

cdef enum:
    TILE_FLOATS = 2048
    ELEMENT_COST = 4

ctypedef struct Argument:
    ssize temporary  # its number, or -1 for one in memory
    Operand memory

ctypedef struct Instruction:
    MapOp op
    bint narrow  # it works on one value per row
    Argument arguments[3]  # the result, then the inputs


@cython.final
@cython.no_gc
cdef class Formula:
    """Each instruction is (op, narrow, result, a, b). An argument is an operand, or (temporary, column stride)."""

    cdef Instruction* instructions
    cdef ssize count, temporaries, columns, tile_columns, tile_floats
    cdef bint whole_rows

    def __cinit__(self, list instructions, ssize columns):
        self.instructions = <Instruction*>allocate(len(instructions), sizeof(Instruction))
        self.count, self.columns, self.tile_columns = len(instructions), columns, TILE_FLOATS
        cdef Instruction* instruction = self.instructions
        cdef Argument* argument
        cdef tuple described, given
        for described in instructions:
            instruction.op, instruction.narrow = <MapOp><int>MAP_OPS[described[0]], described[1]
            self.whole_rows |= instruction.op >= MAP_ROW_SUM or instruction.narrow and columns > 1
            for position in range(3):
                argument, given = &instruction.arguments[position], described[2 + position]
                if len(given) == 2:
                    argument.temporary, argument.memory.column = given
                    self.temporaries = max(self.temporaries, argument.temporary + 1)
                else:
                    argument.temporary = -1
                    set_operand(&argument.memory, given)
                    if argument.memory.column not in (0, 1):  # a transposition, which wants square tiles
                        self.tile_columns = 64
            instruction += 1
        if self.whole_rows:
            self.tile_columns = columns
        self.tile_floats = ceil_div(max(TILE_FLOATS, self.tile_columns), 16) * 16 + 16

    def __dealloc__(self):
        PyMem_Free(self.instructions)

    cdef inline ssize scratch(self) noexcept:
        return self.temporaries * self.tile_floats

    cdef void run(
        self, const Kernels* kernels, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        """Compute rows `row` to `row_end`, from column `first` to `end`."""
        cdef ssize width = min(end - first, self.tile_columns), rows, column, position, number
        cdef ssize tallest = max(1, TILE_FLOATS // width)
        cdef Argument* argument
        while row < row_end:
            rows = min(tallest, row_end - row)
            for number in range(self.count):
                for position in range(3):
                    argument = &self.instructions[number].arguments[position]
                    if argument.temporary < 0:
                        rows = even_rows(&argument.memory, row, rows)
            column = first
            while column < end:
                self.run_tile(kernels, frame, scratch, row, rows, column, min(width, end - column))
                column += width
            row += rows

    cdef inline void run_tile(
        self, const Kernels* kernels, const Frame* frame, float* scratch, ssize row, ssize rows, ssize column, ssize columns
    ) noexcept nogil:
        cdef Matrix matrices[3]
        cdef Instruction* instruction
        cdef Argument* argument
        cdef ssize number, position, step
        for number in range(self.count):
            instruction = &self.instructions[number]
            for position in range(3):
                argument = &instruction.arguments[position]
                step = matrices[position].column = argument.memory.column
                if argument.temporary < 0:
                    matrices[position].data = row_address(&argument.memory, frame, row) + column * step
                    matrices[position].row = row_stride(&argument.memory)
                else:
                    matrices[position].data = scratch + argument.temporary * self.tile_floats
                    matrices[position].row = columns if step else 1
            kernels.map(instruction.op, rows, 1 if instruction.narrow else columns, matrices, matrices + 1, matrices + 2)


@cython.final
@cython.no_gc
cdef class FormulaStep(Step):
    cdef Formula formula
    cdef ssize rows, column_parts

    def __cinit__(self, Runtime runtime not None, ssize rows, Formula formula not None):
        self.formula, self.rows, self.scratch = formula, rows, formula.scratch()
        cdef ssize wanted = self.start(runtime, <double>rows * formula.columns * (formula.count + 2) * ELEMENT_COST)
        self.column_parts = 1 if formula.whole_rows else min(ceil_div(wanted, rows), ceil_div(formula.columns, 64))
        self.tasks = min(wanted, rows) * self.column_parts

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        cdef ssize row_parts = self.tasks // self.column_parts, part = task // self.column_parts
        cdef ssize columns = self.formula.columns, piece = task % self.column_parts
        self.formula.run(
            self.kernels, frame, scratch, share(self.rows, row_parts, part), share(self.rows, row_parts, part + 1),
            column_share(columns, self.column_parts, piece), column_share(columns, self.column_parts, piece + 1),
        )


cdef inline ssize column_share(ssize columns, ssize parts, ssize part) noexcept nogil:
    """Like `share`, but cutting only between panels."""
    return min(columns, share(ceil_div(columns, MMRT_PANEL), parts, part) * MMRT_PANEL)


@cython.final
@cython.no_gc
cdef class Ending:
    """Where a step's sums go: through the epilogue into `out`, and then through `formula` while they are in cache.

    `terms` is (bias, scale, shift, residual), each an operand or None, and `bounds` is (low, high) or None.
    """

    cdef Operand out
    cdef Operand terms[4]
    cdef Epilogue constants
    cdef Formula formula
    cdef bint whole_rows
    cdef ssize scratch, length

    def __cinit__(self, tuple out, tuple terms, tuple bounds, Formula formula):
        set_operand(&self.out, out)
        for position in range(4):
            if terms[position] is not None:
                set_operand(&self.terms[position], terms[position])
        if bounds is not None:
            self.constants.low, self.constants.high = bounds
            self.constants.clamps = True
        self.formula = formula
        if formula is not None:
            self.whole_rows, self.scratch, self.length = formula.whole_rows, formula.scratch(), formula.count

    cdef inline const float* term(self, int position, const Frame* frame, ssize row, ssize column) noexcept nogil:
        return row_address(&self.terms[position], frame, row) + column if self.terms[position].rank else NULL

    cdef inline float* locate(self, Epilogue* epilogue, const Frame* frame, ssize row, ssize column) noexcept nogil:
        """Fill `epilogue` for the block at `row` and `column`, and return where that block goes."""
        epilogue[0] = self.constants
        epilogue.bias, epilogue.scale = self.term(0, frame, 0, column), self.term(1, frame, 0, column)
        epilogue.shift, epilogue.residual = self.term(2, frame, 0, column), self.term(3, frame, row, column)
        epilogue.residual_row = self.terms[3].strides[0]
        return row_address(&self.out, frame, row) + column

    cdef inline void complete(
        self, const Kernels* kernels, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        if self.length:
            self.formula.run(kernels, frame, scratch, row, row_end, first, end)

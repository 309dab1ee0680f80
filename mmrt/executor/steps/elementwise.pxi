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
    RAMP_TERMS = 5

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
    cdef Instruction* instructions
    cdef ssize count, temporaries, columns, tile_columns, tile_floats
    cdef bint whole_rows

    def __cinit__(self, Tape tape not None, ssize count, ssize rows, ssize columns):
        self.instructions = <Instruction*>allocate(count, sizeof(Instruction))
        self.count, self.columns, self.tile_columns = count, columns, TILE_FLOATS
        for number in range(count):
            self.read(tape, &self.instructions[number], rows)
        if self.whole_rows:
            self.tile_columns = columns
        self.tile_floats = ceil_div(max(TILE_FLOATS, self.tile_columns), 16) * 16 + 16

    cdef int read(self, Tape tape, Instruction* instruction, ssize rows) except -1:
        instruction.op = <MapOp>tape.between(0, MAP_ROW_MAX)
        instruction.narrow = tape.flag()
        cdef bint reduces = instruction.op >= MAP_ROW_SUM, wide = self.columns > 1 and not instruction.narrow
        self.whole_rows |= reduces or instruction.narrow and self.columns > 1
        cdef Argument* argument
        cdef Reach reach
        cdef ssize steps[3]
        for position in range(3):
            argument = &instruction.arguments[position]
            argument.temporary = tape.between(-1, MAX_MAPS)
            self.temporaries = max(self.temporaries, argument.temporary + 1)
            if argument.temporary >= 0:
                argument.memory.column = tape.flag()
            else:
                tape.operand(&argument.memory)
                reach = floats(RAMP_TERMS if position == 2 and instruction.op == MAP_RAMP else 1)
                reach = repeated(reach, self.columns, argument.memory.column)
                tape.check_ending(&argument.memory, rows, self.columns, reach, position == 0)
            steps[position] = argument.memory.column
        if steps[1] not in (0, 1):  # a transposition, which wants square tiles
            self.tile_columns = 64
        else:
            require(steps[2] in (0, 1), "a map has a stride")
        return require(not wide or steps[<int>reduces] == 1, "a map's rows are not contiguous")

    cdef str label(self):
        names = {op: name for name, op in MAP_OPS.items()}
        return " ".join([names[self.instructions[number].op] for number in range(self.count)])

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

    def __cinit__(self, Runtime runtime not None, Tape tape not None):
        cdef ssize rows = tape.size(), columns = tape.size()
        cdef Formula formula = Formula(tape, tape.between(1, MAX_MAPS), rows, columns)
        self.formula, self.rows, self.scratch = formula, rows, formula.scratch()
        cdef ssize wanted = self.start(runtime, <double>rows * formula.columns * (formula.count + 2) * ELEMENT_COST)
        self.column_parts = 1 if formula.whole_rows else min(ceil_div(wanted, rows), ceil_div(formula.columns, 64))
        self.tasks = min(wanted, rows) * self.column_parts

    cdef str label(self):
        return f"{self.formula.label()} {self.rows}x{self.formula.columns}"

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
    """Where a step's sums go: through the epilogue into `out`, and then through `formula` while they are in cache."""

    cdef Operand out
    cdef Operand terms[LOW]
    cdef Epilogue constants
    cdef Formula formula
    cdef bint whole_rows
    cdef ssize scratch, length

    def __cinit__(self, Tape tape not None, ssize rows, ssize columns, ssize evenly):
        """The step finds its rows in runs of `evenly`, within which they must lie one stride apart."""
        cdef Operand* out = &self.out
        tape.operand(out)
        require(out.rank == 1 or out.sizes[out.rank - 1] % evenly == 0, "a result's rows are uneven")
        tape.check_ending(out, rows, columns, floats(columns), True)
        for position in range(LOW):
            tape.operand(&self.terms[position], True)
            require(self.terms[position].rank <= 1, "a term's rows are uneven")
            if self.terms[position].rank and position == RESIDUAL:
                tape.check_ending(&self.terms[position], rows, columns, floats(columns), False)
            elif self.terms[position].rank:
                tape.check(&self.terms[position], 1, floats(columns))
        self.constants.clamps = tape.flag()
        self.constants.low = tape.number()
        self.constants.high = tape.number()
        self.length = tape.between(0, MAX_MAPS)
        if self.length:
            self.formula = Formula(tape, self.length, rows, columns)
            self.whole_rows, self.scratch = self.formula.whole_rows, self.formula.scratch()

    cdef str label(self):
        return f" {self.formula.label()}" if self.length else ""

    cdef inline const float* term(self, int position, const Frame* frame, ssize row, ssize column) noexcept nogil:
        return row_address(&self.terms[position], frame, row) + column if self.terms[position].rank else NULL

    cdef inline float* locate(self, Epilogue* epilogue, const Frame* frame, ssize row, ssize column) noexcept nogil:
        """Fill `epilogue` for the block at `row` and `column`, and return where that block goes."""
        epilogue[0] = self.constants
        epilogue.bias, epilogue.scale = self.term(BIAS, frame, 0, column), self.term(SCALE, frame, 0, column)
        epilogue.shift, epilogue.residual = self.term(SHIFT, frame, 0, column), self.term(RESIDUAL, frame, row, column)
        epilogue.residual_row = self.terms[RESIDUAL].strides[0]
        return row_address(&self.out, frame, row) + column

    cdef inline void complete(
        self, const Kernels* kernels, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        if self.length:
            self.formula.run(kernels, frame, scratch, row, row_end, first, end)

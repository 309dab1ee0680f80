# FusedElementwise: elementwise ops and row reductions, run a tile at a time so that their temporaries stay in L1.
# Uses reader.pxi: elements, repeated, require and more; step.pxi: ELEMENT_COST, Frame, row_address and more.

OPCODES = {op_info(code).name.decode().lower(): code for code in range(256) if op_info(code).name}

cdef enum:
    TILE_FLOATS = 2048
    SQUARE_TILE_COLUMNS = 64  # for a transposition

ctypedef struct Instruction:
    Opcode op
    bint is_narrow
    const Operand* arguments[3]  # the result, then the inputs


@cython.final
@cython.no_gc
cdef class FusedElementwise:
    cdef const Microkernels* kernels
    cdef Instruction* instructions
    cdef ssize count, temporaries, columns, tile_columns, tile_floats
    cdef bint whole_rows

    def __cinit__(self, Reader reader not None, ssize count, ssize rows, ssize columns):
        require(0 < count <= MAX_INSTRUCTIONS and rows > 0 and columns > 0, "an elementwise kernel has a bad size")
        self.instructions = <Instruction*>allocate(count, sizeof(Instruction))
        self.kernels, self.count, self.columns, self.tile_columns = reader.kernels, count, columns, TILE_FLOATS
        for number in range(count):
            self.instructions[number] = self.read(reader, rows)
        if self.whole_rows:
            self.tile_columns = columns
        # The further line keeps temporaries out of each other's cache sets.
        self.tile_floats = round_up(max(TILE_FLOATS, self.tile_columns), MMRT_PANEL) + MMRT_PANEL

    cdef Instruction read(self, Reader reader, ssize rows) except *:
        cdef InstructionRecord record
        reader.read(&record, sizeof(record))
        cdef OpInfo info = op_info(record.op)
        if not info.name:
            raise UnforeseenError(f"a stored program uses the opcode {record.op}, which a later mmrt added")
        cdef const Operand* out = self.argument(reader, record.out, rows, 1, True)
        cdef const Operand* a = self.argument(reader, record.a, rows, 1, False)
        cdef const Operand* b = self.argument(reader, record.b, rows, RAMP_TERMS if takes_terms(record.op) else 1, False)
        if a.column not in (0, 1):
            self.tile_columns = SQUARE_TILE_COLUMNS
        else:
            require(b.column in (0, 1), "an instruction has a stride")
        if self.columns > 1 and not record.is_narrow:
            is_contiguous = (info.reduces or out.column == 1) and (not info.reads_rows or a.column == 1)
            require(is_contiguous, "an instruction's rows are not contiguous")
        self.whole_rows |= info.reads_rows or record.is_narrow and self.columns > 1
        return Instruction(<Opcode>record.op, record.is_narrow != 0, [out, a, b])

    cdef const Operand* argument(self, Reader reader, OperandId number, ssize rows, int each, bint writes) except NULL:
        """Return an operand of which an instruction touches `each` elements for each column."""
        cdef const Operand* operand = reader.operand(number)
        if operand.base != TEMPORARY:
            reach = repeated(elements(each), self.columns, operand.column)
            return reader.row_for_row(number, rows, self.columns, reach, writes)
        require(operand.offset <= MAX_INSTRUCTIONS and operand.column in (0, 1), "a temporary is misused")
        self.temporaries = max(self.temporaries, operand.offset + 1)
        return operand

    cdef str label(self):
        return " ".join([op_info(self.instructions[number].op).name.decode().lower() for number in range(self.count)])

    def __dealloc__(self):
        PyMem_Free(self.instructions)

    cdef inline ssize scratch(self) noexcept:
        return self.temporaries * self.tile_floats

    cdef void run(
        self, const Frame* frame, float* scratch, ssize row, ssize row_end, ssize first, ssize end
    ) noexcept nogil:
        """Compute rows `row` to `row_end`, from column `first` to `end`."""
        cdef ssize width = min(end - first, self.tile_columns), rows, column, position, number
        cdef ssize tallest = max(1, TILE_FLOATS // width)
        while row < row_end:
            rows = min(tallest, row_end - row)
            for number in range(self.count):
                for position in range(3):
                    rows = rows_at_one_stride(self.instructions[number].arguments[position], row, rows)
            column = first
            while column < end:
                self.run_tile(frame, scratch, row, rows, column, min(width, end - column))
                column += width
            row += rows

    cdef inline void run_tile(
        self, const Frame* frame, float* scratch, ssize row, ssize rows, ssize column, ssize columns
    ) noexcept nogil:
        cdef Matrix matrices[3]
        cdef Instruction* instruction
        cdef const Operand* argument
        cdef ssize number, position, width
        for number in range(self.count):
            instruction = &self.instructions[number]
            for position in range(3):
                argument = instruction.arguments[position]
                matrices[position].column = argument.column
                if argument.base == TEMPORARY:
                    matrices[position].data = scratch + argument.offset * self.tile_floats
                    matrices[position].row = columns if argument.column else 1
                else:
                    matrices[position].data = row_address(argument, frame, row) + column * argument.column
                    matrices[position].row = row_stride(argument)
            width = 1 if instruction.is_narrow else columns
            self.kernels.elementwise(instruction.op, rows, width, &matrices[0], &matrices[1], &matrices[2])


@cython.final
@cython.no_gc
cdef class ElementwiseStep(Step):
    cdef FusedElementwise fused
    cdef ssize rows, column_parts

    def __cinit__(self, Reader reader not None):
        cdef ElementwiseRecord record
        reader.read(&record, sizeof(record))
        self.fused = FusedElementwise(reader, record.instructions, record.rows, record.columns)
        self.rows, self.scratch = record.rows, self.fused.scratch()
        cdef ssize wanted = self.tasks_for(<double>self.rows * record.columns * (self.fused.count + 2) * ELEMENT_COST)
        self.column_parts = 1 if self.fused.whole_rows else column_parts(wanted, self.rows, record.columns)
        self.tasks = min(wanted, self.rows) * self.column_parts

    cdef str label(self):
        return f"{self.fused.label()} {self.rows}x{self.fused.columns}"

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        cdef ssize row_parts = self.tasks // self.column_parts, part = task // self.column_parts
        cdef ssize columns = self.fused.columns, piece = task % self.column_parts
        self.fused.run(
            frame, scratch, share(self.rows, row_parts, part), share(self.rows, row_parts, part + 1),
            column_share(columns, self.column_parts, piece), column_share(columns, self.column_parts, piece + 1),
        )

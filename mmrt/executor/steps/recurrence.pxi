# RecurrenceStep: an LSTM, a GRU or a plain RNN, over all its time steps.
# Uses reader.pxi: elements, require, product, Reader; step.pxi: ELEMENT_COST, Frame, row_address and more;
#   post_ops.pxi: term_address; strips.pxi: Strips, cut_strips, strip_start; gemm.pxi: TILE_ROWS.

cdef enum:
    GATE_COST = 16  # of one gate's activation, in elementwise ops

CELL_KINDS = {
    "RNN": RNN_CELL, "LSTM": LSTM_CELL, "coupled LSTM": COUPLED_LSTM_CELL, "GRU": GRU_CELL,
    "GRU resetting product": GRU_RESETTING_PRODUCT_CELL,
}

# The sequences of one task, in one direction. Its scratch has, for each, a row of each of the last four.
ctypedef struct Sequences:
    ssize direction, first, count
    ssize lengths[MOST_SEQUENCES]
    const float* x
    const float* weights
    float* y
    float* memories  # in the result
    float* hidden
    float* memory
    float* rounded
    float* product


cdef const Operand* whole_operand(Reader reader, OperandId number, double size) except? NULL:
    return reader.readable(number, 1, elements(size)) if number else NULL


@cython.final
@cython.no_gc
cdef class RecurrenceStep(Step):
    """A task takes some sequences in one direction from start to end, so threads never wait for each other."""

    cdef RecurrenceRecord record
    cdef CellTerms terms
    cdef const Operand* x
    cdef const Operand* weights
    cdef const Operand* out
    cdef const Operand* hidden
    cdef const Operand* memory
    cdef const Operand* bias
    cdef const Operand* peepholes
    cdef const Operand* lengths
    cdef ssize gates, padded_units, parts

    def __cinit__(self, Reader reader not None):
        cdef RecurrenceRecord* record = &self.record
        reader.read(record, sizeof(RecurrenceRecord))
        self.terms = (<const CellTerms*>reader.skip(sizeof(CellTerms) // sizeof(word)))[0]
        require(min(record.steps, record.batch, record.units) > 0, "a recurrence is empty")
        require(1 <= record.directions <= 2 and 0 <= record.kind < len(CELL_KINDS), "a recurrence is of no known kind")
        self.gates, self.padded_units = gate_count(<CellKind>record.kind), round_up(record.units, MMRT_PANEL)
        cdef double units = <double>record.directions * record.units, states = units * record.batch
        cdef double weights = units * self.gates * self.padded_units
        self.x = reader.readable(record.x, 1, elements(states * record.steps * self.gates))
        self.weights = reader.readable(record.weights, 1, elements(weights))
        cdef ssize written = product(states * (record.steps + 1 + (record.steps if record.keeps_memories else 1)))
        self.out = reader.row_for_row(record.out, 1, written, elements(written), True)
        self.hidden = whole_operand(reader, record.hidden, states)
        self.memory = whole_operand(reader, record.memory, states)
        self.bias = whole_operand(reader, record.bias, units * self.gates)
        self.peepholes = whole_operand(reader, record.peepholes, units * 3)
        self.lengths = whole_operand(reader, record.lengths, record.batch)
        self.flops = 2.0 * record.steps * states * self.gates * record.units
        cdef double cost = weights * max(record.batch, TILE_ROWS) + states * self.gates * GATE_COST * ELEMENT_COST
        cdef ssize wanted = min(self.tasks_for(cost * record.steps), self.threads)  # as each reads all the weights
        self.parts = max(min(ceil_div(wanted, record.directions), record.batch), ceil_div(record.batch, MOST_SEQUENCES))
        if record.quantises:  # all the sequences share one scale
            require(record.batch <= MOST_SEQUENCES, "a recurrence quantises too many sequences")
            self.parts = 1
        self.tasks = record.directions * self.parts
        self.scratch = product(<double>ceil_div(record.batch, self.parts) * (3 + self.gates) * self.padded_units)

    cdef str label(self):
        name, record = {1: "rnn", 3: "gru", 4: "lstm"}[self.gates], self.record
        return f"{name} {record.directions} x {record.steps}x{record.batch}x{record.units}"

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        cdef const RecurrenceRecord* record = &self.record
        cdef Sequences own
        own.direction, own.first = task // self.parts, share(record.batch, self.parts, task % self.parts)
        own.count = share(record.batch, self.parts, task % self.parts + 1) - own.first
        own.hidden, own.memory = scratch, scratch + own.count * self.padded_units
        own.rounded = own.memory + own.count * self.padded_units
        own.product = own.rounded + own.count * self.padded_units
        own.x, own.y = row_address(self.x, frame, 0), row_address(self.out, frame, 0)
        own.memories = own.y + (record.steps + 1) * record.batch * record.directions * record.units
        own.weights = row_address(self.weights, frame, 0) + own.direction * self.gates * self.padded_units * record.units
        cdef Cell cell
        cell.kind, cell.terms = <CellKind>record.kind, &self.terms
        cell.units, cell.padded_units = record.units, self.padded_units
        cell.bias = term_address(self.bias, frame, 0, own.direction * self.gates * record.units)
        cell.peepholes = term_address(self.peepholes, frame, 0, own.direction * 3 * record.units)
        cdef ssize done
        for done in range(self.start(frame, &own)):
            if record.kind == GRU_CELL:  # its last gate multiplies the hidden state only once that has been reset
                self.multiply(&own, own.hidden, 0, 2, done)
                self.each_cell(self.kernels.reset_hidden, &cell, &own, done)
                self.multiply(&own, own.memory, 2, 3, done)
            else:
                self.multiply(&own, self.quantised(&own, done) if record.quantises else own.hidden, 0, self.gates, done)
            self.each_cell(self.kernels.cell, &cell, &own, done)
        self.finish(&own)

    cdef ssize start(self, const Frame* frame, Sequences* own) noexcept nogil:
        """Set the lengths and the first states, and return the longest length. An empty sequence's states are zero."""
        cdef ssize row, state, longest = 0, steps = self.record.steps, units = self.record.units
        cdef float length
        memset(own.hidden, 0, 2 * own.count * self.padded_units * sizeof(float))
        for row in range(own.count):
            length = row_address(self.lengths, frame, 0)[own.first + row] if self.lengths else INFINITY
            own.lengths[row] = 0 if not length > 0 else <ssize>length if <double>length < steps else steps
            longest = max(longest, own.lengths[row])
            state = (own.direction * self.record.batch + own.first + row) * units
            if self.hidden and own.lengths[row]:
                copy_floats(own.hidden + row * self.padded_units, row_address(self.hidden, frame, 0) + state, units)
            if self.memory and own.lengths[row]:
                copy_floats(own.memory + row * self.padded_units, row_address(self.memory, frame, 0) + state, units)
        return longest

    cdef inline ssize place(self, const Sequences* own, ssize time, ssize row) noexcept nogil:
        """Return where a sequence's hidden state of some time starts in the result."""
        return ((time * self.record.batch + own.first + row) * self.record.directions + own.direction) * self.record.units

    cdef inline void multiply(
        self, const Sequences* own, const float* states, ssize first_gate, ssize end_gate, ssize done
    ) noexcept nogil:
        """Every other step takes the strips in reverse, and so starts with the weights that are still in the cache."""
        cdef const float* rows[MOST_SEQUENCES]
        cdef ssize row, turn, part, column
        for row in range(own.count):
            rows[row] = states + row * self.padded_units
        cdef Span span = Span(0, self.record.units)
        cdef Strip strip
        memset(&strip, 0, sizeof(strip))
        strip.a, strip.spans, strip.span_count, strip.m, strip.k = rows, &span, 1, own.count, span.length
        strip.b_row, strip.b_panel, strip.c_row = MMRT_PANEL, span.length * MMRT_PANEL, self.gates * self.padded_units
        cdef Strips strips = cut_strips(self.kernels, first_gate * self.padded_units, end_gate * self.padded_units)
        for turn in range(strips.count):
            part = strips.count - 1 - turn if done % 2 else turn
            column = strip_start(&strips, part)
            strip.n, strip.c = strip_start(&strips, part + 1) - column, own.product + column
            strip.b = own.weights + column // MMRT_PANEL * strip.b_panel + column % MMRT_PANEL
            strip.next_b = strip.b + (-1 if done % 2 else 1) * ceil_div(strip.n, MMRT_PANEL) * strip.b_panel
            self.kernels.gemm(&strip)

    cdef inline void each_cell(
        self, void (*kernel)(const Cell*) noexcept nogil, Cell* cell, const Sequences* own, ssize done
    ) noexcept nogil:
        cdef bint is_backwards = self.record.backwards >> own.direction & 1
        cdef ssize row, place
        for row in range(own.count):
            if done < own.lengths[row]:
                place = self.place(own, own.lengths[row] - 1 - done if is_backwards else done, row)
                cell.x, cell.y = own.x + place * self.gates, own.y + place
                cell.hidden, cell.memory = own.hidden + row * self.padded_units, own.memory + row * self.padded_units
                cell.product = own.product + row * self.gates * self.padded_units
                kernel(cell)
                if self.record.keeps_memories:
                    copy_floats(own.memories + place, cell.memory, cell.units)

    cdef void finish(self, const Sequences* own) noexcept nogil:
        """Write the zeros past each sequence's end, and the last states."""
        cdef ssize row, time, state, units = self.record.units, batch = self.record.batch
        cdef float* last_hidden = own.memories - self.record.directions * batch * units
        for row in range(own.count):
            for time in range(own.lengths[row], self.record.steps):
                memset(own.y + self.place(own, time, row), 0, units * sizeof(float))
                if self.record.keeps_memories:
                    memset(own.memories + self.place(own, time, row), 0, units * sizeof(float))
            state = (own.direction * batch + own.first + row) * units
            copy_floats(last_hidden + state, own.hidden + row * self.padded_units, units)
            if not self.record.keeps_memories:
                copy_floats(own.memories + state, own.memory + row * self.padded_units, units)

    cdef const float* quantised(self, const Sequences* own, ssize done) noexcept nogil:
        """Return the hidden states of the sequences that go on, rounded to 256 levels from their least to their most."""
        cdef float low = 0, high = 0, scale, zero
        cdef ssize row, at
        for row in range(own.count):
            for at in range(row * self.padded_units, row * self.padded_units + self.record.units):
                if done < own.lengths[row]:
                    low, high = min(low, own.hidden[at]), max(high, own.hidden[at])
        scale = (high - low) / 255 if high > low else 1
        zero = rintf(-low / scale)
        for at in range(own.count * self.padded_units):
            own.rounded[at] = (min(max(rintf(own.hidden[at] / scale) + zero, <float>0), <float>255) - zero) * scale
        return own.rounded


cdef inline void copy_floats(float* target, const float* source, ssize count) noexcept nogil:
    memmove(target, source, count * sizeof(float))

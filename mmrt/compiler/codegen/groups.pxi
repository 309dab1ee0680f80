# Group: the work that fuses into one step. Consecutive instructions over the same rows become one elementwise kernel.
# After an anchor they are its post-ops: the first become its epilogue, and the rest run on each block as it is
# finished. Layer norm and GELU fuse by this rule alone, however a graph spells them.
# Uses operands.pxi: Buffer, times_in, Rows and more; writer.pxi: Writer; recorder.pxi: MOST_NUMBERS, Work,
#   Instruction, Recorder; anchors.pxi: Anchor.

# The epilogue's terms, in the order that it applies them.
cdef enum:
    BIAS, SCALE, SHIFT, LEVEL, RESIDUAL, LOW, HIGH, LAST_LEVEL

cdef enum:
    SHORTEST_RUN = 48  # rows that are worth a pass over a GEMM's weights


@cython.no_gc
cdef class Stage:
    """What becomes one step. It lists the buffers that are `written`, and a buffer for each of its `reads`."""

    cdef list reads, written

    cdef Buffer overwritable(self, Buffer buffer, ssize number):
        """Return a buffer that this step, the `number`th, is the last to read, and whose place `buffer` may take."""
        return None

    cdef int write(self, Writer writer) except -1:
        return 0


@cython.final
@cython.no_gc
cdef class Group(Stage):
    cdef Anchor anchor
    cdef list instructions, terms
    cdef Rows out
    cdef ssize rows, columns
    cdef Bounds bounds

    def __cinit__(self, Work first not None):
        self.rows, self.columns, self.out = first.rows, first.columns, first.out
        self.instructions, self.terms, self.bounds = [], [None] * (LAST_LEVEL + 1), Bounds(-INFINITY, INFINITY)
        if type(first) is Instruction:
            self.reads, self.written = [], []
            self.add(<Instruction>first)
        else:
            self.anchor = <Anchor>first
            self.reads, self.written = list(self.anchor.reads), [first.out.buffer]

    cdef inline bint holds_all_reads(self, Buffer buffer, ssize others) except -1:
        return buffer.readers == times_in(self.reads, buffer) + others

    cdef bint admits(self, Instruction item) except -1:
        if self.anchor is not None and self.anchor.stands_alone:
            return False
        if item.rows != self.rows or len(self.instructions) >= MAX_INSTRUCTIONS:
            return False
        if times_in(self.written, item.out.buffer):
            return False
        if item.columns != self.columns and item.columns != 1 and (self.anchor is not None or self.columns != 1):
            return False
        if self.anchor is not None and not self.anchor.has_whole_rows and item.needs_whole_rows(self.columns):
            return False
        return self.can_read(item.a) and (item.b is None or self.can_read(item.b))

    cdef bint can_read(self, Rows rows) except -1:
        """What this step computes can be read only row for row, as it was written."""
        for item in self.instructions:
            if (<Instruction>item).out.buffer is rows.buffer:
                return rows.equals((<Instruction>item).out)
        return self.out.buffer is not rows.buffer or rows.equals(self.out)

    cdef int add(self, Instruction item) except -1:
        self.instructions.append(item)
        self.columns = max(self.columns, item.columns)
        self.written.append(item.out.buffer)
        self.reads.append(item.a.buffer)
        if item.b is not None:
            self.reads.append(item.b.buffer)
        return 0

    cdef bint needs_whole_rows(self) except -1:
        for item in self.instructions:
            if (<Instruction>item).needs_whole_rows(self.columns):
                return True
        return False

    cdef int take_epilogue(self, Recorder recorder) except -1:
        """Move into the anchor's epilogue the leading instructions that have its form."""
        cdef int stage = BIAS, term, taken = 0
        cdef Instruction item
        cdef Rows other
        for item in self.instructions:
            other = item.other_than(self.out)
            if other is None or self.out.buffer.readers != 1:
                break
            term = self.term_for(item, other, stage)
            if term < 0 or not make_fit(item.out, self.anchor):
                break
            if term == LOW:
                self.bounds.low = other.buffer.number
            elif term == HIGH:
                self.bounds.high = other.buffer.number
            elif other.buffer.is_number and not other.column and self.columns > 1:  # the epilogue reads one per column
                self.terms[term] = one_row(recorder.keep(&other.buffer.number, 1, self.columns))
            else:
                self.terms[term] = other
            self.written.remove(self.out.buffer)
            self.out, stage, taken = item.out, term + 1, taken + 1
        del self.instructions[:taken]
        return 0

    cdef int term_for(self, Instruction item, Rows other, int stage) noexcept:
        """Return which term of the epilogue can apply `item`, from `stage` on; or -1."""
        if not fits(other, self.anchor) or item.columns != self.columns:
            return -1
        if item.op == OP_LEVEL and self.anchor.takes_levels:
            return LEVEL if stage <= LEVEL else LAST_LEVEL if stage <= LAST_LEVEL else -1
        cdef bint moves = other.column or self.columns == 1, is_number = other.buffer.is_number
        cdef bint per_column = other.steps_by(0) and (moves or is_number and self.columns <= MOST_NUMBERS)
        if item.op == OP_ADD:
            if per_column and stage in (BIAS, SHIFT):
                return stage
            return RESIDUAL if stage <= RESIDUAL and moves else -1
        if item.op == OP_MUL:
            return SCALE if per_column and stage <= SCALE else -1
        cdef int term = LOW if item.op == OP_MAX else HIGH if item.op == OP_MIN else -1
        return term if term >= stage and is_number and other.buffer.number == other.buffer.number else -1

    cdef int widen(self, Recorder recorder) except -1:
        """Join rows that would leave most of a vector empty, as an RGB image's do, repeating constants to match."""
        cdef ssize joined = min(self.rows & -self.rows, MMRT_PANEL)
        cdef Instruction item
        if not 1 < self.columns < MMRT_PANEL or joined == 1 or self.needs_whole_rows():
            return 0
        for item in self.instructions:
            if not (self.can_widen(item.out) and self.can_widen(item.a) and self.can_widen(item.b)):
                return 0
        for item in self.instructions:
            item.out, item.a, item.b = [self.widened(rows, joined, recorder) for rows in (item.out, item.a, item.b)]
            item.rows, item.columns = self.rows // joined, self.columns * joined
        self.rows, self.columns = self.rows // joined, self.columns * joined
        return 0

    cdef bint can_widen(self, Rows rows) noexcept:
        if rows is None or self.is_one_row(rows):
            return True
        return rows.column in (0, 1) and rows.steps_by(self.columns * rows.column)

    cdef bint is_one_row(self, Rows rows) noexcept:
        cdef Buffer buffer = rows.buffer
        return (
            rows.steps_by(0) and rows.column == 1 and buffer.array is not None and buffer.size == self.columns
            and cnp.PyArray_IS_C_CONTIGUOUS(buffer.array)
        )

    cdef Rows widened(self, Rows rows, ssize joined, Recorder recorder):
        if rows is None:
            return None
        if self.is_one_row(rows):
            repeats = recorder.keep(<float*>rows.buffer.array.data, self.columns, joined)
            return strided_rows(repeats, 0, self.rows // joined, 0, 1)
        return strided_rows(rows.buffer, rows.offset, self.rows // joined, rows.lead.strides[0] * joined, rows.column)

    cdef int find_temporaries(self) except -1:
        """Find the buffers that live only inside this step, and so need no place in the arena."""
        cdef Instruction item, last
        cdef Buffer buffer
        for item in self.instructions:
            buffer = item.out.buffer
            if buffer.base == ARENA and buffer.readers and self.holds_all_reads(buffer, 0) and item.op != OP_COPY:
                buffer.base = TEMPORARY
                self.written.remove(buffer)
        buffer = self.out.buffer
        for last in reversed(self.instructions):  # past reductions of what it writes, such as a quantiser's maximum
            if not op_info(last.op).reduces or last.a.buffer is buffer:
                break
        if self.anchor is None or last.out.buffer.base == TEMPORARY or last.op == OP_COPY or not buffer.readers:
            return 0
        if self.holds_all_reads(buffer, 0) and last.out.column == self.out.column and fits(last.out, self.anchor):
            for item in self.instructions:  # the anchor can write where the last instruction will
                item.a = last.out if self.out.equals(item.a) else item.a
                item.b = last.out if self.out.equals(item.b) else item.b
            self.written.remove(buffer)
            self.out = last.out
        return 0

    cdef Buffer overwritable(self, Buffer buffer, ssize number):
        # The last instruction writes after every read of the same tile.
        cdef Rows out = self.out if self.anchor is not None else (<Instruction>self.instructions[-1]).out
        cdef Buffer old
        if out.buffer is not buffer or buffer.size != self.rows * self.columns:
            return None
        cdef list alike = []
        if self.anchor is None:
            for item in self.instructions:
                add_if_alike(alike, (<Instruction>item).a, out)
                add_if_alike(alike, (<Instruction>item).b, out)
        elif not self.anchor.keeps_partial_sums:
            add_if_alike(alike, self.terms[RESIDUAL], out)
        for old in alike:
            is_spent = old.last_use == number and not times_in(self.written, old) and not old.keeps_place
            if is_spent and old.size == buffer.size:
                if times_in(alike, old) == times_in(self.reads, old):
                    return old
        return None

    cdef int write(self, Writer writer) except -1:
        if self.anchor is not None:
            writer.start_step(self.anchor.kind)
            return self.write_anchor(writer)
        cdef ElementwiseRecord record = ElementwiseRecord(
            rows=self.rows, columns=self.columns, instructions=len(self.instructions)
        )
        writer.start_step(ELEMENTWISE_STEP)
        writer.add(&record, sizeof(record))
        return self.write_instructions(writer)

    cdef int write_anchor(self, Writer writer) except -1:
        if self.anchor.stands_alone:
            writer.add(PyBytes_AS_STRING(self.anchor.record), len(self.anchor.record))
            return 0
        cdef PostOpsRecord record = PostOpsRecord(
            out=writer.operand(self.out), instructions=len(self.instructions),
            bias=writer.operand(self.terms[BIAS]), scale=writer.operand(self.terms[SCALE]),
            shift=writer.operand(self.terms[SHIFT]), residual=writer.operand(self.terms[RESIDUAL]),
            level=writer.operand(self.terms[LEVEL]), last_level=writer.operand(self.terms[LAST_LEVEL]),
        )
        writer.add(PyBytes_AS_STRING(self.anchor.record), len(self.anchor.record))
        writer.add(&record, sizeof(record))
        writer.add(&self.bounds, sizeof(Bounds))
        return self.write_instructions(writer)

    cdef int write_instructions(self, Writer writer) except -1:
        """A temporary's offset is its number, which is free again after its last reader."""
        cdef list spare = []
        cdef ssize temporaries = 0
        cdef Instruction item
        cdef InstructionRecord record
        cdef Rows rows
        for item in self.instructions:
            if item.out.buffer.base == TEMPORARY:
                item.out.buffer.offset = spare.pop() if spare else temporaries
                temporaries = max(temporaries, item.out.buffer.offset + 1)
            record = InstructionRecord(
                op=item.op, is_narrow=item.columns != self.columns, out=writer.operand(item.out),
                a=writer.operand(item.a), b=writer.operand(item.a if item.b is None else item.b),
            )
            writer.add(&record, sizeof(record))
            for rows in (item.a, item.b):
                if rows is not None and rows.buffer.base == TEMPORARY:
                    rows.buffer.readers -= 1
                    if not rows.buffer.readers:
                        spare.append(rows.buffer.offset)
        return 0


cdef inline int add_if_alike(list buffers, Rows rows, Rows out) except -1:
    if rows is not None and rows.buffer.block is not None and rows.lies_as(out):
        buffers.append(rows.buffer)
    return 0


cdef inline bint fits(Rows out, Anchor anchor) noexcept:
    """Say whether `anchor` can write its result to `out`, or read a residual from there."""
    return not anchor.stands_alone and (out.lead.rank == 1 or out.lead.sizes[out.lead.rank - 1] % anchor.run_rows == 0)


cdef bint make_fit(Rows out, Anchor anchor) except -1:
    """Like `fits`, but a GEMM on packed weights may become a batch, with one product for each run of `out`'s rows."""
    if fits(out, anchor):
        return True
    cdef ssize run = out.lead.sizes[out.lead.rank - 1]
    if anchor.kind != GEMM_STEP or not anchor.is_one_gemm or run < SHORTEST_RUN:
        return False
    cdef bytearray words = bytearray(anchor.record)
    cdef GemmRecord* record = <GemmRecord*>PyByteArray_AS_STRING(words)
    if not record.is_packed:
        return False
    record.batches, record.m = record.m // run, run
    anchor.record, anchor.run_rows, anchor.is_one_gemm, anchor.runs_in_bands = bytes(words), run, False, False
    return True
